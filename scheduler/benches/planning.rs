//! The scheduler's cost for each step of a full, backlogged server.
//!
//! Run with `cargo bench -p slabserve-scheduler`.

use std::time::{Duration, Instant};

use slabserve_scheduler::{Config, Outcome, Scheduler, SeqId, StateKind, Submission, TenantId};

const RUNNING: usize = 256;
const STEPS: usize = 2_000;

fn main() {
    for (waiting, tenants) in [(10_000, 1), (10_000, 1_000), (100_000, 1_000)] {
        let mut scheduler = backlogged(waiting, tenants);
        let (mut planning, mut committing) = (Vec::new(), Vec::new());
        for _ in 0..STEPS {
            let start = Instant::now();
            let plan = scheduler.plan().expect("the backlog outlasts the benchmark");
            planning.push(start.elapsed());

            let draws = plan.rows.iter().filter(|row| row.samples).count();
            let outcomes = vec![Outcome::Token(0); draws];
            let start = Instant::now();
            scheduler.commit(plan, &outcomes);
            committing.push(start.elapsed());
        }
        let (plan, commit) = (median(planning), median(committing));
        println!(
            "{RUNNING} running, {waiting} waiting, {tenants} tenants: \
             plan {plan:.0?}, commit {commit:.0?}"
        );
    }
}

fn backlogged(waiting: usize, tenants: usize) -> Scheduler {
    let config = Config {
        blocks: 100_000,
        max_running: RUNNING,
        step_tokens: 2_048,
        max_waiting: waiting,
        max_sequence_tokens: 4_096,
        states: vec![StateKind::PagedKv],
    };
    let mut scheduler = Scheduler::new(config).expect("the config is valid");
    for index in 0..RUNNING + waiting {
        let submission = Submission {
            seq: SeqId(index as u64),
            tenant: TenantId((index % tenants) as u32),
            prompt: vec![0; 128 + index * 37 % 768],
            max_tokens: 64 + index * 11 % 128,
        };
        scheduler.submit(submission).expect("the queue has room");
    }
    scheduler
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}
