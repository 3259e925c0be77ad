//! Enforces a call's `grpc-timeout`.

use std::time::Duration;

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

/// Lets several messages share a write.
const BUFFERED_MESSAGES: usize = 16;

#[derive(Clone, Copy)]
pub struct Deadline(Instant);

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

pub async fn until_the_response(mut request: Request, next: Next) -> Response {
    let header = request.headers().get("grpc-timeout").and_then(|it| it.to_str().ok());
    let deadline = header.and_then(parse_timeout).and_then(|it| Instant::now().checked_add(it));
    let Some(deadline) = deadline else { return next.run(request).await };
    request.extensions_mut().insert(Deadline(deadline));
    timeout_at(deadline, next.run(request)).await.unwrap_or_else(|_| exceeded().into_http())
}

/// A separate task reads `messages`, so that the deadline drops them even if the client has stopped
/// reading.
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
