//! Random histories, each a function of its seed. To replay one, set `SEED`.

mod checks;
mod drafts;
mod tiers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use rand::{RngExt, SeedableRng};
use slabserve_scheduler::{
    BLOCK_TOKENS, End, Outcome, Plan, Refusal, Scheduler, SchedulerConfig, SeqId, ServiceClass,
    TenantId, TokenId,
};

use crate::device::Device;
use crate::workload::{Reply, Rng, Workload, pick, random_config, sample};

const HISTORIES: u64 = 1_500;
const HISTORIES_WITH_TIERS: u64 = 1_000;

/// The cases that the histories must cover between them for the test to mean anything.
const CASES: [&str; 33] = [
    "ended: Failed",
    "ended: Length",
    "ended: Stop",
    "ended with no reply",
    "ended with another row in flight",
    "refused: empty",
    "refused: queue full",
    "refused: tenant's queue full",
    "refused: too long",
    "cancelled before its first row",
    "cancelled with a row in flight",
    "cancelled when already gone",
    "input still on the device",
    "more streams than budget",
    "cache hit",
    "cache hit within a block",
    "cache hit with a sink block",
    "block copied",
    "snapshot read",
    "snapshot missing",
    "evicted",
    "window moved",
    "resumed from the cache",
    "resumed after a preemption in flight",
    "draft accepted whole",
    "draft accepted in part",
    "draft rejected",
    "draft cut short",
    "draft moved a window",
    "ended within a draft",
    "cancelled with a draft in flight",
    "replayed in place",
    "replayed from a snapshot",
];

#[test]
fn every_request_gets_its_solo_reply_in_any_history() {
    simulate(HISTORIES, History::new, &CASES);
}

#[test]
fn every_request_gets_its_solo_reply_with_loads_and_stores_in_flight() {
    simulate(HISTORIES_WITH_TIERS, |seed| History::new(seed).with_tiers(), &tiers::CASES);
}

fn simulate(count: u64, history: fn(u64) -> History, cases: &[&str]) {
    if let Ok(seed) = std::env::var("SEED") {
        history(seed.parse().unwrap()).run();
        return;
    }
    let mut histories_with = BTreeMap::<&str, usize>::new();
    for seed in 0..count {
        let seen = std::panic::catch_unwind(|| history(seed).run());
        for case in seen.unwrap_or_else(|_| panic!("replay with SEED={seed}")) {
            *histories_with.entry(case).or_default() += 1;
        }
    }
    let is_common = |case| histories_with.get(case).is_some_and(|&count| count >= 10);
    assert!(cases.iter().all(is_common), "a case is too rare: {histories_with:#?}");
}

struct History {
    rng: Rng,
    config: SchedulerConfig,
    scheduler: Scheduler,
    device: Device,
    /// Plans that the device has run and the scheduler has not yet heard about.
    in_flight: VecDeque<(Plan, Vec<Outcome>)>,
    /// Accepted requests that have neither ended nor been cancelled.
    clients: BTreeMap<SeqId, Client>,
    workload: Workload,
    tiers: Option<Rc<tiers::FakeTiers>>,
    seen: BTreeSet<&'static str>,
}

#[derive(Default)]
struct Client {
    tenant: TenantId,
    class: ServiceClass,
    prompt_len: usize,
    expected: Reply,
    received: Reply,
    /// The positions from the start of the client's first row to the end of its latest.
    computed: Option<(usize, usize)>,
    cached_tokens: Option<usize>,
    /// Set if a plan that preempted a sequence left this one out while its token was in flight.
    dropped_in_flight: bool,
    /// What was proposed for the next plan.
    draft: Vec<TokenId>,
}

