//! The state machine: sequences move between waiting and running, and running ones make
//! up each plan.

mod admission;
mod background;
mod drafts;
mod preemption;
mod sharing;
mod transfers;

use std::collections::{BTreeMap, HashMap, VecDeque};

use admission::Follower;
use background::BackgroundTurns;
pub use drafts::{Decoding, StepForecast};
pub use sharing::{DeviceClaim, SequenceCounts, TenantCounts};

use crate::budget::{self, Division};
use crate::cache::{CacheManager, CacheNamespace};
use crate::queue::{FairQueue, Queues};
use crate::sequence::{Arrival, Sequence};
use crate::snapshots::Snapshots;
use crate::vision::VisionScheduler;
use crate::{
    ConfigError, Load, Outcome, Plan, PoolMap, Progress, Refusal, SchedulerConfig, SchedulerStats,
    SeqId, Submission, TokenId, VisionConfig,
};

#[derive(Debug)]
pub struct Scheduler {
    config: SchedulerConfig,
    /// The arrival of every live sequence. Hash maps are never iterated, as their order
    /// varies by run.
    arrivals: HashMap<SeqId, Arrival>,
    running: BTreeMap<Arrival, Sequence>,
    /// The sequences that hold no memory. Each is either in `following` or in `waiting`.
    parked: HashMap<Arrival, Sequence>,
    following: BTreeMap<Arrival, Follower>,
    waiting: Queues,
    counts_elsewhere: TenantCounts,
    background: BackgroundTurns,
    division: Division,
    cache: CacheManager,
    vision: VisionScheduler,
    short_context: Option<usize>,
    /// The loads that the caller has yet to take.
    new_loads: Vec<Load>,
    loads_begun: u64,
    submissions: u64,
    planned_steps: u64,
    /// For each uncommitted plan, the namespace of each row. A row can fail after its
    /// sequence has gone, and what that left in the cache must still be found.
    uncommitted: VecDeque<Vec<CacheNamespace>>,
    /// The draft tokens proposed for the next plan.
    drafts: HashMap<SeqId, Vec<TokenId>>,
    /// Set while an uncommitted plan has drafts, so that its sequences' next positions are unknown.
    is_verifying: bool,
    /// Only the counters are kept here. [`Self::stats`] computes the gauges.
    totals: SchedulerStats,
}

impl Scheduler {
    pub fn new(mut config: SchedulerConfig) -> Result<Self, ConfigError> {
        config.validate()?;
        config.prefix_cache &= !config.is_stateless();
        Ok(Self {
            arrivals: HashMap::new(),
            running: BTreeMap::new(),
            parked: HashMap::new(),
            following: BTreeMap::new(),
            waiting: Queues::default(),
            counts_elsewhere: TenantCounts::new(),
            background: BackgroundTurns::default(),
            division: match config.is_stateless() {
                true => Division::WholeRows(Default::default()),
                false => Division::Chunks,
            },
            cache: CacheManager::new(&config),
            vision: VisionScheduler::new(VisionConfig::default()),
            short_context: None,
            new_loads: Vec::new(),
            loads_begun: 0,
            submissions: 0,
            planned_steps: 0,
            uncommitted: VecDeque::new(),
            drafts: HashMap::new(),
            is_verifying: false,
            totals: SchedulerStats::default(),
            config,
        })
    }

    pub fn with_vision(self, config: VisionConfig) -> Self {
        Self { vision: VisionScheduler::new(config), ..self }
    }

    /// Sets the length past which the model uses other RoPE frequencies at all positions. A
    /// sequence that grows past it is recomputed from its start.
    pub fn with_short_context(self, short_context: Option<usize>) -> Self {
        Self { short_context, ..self }
    }

    /// The most tokens in a prompt and its reply together.
    pub fn max_sequence_tokens(&self) -> usize {
        self.config.longest_sequence()
    }

