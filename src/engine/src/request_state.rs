//! What the engine keeps for a request. The scheduler has its blocks.

use std::time::Instant;

use slabserve_kernels::{Draw, Drawn, Rules};
use slabserve_scheduler::{End, Outcome, Row};
use tokio::sync::mpsc::UnboundedSender;

use super::chooser::Chooser;
use crate::request::{
    Failure, FinishReason, Logprobs, PlacedPicture, Request, Token, TokenEvent, TokenId,
};
use crate::telemetry;

pub struct Sequence {
    /// Kept to the end, because a preemption may call for them again.
    pub pictures: Vec<PlacedPicture>,
    chooser: Chooser,
    /// Never full, so a slow reader delays nobody. `max_tokens` bounds what it can hold.
    events: UnboundedSender<TokenEvent>,
    /// Until its first step.
    queued_at: Option<Instant>,
    /// The logprobs of the prompt so far, if they are wanted and not yet sent.
    scores: Option<Vec<Logprobs>>,
    started: bool,
    /// It ends the sequence at its next draw.
    failure: Option<Failure>,
}

impl Sequence {
    pub fn new(request: Request, events: UnboundedSender<TokenEvent>, at: Instant) -> Self {
        let scores = request.scores_prompt.then(Vec::new);
        let pictures = request.pictures.clone();
        let chooser = Chooser::new(request);
        Self {
            pictures,
            chooser,
            events,
            queued_at: Some(at),
            scores,
            started: false,
            failure: None,
        }
    }

    pub fn is_queued(&self) -> bool {
        self.queued_at.is_some()
    }

    pub fn note_scheduled(&mut self) {
        if let Some(queued_at) = self.queued_at.take() {
            telemetry::record_queue_time(queued_at.elapsed());
        }
    }

    pub fn draw(&self) -> Draw {
        self.chooser.draw()
    }

    /// The draw that would follow `guesses`: see [`Chooser::draw_after`].
    pub fn draw_after(&mut self, guesses: &[TokenId]) -> Draw {
        self.chooser.draw_after(guesses)
    }

    pub fn foresees(&self) -> bool {
        self.chooser.foresees()
    }

    pub fn history(&self) -> &[TokenId] {
        self.chooser.history()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn accept(&mut self, drawn: &Drawn) -> Outcome {
        match self.failure.take().map_or_else(|| self.chooser.accept(drawn), Err) {
            Ok(false) => Outcome::Token(drawn.token),
            Ok(true) => Outcome::Stop(drawn.token),
            Err(failure) => {
                self.failure = Some(failure);
                Outcome::Stop(drawn.token)
            }
        }
    }

    /// The draws that would score the prompt from `row`'s tokens, by offset in the row. After a
    /// preemption a row may cover tokens that are scored already.
    pub fn unscored(&self, row: &Row) -> Vec<(usize, Draw)> {
        let Some(scores) = self.scores.as_ref().filter(|_| self.failure.is_none()) else {
            return Vec::new();
        };
        let alternatives = self.chooser.logprobs().unwrap_or(0);
        let next_tokens = self.chooser.prompt()[1..].iter().enumerate();
        let wanted = next_tokens.take(row.start + row.input.token_count()).skip(scores.len());
        let draw = |given| Draw {
            rules: Rules { given, alternatives, ..Rules::default() },
            ..Draw::default()
        };
        wanted.map(|(position, &next)| (position - row.start, draw(next))).collect()
    }

    pub fn add_scores(&mut self, scored: Vec<Option<Drawn>>) {
        match scored.into_iter().map(|drawn| drawn.map(logprobs)).collect::<Option<Vec<_>>>() {
            Some(scores) => self.scores.get_or_insert_default().extend(scores),
            None => self.failure = Some(not_finite()),
        }
    }

    /// Only the first call sends.
    pub fn send_start(&mut self, cached_tokens: usize) {
        if !std::mem::replace(&mut self.started, true) && self.failure.is_none() {
            let scores = self.scores.take().unwrap_or_default();
            self.send(TokenEvent::Started { cached_tokens, scores });
        }
    }

    pub fn send_token(&self, drawn: Drawn) {
        let id = drawn.token;
        let logprobs = self.chooser.logprobs().map(|_| logprobs(drawn));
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

fn logprobs(drawn: Drawn) -> Logprobs {
    Logprobs { chosen: drawn.logprob, top: drawn.alternatives }
}

fn not_finite() -> Failure {
    Failure::Internal("the model gave NaN or infinite logits".into())
}
