//! Admits a call to the inference service, and reads its message within the limits on bodies.

use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::FutureExt;
use tonic::Status;

use super::MAX_SMALL_MESSAGE;
use super::proto::inference_server::SERVICE_NAME;
use super::replies::status;
use crate::request::Failure;
use crate::service::{Arrival, Caller, ModelRegistry};

/// A flag for compression, then the message's length.
const PREFIX_BYTES: usize = 5;
const COMPRESSED: u8 = 1;
const ENCODING_HEADER: &str = "grpc-encoding";

pub async fn admit(
    State((models, max_body)): State<(Arc<ModelRegistry>, usize)>,
    request: Request,
    next: Next,
) -> Response {
    let method = request.uri().path().trim_start_matches('/').strip_prefix(SERVICE_NAME);
    // The service itself refuses a call without a key, and does not read its message.
    let answered = match method.zip(request.extensions().get::<Caller>().cloned()) {
        None => return next.run(request).await,
        Some(("/GetModel", caller)) => run_small(&caller, request, next).await,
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
    let (mut head, body) = request.into_parts();
    let mut body = read(body, max_body, &mut arrival).await?;
    if take_gzip_header(&mut head.headers) {
        let caller = arrival.caller.clone();
        let expanded = arrival.caller.offload(move || expand(&caller, body, max_body)).await;
        let expanded = expanded.map_err(|failure| status(arrival.refuse(failure)))?;
        body = expanded
            .ok_or_else(|| too_large(&mut arrival, "more bytes once expanded", max_body))?;
    }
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
async fn run_small(caller: &Caller, request: Request, next: Next) -> Result<Response, Status> {
    let (mut head, body) = request.into_parts();
    let body = to_bytes(body, MAX_SMALL_MESSAGE).await;
    let mut body = body.map_err(|error| Status::resource_exhausted(error.to_string()))?.to_vec();
    if take_gzip_header(&mut head.headers) {
        let expanded = expand(caller, body, MAX_SMALL_MESSAGE).map_err(status)?;
        body = expanded.ok_or_else(|| Status::resource_exhausted("the message is too large"))?;
    }
    Ok(next.run(Request::from_parts(head, body.into())).await)
}

async fn read(body: Body, max_body: usize, arrival: &mut Arrival) -> Result<Vec<u8>, Status> {
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    let too_slow = |failure: Failure| Status::deadline_exceeded(failure.to_string());
    while let Some(chunk) = arrival.next_chunk(&mut chunks, bytes.len()).await.map_err(too_slow)? {
        bytes.extend_from_slice(&chunk.map_err(|error| Status::from_error(error.into()))?);
        let Some(&[_, length @ ..]) = bytes.first_chunk::<PREFIX_BYTES>() else { continue };
        let length = (u32::from_be_bytes(length) as usize).max(bytes.len() - PREFIX_BYTES);
        if length > max_body {
            return Err(too_large(arrival, &format!("{length} bytes"), max_body));
        }
        arrival.grow_to(length).map_err(status)?;
        bytes.reserve(PREFIX_BYTES + length - bytes.len());
    }
    Ok(bytes)
}

fn too_large(arrival: &mut Arrival, size: &str, max_body: usize) -> Status {
    let problem = format!("{size}, but the limit is {max_body} (--max-body)");
    Status::resource_exhausted(arrival.refuse(Failure::invalid("request", problem)).to_string())
}

/// tonic could expand the message too, but nobody would be charged for the result.
fn take_gzip_header(headers: &mut HeaderMap) -> bool {
    let is_gzip = headers.get(ENCODING_HEADER).is_some_and(|it| it == "gzip");
    // Most clients accept gzip unasked, and it would only slow their streams of single tokens. So a
    // reply is compressed only if its request was.
    headers.remove(if is_gzip { ENCODING_HEADER } else { "grpc-accept-encoding" });
    is_gzip
}

/// Returns the message as if it had been sent uncompressed, or `None` if it passes `limit`.
fn expand(caller: &Caller, message: Vec<u8>, limit: usize) -> Result<Option<Vec<u8>>, Failure> {
    let Some(([COMPRESSED, ..], compressed)) = message.split_first_chunk::<PREFIX_BYTES>() else {
        return Ok(Some(message));
    };
    let expanded = caller.admission.expand_gzip("request", compressed, limit)?;
    Ok(expanded.and_then(|mut bytes| {
        let length = u32::try_from(bytes.len()).ok()?.to_be_bytes();
        bytes.splice(..0, [0].into_iter().chain(length));
        Some(bytes)
    }))
}
