//! The live requests: admits them to the scheduler, and turns each step's output into their events.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use slabserve_core::{CacheScope, Executor, MediaSpan, Plan, Row, SamplingInput, SeqId};
use slabserve_scheduler::{Refusal, Scheduler, ServiceClass, Submission};

use crate::handle::NewRequest;
use crate::pipeline::{StepHandler, StepLogits, StepOutput};
use crate::queue_deadlines::QueueDeadlines;
use crate::request::{Failure, ImageInput, Request};
use crate::request_state::RequestState;
use crate::speculation::{self, Verified};
use crate::validation::validate;
use crate::workers::SamplingWorkers;
use crate::{Stat, StatLogger};

/// Bounds the logits that prompt logprobs hold at once.
const PROMPT_LOGPROBS_CHUNK: usize = 64;

/// While every request waits for a worker, the loop looks for new commands this often.
const WORKER_POLL_INTERVAL: Duration = Duration::from_millis(1);

const POOL_MAP_INTERVAL: Duration = Duration::from_millis(250);
const POOL_MAP_CELLS: usize = 2048;

pub struct Requests {
    pub scheduler: Scheduler,
    pub states: HashMap<SeqId, RequestState>,
    pub workers: SamplingWorkers,
    /// The tokens of the steps that were read since the tiers last took this count.
    pub computed_tokens: usize,
    deadlines: QueueDeadlines,
    log: StatLogger,
    map_logged_at: Instant,
}

impl Requests {
    pub fn new(
        scheduler: Scheduler,
        workers: SamplingWorkers,
        queue_timeout: Duration,
        log: StatLogger,
    ) -> Self {
        let (deadlines, now) = (QueueDeadlines::new(queue_timeout), Instant::now());
        let mut requests = Self {
            scheduler,
            states: HashMap::new(),
            workers,
            computed_tokens: 0,
            deadlines,
            log,
            map_logged_at: now,
        };
        requests.log_scheduler();
        requests.log_pool_map(now, true);
        requests
    }

    /// Admits all of one call's requests, or none.
    pub fn add_all(
        &mut self,
        call: Vec<NewRequest>,
        executor: &dyn Executor,
    ) -> Result<(), Failure> {
        let seqs: Vec<_> = call.iter().map(|new| new.seq).collect();
        let has_choices = call.iter().any(|new| new.request.choice > 0);
        let is_alone = self.states.is_empty()
            && !call.iter().any(|new| self.scheduler.has_sequences_elsewhere(new.request.tenant));
        call.into_iter().try_for_each(|new| self.add(new, executor)).map_err(|failure| {
            seqs.iter().for_each(|&seq| _ = self.cancel(seq));
            match is_alone && seqs.len() > 1 && failure.is_full_queue() {
                true => Failure::too_many_replies(seqs.len(), has_choices, &failure),
                false => failure,
            }
        })
    }

    pub fn queue_timeout(&self) -> Duration {
        self.deadlines.timeout
    }

    fn add(&mut self, mut new: NewRequest, executor: &dyn Executor) -> Result<(), Failure> {
        let seq = new.seq;
        validate(&mut new.request, executor.info())?;
        self.scheduler.submit(submission(seq, &new.request, executor)).map_err(failure)?;
        // Background work is meant to wait.
        if new.request.class == ServiceClass::Foreground {
            self.deadlines.push(seq, new.at);
        }
        let state = RequestState::new(new, &mut self.workers);
        if state.is_paused() {
            self.scheduler.pause(seq);
        }
        self.states.insert(seq, state);
        Ok(())
    }

    pub fn cancel(&mut self, seq: SeqId) -> Option<RequestState> {
        self.scheduler.cancel(seq);
        self.workers.cancel(seq);
        self.states.remove(&seq)
    }

    /// Lets the requests whose workers have finished go on, or ends them.
    pub fn resume_prepared(&mut self) {
        for (seq, prepared) in self.workers.take_all() {
            match self.states.get_mut(&seq).expect("a live request").resume_late(prepared) {
                None => self.scheduler.resume(seq),
                Some(end) => {
                    let state = self.cancel(seq).expect("a live request");
                    self.log_scheduler();
                    state.send_end(end);
                }
            }
        }
    }

    /// Keeps a loop that has nothing to run from spinning while workers are busy.
    pub fn wait_for_workers(&mut self) {
        self.workers.wait_for_any(WORKER_POLL_INTERVAL);
    }

    /// Fails the requests that have waited too long for their first step.
    pub fn fail_overdue(&mut self, now: Instant) {
        while let Some(seq) = (self.deadlines)
            .pop_overdue(now, |seq| self.states.get(&seq).is_some_and(RequestState::is_queued))
        {
            let overdue = Failure::waited_too_long(self.deadlines.timeout, "for its turn");
            self.cancel(seq).expect("a live request").send_failure(overdue);
        }
    }

