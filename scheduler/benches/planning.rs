//! The scheduler's cost for each step of a full, backlogged server whose cache is full too.
//!
//! Run with `cargo bench -p slabserve-scheduler`.

use std::time::{Duration, Instant};

use slabserve_scheduler::{
    CacheScope, Outcome, PoolConfig, Scheduler, SchedulerConfig, SeqId, Share, Submission, TenantId,
};

const RUNNING: usize = 256;
const STEPS: usize = 2_000;
const SYSTEM_PROMPT_TOKENS: usize = 100;
/// Every sampled token is zero, so two of these draft tokens are accepted.
const DRAFT: [u32; 4] = [0, 0, 1, 1];

fn main() {
    let cases = [
        // waiting, tenants, blocks
        (10_000, 1, 20_000),
        (10_000, 1, 200_000),
        (10_000, 1_000, 20_000),
        (100_000, 1_000, 20_000),
    ];
    let models = [("plain", None), ("hybrid", Some(2 * RUNNING))];
    for ((model, state_slots), drafted) in
        models.into_iter().flat_map(|it| [(it, 0), (it, DRAFT.len())])
    {
        for (waiting, tenants, blocks) in cases {
            let config = SchedulerConfig {
                pools: vec![PoolConfig { window: None, keeps_sink: false, blocks }],
                state_slots,
                prefix_cache: true,
                max_num_seqs: RUNNING,
                max_batch_tokens: 2_048,
                max_overrun_tokens: 0,
                max_background_tokens: 32,
                max_waiting: waiting,
                max_sequence_tokens: 4_096,
            };
            let (plan, commit) = measure(Server::new(config, tenants, drafted));
            println!(
                "{model}, {RUNNING} running with drafts of {drafted}, {waiting} waiting, {tenants} tenants, \
                 {blocks} blocks: plan {plan:.0?}, commit {commit:.0?}"
            );
        }
    }
}

/// The median times of `plan`, with the proposing of drafts, and of `commit`, once the
/// cache has filled.
fn measure(mut server: Server) -> (Duration, Duration) {
    while server.scheduler.stats().free_blocks > RUNNING {
        server.step();
    }
    let (planning, committing) = (0..STEPS).map(|_| server.step()).unzip();
    (median(planning), median(committing))
}

struct Server {
    scheduler: Scheduler,
    tenants: usize,
    drafted: usize,
    clients: usize,
    submitted: usize,
}

impl Server {
    fn new(config: SchedulerConfig, tenants: usize, drafted: usize) -> Self {
        let clients = config.max_waiting;
        let scheduler = Scheduler::new(config).expect("the config is valid");
        Self { scheduler, tenants, drafted, clients, submitted: 0 }
    }

    fn step(&mut self) -> (Duration, Duration) {
        let start = Instant::now();
        if self.drafted > 0 {
            for decoding in self.scheduler.forecast().decoding {
                self.scheduler.propose(decoding.seq, DRAFT[..self.drafted].to_vec());
            }
        }
        let plan = self.scheduler.plan();
        let planning = start.elapsed();

        // Submit before the commit: after it, `submit` would do the admission that is to be timed.
        while self.scheduler.stats().waiting < self.clients {
            self.submit();
        }
        let Some(plan) = plan else { return (planning, Duration::ZERO) };
        let sampling = plan.rows.iter().filter(|row| row.samples);
        let draws = sampling.map(|row| 1 + row.input.draft().len().min(2)).sum();
        let outcomes = vec![Outcome::Token(0); draws];
        let start = Instant::now();
        self.scheduler.commit(plan, &outcomes);
        (planning, start.elapsed())
    }

    /// All prompts begin alike, and then each is unique.
    fn submit(&mut self) {
        let index = self.submitted;
        self.submitted += 1;
        let mut prompt = vec![0; SYSTEM_PROMPT_TOKENS];
        prompt.resize(128 + index * 37 % 768, index as u32);
        let submission = Submission {
            share: Share::default(),
            class: Default::default(),
            priority: 0,
            seq: SeqId(index as u64),
            tenant: TenantId((index % self.tenants) as u32),
            scope: CacheScope::default(),
            prompt,
            max_tokens: 64 + index * 11 % 128,
            branch_points: vec![SYSTEM_PROMPT_TOKENS],
            computes_whole_prompt: false,
            pooling: None,
            media: Vec::new(),
            adapter: None,
        };
        self.scheduler.submit(submission).expect("the queue has room");
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}
