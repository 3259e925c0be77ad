//! Reads a JSON request body, within limits, whatever its content type says.

mod json;
mod surrogates;

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use axum::body::BodyDataStream;
use axum::extract::{FromRequest, Request};
use axum::http::header::{CONTENT_ENCODING, CONTENT_LENGTH, EXPECT};
use axum::http::{HeaderMap, StatusCode};
use futures_util::StreamExt;
pub use json::JsonBody;
use serde::Deserialize;

use super::Shared;
use super::error::ApiError;
use crate::request::{Failure, Task};
use crate::service::{Arrival, Caller, ModelRegistry, Service};

const DISCARD_TIME: Duration = Duration::from_secs(5);

/// So many JSON values take little memory once parsed, even in every call of a full queue.
const FEW_VALUES: usize = 4096;

/// A body that has been admitted and has arrived whole, and has not been parsed.
pub struct RawBody {
    bytes: Vec<u8>,
    arrival: Arrival,
}

impl RawBody {
    /// Finds the model that the body names, which must be able to do `task`, and runs `reader` off
    /// the async threads.
    pub async fn read<T: Send + 'static>(
        self,
        models: Arc<ModelRegistry>,
        task: Option<Task>,
        reader: impl FnOnce(&JsonBody, &Service) -> Result<T, Failure> + Send + 'static,
    ) -> Result<(Service, T), Failure> {
        let Self { mut bytes, arrival } = self;
        let (registry, caller) = (models.clone(), arrival.caller.clone());
        let read_if_loaded = move || {
            surrogates::replace_lone_surrogates(&mut bytes);
            let body = JsonBody::split(&bytes)?;
            // A `model` of another type is left for the API to refuse.
            let name = body.field("model").and_then(|it| String::deserialize(it).ok());
            Ok(match registry.resolve_if_loaded(&caller, name.as_deref(), task)? {
                Some(service) => Break((reader(&body, &service)?, service)),
                None => Continue((name, bytes, reader)),
            })
        };
        let read = async {
            let (name, bytes, reader) = match arrival.caller.offload(read_if_loaded).await? {
                Break((read, service)) => return Ok((service, read)),
                Continue(unread) => unread,
            };
            let service = models.resolve(&arrival.caller, name.as_deref(), task).await?;
            let read = move || reader(&JsonBody::split(&bytes)?, &service).map(|it| (service, it));
            arrival.caller.offload(read).await
        };
        let read = read.await;
        arrival.hand_over();
        read
    }
}

impl FromRequest<Shared> for RawBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, shared: &Shared) -> Result<Self, ApiError> {
        let limit = shared.max_body;
        let awaits_consent = request.headers().contains_key(EXPECT);
        let declared = request.headers().get(CONTENT_LENGTH);
        let declared: u64 = declared.and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(0);
        let caller = request.extensions().get::<Caller>().cloned().ok_or(Failure::Unauthorized)?;
        let is_gzip = is_gzip(request.headers());
        let mut chunks = request.into_body().into_data_stream();
        let admitted = is_gzip.and_then(|is_gzip| match declared > limit as u64 {
            true => Err(too_large(limit)),
            false => Ok((shared.models.admit(caller, declared as usize)?, is_gzip)),
        });
        let (mut arrival, is_gzip) = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) if awaits_consent => return Err(refusal),
            Err(refusal) => {
                discard(chunks);
                return Err(refusal);
            }
        };

        let (mut bytes, mut separators) = (Vec::with_capacity(declared as usize), 0);
        loop {
            let chunk = match arrival.next_chunk(&mut chunks, bytes.len()).await {
                Ok(Some(chunk)) => chunk,
                Ok(None) => break,
                Err(refusal) => {
                    discard(chunks);
                    return Err(too_slow(&refusal));
                }
            };
            let chunk = chunk.map_err(|error| Failure::invalid("body", error.to_string()))?;
            if bytes.len() + chunk.len() > limit {
                arrival.hand_over();
                discard(chunks);
                return Err(too_large(limit));
            }
            if let Err(refusal) = arrival.grow_to(bytes.len() + chunk.len()) {
                discard(chunks);
                return Err(refusal.into());
            }
            bytes.extend_from_slice(&chunk);
            separators += count_separators(&chunk);
        }
        if is_gzip {
            let admission = arrival.caller.admission.clone();
            let expand = move || {
                let expanded = admission.expand_gzip("body", &bytes, limit)?;
                Ok(expanded.map(|bytes| (count_separators(&bytes), bytes)))
            };
            let expanded = arrival.caller.offload(expand).await;
            let Some(expanded) = expanded.map_err(|failure| arrival.refuse(failure))? else {
                arrival.hand_over();
                return Err(too_large(limit));
            };
            (separators, bytes) = expanded;
        }
        if separators > FEW_VALUES {
            arrival.caller.wait_to_parse_large_call().await;
        }
        Ok(Self { bytes, arrival })
    }
}

fn count_separators(json: &[u8]) -> usize {
    json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count()
}

/// Refuses other compression. Any other word is ignored, because some clients name a charset here.
fn is_gzip(headers: &HeaderMap) -> Result<bool, ApiError> {
    let encoding = headers.get(CONTENT_ENCODING).and_then(|it| it.to_str().ok());
    match encoding.unwrap_or_default().to_ascii_lowercase().as_str() {
        "gzip" | "x-gzip" => Ok(true),
        other @ ("br" | "compress" | "deflate" | "zstd") => {
            let message = format!("Content-Encoding: must be gzip or identity, not {other}");
            Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message))
        }
        _ => Ok(false),
    }
}

/// Drains an unwanted body. Many clients read nothing until they have sent everything. Closing on
/// them would show as a broken pipe, not as the refusal.
pub fn discard(mut chunks: BodyDataStream) {
    let read_all = async move { while let Some(Ok(_)) = chunks.next().await {} };
    tokio::spawn(tokio::time::timeout(DISCARD_TIME, read_all));
}

fn too_slow(failure: &Failure) -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, failure.to_string())
}

fn too_large(limit: usize) -> ApiError {
    let message = format!("body: larger than the limit of {limit} bytes (--max-body)");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}
