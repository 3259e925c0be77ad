//! The one loop. A lone request is a batch of one.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use slabserve_kernels::Draw;
use slabserve_scheduler::{CacheScope, Plan, Refusal, Row, Scheduler, SeqId, Submission};

use super::drafting::Drafter;
use super::encoder::Encoder;
use super::handle::{Arrival, Command, Link};
use super::queue_clock::QueueClock;
use super::runner::{InFlight, Runner, token_count};
use super::sequence::Sequence;
use super::verdict::Verdict;
use crate::request::{Failure, Limits};
use crate::telemetry;

/// Bounds the logits that scoring a prompt holds.
const SCORED_AT_ONCE: usize = 64;

const MAP_INTERVAL: Duration = Duration::from_millis(250);

pub struct StepLoop {
    scheduler: Scheduler,
    sequences: HashMap<SeqId, Sequence>,
    in_flight: Option<InFlight>,
    runner: Runner,
    drafter: Drafter,
    queue_clock: QueueClock,
    mapped_at: Instant,
}

impl StepLoop {
    /// Returns when told to stop. An error leaves the pool in an unknown state, so it is fatal.
    pub fn run(mut self, link: &Link) -> Result<()> {
        loop {
            let idle = self.sequences.is_empty() && self.in_flight.is_none();
            // The map that is left before a sleep must be exact: nothing renews it until the next request.
            if idle || self.mapped_at.elapsed() > MAP_INTERVAL {
                telemetry::record_map(&self.scheduler);
                self.mapped_at = Instant::now();
            }
            for command in link.commands(idle) {
                match command {
                    Command::Submit(arrival, verdict) => _ = verdict.send(self.submit(*arrival)),
                    Command::Cancel(seq) => _ = self.cancel(seq),
                    Command::Stop => return Ok(()),
                }
            }
            self.turn_away_overdue();
            self.step()?;
        }
    }

    /// Where steps overlap, the device runs step n+1 while step n is read and sent. The draws of
    /// n+1 are launched only then, so that they can depend on every earlier token.
    /// A step with drafts overlaps neither neighbour, since they start from the newest tokens.
    fn step(&mut self) -> Result<()> {
        self.encode()?;
        let has_drafts = self.draft()?;
        let plan = self.scheduler.plan().inspect(|plan| self.record(plan));
        telemetry::record_pool(&self.scheduler.stats());
        let launched =
            plan.map(|plan| self.runner.launch(plan, self.in_flight.as_ref())).transpose()?;
        self.finish_in_flight()?;

        let draw =
            |row: &Row| self.sequences.get(&row.seq).map_or_else(Draw::default, Sequence::draw);
        self.in_flight = launched.map(|launched| self.runner.sample(launched, draw)).transpose()?;
        if has_drafts || !self.runner.overlaps() {
            self.finish_in_flight()?;
        }
        Ok(())
    }

    fn encode(&mut self) -> Result<()> {
        let Some(encoder) = &mut self.runner.encoder else { return Ok(()) };
        let turn = self.scheduler.plan_encoding();
        encoder.run(turn, |seq, span| self.sequences[&seq].pictures[span].picture.clone())
    }

    /// Says whether the next plan was offered drafts.
    fn draft(&mut self) -> Result<bool> {
        let is_due = self.drafter.is_due(&self.scheduler, &self.sequences);
        if is_due {
            self.finish_in_flight()?;
            self.drafter.propose(&mut self.scheduler, &mut self.sequences)?;
        }
        Ok(is_due)
    }

