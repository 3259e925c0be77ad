//! Runs a request in any API, and sends its replies whole or as server-sent events.

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::{Stream, StreamExt, stream};

use super::Shared;
use super::body::RawBody;
use super::dialect::Dialect;
use super::error::ApiError;
use super::job::{Delivery, FieldNames, Job};
use super::sse::{self, Frame};
use crate::request::{Event, Failure, Task};
use crate::service::{Caller, Reply};

/// When a client leaves, the server drops this future or its stream, and with them the replies.
pub async fn generate<D: Dialect>(
    State(shared): State<Shared>,
    Extension(caller): Extension<Caller>,
    body: Result<RawBody, ApiError>,
) -> Response {
    let answered = async { answer::<D>(shared, caller, body?).await };
    answered.await.unwrap_or_else(ApiError::into_response_as::<D::Error>)
}

async fn answer<D: Dialect>(
    shared: Shared,
    caller: Caller,
    body: RawBody,
) -> Result<Response, ApiError> {
    let (models, reader) = (shared.models.clone(), caller.clone());
    let read = body.read(models, Some(Task::Generate), move |body, it| {
        Ok(D::read_for(&reader, &shared, body, it))
    });
    let (service, read) = read.await?;
    let (job, mut dialect) = read?;
    let Job { mut prompts, options, names, delivery, ignored_tools } = job;
    let replies = match D::HAS_CHOICES {
        true => service.generate_all(&caller, prompts, &options).await,
        false => {
            service.generate(&caller, prompts.remove(0), &options).await.map(|reply| vec![reply])
        }
    };
    // The options are as large as the client likes, and the call is no longer charged for them.
    drop(options);
    let refusal = |failure: Failure| names.translate(failure);
    let replies = replies.map_err(refusal)?;
    dialect.accepted();
    let response = match delivery {
        Delivery::Whole => Json(dialect.whole(replies).await.map_err(refusal)?).into_response(),
        Delivery::Streamed { ping } => sse::response(frames(dialect, replies, names), ping),
    };
    Ok((ignored_tools.headers(), response).into_response())
}

fn frames<D: Dialect>(
    dialect: D,
    replies: Vec<Reply>,
    names: FieldNames,
) -> impl Stream<Item = Frame> {
    let events = Reply::interleave(replies);
    let batches = stream::unfold(Some((events, dialect, names)), |state| async {
        let (mut events, mut dialect, names) = state?;
        let frames = match events.next().await {
            Some((index, Event::Output(output, usage))) => dialect.output(index, output, usage),
            Some((index, Event::Finished(ending))) => dialect.finished(index, ending),
            Some((_, Event::Failed(failure))) => {
                return Some((dialect.failed(names.translate(failure).into()), None));
            }
            None => return Some((dialect.closing(), None)),
        };
        Some((frames, Some((events, dialect, names))))
    });
    batches.flat_map(stream::iter)
}
