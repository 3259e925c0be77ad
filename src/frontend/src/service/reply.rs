//! A request that the engine has accepted, as a stream of events.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::try_join_all;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::task::unconstrained;

use super::activity::ActiveRequestGuard;
use super::lifecycle::RequestGuard;
use super::output_processor::OutputProcessor;
use super::usage::Account;
use crate::request::{
    Completion, Ending, Event, Failure, FinishReason, Output, Timings, TokenEvent, TokenStream,
};
use crate::telemetry::RequestMeter;

const ENDS_ONCE: &str = "ending consumes a reply";

/// An [`Event::Output`] for the echo if there is one, for each token, and for any text that was
/// held back; then the last event. Dropping it cancels the request.
pub struct Reply(pub(super) BoxStream<'static, Event>);

pub(super) struct Accepted {
    pub tokens: TokenStream,
    pub output_processor: OutputProcessor,
    pub listing: ActiveRequestGuard,
    pub account: Account,
}

impl Accepted {
    pub fn into_events(
        self,
        request_guard: RequestGuard,
        mut meter: RequestMeter,
    ) -> BoxStream<'static, Event> {
        let Self { tokens, output_processor, listing, account } = self;
        meter.accepted(output_processor.usage());
        account.add_prompt(output_processor.usage().prompt_tokens);
        let (accepted_at, started_at) = (Instant::now(), Instant::now());
        let open = OpenReply {
            tokens,
            output_processor,
            request_guard,
            meter: Some(meter),
            listing,
            account,
            accepted_at,
            started_at,
        };
        let batches = stream::unfold(Some(open), |open| async { Some(open?.advance().await) });
        batches.flat_map(stream::iter).boxed()
    }
}

impl Reply {
    /// A reply that another server makes. Its last event must be `Finished` or `Failed`.
    pub fn from_events(events: BoxStream<'static, Event>) -> Self {
        Self(events)
    }

    /// The events of all `replies` as they come, each with the index of its reply.
    pub fn interleave(replies: Vec<Self>) -> impl Stream<Item = (usize, Event)> + Unpin {
        let indexed = replies.into_iter().enumerate();
        stream::select_all(indexed.map(|(index, reply)| reply.map(move |event| (index, event))))
    }

    /// Waits for the whole reply.
    pub async fn complete(self) -> Result<Completion, Failure> {
        let mut output = Output::default();
        let ending = self.for_each_output(|next| output.append(next)).await?;
        Ok(Completion { output, ending })
    }

    /// Waits for all of `replies`, or for the first that fails.
    pub async fn complete_all(replies: Vec<Self>) -> Result<Vec<Completion>, Failure> {
        try_join_all(replies.into_iter().map(Self::complete)).await
    }

    /// Waits for the whole reply. Unlike a [`Completion`], this keeps the order of text and calls.
    pub async fn for_each_output(
        mut self,
        mut take: impl FnMut(Output),
    ) -> Result<Ending, Failure> {
        loop {
            match self.next().await.expect("a reply ends with Finished or Failed") {
                Event::Output(output, _) => take(output),
                Event::Finished(ending) => return Ok(ending),
                Event::Failed(failure) => return Err(failure),
            }
        }
    }
}

impl Stream for Reply {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Event>> {
        self.0.poll_next_unpin(context)
    }
}

/// Everything that a reply holds until it ends. Ending consumes it, which frees the engine's
/// sequence and counts the request, even if the reader never comes back for the last event.
struct OpenReply {
    tokens: TokenStream,
    output_processor: OutputProcessor,
    request_guard: RequestGuard,
    /// Taken when the reply ends. A reply that is dropped with it has been cancelled.
    meter: Option<RequestMeter>,
    listing: ActiveRequestGuard,
    account: Account,
    accepted_at: Instant,
    started_at: Instant,
}

impl OpenReply {
    /// Handles the engine's next event. Returns the resulting events, and the reply if it is still
    /// open.
    async fn advance(mut self) -> (Vec<Event>, Option<Self>) {
        let token = match self.request_guard.guard(self.tokens.next()).await {
            Ok(Some(TokenEvent::Started { cached_tokens, prompt_logprobs })) => {
                self.started_at = Instant::now();
                let echo = self.output_processor.start(cached_tokens, prompt_logprobs);
                let usage = self.output_processor.usage();
                self.meter().started(usage);
                self.account.add_cached(usage.cached_tokens);
                let echo = echo.map(|echo| Event::Output(echo, usage));
                return (Vec::from_iter(echo), Some(self));
            }
            Ok(Some(TokenEvent::Token(token))) => token,
            Ok(Some(TokenEvent::Pooled(_))) => unreachable!("a reply is not pooled"),
            Ok(Some(TokenEvent::Finished(reason))) => return (self.finish(reason), None),
            Ok(Some(TokenEvent::Failed(failure))) | Err(failure) => {
                return (self.fail(failure), None);
            }
            Ok(None) => {
                return (self.fail(Failure::engine_stopped()), None);
            }
        };
        let mut events =
            vec![Event::Output(self.output_processor.push(token), self.output_processor.usage())];
        let usage = self.output_processor.usage();
        self.meter().token(usage);
        self.listing.count_token();
        self.account.add_completion(1);
        if self.output_processor.has_ended() {
            events.extend(self.finish(FinishReason::Stop));
            return (events, None);
        }
        (events, Some(self))
    }

    fn meter(&mut self) -> &mut RequestMeter {
        self.meter.as_mut().expect(ENDS_ONCE)
    }

    fn finish(mut self, reason: FinishReason) -> Vec<Event> {
        self.meter.take().expect(ENDS_ONCE).completed();
        let ((held, reason), usage) =
            (self.output_processor.finish(reason), self.output_processor.usage());
        let held = (held != Output::default()).then_some(Event::Output(held, usage));
        let stop_string = self.output_processor.stop_string().map(str::to_owned);
        let timings = Timings {
            prompt: self.started_at - self.accepted_at,
            reply: self.started_at.elapsed(),
        };
        let ending = Ending { reason, stop_string, usage, timings };
        held.into_iter().chain([Event::Finished(ending)]).collect()
    }

    fn fail(mut self, failure: Failure) -> Vec<Event> {
        self.meter.take().expect(ENDS_ONCE).failed(&failure);
        vec![Event::Failed(failure)]
    }
}

/// The engine does not wait for a reader, so a cancelled reply owes for the tokens that it left.
impl Drop for OpenReply {
    fn drop(&mut self) {
        let Some(meter) = &mut self.meter else { return };
        let mut unread = 0;
        while let Some(Some(event)) = unconstrained(self.tokens.next()).now_or_never() {
            unread += usize::from(matches!(event, TokenEvent::Token(_)));
        }
        meter.unread(unread);
        self.account.add_completion(unread);
    }
}
