//! Holds a call to its `grpc-timeout`.
//!
//! tonic's own timer answers CANCELLED, not DEADLINE_EXCEEDED, and stops once a stream has begun.

use std::time::Duration;

use axum::middleware::Next;
use axum::response::Response;
use futures_util::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::{Interceptor, InterceptorLayer};
use tonic::{Request, Status};

/// A tick of tokio's clock, by which this timer precedes tonic's.
const HEAD_START: Duration = Duration::from_millis(1);

/// Lets several messages share a write.
const BUFFERED_MESSAGES: usize = 16;

#[derive(Clone, Copy)]
pub struct Deadline(Instant);

/// For the server itself: only there does a layer run before tonic starts its timer.
pub fn note_deadlines() -> InterceptorLayer<impl Interceptor + Clone + Send + Sync> {
    InterceptorLayer::new(|mut request: Request<()>| {
        let header = request.metadata().get("grpc-timeout").and_then(|it| it.to_str().ok());
        if let Some(timeout) = header.and_then(parse_timeout) {
            let deadline = Instant::now() + timeout.saturating_sub(HEAD_START);
            request.extensions_mut().insert(Deadline(deadline));
        }
        Ok(request)
    })
}

fn parse_timeout(header: &str) -> Option<Duration> {
    let (amount, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_hours(1),
        "M" => Duration::from_mins(1),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(amount.parse().ok()?)
}

pub async fn until_the_response(request: axum::extract::Request, next: Next) -> Response {
    let Some(&Deadline(deadline)) = request.extensions().get() else {
        return next.run(request).await;
    };
    timeout_at(deadline, next.run(request)).await.unwrap_or_else(|_| exceeded().into_http())
}

/// A task of its own reads `messages`, so that the deadline drops them even if the client has
/// stopped reading.
pub fn until_the_end<T: Send + 'static>(
    Deadline(deadline): Deadline,
    mut messages: impl Stream<Item = Result<T, Status>> + Send + Unpin + 'static,
) -> impl Stream<Item = Result<T, Status>> {
    let (sender, receiver) = mpsc::channel(BUFFERED_MESSAGES);
    tokio::spawn(async move {
        let forward = async {
            while let Some(message) = messages.next().await {
                _ = sender.send(message).await;
            }
        };
        let is_late = tokio::select! {
            ended = timeout_at(deadline, forward) => ended.is_err(),
            () = sender.closed() => false,
        };
        drop(messages);
        if is_late {
            _ = sender.send(Err(exceeded())).await;
        }
    });
    ReceiverStream::new(receiver)
}

fn exceeded() -> Status {
    Status::deadline_exceeded("the call's deadline has passed")
}