    /// Gives the vision encoder its share of work before the next step.
    pub fn encode_images(&mut self, executor: &mut dyn Executor) -> Result<()> {
        if executor.info().vision.is_none() {
            return Ok(());
        }
        let plan = self.scheduler.plan_vision();
        executor.encode_images(plan, &|seq, span| self.states[&seq].images[span].image.clone())
    }

    pub fn plan(&mut self, now: Instant) -> Option<Plan> {
        let plan = self.scheduler.plan();
        self.log_scheduler();
        let plan = plan?;
        (self.log)(Stat::Step { tokens: plan.token_count() });
        for row in &plan.rows {
            let state = self.states.get_mut(&row.seq).expect("a live request");
            if let Some(queued_at) = state.leave_queue() {
                (self.log)(Stat::QueueTime(
                    state.tenant(),
                    now.saturating_duration_since(queued_at),
                ));
            }
        }
        Some(plan)
    }

    /// The map that is logged before the loop sleeps must be exact, because nothing renews it.
    pub fn log_pool_map(&mut self, now: Instant, is_idle: bool) {
        if is_idle || now.saturating_duration_since(self.map_logged_at) > POOL_MAP_INTERVAL {
            (self.log)(Stat::PoolMap(self.scheduler.map(POOL_MAP_CELLS), self.scheduler.stats()));
            self.map_logged_at = now;
        }
    }

    pub fn log_scheduler(&self) {
        (self.log)(Stat::Scheduler(self.scheduler.stats()));
    }

    fn add_prompt_logprobs(&mut self, plan: &Plan, logits: &mut StepLogits) -> Result<()> {
        let mut row_offset = 0;
        for row in &plan.rows {
            if let Some(state) = self.states.get_mut(&row.seq) {
                for chunk in state.prompt_logprob_inputs(row).chunks(PROMPT_LOGPROBS_CHUNK) {
                    let inputs = chunk.iter().map(|(at, input)| (row_offset + at, input.clone()));
                    state.add_prompt_logprobs(logits.sample_tokens(inputs)?);
                }
            }
            row_offset += row.input.token_count();
        }
        Ok(())
    }
}

impl StepHandler for Requests {
    /// A request may have ended since its row was planned. Its token is then dropped.
    fn sampling_input(&mut self, row: &Row) -> SamplingInput {
        self.states
            .get_mut(&row.seq)
            .map_or_else(SamplingInput::default, RequestState::sampling_input)
    }

    fn process_output(&mut self, output: StepOutput) -> Result<()> {
        let StepOutput { plan, sampled, pooled, mut logits } = output;
        for (row, values) in plan.pooling_rows().zip(pooled) {
            let is_finite = values.iter().all(|value| value.is_finite());
            if !is_finite {
                self.scheduler.fail_pooled_row(&plan, row.seq);
            }
            if let Some(state) = self.states.get_mut(&row.seq) {
                state.set_pooled(is_finite.then_some(values));
            }
        }
        self.computed_tokens += plan.token_count();
        self.add_prompt_logprobs(&plan, &mut logits)?;
        let Verified { outcomes, mut tokens } =
            speculation::verify(&plan, sampled, &mut logits, &mut self.states, &mut self.workers)?;
        let report = self.scheduler.commit(plan, &outcomes);
        self.log_scheduler();
        for progress in report {
            let state = self.states.get_mut(&progress.seq).expect("a live request");
            state.send_start(progress.cached_tokens);
            let sampled = progress.token.and_then(|_| tokens.get_mut(&progress.seq)?.pop_front());
            if let Some(sampled) = sampled {
                state.send_token(sampled);
            }
            if let Some(end) = progress.end.filter(|&end| !state.hold_end(end)) {
                self.states.remove(&progress.seq).expect("a live request").send_end(end);
            }
        }
        Ok(())
    }
}

fn submission(seq: SeqId, request: &Request, executor: &dyn Executor) -> Submission {
    let span = |ImageInput { tokens, digest, grid, .. }: &ImageInput| MediaSpan {
        tokens: tokens.clone(),
        digest: *digest,
        work: executor.vision_cost(tokens.len()),
        grid: *grid,
        is_bidirectional: executor.info().vision.is_some_and(|vision| vision.is_bidirectional),
    };
    Submission {
        seq,
        tenant: request.tenant,
        share: request.share,
        class: request.class,
        priority: request.priority,
        prompt: request.prompt.clone(),
        max_tokens: if request.pooling.is_some() { 0 } else { request.max_tokens },
        pooling: request.pooling,
        scope: CacheScope(request.cache_scope),
        branch_points: request.branch_points.clone(),
        adapter: request.adapter,
        computes_whole_prompt: request.prompt_logprobs,
        media: request.images.iter().map(span).collect(),
    }
}

fn failure(refusal: Refusal) -> Failure {
    match refusal {
        Refusal::QueueFull { limit } => Failure::QueueFull { limit },
        Refusal::TenantQueueFull { limit } => Failure::TenantQueueFull { limit },
        other => Failure::invalid("prompt", other.to_string()),
    }
}
