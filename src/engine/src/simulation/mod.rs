//! Drives the real loop over fake executors, for one model or for several that are replaced as they
//! run. Each history is a function of its seed, and setting `SEED` replays one.
//!
//! Every reply must equal the one that its request gets alone, every request must end once, no
//! tenant may pass its limit, and the pools must come back whole.

mod alone;
mod copier;
mod device;
mod executor;
mod model;
mod sharing;
pub mod tiers;
mod workers;
mod workload;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use alone::Reply;
use device::{FakeDevice, FakeModel};
use executor::Probe;
use futures_util::{FutureExt, StreamExt};
use rand::{RngExt, SeedableRng};
use slabserve_scheduler::TenantCounts;
use tiers::FakeTiers;
use workload::{PAST_THE_LOGITS, Rng, pick, random_config, random_model, random_request};

use crate::StepLoop;
use crate::request::{Engine, Failure, FinishReason, Request, ServiceClass, Share, TokenStream};

const HISTORIES: u64 = 500;
/// These histories have a host tier, a disk tier or both, and last longer.
const WITH_TIERS: Range<u64> = 1_000..1_300;

/// What at least ten histories of each mode must meet for the test to mean anything.
const CASES: [&str; 23] = [
    "ended: stop",
    "ended: length",
    "ended: NaN logits",
    "ended: grammar failed",
    "ended: waited too long",
    "ended: engine stopped",
    "refused",
    "refused: a bad id or image",
    "others ran while a request was paused",
    "cancelled while queued",
    "cancelled while running",
    "padded",
    "prompt logprobs",
    "image read",
    "image encoded in chunks",
    "preempted",
    "cache hit",
    "draft tokens accepted and rejected",
    "draft model used",
    "several models were busy",
    "a tenant was at its limit across models",
    "a replaced model went on",
    "a replaced model was unloaded",
];

const OVERLAP_CASES: [&str; 3] =
    ["overlapped", "token taken from the device", "cancelled with a step in flight"];

#[test]
fn with_overlap_every_request_gets_the_reply_that_it_gets_alone() {
    simulate(true, &[&CASES[..], &OVERLAP_CASES].concat());
}

#[test]
fn without_overlap_every_request_gets_the_reply_that_it_gets_alone() {
    simulate(false, &CASES);
}

#[test]
fn with_loads_and_stores_in_flight_every_request_gets_the_reply_that_it_gets_alone() {
    let Some(common) = common_cases(WITH_TIERS, |seed| seed % 4 > 0) else { return };
    assert!(common.is_superset(&tiers::CASES.into()), "{common:#?}");
}

fn simulate(overlap: bool, cases: &[&str]) {
    let Some(common) = common_cases(0..HISTORIES, |_| overlap) else { return };
    assert_eq!(common, BTreeSet::from_iter(cases.iter().copied()));
}

/// Returns `None` if only one history was replayed.
fn common_cases(
    seeds: Range<u64>,
    overlap: impl Fn(u64) -> bool,
) -> Option<BTreeSet<&'static str>> {
    if let Ok(seed) = std::env::var("SEED").map(|seed| seed.parse().unwrap()) {
        History::new(seed, overlap(seed)).run();
        return None;
    }
    let mut histories_with = BTreeMap::<&str, usize>::new();
    for seed in seeds {
        let overlap = overlap(seed);
        let seen = std::panic::catch_unwind(|| History::new(seed, overlap).run());
        for case in seen.unwrap_or_else(|_| panic!("replay with SEED={seed}")) {
            *histories_with.entry(case).or_default() += 1;
        }
    }
    histories_with.retain(|_, count| *count >= 10);
    Some(histories_with.into_keys().collect())
}

struct History {
    rng: Rng,
    overlap: bool,
    device: FakeDevice,
    /// The models that take requests, as indices of the device's, with the requests that they got.
    served: Vec<(usize, Vec<Request>)>,
    /// Every tenant's.
    share: Share,
    /// Notes the cases that are no single model's.
    probe: Probe,
    /// The admitted requests that have neither ended nor been cancelled.
    clients: Vec<Client>,
}

struct Client {
    events: TokenStream,
    model: usize,
    class: ServiceClass,
    expected: Reply,
    received: Reply,
}

impl History {
    fn new(seed: u64, overlap: bool) -> Self {
        let mut rng = Rng::seed_from_u64(seed);
        let max_running = pick(&mut rng, &[1, 2, usize::MAX, usize::MAX, usize::MAX]);
        let (mut device, share) = (FakeDevice::new(), Share { max_running, ..Share::default() });
        device.tiers = WITH_TIERS.contains(&seed).then(|| FakeTiers::new(Rng::from_rng(&mut rng)));
        let (served, probe, clients) = Default::default();
        let mut history = Self { rng, overlap, device, served, share, probe, clients };
        for _ in 0..pick(&mut history.rng, &[1, 1, 2, 3]) {
            history.load();
        }
        history
    }