    pub fn config(&self) -> &SchedulerConfig {
        &self.config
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

        // Room may have come free since the last plan, and waiting sequences go first.
        self.admit_waiting();
        let snapshots = self.snapshots_for(&submission);
        let arrival = Arrival(self.submissions);
        self.submissions += 1;
        assert!(self.arrivals.insert(seq, arrival).is_none(), "{seq:?} was submitted twice");
        let Submission { tenant, share, class, .. } = submission;
        let is_unopposed = !self.is_opposed(class);
        self.waiting.set_share(tenant, share);
        self.cache.set_weight(tenant, share.weight);
        self.enqueue(Sequence::new(submission, arrival, limit, self.short_context, snapshots));

        if !(is_unopposed && self.try_admit(arrival, 0)) {
            self.admit_waiting();
        }
        if !self.is_waiting(arrival) {
            return Ok(());
        }
        let checked = self.waiting.check_length(tenant, class, self.config.max_waiting);
        checked.inspect_err(|_| self.cancel(seq))
    }

    /// Keeps a sequence out of every plan until it is resumed, for a caller that cannot yet sample
    /// for it. The sequence keeps its memory. An unknown sequence is ignored.
    pub fn pause(&mut self, seq: SeqId) {
        self.sequence_mut(seq).into_iter().for_each(|sequence| sequence.is_paused = true);
    }

    pub fn resume(&mut self, seq: SeqId) {
        self.sequence_mut(seq).into_iter().for_each(|sequence| sequence.is_paused = false);
    }

    /// Forgets a sequence and leaves what it computed to the cache. Nothing more is reported for
    /// it, even if it has a row in flight. An unknown sequence is ignored.
    pub fn cancel(&mut self, seq: SeqId) {
        let Some(arrival) = self.arrivals.remove(&seq) else { return };
        if let Some(mut sequence) = self.running.remove(&arrival) {
            self.waiting[sequence.class].stop_running(&sequence);
            return sequence.stop_running(&mut self.cache);
        }
        let sequence = self.unpark(arrival);
        match self.following.remove(&arrival) {
            Some(_) => self.waiting[sequence.class].stop_running(&sequence),
            None => self.waiting[sequence.class].remove(&sequence),
        }
    }

    /// Plans the next step, or returns `None` if nothing can run before another commit, submission,
    /// encoding or load. The previous plan may still be uncommitted, unless it has drafts, but not the
    /// one before it.
    pub fn plan(&mut self) -> Option<Plan> {
        let step = self.planned_steps;
        assert!(self.uncommitted.len() < 2, "two plans are already uncommitted");
        assert!(!self.is_verifying, "a plan with drafts is uncommitted");
        self.grow_running();
        self.admit_waiting();

        let SchedulerConfig { max_batch_tokens, max_background_tokens, .. } = self.config;
        let background_budget = max_background_tokens.min(max_batch_tokens);
        let has_foreground = self.has_foreground_running();
        let budget = if has_foreground { max_batch_tokens } else { background_budget };
        let (division, running) = (&mut self.division, self.running.values_mut());
        let mut grants = if has_foreground {
            self.background.divide_foreground(division, budget, background_budget, step, running)
        } else {
            self.background.divide_alone(division, budget, step, running)
        };
        if self.config.max_overrun_tokens > 0 {
            budget::keep_spans_whole(&mut grants);
        }
        let mut rows = Vec::with_capacity(grants.len());
        grants.retain_mut(|(sequence, tokens)| {
            let Some(row) = sequence.next_row(&mut self.cache, *tokens, step) else {
                return false;
            };
            rows.push(row);
            true
        });
        let sequences = grants.iter_mut().map(|it| &mut *it.0);
        let drafted = drafts::lengthen(&mut rows, sequences, &self.drafts, &mut self.cache, budget);
        self.drafts.clear();
        self.is_verifying = drafted > 0;
        self.totals.drafted_tokens += drafted as u64;
        if rows.is_empty() {
            return None;
        }

        let (mut copies, mut namespaces) = (Vec::new(), Vec::with_capacity(rows.len()));
        for ((sequence, _), row) in grants.into_iter().zip(&rows) {
            copies.extend(sequence.copies());
            namespaces.push(sequence.namespace);
            sequence.settle(row, &mut self.cache);
        }
        self.uncommitted.push_back(namespaces);
        self.planned_steps += 1;
        Some(Plan { copies, rows })
    }

    /// Takes note that a sequence's row in the oldest uncommitted plan pooled values that are not
    /// finite. The cache is treated as after an [`Outcome::Failed`].
    pub fn fail_pooled_row(&mut self, plan: &Plan, seq: SeqId) {
        let index = plan.rows.iter().position(|row| row.seq == seq).expect("it has a row");
        self.distrust(self.uncommitted[0][index]);
    }

