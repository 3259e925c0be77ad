//! What the engine keeps for one request. The scheduler has its blocks.

use std::time::Instant;

use slabserve_core::{Outcome, Row, SampledToken, SamplerParams, SamplingInput};
use slabserve_scheduler::End;
use tokio::sync::mpsc::UnboundedSender;

use crate::request::{Failure, FinishReason, ImageInput, Logprobs, Request, Token, TokenEvent};
use crate::sampling_state::SamplingState;

pub struct RequestState {
    pub sampling: SamplingState,
    /// Kept to the end, because a preempted sequence may have to encode them again.
    pub images: Vec<ImageInput>,
    /// The channel is never full, so a slow reader delays nobody. `max_tokens` bounds its length.
    events: UnboundedSender<TokenEvent>,
    /// Set until the request's first step.
    queued_at: Option<Instant>,
    /// The logprobs of the prompt so far, if they are wanted and not yet sent.
    prompt_logprobs: Option<Vec<Logprobs>>,
    started: bool,
    /// Ends the request when it next samples.
    failure: Option<Failure>,
}

impl RequestState {
    pub fn new(request: Request, events: UnboundedSender<TokenEvent>, at: Instant) -> Self {
        Self {
            images: request.images.clone(),
            prompt_logprobs: request.prompt_logprobs.then(Vec::new),
            sampling: SamplingState::new(request),
            events,
            queued_at: Some(at),
            started: false,
            failure: None,
        }
    }

    pub fn is_queued(&self) -> bool {
        self.queued_at.is_some()
    }

    /// Returns when the request joined the queue, the first time that it is called.
    pub fn leave_queue(&mut self) -> Option<Instant> {
        self.queued_at.take()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Adds a sampled token to the request, and says whether that ends it.
    pub fn accept(&mut self, sampled: &SampledToken) -> Outcome {
        match self.failure.take().map_or_else(|| self.sampling.accept(sampled), Err) {
            Ok(false) => Outcome::Token(sampled.token),
            Ok(true) => Outcome::Stop(sampled.token),
            Err(failure) => {
                self.failure = Some(failure);
                Outcome::Stop(sampled.token)
            }
        }
    }

    /// The inputs that give the prompt logprobs that follow `row`'s tokens, by offset in the row.
    /// After a preemption, a row may cover tokens whose logprobs are known already.
    pub fn prompt_logprob_inputs(&self, row: &Row) -> Vec<(usize, SamplingInput)> {
        let Some(known) = self.prompt_logprobs.as_ref().filter(|_| !self.has_failed()) else {
            return Vec::new();
        };
        let top_logprobs = self.sampling.top_logprobs().unwrap_or(0);
        let next_tokens = self.sampling.prompt()[1..].iter().enumerate();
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

    /// Only the first call sends.
    pub fn send_start(&mut self, cached_tokens: usize) {
        if !std::mem::replace(&mut self.started, true) && !self.has_failed() {
            let scores = self.prompt_logprobs.take().unwrap_or_default();
            self.send(TokenEvent::Started { cached_tokens, scores });
        }
    }

    pub fn send_token(&self, sampled: SampledToken) {
        let id = sampled.token;
        let logprobs = self.sampling.top_logprobs().map(|_| logprobs(sampled));
        self.send(TokenEvent::Token(Token { id, logprobs }));
    }

    pub fn send_end(mut self, end: End) {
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
