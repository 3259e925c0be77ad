//! What the engine keeps for one request. The scheduler has its blocks.

use std::time::Instant;

use slabserve_core::{Row, SampledToken, SamplerParams, SamplingInput, SeqId, TenantId};
use slabserve_scheduler::{End, Outcome};
use tokio::sync::mpsc::UnboundedSender;

use crate::handle::NewRequest;
use crate::request::{Failure, FinishReason, ImageInput, Logprobs, Token, TokenEvent};
use crate::sampling_state::SamplingState;
use crate::workers::{Owner, Prepared, SamplingWorkers};

pub struct RequestState {
    seq: SeqId,
    owner: Owner,
    /// `None` while a worker has it.
    sampling: Option<SamplingState>,
    /// What has to wait for the worker.
    held: Held,
    /// Kept to the end, because a preempted sequence may have to encode them again.
    pub images: Vec<ImageInput>,
    /// The channel is never full, so a slow reader delays nobody. `max_tokens` bounds its length.
    events: UnboundedSender<TokenEvent>,
    /// Set until the request's first step.
    queued_at: Option<Instant>,
    /// How many of the likeliest tokens to report, if logprobs are wanted.
    top_logprobs: Option<u32>,
    /// The logprobs of the prompt so far, if they are wanted and not yet sent.
    prompt_logprobs: Option<Vec<Logprobs>>,
    /// The pooled result, if it is not yet sent.
    pooled: Option<Vec<f32>>,
    started: bool,
    /// Ends the request when it next samples.
    failure: Option<Failure>,
}

#[derive(Default)]
struct Held {
    /// The token that the worker is accepting. It is not sent if that fails.
    token: Option<SampledToken>,
    /// The scheduler has ended the sequence, but the worker may find a better reason.
    end: Option<End>,
    /// The row in flight was sampled without the request's input.
    has_discarded_row: bool,
}

impl RequestState {
    pub fn new(new: NewRequest, workers: &mut SamplingWorkers) -> Self {
        let NewRequest { seq, request, events, at } = new;
        let mut state = Self {
            seq,
            owner: (request.tenant, request.class),
            sampling: None,
            held: Held::default(),
            images: request.images.clone(),
            events,
            queued_at: Some(at),
            top_logprobs: request.sampling.logprobs.map(|count| count as u32),
            prompt_logprobs: request.prompt_logprobs.then(Vec::new),
            pooled: None,
            started: false,
            failure: None,
        };
        if SamplingState::is_expensive_to_start(&request) {
            let job = || Ok((SamplingState::new(request).prepare(), false));
            workers.spawn(state.owner, seq, Box::new(job));
        } else {
            state.sampling = Some(SamplingState::new(request));
        }
        state
    }

    pub fn tenant(&self) -> TenantId {
        self.owner.0
    }

    /// Whether a worker has the sampling state. The sequence must then be paused.
    pub fn is_paused(&self) -> bool {
        self.sampling.is_none()
    }

    pub fn sampling(&self) -> &SamplingState {
        self.sampling.as_ref().expect("the request is not paused")
    }

    pub fn sampling_mut(&mut self) -> &mut SamplingState {
        self.sampling.as_mut().expect("the request is not paused")
    }

    /// With overlap, a row may have been planned before its request was paused.
    pub fn sampling_input(&mut self) -> SamplingInput {
        self.held.has_discarded_row = self.is_paused();
        self.sampling.as_ref().map_or_else(SamplingInput::default, SamplingState::next_input)
    }

    pub fn is_queued(&self) -> bool {
        self.queued_at.is_some()
    }

    /// Returns when the request joined the queue, the first time that it is called.
    pub fn leave_queue(&mut self) -> Option<Instant> {
        self.queued_at.take()
    }

    fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Takes in what was sampled for the request. Returns the outcome, and the token to send.
    /// After [`Outcome::Paused`], [`Self::resume`] gives the real outcome and the token.
    pub fn accept(
        &mut self,
        sampled: Option<SampledToken>,
        workers: &mut SamplingWorkers,
    ) -> (Outcome, Option<SampledToken>) {
        if std::mem::take(&mut self.held.has_discarded_row) {
            return (Outcome::Discarded, None);
        }
        let Some(sampled) = sampled else { return (Outcome::Failed, None) };
        let token = sampled.token;
        if self.has_failed() {
            return (Outcome::Stop(token), None);
        }
        let Some(mut sampling) = self.sampling.take_if(|it| it.is_expensive_to_accept(&sampled))
        else {
            let is_complete = self.sampling_mut().accept(&sampled);
            return self.outcome(sampled, is_complete);
        };
        self.held.token = Some(sampled.clone());
        let job = move || sampling.accept(&sampled).map(|stops| (sampling.prepare(), stops));
        workers.spawn(self.owner, self.seq, Box::new(job));
        (Outcome::Paused(token), None)
    }

