//! The state machine: sequences move between waiting and running, and plans are cut from the latter.

use std::collections::{BTreeMap, HashMap};

use crate::blocks::BlockPool;
use crate::queue::FairQueue;
use crate::sequence::{Arrival, Sequence};
use crate::{
    BLOCK_TOKENS, Config, ConfigError, Outcome, Plan, Progress, Refusal, SeqId, Submission, budget,
};

#[derive(Debug)]
pub struct Scheduler {
    config: Config,
    /// Every live sequence. Never iterated, since its order differs from run to run.
    sequences: HashMap<SeqId, Sequence>,
    running: BTreeMap<Arrival, SeqId>,
    waiting: FairQueue,
    pool: BlockPool,
    arrivals: u64,
    planned_steps: u64,
    committed_steps: u64,
    preemptions: u64,
}

/// A snapshot for the metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub running: usize,
    /// Preempted sequences included.
    pub waiting: usize,
    pub active_blocks: usize,
    pub cached_blocks: usize,
    pub free_blocks: usize,
    pub active_slots: usize,
    pub cached_slots: usize,
    pub free_slots: usize,
    /// Since the start.
    pub preemptions: u64,
    pub cache_hit_tokens: u64,
    pub uncheckpointed_tokens: u64,
}

impl Scheduler {
    pub fn new(config: Config) -> Result<Self, ConfigError> {
        config.validate()?;
        Ok(Self {
            sequences: HashMap::new(),
            running: BTreeMap::new(),
            waiting: FairQueue::default(),
            pool: BlockPool::new(config.blocks),
            arrivals: 0,
            planned_steps: 0,
            committed_steps: 0,
            preemptions: 0,
            config,
        })
    }

    /// The most tokens in a prompt and its reply together.
    pub fn max_sequence_tokens(&self) -> usize {
        self.config.max_sequence_tokens.min(self.config.blocks * BLOCK_TOKENS)
    }

    /// Starts a sequence at once if nobody waits and there is room, and queues it otherwise.
    pub fn submit(&mut self, submission: Submission) -> Result<(), Refusal> {
        let (seq, tokens) = (submission.seq, submission.prompt.len());
        let limit = self.max_sequence_tokens();
        if tokens == 0 {
            return Err(Refusal::EmptyPrompt);
        }
        if tokens > limit {
            return Err(Refusal::PromptTooLong { tokens, limit });
        }

        // Room may have come free since the last plan, and those who wait have the first claim.
        self.admit_waiting();
        let sequence = Sequence::new(submission, Arrival(self.arrivals), limit);
        let starts_now = self.waiting.len() == 0 && self.has_room(sequence.missing_blocks());
        if !starts_now && self.waiting.len() >= self.config.max_waiting {
            return Err(Refusal::QueueFull { limit: self.config.max_waiting });
        }

        self.arrivals += 1;
        self.waiting.push(&sequence);
        let namesake = self.sequences.insert(seq, sequence);
        assert!(namesake.is_none(), "{seq:?} was submitted twice");
        if starts_now {
            self.admit(seq);
        }
        Ok(())
    }

    /// Forgets a sequence and frees what it held. Nothing more is reported for it, even if it has
    /// a row in flight. An unknown sequence is ignored.
    pub fn cancel(&mut self, seq: SeqId) {
        let Some(mut sequence) = self.sequences.remove(&seq) else { return };
        match self.running.remove(&sequence.arrival) {
            Some(_) => sequence.release_blocks(&mut self.pool),
            None => self.waiting.remove(&sequence),
        }
    }

    /// The next step, or `None` if there is nothing to compute before another commit or submission.
    /// The previous plan may still be uncommitted, but not the one before it.
    pub fn plan(&mut self) -> Option<Plan> {
        let step = self.planned_steps;
        assert!(step - self.committed_steps < 2, "two plans are already uncommitted");
        self.grow_running();
        self.admit_waiting();

        let running = self.running.values().map(|seq| &self.sequences[seq]);
        let grants = budget::divide(self.config.step_tokens, step, running);
        if grants.is_empty() {
            return None;
        }
        self.planned_steps += 1;
        let rows = grants
            .into_iter()
            .map(|(seq, tokens)| live(&mut self.sequences, seq).next_row(tokens, step));
        Some(Plan { rows: rows.collect() })
    }