    fn finish_in_flight(&mut self) -> Result<()> {
        let Some(step) = self.in_flight.take() else { return Ok(()) };
        self.score_prompts(&step)?;
        let Verdict { plan, outcomes, mut draws } =
            Verdict::of(step, &self.runner, &mut self.sequences)?;
        let progress = self.scheduler.commit(plan, &outcomes);
        // Before any client hears of its end, so that it never sees its own blocks still counted.
        telemetry::record_pool(&self.scheduler.stats());
        for progress in progress {
            let sequence = self.sequences.get_mut(&progress.seq).expect("a live sequence");
            sequence.send_start(progress.cached_tokens);
            if let Some(drawn) =
                progress.token.and_then(|_| draws.get_mut(&progress.seq)?.pop_front())
            {
                sequence.send_token(drawn);
            }
            if let Some(end) = progress.end {
                self.sequences.remove(&progress.seq).expect("a live sequence").send_end(end);
            }
        }
        Ok(())
    }

    fn score_prompts(&mut self, step: &InFlight) -> Result<()> {
        let mut first_token = 0;
        for row in &step.plan.rows {
            if let Some(sequence) = self.sequences.get_mut(&row.seq) {
                for draws in sequence.unscored(row).chunks(SCORED_AT_ONCE) {
                    sequence.add_scores(self.runner.score(step, first_token, draws)?);
                }
            }
            first_token += row.input.token_count();
        }
        Ok(())
    }

    fn submit(&mut self, Arrival { seq, request, events, at }: Arrival) -> Result<(), Failure> {
        if request.adapter.is_some_and(|adapter| adapter.0 >= self.runner.model().adapters) {
            return Err(Failure::invalid("model", "there is no such adapter"));
        }
        let submission = Submission {
            seq,
            tenant: request.tenant,
            share: request.share,
            priority: request.priority,
            prompt: request.prompt.clone(),
            max_tokens: request.max_tokens,
            scope: CacheScope(request.cache_scope),
            branch_points: request.branch_points.clone(),
            adapter: request.adapter,
            computes_whole_prompt: request.scores_prompt,
            media: (self.runner.encoder.iter())
                .flat_map(|encoder| request.pictures.iter().map(|it| encoder.span(it)))
                .collect(),
        };
        self.scheduler.submit(submission).map_err(|refusal| match refusal {
            Refusal::QueueFull { limit } => Failure::QueueFull { limit },
            Refusal::TenantQueueFull { limit } => Failure::TenantQueueFull { limit },
            other => Failure::invalid("prompt", other.to_string()),
        })?;
        self.queue_clock.push(seq, at);
        self.sequences.insert(seq, Sequence::new(request, events, at));
        Ok(())
    }

    fn cancel(&mut self, seq: SeqId) -> Option<Sequence> {
        self.scheduler.cancel(seq);
        self.sequences.remove(&seq)
    }

    fn turn_away_overdue(&mut self) {
        while let Some(seq) = self
            .queue_clock
            .pop_overdue(|seq| self.sequences.get(&seq).is_some_and(Sequence::is_queued))
        {
            let patience = self.queue_clock.patience;
            let problem =
                format!("the request waited over {patience:?} for its turn (--queue-seconds)");
            self.cancel(seq).expect("a live sequence").send_failure(Failure::Unavailable(problem));
        }
    }

    fn record(&mut self, plan: &Plan) {
        telemetry::record_step(token_count(plan));
        for row in &plan.rows {
            self.sequences.get_mut(&row.seq).expect("a live sequence").note_scheduled();
        }
    }

    pub fn new(
        scheduler: Scheduler,
        runner: Runner,
        drafter: Drafter,
        queue_clock: QueueClock,
    ) -> Self {
        telemetry::record_pool(&scheduler.stats());
        let (sequences, mapped_at) = (HashMap::new(), Instant::now());
        Self { scheduler, sequences, in_flight: None, runner, drafter, queue_clock, mapped_at }
    }

    pub fn limits(&self) -> Limits {
        Limits {
            vocab_size: self.runner.model().vocabulary_size(),
            max_sequence_tokens: self.scheduler.max_sequence_tokens(),
            parallel: self.scheduler.seats(),
            geometry: self.runner.encoder.as_ref().map(Encoder::geometry),
        }
    }
}
