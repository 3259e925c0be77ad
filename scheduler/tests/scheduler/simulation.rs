//! Random histories, each a function of its seed. To replay one, set `SEED`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use slabserve_scheduler::{
    BLOCK_TOKENS, Config, End, Input, Outcome, Plan, Refusal, Row, Scheduler, SeqId, StateKind,
    Submission, TenantId,
};

use crate::device::{Device, Reply, solo_reply};

const HISTORIES: u64 = 3_000;

/// What the histories must have met between them for the test to mean anything.
const CASES: [&str; 15] = [
    "ended: Failed",
    "ended: Length",
    "ended: Stop",
    "ended with no reply",
    "ended with another row in flight",
    "refused: empty",
    "refused: queue full",
    "refused: too long",
    "cancelled before its first row",
    "cancelled with a row in flight",
    "cancelled when already gone",
    "input still on the device",
    "more streams than budget",
    "resumed",
    "resumed after a preemption in flight",
];

#[test]
fn every_request_gets_its_solo_reply_in_any_history() {
    if let Ok(seed) = std::env::var("SEED") {
        History::new(seed.parse().unwrap()).run();
        return;
    }
    let mut histories_with = BTreeMap::<&str, usize>::new();
    for seed in 0..HISTORIES {
        let seen = std::panic::catch_unwind(|| History::new(seed).run());
        for case in seen.unwrap_or_else(|_| panic!("replay with SEED={seed}")) {
            *histories_with.entry(case).or_default() += 1;
        }
    }
    let is_common = |case| histories_with.get(case).is_some_and(|&count| count >= 100);
    assert!(CASES.into_iter().all(is_common), "a case is too rare: {histories_with:#?}");
}

struct History {
    rng: Xoshiro256PlusPlus,
    config: Config,
    scheduler: Scheduler,
    device: Device,
    /// Plans that the device has run and the scheduler has not yet heard about.
    in_flight: VecDeque<(Plan, Vec<Outcome>)>,
    /// Accepted requests that have neither ended nor been cancelled.
    clients: BTreeMap<SeqId, Client>,
    submitted: u64,
    seen: BTreeSet<&'static str>,
}

struct Client {
    prompt_len: usize,
    expected: Reply,
    received: Reply,
    /// Where its latest row ended.
    computed: usize,
    /// A plan that preempted someone left it out, while its token was being drawn.
    dropped_in_flight: bool,
}

impl History {
    fn new(seed: u64) -> Self {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let config = Config {
            blocks: rng.random_range(1..=14),
            max_running: rng.random_range(1..=8),
            step_tokens: [1, 2, 3, 5, 8, 16, 33, 200][rng.random_range(0..8)],
            max_waiting: rng.random_range(0..=8),
            max_sequence_tokens: rng.random_range(8..=120),
            states: vec![StateKind::PagedKv],
        };
        Self {
            rng,
            scheduler: Scheduler::new(config.clone()).unwrap(),
            device: Device::new(config.blocks),
            config,
            in_flight: VecDeque::new(),
            clients: BTreeMap::new(),
            submitted: 0,
            seen: BTreeSet::new(),
        }
    }

