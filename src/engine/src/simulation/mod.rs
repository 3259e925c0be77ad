//! Drives the real loop over a fake executor. Each history is a function of its seed, and setting
//! `SEED` replays one.
//!
//! Every reply must equal the one that its request gets alone, every request must end once, and
//! the pools must come back whole.

mod alone;
mod executor;
mod model;
mod workers;
mod workload;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Instant;

use alone::Reply;
use executor::{FakeExecutor, Probe};
use futures_util::{FutureExt, StreamExt};
use rand::{RngExt, SeedableRng};
use slabserve_core::ModelInfo;
use workers::FakePool;
use workload::{PAST_THE_LOGITS, Rng, STEP_TIME, random_config, random_model, random_request};

use crate::request::{Engine, Failure, FinishReason, Request, ServiceClass, TokenStream};
use crate::workers::SamplingWorkers;
use crate::{
    Command, DeviceMemory, EngineBuilder, EngineHandle, Inbox, SchedulerStats, Stat, StepLoop,
};

const HISTORIES: u64 = 500;

/// What at least ten histories of each mode must meet for the test to mean anything.
const CASES: [&str; 19] = [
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

fn simulate(overlap: bool, cases: &[&str]) {
    if let Ok(seed) = std::env::var("SEED") {
        History::new(seed.parse().unwrap(), overlap).run();
        return;
    }
    let mut histories_with = BTreeMap::<&str, usize>::new();
    for seed in 0..HISTORIES {
        let seen = std::panic::catch_unwind(|| History::new(seed, overlap).run());
        for case in seen.unwrap_or_else(|_| panic!("replay with SEED={seed}")) {
            *histories_with.entry(case).or_default() += 1;
        }
    }
    histories_with.retain(|_, count| *count >= 10);
    assert_eq!(BTreeSet::from_iter(histories_with.keys()), BTreeSet::from_iter(cases));
}

struct History {
    rng: Rng,
    model: ModelInfo,
    /// `None` once the device has failed.
    engine: Option<StepLoop>,
    handle: EngineHandle,
    inbox: Inbox,
    probe: Rc<Probe>,
    /// What the loop last logged.
    stats: Rc<Cell<SchedulerStats>>,
    /// The sizes of step that the warm-up ran, if steps are padded.
    warm_sizes: Option<BTreeSet<usize>>,
    now: Instant,
    requests: Vec<Request>,
    /// The admitted requests that have neither ended nor been cancelled.
    clients: Vec<Client>,
}

struct Client {
    events: TokenStream,
    class: ServiceClass,
    expected: Reply,
    received: Reply,
}

impl History {
    fn new(seed: u64, overlap: bool) -> Self {
        let mut rng = Rng::seed_from_u64(seed);
        let (config, model) = (random_config(&mut rng, overlap), random_model(&mut rng, 100));
        let draft = rng.random_bool(0.3).then(|| random_model(&mut rng, 5));
        let (probe, stats) = (Rc::<Probe>::default(), Rc::<Cell<SchedulerStats>>::default());
        let logged = stats.clone();
        let log = move |stat| {
            if let Stat::Scheduler(stats) = stat {
                logged.set(stats);
            }
        };

        let (is_padded, memory) = (config.pad_batches, 1 << 40);
        let memory = DeviceMemory { total: memory, available: memory };
        let builder = EngineBuilder::new(config, model.clone(), draft.as_ref(), memory).unwrap();
        let executor = FakeExecutor::boxed(model.clone(), probe.clone());
        let draft = draft.map(|draft| FakeExecutor::boxed(draft, Rc::default()));
        let (mut engine, _) = builder.start(executor, draft, Box::new(log)).unwrap();
        engine.requests.workers = SamplingWorkers::new(FakePool::boxed(Rng::from_rng(&mut rng)));
        probe.seen.take();
        probe.calls_until_failure.set(rng.random_bool(0.1).then(|| rng.random_range(0..200)));

        let (handle, inbox) = EngineHandle::unthreaded(engine.limits());
        // A step that samples nothing has no logits.
        let warm_sizes = is_padded.then(|| &*probe.sizes.borrow() | &[0].into());
        let (engine, now, requests, clients) = (Some(engine), Instant::now(), vec![], vec![]);
        Self { rng, model, engine, handle, inbox, probe, stats, warm_sizes, now, requests, clients }
    }

    /// Returns the cases that the history met.
    fn run(mut self) -> BTreeSet<&'static str> {
        let (at_start, busy_steps) = (self.stats.get(), self.rng.random_range(5..80));
        for step in 0.. {
            assert!(step < 5_000, "the history does not end");
            // Clients come and go for a while. After that, all who remain must finish.
            if step < busy_steps {
                self.disturb();
            }
            self.step();
            self.read_events();
            match &self.engine {
                None => break,
                Some(engine) if engine.is_idle() => {
                    let unfinished = (self.probe.open_steps.get(), self.clients.len());
                    assert_eq!(unfinished, (0, 0), "the loop would sleep with work to do");
                    if step >= busy_steps {
                        break;
                    }
                }
                Some(_) => {}
            }
        }
        assert!(self.clients.is_empty(), "a request never ended");
        self.check_at_rest(at_start);
        self.probe.seen.take()
    }

    fn disturb(&mut self) {
        while self.rng.random_bool(0.25) {
            self.submit();
        }
        if !self.clients.is_empty() && self.rng.random_bool(0.05) {
            let client = self.clients.remove(self.rng.random_range(0..self.clients.len()));
            let is_running = !client.received.tokens.is_empty();
            let is_in_flight = is_running && self.probe.open_steps.get() > 0;
            self.probe.note("cancelled while running", is_running);
            self.probe.note("cancelled while queued", !is_running && self.stats.get().waiting > 0);
            self.probe.note("cancelled with a step in flight", is_in_flight);
        }
    }

    fn submit(&mut self) {
        let request = random_request(&mut self.rng, &self.model, &self.requests);
        let limit = self.handle.limits().max_sequence_tokens;
        if request.prompt.len() >= limit {
            return;
        }
        if self.rng.random_bool(0.03) {
            return self.submit_damaged(request);
        }
        self.requests.push(request.clone());
        let (expected, class) = (alone::reply(&self.model, &request, limit), request.class);
        match self.admit(request) {
            Ok(events) => {
                self.clients.push(Client { events, class, expected, received: Reply::default() })
            }
            Err(Failure::QueueFull { .. }) => self.probe.note("refused", true),
            Err(failure) => panic!("{failure}"),
        }
    }

    /// Any of these would make the fake executor panic, as it would make a real one fail.
    fn submit_damaged(&mut self, mut request: Request) {
        match request.images.last_mut() {
            Some(image) => image.tokens.end += 1,
            None if self.rng.random_bool(0.5) => request.prompt[0] = PAST_THE_LOGITS,
            None => request.logits_processors.biases = [(PAST_THE_LOGITS, 1.0)].into(),
        }
        assert!(matches!(self.admit(request), Err(Failure::Invalid { .. })));
        self.probe.note("refused: a bad id or image", true);
    }

    fn admit(&mut self, request: Request) -> Result<TokenStream, Failure> {
        let mut admission = self.handle.submit(request);
        assert!((&mut admission).now_or_never().is_none());
        deliver(&self.inbox, self.engine.as_mut().unwrap(), self.now);
        admission.now_or_never().expect("a request is admitted or refused at once")
    }

    fn step(&mut self) {
        let Some(engine) = &mut self.engine else { return };
        self.now += STEP_TIME;
        deliver(&self.inbox, engine, self.now);
        let was_paused = engine.requests.states.values().any(|state| state.is_paused());
        let forward_passes = self.probe.forward_passes.get();
        match engine.step(self.now) {
            Ok(()) => {
                let is_paused = engine.requests.states.values().any(|state| state.is_paused());
                let has_run = self.probe.forward_passes.get() > forward_passes;
                self.probe.note(
                    "others ran while a request was paused",
                    was_paused && is_paused && has_run,
                );
                let draft_model = engine.proposer.model.as_ref();
                let is_used = draft_model.is_some_and(|model| model.scheduler.active() > 0);
                self.probe.note("draft model used", is_used);
            }
            Err(error) => {
                assert_eq!(self.probe.calls_until_failure.get(), Some(0), "{error}");
                self.engine = None;
            }
        }
    }

    fn read_events(&mut self) {
        let has_stopped = self.engine.is_none();
        self.clients.retain_mut(|Client { events, class, expected, received }| {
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

    fn check_at_rest(&mut self, at_start: SchedulerStats) {
        // The streams that ended last have sent cancellations, which wake the loop once more.
        self.step();
        let Some(engine) = &self.engine else { return };
        let stats = self.stats.get();
        assert_eq!((stats.running, stats.waiting), (0, 0));
        assert_eq!((stats.active_blocks, stats.active_slots), (0, 0));
        assert_eq!(stats.free_blocks + stats.cached_blocks, at_start.free_blocks);
        assert_eq!(stats.free_slots + stats.cached_slots, at_start.free_slots);
        assert!(engine.proposer.model.iter().all(|model| model.scheduler.active() == 0));
        if let Some(warm_sizes) = &self.warm_sizes {
            assert!(self.probe.sizes.borrow().is_subset(warm_sizes), "a size was not warmed up");
        }
        self.probe.note("preempted", stats.preemptions > 0);
        self.probe.note("cache hit", stats.cache_hit_tokens > 0);
        let is_mixed = (1..stats.drafted_tokens).contains(&stats.accepted_tokens);
        self.probe.note("draft tokens accepted and rejected", is_mixed);
    }
}

/// Hands the loop its commands, with arrival times on the simulation's clock.
fn deliver(inbox: &Inbox, engine: &mut StepLoop, now: Instant) {
    let mut commands = inbox.receive(false);
    for command in &mut commands {
        if let Command::Submit(call, _) = command {
            call.iter_mut().for_each(|request| request.at = now);
        }
    }
    assert!(engine.handle(commands).is_continue());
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