impl History {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::seed_from_u64(seed);
        let config = random_config(&mut rng);
        let scheduler = Scheduler::new(config.clone()).unwrap();
        Self {
            workload: Workload::new(&mut rng, scheduler.max_sequence_tokens()),
            rng,
            scheduler,
            device: Device::new(&config),
            config,
            in_flight: VecDeque::new(),
            clients: BTreeMap::new(),
            tiers: None,
            seen: BTreeSet::new(),
        }
    }

    fn run(mut self) -> BTreeSet<&'static str> {
        let overlap_chance = pick(&mut self.rng, &[0.0, 1.0, 0.7]);
        let draft_chance = pick(&mut self.rng, &[0.0, 0.3, 1.0, 1.0]);
        let busy_steps = self.rng.random_range(5..100);
        for step in 0.. {
            // Clients come and go for a while. After that, all who remain must finish.
            let is_busy = step < busy_steps;
            if !is_busy && self.clients.is_empty() && self.in_flight.is_empty() {
                break;
            }
            assert!(step < 10_000, "the history does not end");
            if is_busy {
                self.disturb();
            }
            self.advance_transfers();
            self.propose(draft_chance);
            let launched = self.launch();
            if is_busy {
                self.disturb();
            }
            let may_overlap = launched && self.drafts_in_flight().next().is_none();
            let depth = usize::from(may_overlap && self.rng.random_bool(overlap_chance));
            while self.in_flight.len() > depth {
                self.commit();
            }
        }
        self.seen
    }

    fn disturb(&mut self) {
        while self.rng.random_bool(0.2) {
            self.submit();
            self.check_accounts();
        }
        if self.rng.random_bool(if self.drafts_in_flight().count() > 0 { 0.15 } else { 0.04 }) {
            self.cancel();
            self.check_accounts();
        }
    }

    fn submit(&mut self) {
        let limit = self.scheduler.max_sequence_tokens();
        let (request, expected) = self.workload.next(&mut self.rng);
        let (seq, prompt_len) = (request.seq, request.prompt.len());
        let (tenant, share, class) = (request.tenant, request.share, request.class);
        let has_other_class = self.clients.values().any(|client| client.class != class);
        let own = self.clients.values().filter(|client| client.tenant == tenant).count();
        self.device.expect(&request);
        let before = self.scheduler.stats();
        // Cached blocks must never block admission. With several pools the summed counts say too
        // little, so only an idle scheduler is known to have room.
        let has_blocks = match self.config.pools.len() {
            0 => true,
            1 => prompt_len <= (before.free_blocks + before.cached_blocks) * BLOCK_TOKENS,
            _ => before.running == 0,
        };
        let fits = before.waiting == 0
            && before.running < self.max_num_seqs()
            && has_blocks
            && !(has_other_class && class == ServiceClass::Background)
            && own < share.max_running;

        let (case, is_justified) = match self.scheduler.submit(request) {
            Ok(()) => {
                assert!((1..=limit).contains(&prompt_len));
                let waiting = self.scheduler.stats().waiting;
                let has_rivals = own < self.clients.len() || has_other_class;
                assert!(waiting <= self.config.max_waiting.max(before.waiting) || has_rivals);
                self.clients.insert(
                    seq,
                    Client { tenant, class, prompt_len, expected, ..Client::default() },
                );
                return;
            }
            Err(Refusal::EmptyPrompt) => ("refused: empty", prompt_len == 0),
            Err(Refusal::PromptTooLong { .. }) => ("refused: too long", prompt_len > limit),
            Err(Refusal::TenantQueueFull { limit }) => {
                ("refused: tenant's queue full", own >= limit)
            }
            Err(Refusal::QueueFull { limit }) => {
                // Followers that woke in this call may have taken the room.
                let after = self.scheduler.stats();
                ("refused: queue full", (!fits || after != before) && after.waiting >= limit)
            }
        };
        assert!(is_justified, "{case}");
        self.seen.insert(case);
    }

    fn cancel(&mut self) {
        let count = self.workload.count();
        let seq = SeqId(self.rng.random_range(count.saturating_sub(8)..=count));
        self.scheduler.cancel(seq);
        let has_draft = self.drafts_in_flight().any(|row| row.seq == seq);
        self.note("cancelled with a draft in flight", has_draft);
        self.seen.extend(match self.clients.remove(&seq) {
            None => Some("cancelled when already gone"),
            Some(client) if client.computed.is_none() => Some("cancelled before its first row"),
            Some(_) => self.has_row_in_flight(seq).then_some("cancelled with a row in flight"),
        });
    }

    fn launch(&mut self) -> bool {
        let before = self.scheduler.stats();
        let plan = self.scheduler.plan();
        self.check_accounts();
        let Some(plan) = plan else {
            self.collect_loads();
            let waits = !self.in_flight.is_empty() || self.tiers.iter().any(|it| it.is_loading());
            assert!(self.clients.is_empty() || waits, "idle with work to do");
            return false;
        };
        if self.scheduler.stats().preemptions > before.preemptions {
            for row in self.in_flight.iter().flat_map(|(earlier, _)| &earlier.rows) {
                // `check_row` clears the mark of each sequence that has a row in this plan.
                self.clients.entry(row.seq).and_modify(|client| {
                    client.dropped_in_flight = row.samples;
                });
            }
        }
        self.check_plan(&plan, before);
        let outcomes = self.device.run(&plan, sample);
        self.in_flight.push_back((plan, outcomes));
        true
    }

    fn commit(&mut self) {
        let (plan, outcomes) = self.in_flight.pop_front().unwrap();
        let mut rest = &outcomes[..];
        for row in plan.rows.iter().filter(|row| row.samples) {
            let accepted =
                rest.iter().enumerate().take_while(|&(at, &it)| it.accepts_draft(row, at));
            let own = rest.split_off(..=accepted.count()).unwrap();
            if own.contains(&Outcome::Failed) {
                self.device.condemn(row.seq);
            }
            self.note_verification(row, own);
        }
        let mut row_order = VecDeque::from_iter(plan.rows.iter().map(|row| row.seq));
        for progress in self.scheduler.commit(plan, &outcomes) {
            while row_order.pop_front_if(|seq| *seq != progress.seq).is_some() {}
            assert!(!row_order.is_empty(), "progress is in row order");
            assert!(progress.token.is_some() || progress.end.is_some());
            let client = self.clients.get_mut(&progress.seq).expect("only live requests progress");
            assert_eq!(
                *client.cached_tokens.get_or_insert(progress.cached_tokens),
                progress.cached_tokens
            );
            assert!(progress.cached_tokens < client.prompt_len);
            if self.scheduler.stats().preemptions == 0 {
                assert_eq!(client.computed.unwrap().0, progress.cached_tokens);
            }
            client.received.tokens.extend(progress.token);
            client.received.end = progress.end;
            assert!(client.expected.tokens.starts_with(&client.received.tokens));
            let Some(end) = progress.end else { continue };

            assert_eq!(client.received, client.expected);
            self.seen.insert(match end {
                End::Length if progress.token.is_none() => "ended with no reply",
                End::Length => "ended: Length",
                End::Stop => "ended: Stop",
                End::Failed => "ended: Failed",
            });
            if self.has_row_in_flight(progress.seq) {
                assert!(end != End::Length || progress.token.is_none(), "a row past the limit");
                self.seen.insert("ended with another row in flight");
            }
            self.clients.remove(&progress.seq);
        }
        self.check_accounts();
    }

    fn has_row_in_flight(&self, seq: SeqId) -> bool {
        self.in_flight.iter().flat_map(|(plan, _)| &plan.rows).any(|row| row.seq == seq)
    }

    fn max_num_seqs(&self) -> usize {
        self.config.max_num_seqs.min(self.config.state_slots.unwrap_or(usize::MAX))
    }
}
