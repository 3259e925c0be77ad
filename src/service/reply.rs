//! A request that the engine has accepted, as a stream of events.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};

use super::lifecycle::Pass;
use super::transcriber::Transcriber;
use crate::request::{Completion, Event, Failure, FinishReason, Output, TokenEvent, TokenStream};
use crate::telemetry::RequestMeter;

/// One [`Event::Output`] for each token, one more if text was held back, then the last event.
/// Dropping it cancels the request.
pub struct Reply(BoxStream<'static, Event>);

impl Reply {
    pub(super) fn new(
        tokens: TokenStream,
        transcriber: Transcriber,
        pass: Pass,
        meter: RequestMeter,
    ) -> Self {
        let open = Open { tokens, transcriber, pass, meter };
        let batches = stream::unfold(Some(open), |open| async { Some(open?.advance().await) });
        Self(batches.flat_map(stream::iter).boxed())
    }

    /// Waits for the whole reply.
    pub async fn complete(mut self) -> Result<Completion, Failure> {
        let mut output = Output::default();
        loop {
            match self.next().await.expect("a reply ends with Finished or Failed") {
                Event::Output(next, _) => output.append(next),
                Event::Finished(reason, usage) => return Ok(Completion { output, reason, usage }),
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
}

impl Open {
    /// The events that the engine's next one causes, and the reply if it is still open.
    async fn advance(mut self) -> (Vec<Event>, Option<Self>) {
        let token = match self.pass.guard(self.tokens.next()).await {
            Ok(Some(TokenEvent::Started { cached_tokens })) => {
                self.transcriber.set_cached_tokens(cached_tokens);
                return (Vec::new(), Some(self));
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
        self.meter.token();
        let mut events =
            vec![Event::Output(self.transcriber.push(token), self.transcriber.usage())];
        if self.transcriber.met_stop_string() {
            events.extend(self.finish(FinishReason::Stop));
            return (events, None);
        }
        (events, Some(self))
    }

    fn finish(mut self, reason: FinishReason) -> Vec<Event> {
        self.meter.completed();
        let (text, usage) = (self.transcriber.finish(), self.transcriber.usage());
        let reason = if self.transcriber.met_stop_string() { FinishReason::Stop } else { reason };
        let held = (!text.is_empty()).then(|| Output { text, ..Output::default() });
        let held = held.map(|output| Event::Output(output, usage));
        held.into_iter().chain([Event::Finished(reason, usage)]).collect()
    }

    fn fail(self, failure: Failure) -> Vec<Event> {
        self.meter.failed(&failure);
        vec![Event::Failed(failure)]
    }
}