    /// Takes the sampling state back from a worker. Returns what [`Self::accept`] held back, or
    /// `None` if the worker only made the request's first input.
    pub fn resume(&mut self, prepared: Prepared) -> Option<(Outcome, Option<SampledToken>)> {
        let is_complete = prepared.map(|(sampling, is_complete)| {
            self.sampling = Some(sampling);
            is_complete
        });
        match self.held.token.take() {
            Some(sampled) => Some(self.outcome(sampled, is_complete)),
            None => {
                self.failure = is_complete.err();
                None
            }
        }
    }

    /// Resumes a request whose step is over and sends its token. Returns its end, if it has one.
    pub fn resume_late(&mut self, prepared: Prepared) -> Option<End> {
        let (outcome, token) = self.resume(prepared).unzip();
        token.flatten().into_iter().for_each(|token| self.send_token(token));
        let stops = self.has_failed() || matches!(outcome, Some(Outcome::Stop(_)));
        stops.then_some(End::Stop).or(self.held.end)
    }

    /// Keeps the end until the worker is done with the last token, if one still has it.
    pub fn hold_end(&mut self, end: End) -> bool {
        self.held.end = self.held.token.is_some().then_some(end);
        self.held.end.is_some()
    }

    fn outcome(
        &mut self,
        sampled: SampledToken,
        is_complete: Result<bool, Failure>,
    ) -> (Outcome, Option<SampledToken>) {
        match is_complete {
            Ok(false) => (Outcome::Token(sampled.token), Some(sampled)),
            Ok(true) => (Outcome::Stop(sampled.token), Some(sampled)),
            Err(failure) => {
                self.failure = Some(failure);
                (Outcome::Stop(sampled.token), None)
            }
        }
    }

    /// The inputs that give the prompt logprobs that follow `row`'s tokens, by offset in the row.
    /// After a preemption, a row may cover tokens whose logprobs are known already.
    pub fn prompt_logprob_inputs(&self, row: &Row) -> Vec<(usize, SamplingInput)> {
        let Some(known) = self.prompt_logprobs.as_ref().filter(|_| !self.has_failed()) else {
            return Vec::new();
        };
        let top_logprobs = self.top_logprobs.unwrap_or(0);
        let next_tokens = self.sampling().prompt()[1..].iter().enumerate();
        let wanted = next_tokens.take(row.start + row.input.token_count()).skip(known.len());
        let input = |forced_token| SamplingInput {
            params: SamplerParams { forced_token, top_logprobs, ..SamplerParams::default() },
            ..SamplingInput::default()
        };
        wanted.map(|(position, &next)| (position - row.start, input(next))).collect()
    }

    pub fn add_prompt_logprobs(&mut self, sampled: Vec<Option<SampledToken>>) {
        match sampled.into_iter().map(|it| it.map(logprobs)).collect::<Option<Vec<_>>>() {
            Some(more) => self.prompt_logprobs.get_or_insert_default().extend(more),
            None => self.failure = Some(not_finite()),
        }
    }

    /// `None` stands for values that were not finite.
    pub fn set_pooled(&mut self, values: Option<Vec<f32>>) {
        if values.is_none() {
            self.failure = Some(Failure::Internal("the model gave NaN or infinite values".into()));
        }
        self.pooled = values;
    }

    /// Only the first call sends.
    pub fn send_start(&mut self, cached_tokens: usize) {
        if !std::mem::replace(&mut self.started, true) && !self.has_failed() {
            let prompt_logprobs = self.prompt_logprobs.take().unwrap_or_default();
            self.send(TokenEvent::Started { cached_tokens, prompt_logprobs });
        }
    }

    pub fn send_token(&self, sampled: SampledToken) {
        let id = sampled.token;
        let logprobs = self.top_logprobs.map(|_| logprobs(sampled));
        self.send(TokenEvent::Token(Token { id, logprobs }));
    }

    pub fn send_end(mut self, end: End) {
        if let Some(values) = self.pooled.take() {
            self.send(TokenEvent::Pooled(values));
        }
        let event = match (self.failure.take(), end) {
            (Some(failure), _) => TokenEvent::Failed(failure),
            (None, End::Failed) => TokenEvent::Failed(not_finite()),
            (None, End::Stop) => TokenEvent::Finished(FinishReason::Stop),
            (None, End::Length) => TokenEvent::Finished(FinishReason::Length),
        };
        self.send(event);
    }

    pub fn send_failure(self, failure: Failure) {
        self.send(TokenEvent::Failed(failure));
    }

    /// If the reader has gone, its cancellation is on the way.
    fn send(&self, event: TokenEvent) {
        _ = self.events.send(event);
    }
}

fn logprobs(sampled: SampledToken) -> Logprobs {
    Logprobs { chosen: sampled.logprob, top: sampled.top_logprobs }
}

fn not_finite() -> Failure {
    Failure::Internal("the model gave NaN or infinite logits".into())
}