    /// Takes in the oldest uncommitted plan, with one outcome for each row that samples.
    pub fn commit(&mut self, plan: Plan, outcomes: &[Outcome]) -> Vec<Progress> {
        assert!(self.committed_steps < self.planned_steps, "no plan is uncommitted");
        let draws = plan.rows.iter().filter(|row| row.samples).count();
        assert_eq!(outcomes.len(), draws, "each row that samples has one outcome");
        self.committed_steps += 1;

        let mut outcomes = outcomes.iter().copied();
        let mut report = Vec::with_capacity(draws);
        for row in &plan.rows {
            let outcome = if row.samples { outcomes.next() } else { None };
            // The sequence may have ended or been cancelled since this row was planned.
            let Some(sequence) = self.sequences.get_mut(&row.seq) else { continue };
            let Some(progress) = sequence.record(row, outcome) else { continue };
            if progress.token.is_some() {
                self.waiting.charge_generated_token(sequence.tenant);
            }
            if progress.end.is_some() {
                self.cancel(row.seq);
            }
            report.push(progress);
        }
        report
    }

    pub fn stats(&self) -> Stats {
        Stats {
            running: self.running.len(),
            waiting: self.waiting.len(),
            active_blocks: self.pool.active(),
            cached_blocks: 0,
            free_blocks: self.pool.free(),
            active_slots: 0,
            cached_slots: 0,
            free_slots: 0,
            preemptions: self.preemptions,
            cache_hit_tokens: 0,
            uncheckpointed_tokens: 0,
        }
    }

    /// Gives each running sequence, oldest first, a place for its newest token.
    fn grow_running(&mut self) {
        let outgrown: Vec<_> = (self.running.iter())
            .filter(|(_, seq)| self.sequences[seq].missing_blocks() > 0)
            .map(|(&arrival, &seq)| (arrival, seq))
            .collect();
        for (arrival, seq) in outgrown {
            // It may be preempted itself, for its own sake or for an older sequence's.
            while self.running.contains_key(&arrival) {
                let sequence = live(&mut self.sequences, seq);
                if sequence.missing_blocks() <= self.pool.free() {
                    sequence.take_missing_blocks(&mut self.pool);
                    break;
                }
                self.preempt_one();
            }
        }
    }

    /// Sends the newest sequence of the most-served tenant back to wait, sparing the oldest of all.
    fn preempt_one(&mut self) {
        let victim = (self.running.values().skip(1))
            .map(|seq| &self.sequences[seq])
            .max_by_key(|sequence| (self.waiting.served(sequence.tenant), sequence.arrival))
            .expect("a sequence that runs alone fits the pool")
            .id;
        let sequence = live(&mut self.sequences, victim);
        sequence.release_blocks(&mut self.pool);
        self.running.remove(&sequence.arrival);
        self.waiting.push(sequence);
        self.preemptions += 1;
    }

    /// Stops at the first sequence that does not fit: if smaller ones could pass, it might starve.
    fn admit_waiting(&mut self) {
        while let Some(seq) = self.waiting.front() {
            // Without a spare block for each running sequence, the next of them to grow would
            // preempt the newcomer, and its prefill would be computed for nothing.
            if !self.has_room(self.sequences[&seq].missing_blocks() + self.running.len()) {
                break;
            }
            self.admit(seq);
        }
    }

    fn has_room(&self, blocks: usize) -> bool {
        self.running.len() < self.config.max_running && blocks <= self.pool.free()
    }

    /// Takes blocks for the whole prompt, so that two half-computed prompts never block each other.
    fn admit(&mut self, seq: SeqId) {
        let sequence = live(&mut self.sequences, seq);
        self.waiting.remove(sequence);
        self.running.insert(sequence.arrival, seq);
        sequence.take_missing_blocks(&mut self.pool);
        let prompt_tokens = sequence.mark_admitted(self.planned_steps);
        self.waiting.charge_prompt(sequence.tenant, prompt_tokens);
    }
}

fn live(sequences: &mut HashMap<SeqId, Sequence>, seq: SeqId) -> &mut Sequence {
    sequences.get_mut(&seq).expect("running and waiting sequences are live")
}
