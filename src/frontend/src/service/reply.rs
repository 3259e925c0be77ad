//! A request that the engine has accepted, as a stream of events.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};

use super::activity::Listing;
use super::lifecycle::Pass;
use super::tenants::Tenant;
use super::transcriber::Transcriber;
use crate::request::{
    Completion, Ending, Event, Failure, FinishReason, Output, Timings, TokenEvent, TokenStream,
};
use crate::telemetry::RequestMeter;

/// An [`Event::Output`] for the echo if there is one, for each token, and for any text that was
/// held back; then the last event. Dropping it cancels the request.
pub struct Reply(pub(super) BoxStream<'static, Event>);

pub(super) struct Accepted {
    pub tokens: TokenStream,
    pub transcriber: Transcriber,
    pub listing: Listing,
    pub tenant: Arc<Tenant>,
}

impl Accepted {
    pub fn into_events(self, pass: Pass, mut meter: RequestMeter) -> BoxStream<'static, Event> {
        let Self { tokens, transcriber, listing, tenant } = self;
        meter.accepted(transcriber.usage());
        tenant.rates.charge(transcriber.usage().prompt_tokens);
        let (accepted_at, started_at) = (Instant::now(), Instant::now());
        let open =
            Open { tokens, transcriber, pass, meter, listing, tenant, accepted_at, started_at };
        let batches = stream::unfold(Some(open), |open| async { Some(open?.advance().await) });
        batches.flat_map(stream::iter).boxed()
    }
}

impl Reply {
    /// The events of all `replies` as they come, each with the index of its reply.
    pub fn interleave(replies: Vec<Self>) -> impl Stream<Item = (usize, Event)> + Unpin {
        let indexed = replies.into_iter().enumerate();
        stream::select_all(indexed.map(|(index, reply)| reply.map(move |event| (index, event))))
    }

    /// Waits for the whole reply.
    pub async fn complete(mut self) -> Result<Completion, Failure> {
        let mut output = Output::default();
        loop {
            match self.next().await.expect("a reply ends with Finished or Failed") {
                Event::Output(next, _) => output.append(next),
                Event::Finished(ending) => return Ok(Completion { output, ending }),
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

/// Everything that a reply holds until it ends. Ending consumes it, which frees the engine's row
/// and counts the request, even if the reader never comes back for the last event.
struct Open {
    tokens: TokenStream,
    transcriber: Transcriber,
    pass: Pass,
    meter: RequestMeter,
    listing: Listing,
    tenant: Arc<Tenant>,
    accepted_at: Instant,
    started_at: Instant,
}

impl Open {
    /// The events that the engine's next one causes, and the reply if it is still open.
    async fn advance(mut self) -> (Vec<Event>, Option<Self>) {
        let token = match self.pass.guard(self.tokens.next()).await {
            Ok(Some(TokenEvent::Started { cached_tokens, scores })) => {
                self.started_at = Instant::now();
                let echo = self.transcriber.start(cached_tokens, scores);
                self.meter.started(self.transcriber.usage());
                let echo = echo.map(|echo| Event::Output(echo, self.transcriber.usage()));
                return (Vec::from_iter(echo), Some(self));
            }
            Ok(Some(TokenEvent::Token(token))) => token,
            Ok(Some(TokenEvent::Finished(reason))) => return (self.finish(reason), None),
            Ok(Some(TokenEvent::Failed(failure))) | Err(failure) => {
                return (self.fail(failure), None);
            }
            Ok(None) => {
                return (self.fail(Failure::Unavailable("the engine has stopped".into())), None);
            }
        };
        let mut events =
            vec![Event::Output(self.transcriber.push(token), self.transcriber.usage())];
        self.meter.token(self.transcriber.usage());
        self.listing.count_token();
        self.tenant.rates.charge(1);
        if self.transcriber.has_ended() {
            events.extend(self.finish(FinishReason::Stop));
            return (events, None);
        }
        (events, Some(self))
    }

    fn finish(mut self, reason: FinishReason) -> Vec<Event> {
        self.meter.completed();
        let ((held, reason), usage) = (self.transcriber.finish(reason), self.transcriber.usage());
        let held = (held != Output::default()).then_some(Event::Output(held, usage));
        let stop_string = self.transcriber.stop_string().map(str::to_owned);
        let timings = Timings {
            prompt: self.started_at - self.accepted_at,
            reply: self.started_at.elapsed(),
        };
        let ending = Ending { reason, stop_string, usage, timings };
        held.into_iter().chain([Event::Finished(ending)]).collect()
    }

    fn fail(self, failure: Failure) -> Vec<Event> {
        self.meter.failed(&failure);
        vec![Event::Failed(failure)]
    }
}