    fn load(&mut self) {
        let rng = &mut self.rng;
        let (config, model) = (random_config(rng, self.overlap), random_model(rng, 100));
        let draft = rng.random_bool(0.3).then(|| random_model(rng, 5));
        let pass_time = Duration::from_micros(pick(rng, &[100, 1000]));
        self.served.push((self.device.models.len(), Vec::new()));
        let model = self.device.load(config, (model, draft), pass_time, Rng::from_rng(rng));
        let calls_until_failure = rng.random_bool(0.07).then(|| rng.random_range(0..200));
        model.probe.calls_until_failure.set(calls_until_failure);
    }

    /// Returns the cases that the history met.
    fn run(mut self) -> BTreeSet<&'static str> {
        let busy_steps =
            self.rng.random_range(5..80) * if self.device.tiers.is_some() { 5 } else { 1 };
        for step in 0.. {
            assert!(step < 5_000, "the history does not end");
            // Clients come and go for a while. After that, all who remain must finish.
            if step < busy_steps {
                self.disturb();
            }
            self.step();
            self.read_events();
            match &self.device.engines {
                None => break,
                Some(engines) if engines.is_idle() => {
                    let unfinished = (self.open_steps(), self.clients.len());
                    assert_eq!(unfinished, (0, 0), "the loop would sleep with work to do");
                    if step >= busy_steps {
                        break;
                    }
                }
                Some(_) => {}
            }
        }
        assert!(self.clients.is_empty(), "a request never ended");
        // The streams that ended last have sent cancellations, which wake the loop once more.
        self.step();
        self.device.models.iter().for_each(|model| self.check_at_rest(model));
        let probes = self.device.models.iter().map(|model| &*model.probe).chain([&self.probe]);
        probes.flat_map(|probe| probe.seen.take()).collect()
    }

    fn disturb(&mut self) {
        if self.rng.random_bool(0.01) {
            let (model, _) = self.served.remove(self.rng.random_range(0..self.served.len()));
            self.device.models[model].handle = None;
            self.load();
        }
        while self.device.engines.is_some() && self.rng.random_bool(0.25) {
            self.submit();
        }
        if !self.clients.is_empty() && self.rng.random_bool(0.05) {
            let client = self.clients.remove(self.rng.random_range(0..self.clients.len()));
            let FakeModel { probe, stats, .. } = &self.device.models[client.model];
            let is_running = !client.received.tokens.is_empty();
            let is_in_flight = is_running && probe.open_steps.get() > 0;
            probe.note("cancelled while running", is_running);
            probe.note("cancelled while queued", !is_running && stats.get().waiting > 0);
            probe.note("cancelled with a step in flight", is_in_flight);
        }
    }

    fn submit(&mut self) {
        let served = self.rng.random_range(0..self.served.len());
        let (model, earlier) = &mut self.served[served];
        let (model, FakeModel { info, handle, .. }) = (*model, &self.device.models[*model]);
        let request = Request { share: self.share, ..random_request(&mut self.rng, info, earlier) };
        let limit = handle.as_ref().unwrap().limits().max_sequence_tokens;
        if request.prompt.len() >= limit {
            return;
        }
        if self.rng.random_bool(0.03) {
            return self.submit_damaged(model, request);
        }
        earlier.push(request.clone());
        let (expected, class) = (alone::reply(info, &request, limit), request.class);
        match self.device.submit(model, request) {
            Ok(events) => {
                let received = Reply::default();
                self.clients.push(Client { events, model, class, expected, received });
            }
            Err(Failure::QueueFull { .. }) => self.probe.note("refused", true),
            Err(failure) => assert!(self.device.engines.is_none(), "{failure}"),
        }
    }

    /// Any of these would make the fake executor panic, as it would make a real one fail.
    fn submit_damaged(&mut self, model: usize, mut request: Request) {
        match request.images.last_mut() {
            Some(image) => image.tokens.end += 1,
            None if self.rng.random_bool(0.5) => request.prompt[0] = PAST_THE_LOGITS,
            None => request.logits_processors.biases = [(PAST_THE_LOGITS, 1.0)].into(),
        }
        let is_refused = matches!(self.device.submit(model, request), Err(Failure::Invalid { .. }));
        assert!(is_refused || self.device.engines.is_none());
        self.probe.note("refused: a bad id or image", is_refused);
    }

    fn step(&mut self) {
        let has_paused = |it: &StepLoop| it.requests.states.values().any(|it| it.is_paused());
        let passes = |device: &FakeDevice| {
            Vec::from_iter(device.models.iter().map(|it| it.probe.forward_passes.get()))
        };
        let (was_paused, before) = (self.device.step_loops().any(has_paused), passes(&self.device));
        self.device.step();
        self.device.tiers.iter_mut().for_each(|tiers| tiers.work(&self.probe));
        let Self { device, probe, .. } = &*self;
        let has_run =
            Vec::from_iter(passes(device).iter().zip(&before).map(|(now, then)| now > then));
        let is_paused = was_paused && device.step_loops().any(has_paused);
        probe.note("others ran while a request was paused", is_paused && has_run.contains(&true));
        let mut replaced = device.models.iter().zip(has_run).filter(|(it, _)| it.handle.is_none());
        probe.note("a replaced model went on", replaced.any(|(_, has_run)| has_run));
        let mut draft_models = device.step_loops().filter_map(|it| it.proposer.model.as_ref());
        probe.note("draft model used", draft_models.any(|it| it.scheduler.active() > 0));
        if device.engines.is_some() {
            self.check_sharing();
        }
    }

    fn check_sharing(&self) {
        assert!(self.open_steps() <= 1, "two models have a step in flight");
        let busy = self.device.step_loops().filter(|it| !it.is_idle()).count();
        self.probe.note("several models were busy", busy > 1);
        let mut loads = TenantCounts::new();
        self.device.step_loops().for_each(|it| it.requests.scheduler.add_counts_to(&mut loads));
        for load in loads.values() {
            assert!(load.running <= self.share.max_running, "{load:?}");
            let is_at_limit = load.running == self.share.max_running && load.waiting > 0;
            self.probe
                .note("a tenant was at its limit across models", is_at_limit && load.models[0] > 1);
        }
    }

    fn open_steps(&self) -> usize {
        self.device.models.iter().map(|model| model.probe.open_steps.get()).sum()
    }

    fn read_events(&mut self) {
        let has_stopped = self.device.engines.is_none();
        self.clients.retain_mut(|Client { events, class, expected, received, .. }| {
            while let Some(event) = events.next().now_or_never() {
                let Some(event) = event else {
                    let case = check_end(received, expected, has_stopped);
                    assert!(*class == ServiceClass::Foreground || case != "ended: waited too long");
                    self.probe.note(case, true);
                    return false;
                };
                received.push(event);
                assert!(expected.tokens.starts_with(&received.tokens), "a token differs");
            }
            true
        });
    }

    fn check_at_rest(&self, model: &FakeModel) {
        let FakeModel { id, handle, probe, stats, stats_at_start: at_start, warm_sizes, .. } =
            model;
        let Some(engines) = &self.device.engines else { return };
        assert_eq!(engines.get(*id).is_some(), handle.is_some(), "a model outlives its users");
        let Some(step_loop) = engines.get(*id) else {
            return probe.note("a replaced model was unloaded", true);
        };
        let stats = stats.get();
        assert_eq!((stats.running, stats.waiting), (0, 0));
        assert_eq!((stats.active_blocks, stats.active_slots), (0, 0));
        assert_eq!(stats.free_blocks + stats.cached_blocks, at_start.free_blocks);
        assert_eq!(stats.free_slots + stats.cached_slots, at_start.free_slots);
        assert!(step_loop.proposer.model.iter().all(|model| model.scheduler.active() == 0));
        if let Some(warm_sizes) = warm_sizes {
            assert!(probe.sizes.borrow().is_subset(warm_sizes), "a size was not warmed up");
        }
        probe.note("preempted", stats.preemptions > 0);
        probe.note("cache hit", stats.cache_hit_tokens > 0);
        let is_mixed = (1..stats.drafted_tokens).contains(&stats.accepted_tokens);
        probe.note("draft tokens accepted and rejected", is_mixed);
    }
}

/// Checks a reply whose stream has closed, and names the way in which it ended.
fn check_end(received: &Reply, expected: &Reply, has_stopped: bool) -> &'static str {
    let case = match received.end.as_ref().expect("a stream has an end") {
        Err(Failure::Unavailable(why)) if why.contains("--queue-seconds") => {
            assert!(received.tokens.is_empty());
            return "ended: waited too long";
        }
        Err(Failure::Unavailable(_)) => {
            assert!(has_stopped, "the loop lost a request");
            return "ended: engine stopped";
        }
        Err(Failure::Internal(_)) => "ended: NaN logits",
        Err(_) => "ended: grammar failed",
        Ok(FinishReason::Length) => "ended: length",
        Ok(_) => "ended: stop",
    };
    // A request that fails at its first token does not report its prompt.
    if received.tokens.is_empty() && matches!(received.end, Some(Err(_))) {
        assert_eq!((&received.tokens, &received.end), (&expected.tokens, &expected.end));
    } else {
        assert_eq!(received, expected);
    }
    case
}
