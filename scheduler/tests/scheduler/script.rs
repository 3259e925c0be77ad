//! Drives a scheduler by hand and writes each plan as a line, such as `A 7?, B 0..15`.
//!
//! Sequences are letters. A row is its positions, then `?` if it samples. A `~` before the position
//! marks an input that is still on the device.

use slabserve_scheduler::{
    Config, End, Input, Outcome, Plan, Progress, Refusal, Row, Scheduler, SeqId, StateKind,
    Submission, TenantId,
};

pub struct Script {
    pub scheduler: Scheduler,
    /// All that was reported so far.
    pub progress: Vec<Progress>,
}

/// Limits that no test meets unless it lowers them.
pub fn roomy() -> Config {
    Config {
        blocks: 10_000,
        max_running: 16,
        step_tokens: 512,
        max_waiting: 1_000,
        max_sequence_tokens: 100_000,
        states: vec![StateKind::PagedKv, StateKind::WindowedKv { window: 24 }],
    }
}

pub fn seq(name: char) -> SeqId {
    SeqId(name.into())
}

impl Script {
    pub fn new(config: Config) -> Self {
        Self { scheduler: Scheduler::new(config).unwrap(), progress: Vec::new() }
    }

    pub fn submit(&mut self, name: char, prompt: usize, max_tokens: usize) {
        self.submit_as(0, name, prompt, max_tokens).unwrap();
    }

    pub fn submit_as(
        &mut self,
        tenant: u32,
        name: char,
        prompt: usize,
        max_tokens: usize,
    ) -> Result<(), Refusal> {
        let (tenant, prompt) = (TenantId(tenant), vec![0; prompt]);
        self.scheduler.submit(Submission { seq: seq(name), tenant, prompt, max_tokens })
    }

    pub fn plan(&mut self) -> Plan {
        self.scheduler.plan().expect("there is something to compute")
    }

    /// Each row that samples draws the position that the new token will have.
    pub fn commit(&mut self, plan: Plan) {
        let draws = plan.rows.iter().filter(|row| row.samples);
        let outcomes: Vec<_> = draws.map(|row| Outcome::Token(end_of(row) as u32)).collect();
        self.progress.extend(self.scheduler.commit(plan, &outcomes));
    }

    /// Runs at most `count` steps, each committed before the next is planned.
    pub fn steps(&mut self, count: usize) -> Vec<String> {
        let step = |_| {
            let plan = self.scheduler.plan()?;
            let line = line(&plan);
            self.commit(plan);
            Some(line)
        };
        (0..count).map_while(step).collect()
    }

    /// Runs until idle, and checks that nothing is left behind.
    pub fn finish(&mut self) -> Vec<String> {
        let lines = self.steps(100_000);
        let stats = self.scheduler.stats();
        assert_eq!((stats.running, stats.waiting, stats.active_blocks), (0, 0, 0));
        lines
    }

    pub fn reply(&self, name: char) -> (Vec<u32>, Option<End>) {
        let own = || self.progress.iter().filter(|progress| progress.seq == seq(name));
        (own().filter_map(|progress| progress.token).collect(), own().find_map(|last| last.end))
    }

    /// The sequences that have ended, in the order in which they did.
    pub fn ended(&self) -> String {
        let ends = self.progress.iter().filter(|progress| progress.end.is_some());
        ends.map(|progress| name_of(progress.seq)).collect()
    }
}

pub fn line(plan: &Plan) -> String {
    let rows = plan.rows.iter().map(|row| {
        let positions = match &row.input {
            Input::LastSampled => format!("~{}", row.start),
            Input::Tokens(tokens) if tokens.len() == 1 => row.start.to_string(),
            Input::Tokens(_) => format!("{}..{}", row.start, end_of(row)),
        };
        format!("{} {positions}{}", name_of(row.seq), if row.samples { "?" } else { "" })
    });
    rows.collect::<Vec<_>>().join(", ")
}

fn name_of(seq: SeqId) -> char {
    char::from_u32(seq.0 as u32).unwrap()
}

fn end_of(row: &Row) -> usize {
    row.start + row.input.token_count()
}
