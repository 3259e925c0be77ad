//! Drives a scheduler by hand and writes each plan as a line, such as `A 7?, B 0..15`.
//!
//! Sequences are letters. A row is its positions, then `?` if it samples. A `~` before the position
//! marks an input that is still on the device, and `+2` after it a draft of two tokens.

use slabserve_scheduler::{
    CacheScope, End, Input, Outcome, Plan, PoolConfig, Progress, Refusal, Scheduler,
    SchedulerConfig, SeqId, Share, Submission, TenantId, TokenId,
};

use crate::device::{Device, end_of};

pub struct Script {
    pub scheduler: Scheduler,
    device: Device,
    /// All that was reported so far.
    pub progress: Vec<Progress>,
}

/// A config with no prefix cache, and limits that no test reaches unless it lowers them.
pub fn roomy() -> SchedulerConfig {
    with_blocks(10_000)
}

pub fn with_blocks(blocks: usize) -> SchedulerConfig {
    SchedulerConfig {
        pools: vec![PoolConfig { window: None, keeps_sink: false, blocks }],
        state_slots: None,
        prefix_cache: false,
        max_num_seqs: 16,
        max_batch_tokens: 512,
        max_overrun_tokens: 0,
        max_background_tokens: 32,
        max_waiting: 1_000,
        max_sequence_tokens: 100_000,
    }
}

/// A config for each kind of model, with the prefix cache on.
pub fn every_model() -> [SchedulerConfig; 4] {
    [plain(), windowed(), recurrent(), hybrid()]
}

pub fn plain() -> SchedulerConfig {
    SchedulerConfig { prefix_cache: true, ..roomy() }
}

pub fn windowed() -> SchedulerConfig {
    let pools =
        [None, Some(64)].map(|window| PoolConfig { window, keeps_sink: false, blocks: 10_000 });
    SchedulerConfig { pools: pools.to_vec(), ..plain() }
}

pub fn recurrent() -> SchedulerConfig {
    SchedulerConfig { pools: Vec::new(), ..hybrid() }
}

pub fn hybrid() -> SchedulerConfig {
    SchedulerConfig { state_slots: Some(64), ..plain() }
}

/// Texts on different topics have no token in common, with each other or with a reply.
pub fn text(topic: u32, tokens: usize) -> Vec<TokenId> {
    (topic << 16..).take(tokens).collect()
}

pub fn request(name: char, prompt: &[TokenId], max_tokens: usize) -> Submission {
    Submission {
        seq: seq(name),
        share: Share::default(),
        class: Default::default(),
        priority: 0,
        tenant: TenantId(0),
        scope: CacheScope::default(),
        prompt: prompt.to_vec(),
        max_tokens,
        branch_points: Vec::new(),
        computes_whole_prompt: false,
        pooling: None,
        media: Vec::new(),
        adapter: None,
    }
}

pub fn seq(name: char) -> SeqId {
    SeqId(name.into())
}

impl Script {
    pub fn new(config: SchedulerConfig) -> Self {
        let device = Device::new(&config);
        Self { scheduler: Scheduler::new(config).unwrap(), device, progress: Vec::new() }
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
        let request = request(name, &vec![0; prompt], max_tokens);
        self.try_send(Submission { tenant: TenantId(tenant), ..request })
    }

    pub fn send(&mut self, request: Submission) {
        self.try_send(request).unwrap();
    }

    pub fn try_send(&mut self, request: Submission) -> Result<(), Refusal> {
        self.device.expect(&request);
        self.scheduler.submit(request)
    }

    /// Runs a request to its end, and returns how many of its tokens came from the cache.
    pub fn ask(&mut self, name: char, prompt: &[TokenId], max_tokens: usize) -> usize {
        self.send(request(name, prompt, max_tokens));
        self.finish();
        self.cached_tokens(name)
    }

    pub fn plan(&mut self) -> Plan {
        self.launch().expect("there is something to compute")
    }

    fn launch(&mut self) -> Option<Plan> {
        let plan = self.scheduler.plan()?;
        self.device.run(&plan, |_, tokens| Outcome::Token(tokens.len() as u32));
        Some(plan)
    }

    /// Commits a plan in which each sampled token equals its own position.
    pub fn commit(&mut self, plan: Plan) {
        let mut outcomes = Vec::new();
        for row in plan.rows.iter().filter(|row| row.samples) {
            let draws =
                (end_of(row) - row.input.draft().len()..).map(|at| Outcome::Token(at as u32));
            let accepted =
                draws.clone().enumerate().take_while(|&(at, it)| it.accepts_draft(row, at));
            outcomes.extend(draws.take(accepted.count() + 1));
        }
        self.progress.extend(self.scheduler.commit(plan, &outcomes));
    }

    /// Runs at most `count` steps, each committed before the next is planned.
    pub fn steps(&mut self, count: usize) -> Vec<String> {
        let step = |_| {
            let plan = self.launch()?;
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
        assert_eq!(
            (stats.running, stats.waiting, stats.active_blocks, stats.active_slots),
            (0, 0, 0, 0)
        );
        lines
    }

    pub fn reply(&self, name: char) -> (Vec<u32>, Option<End>) {
        let own = || self.progress.iter().filter(|progress| progress.seq == seq(name));
        (own().filter_map(|progress| progress.token).collect(), own().find_map(|last| last.end))
    }

    pub fn cached_tokens(&self, name: char) -> usize {
        self.progress.iter().rfind(|progress| progress.seq == seq(name)).unwrap().cached_tokens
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
            Input::Drafted(tokens) => format!("{}+{}", row.start, tokens.len() - 1),
            Input::Tokens(_) => format!("{}..{}", row.start, end_of(row)),
        };
        format!("{} {positions}{}", name_of(row.seq), if row.samples { "?" } else { "" })
    });
    rows.collect::<Vec<_>>().join(", ")
}

fn name_of(seq: SeqId) -> char {
    char::from_u32(seq.0 as u32).unwrap()
}
