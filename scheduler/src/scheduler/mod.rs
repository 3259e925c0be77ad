//! The state machine: sequences move between waiting and running, and running ones make
//! up each plan.

mod admission;
mod background;
mod drafts;
mod preemption;
mod sharing;
mod steps;
mod transfers;

use std::collections::{BTreeMap, HashMap};

use admission::Follower;
use background::BackgroundTurns;
pub use drafts::{Decoding, StepForecast};
pub use sharing::{DeviceClaim, SequenceCounts, TenantCounts};
use steps::Plans;
use transfers::Loads;

use crate::budget::Division;
use crate::cache::CacheManager;
use crate::queue::{FairQueue, Queues};
use crate::sequence::{Arrival, Sequence};
use crate::snapshots::Snapshots;
use crate::vision::VisionScheduler;
use crate::{
    ConfigError, PoolMap, Refusal, SchedulerConfig, SchedulerStats, SeqId, Submission, VisionConfig,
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
    loads: Loads,
    submissions: u64,
    plans: Plans,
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
            loads: Loads::default(),
            submissions: 0,
            plans: Plans::default(),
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