    fn run(mut self) -> BTreeSet<&'static str> {
        let tenants = self.rng.random_range(1..=4);
        let overlap_chance = [0.0, 1.0, 0.7][self.rng.random_range(0..3)];
        let busy_steps = self.rng.random_range(5..60);
        for step in 0.. {
            // Clients come and go for a while. After that, all who remain must finish.
            let is_busy = step < busy_steps;
            if !is_busy && self.clients.is_empty() && self.in_flight.is_empty() {
                break;
            }
            assert!(step < 10_000, "the history does not end");
            if is_busy {
                self.disturb(tenants);
            }
            let launched = self.launch();
            if is_busy {
                self.disturb(tenants);
            }
            let depth = usize::from(launched && self.rng.random_bool(overlap_chance));
            while self.in_flight.len() > depth {
                self.commit();
            }
        }
        self.seen
    }

    fn disturb(&mut self, tenants: u32) {
        while self.rng.random_bool(0.2) {
            self.submit(tenants);
            self.check_accounts();
        }
        if self.rng.random_bool(0.04) {
            self.cancel();
            self.check_accounts();
        }
    }

    fn submit(&mut self, tenants: u32) {
        let limit = self.scheduler.max_sequence_tokens();
        let longest = if self.rng.random_bool(0.2) { limit + 2 } else { 20 };
        let prompt_len = self.rng.random_range(0..=longest);
        self.submitted += 1;
        let request = Submission {
            seq: SeqId(self.submitted),
            tenant: TenantId(self.rng.random_range(0..tenants)),
            prompt: (0..prompt_len).map(|_| self.rng.random_range(0..2)).collect(),
            max_tokens: self.rng.random_range(0..40),
        };
        let (seq, expected) = (request.seq, solo_reply(&request, limit));
        let before = self.scheduler.stats();
        let fits = before.waiting == 0
            && before.running < self.config.max_running
            && prompt_len <= before.free_blocks * BLOCK_TOKENS;

        let (case, is_justified) = match self.scheduler.submit(request) {
            Ok(()) => {
                assert!((1..=limit).contains(&prompt_len));
                assert!(fits || self.scheduler.stats().waiting <= self.config.max_waiting);
                let (received, computed, dropped_in_flight) = Default::default();
                let client = Client { prompt_len, expected, received, computed, dropped_in_flight };
                self.clients.insert(seq, client);
                return;
            }
            Err(Refusal::EmptyPrompt) => ("refused: empty", prompt_len == 0),
            Err(Refusal::PromptTooLong { .. }) => ("refused: too long", prompt_len > limit),
            Err(Refusal::QueueFull { limit }) => {
                ("refused: queue full", !fits && self.scheduler.stats().waiting >= limit)
            }
        };
        assert!(is_justified, "{case}");
        self.seen.insert(case);
    }

    fn cancel(&mut self) {
        let seq = SeqId(self.rng.random_range(self.submitted.saturating_sub(8)..=self.submitted));
        self.scheduler.cancel(seq);
        self.seen.extend(match self.clients.remove(&seq) {
            None => Some("cancelled when already gone"),
            Some(client) if client.computed == 0 => Some("cancelled before its first row"),
            Some(_) => self.has_row_in_flight(seq).then_some("cancelled with a row in flight"),
        });
    }

    fn launch(&mut self) -> bool {
        let preemptions = self.scheduler.stats().preemptions;
        let plan = self.scheduler.plan();
        self.check_accounts();
        let Some(plan) = plan else {
            assert!(self.clients.is_empty() || !self.in_flight.is_empty(), "idle with work to do");
            return false;
        };
        if self.scheduler.stats().preemptions > preemptions {
            for row in self.in_flight.iter().flat_map(|(earlier, _)| &earlier.rows) {
                // `check_row` clears the mark of each sequence that has a row in this plan.
                self.clients.entry(row.seq).and_modify(|client| {
                    client.dropped_in_flight = row.samples;
                });
            }
        }
        self.check_plan(&plan);
        let outcomes = self.device.run(&plan);
        self.in_flight.push_back((plan, outcomes));
        true
    }

    fn commit(&mut self) {
        let (plan, outcomes) = self.in_flight.pop_front().unwrap();
        let mut row_order = plan.rows.iter().map(|row| row.seq).collect::<Vec<_>>().into_iter();
        for progress in self.scheduler.commit(plan, &outcomes) {
            assert!(row_order.any(|seq| seq == progress.seq), "progress is in row order");
            assert!(progress.token.is_some() || progress.end.is_some());
            let client = self.clients.get_mut(&progress.seq).expect("only live requests progress");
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

    fn check_plan(&mut self, plan: &Plan) {
        let tokens: usize = plan.rows.iter().map(|row| row.input.token_count()).sum();
        assert!((1..=self.config.step_tokens).contains(&tokens));
        let stats = self.scheduler.stats();
        assert!(plan.rows.len() <= stats.running);

        let mut owned = vec![false; self.config.blocks];
        for block in plan.rows.iter().flat_map(|row| &row.blocks) {
            assert!(!std::mem::replace(&mut owned[block.0 as usize], true), "{block:?} is shared");
        }
        assert!(plan.rows.iter().map(|row| row.blocks.len()).sum::<usize>() <= stats.active_blocks);

        let streams = self.clients.values().filter(|client| !client.received.tokens.is_empty());
        if stats.waiting == 0 && streams.count() > self.config.step_tokens {
            self.seen.insert("more streams than budget");
        }
        plan.rows.iter().for_each(|row| self.check_row(row));
    }

    fn check_row(&mut self, row: &Row) {
        let client = self.clients.get_mut(&row.seq).expect("only live requests have rows");
        let end = row.start + row.input.token_count();
        assert!(row.start < end);
        assert_eq!(row.blocks.len(), end.div_ceil(BLOCK_TOKENS));
        if row.start != client.computed {
            assert_eq!(row.start, 0, "a row continues or starts again");
            self.seen.insert(match client.dropped_in_flight {
                true => "resumed after a preemption in flight",
                false => "resumed",
            });
        }
        if row.input == Input::LastSampled {
            self.seen.insert("input still on the device");
        }
        client.computed = end;
        client.dropped_in_flight = false;
    }

    fn check_accounts(&self) {
        let stats = self.scheduler.stats();
        assert_eq!(stats.running + stats.waiting, self.clients.len());
        assert!(stats.running <= self.config.max_running);
        let blocks = stats.active_blocks + stats.cached_blocks + stats.free_blocks;
        assert_eq!(blocks, self.config.blocks);

        // No block has leaked: the largest clients, if they are the running ones, explain them all.
        let mut sizes: Vec<_> = self.clients.values().map(Client::most_blocks).collect();
        sizes.sort_unstable();
        let explained = sizes[stats.waiting..].iter().sum();
        assert!((stats.running..=explained).contains(&stats.active_blocks));
    }
}

impl Client {
    /// Enough for its tokens, and for one that is being drawn.
    fn most_blocks(&self) -> usize {
        (self.prompt_len + self.received.tokens.len() + 1).div_ceil(BLOCK_TOKENS)
    }
}
