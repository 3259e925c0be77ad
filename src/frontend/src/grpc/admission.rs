//! Admits a call to the inference service, and reads its message within the limits on bodies.

use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{FutureExt, StreamExt};
use tonic::Status;

use super::MAX_SMALL_MESSAGE;
use super::proto::inference_server::SERVICE_NAME;
use super::replies::status;
use crate::request::Failure;
use crate::service::{Arrival, Caller, ModelRegistry};

/// A flag for compression, then the message's length.
const PREFIX_BYTES: usize = 5;

pub async fn admit(
    State((models, max_body)): State<(Arc<ModelRegistry>, usize)>,
    request: Request,
    next: Next,
) -> Response {
    let method = request.uri().path().trim_start_matches('/').strip_prefix(SERVICE_NAME);
    // The service itself refuses a call without a key, and does not read its message.
    let answered = match method.zip(request.extensions().get::<Caller>().cloned()) {
        None => return next.run(request).await,
        Some(("/GetModel", _)) => run_small(request, next).await,
        Some((_, caller)) => run(&models, max_body, caller, request, next).await,
    };
    answered.unwrap_or_else(Status::into_http)
}

async fn run(
    models: &ModelRegistry,
    max_body: usize,
    caller: Caller,
    request: Request,
    next: Next,
) -> Result<Response, Status> {
    let mut arrival = models.admit(caller, 0).map_err(status)?;
    let (head, body) = request.into_parts();
    let body = read(body, max_body, &mut arrival).await?;
    let mut call = next.run(Request::from_parts(head, body.into())).boxed();
    if arrival.caller.admission.is_long() {
        arrival.caller.wait_to_parse_large_call().await;
        // The whole message is at hand, so the first poll decodes it and converts its fields.
        let caller = arrival.caller.clone();
        let begin = move || {
            arrival.hand_over();
            Ok((&mut call).now_or_never().ok_or(call))
        };
        return match caller.offload(begin).await.map_err(status)? {
            Ok(response) => Ok(response),
            Err(call) => Ok(call.await),
        };
    }
    arrival.hand_over();
    Ok(call.await)
}

/// Runs a call that asks for no work, and so is not charged.
async fn run_small(request: Request, next: Next) -> Result<Response, Status> {
    let (head, body) = request.into_parts();
    let body = to_bytes(body, MAX_SMALL_MESSAGE).await;
    let body = body.map_err(|error| Status::resource_exhausted(error.to_string()))?;
    Ok(next.run(Request::from_parts(head, body.into())).await)
}

async fn read(body: Body, max_body: usize, arrival: &mut Arrival) -> Result<Vec<u8>, Status> {
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        bytes.extend_from_slice(&chunk.map_err(|error| Status::from_error(error.into()))?);
        let Some(&[_, length @ ..]) = bytes.first_chunk::<PREFIX_BYTES>() else { continue };
        let length = (u32::from_be_bytes(length) as usize).max(bytes.len() - PREFIX_BYTES);
        if length > max_body {
            let problem = format!("{length} bytes, but the limit is {max_body} (--max-body)");
            return Err(Status::resource_exhausted(
                arrival.refuse(Failure::invalid("request", problem)).to_string(),
            ));
        }
        arrival.grow_to(length).map_err(status)?;
        bytes.reserve(PREFIX_BYTES + length - bytes.len());
    }
    Ok(bytes)
}