    /// Commits the oldest uncommitted plan. Each row that samples has one outcome, and one more for
    /// each draft token that it [accepts](Outcome::accepts_draft).
    pub fn commit(&mut self, plan: Plan, outcomes: &[Outcome]) -> Vec<Progress> {
        let namespaces = self.uncommitted.pop_front().expect("a plan is uncommitted");
        self.is_verifying &= !self.uncommitted.is_empty();
        let mut rest = outcomes;
        for (row, namespace) in plan.rows.iter().zip(namespaces).filter(|(row, _)| row.samples) {
            if drafts::take_outcomes(row, &mut rest).contains(&Outcome::Failed) {
                self.distrust(namespace);
            }
        }
        assert!(rest.is_empty(), "each outcome belongs to a row");

        let (mut report, mut rest) = (Vec::with_capacity(outcomes.len()), outcomes);
        for row in plan.rows {
            let (seq, reported) = (row.seq, report.len());
            let outcomes = drafts::take_outcomes(&row, &mut rest);
            // The sequence may have ended or been cancelled since this row was planned.
            let Some(arrival) = self.arrivals.get(&seq) else { continue };
            let sequence = self.running.get_mut(arrival).or_else(|| self.parked.get_mut(arrival));
            let sequence = sequence.expect("a live sequence is running or parked");
            sequence.record(&mut self.cache, row, outcomes, &mut report);
            self.totals.accepted_tokens += outcomes.len().saturating_sub(1) as u64;
            for _ in report[reported..].iter().filter(|progress| progress.token.is_some()) {
                let shares =
                    self.cache.part_taken_by(sequence.len()) * self.config.max_num_seqs() as f64;
                self.waiting[sequence.class]
                    .charge_generated_token(sequence.tenant(), shares.max(1.0));
            }
            if report[reported..].last().is_some_and(|progress| progress.end.is_some()) {
                self.cancel(seq);
            } else if sequence.is_too_long_for_variant() {
                let arrival = sequence.arrival;
                self.restart_as_long(arrival);
            } else if outcomes == [Outcome::Discarded] && sequence.has_computed_all() {
                // Its newest token has to be computed again for its logits.
                let arrival = sequence.arrival;
                self.preempt(arrival);
            }
        }
        report
    }

    pub fn stats(&self) -> SchedulerStats {
        let running = self.running.len() + self.following.len();
        let waiting = self.waiting.0.iter().map(FairQueue::len).sum();
        let mut stats = SchedulerStats { running, waiting, ..self.totals };
        stats.encoded_tokens = self.vision.encoded_tokens;
        self.cache.count(&mut stats);
        stats
    }

    pub fn map(&self, most_cells: usize) -> PoolMap {
        self.cache.map(most_cells)
    }

    fn snapshots_for(&self, submission: &Submission) -> Snapshots {
        // With only one slot, the very next row would overwrite the snapshot.
        if !self.cache.uses_snapshots() || self.config.state_slots == Some(1) {
            return Snapshots::default();
        }
        Snapshots::new(submission.prompt.len(), &submission.branch_points)
    }

    /// Stops all reuse of what a namespace has computed. A NaN shows only in the logits:
    /// it may come from anything that the failed row read, and may have spread to
    /// sequences that shared that.
    fn distrust(&mut self, namespace: CacheNamespace) {
        for sequence in self.running.values_mut().filter(|sequence| sequence.namespace == namespace)
        {
            sequence.stop_publishing(&mut self.cache);
        }
        self.cache.forget(namespace);
    }

    fn sequence_mut(&mut self, seq: SeqId) -> Option<&mut Sequence> {
        let arrival = self.arrivals.get(&seq)?;
        self.running.get_mut(arrival).or_else(|| self.parked.get_mut(arrival))
    }

    fn enqueue(&mut self, sequence: Sequence) {
        self.waiting[sequence.class].push(&sequence);
        self.parked.insert(sequence.arrival, sequence);
    }

    fn unpark(&mut self, arrival: Arrival) -> Sequence {
        self.parked.remove(&arrival).expect("the sequence is parked")
    }
}
