//! Reads a JSON request body, within limits, whatever its content type says.

use std::time::Duration;

use axum::body::BodyDataStream;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, EXPECT};
use futures_util::StreamExt;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_path_to_error::Segment;

use super::Shared;
use super::error::ApiError;
use crate::request::{Failure, check_value_count, in_plain_words};
use crate::service::offload;

const DISCARD_TIME: Duration = Duration::from_secs(5);
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct JsonBody(Vec<u8>);

impl JsonBody {
    /// Runs `reader` off the async threads, unless parsing would take too much memory.
    pub async fn read<T: Send + 'static>(
        self,
        reader: impl FnOnce(&Self) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        offload(move || {
            check_value_count("body", [self.0.as_slice()])?;
            reader(&self)
        })
        .await
    }

    /// Reads the fields that `T` knows and skips the rest. Several types each take a pass, because
    /// under `#[serde(flatten)]` an error no longer knows its field.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Failure> {
        let malformed = |error| Failure::invalid("body", format!("not valid JSON: {error}"));
        let text = self.0.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.0);
        // Serde would read a list as the fields of a struct, in order.
        if text.trim_ascii_start().starts_with(b"[") {
            return Err(Failure::invalid("body", "must be an object, not a list"));
        }
        let mut json = serde_json::Deserializer::from_slice(text);
        let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
            let path = error.path();
            let is_named =
                path.iter().len() > 0 && !path.iter().any(|it| matches!(it, Segment::Unknown));
            let field = if is_named { path.to_string() } else { "body".into() };
            // Serde also calls some faults of one value syntax errors, such as the number `1e999`.
            let is_json = || serde_json::from_slice::<IgnoredAny>(text).is_ok();
            match error.into_inner() {
                error if error.is_data() || is_named && is_json() => {
                    Failure::invalid(field, in_plain_words(&error))
                }
                error => malformed(error),
            }
        })?;
        json.end().map_err(malformed)?;
        Ok(value)
    }
}

#[cfg(test)]
impl From<serde_json::Value> for JsonBody {
    fn from(json: serde_json::Value) -> Self {
        Self(json.to_string().into())
    }
}

impl FromRequest<Shared> for JsonBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, shared: &Shared) -> Result<Self, ApiError> {
        let limit = shared.max_body;
        let awaits_consent = request.headers().contains_key(EXPECT);
        let declared = request.headers().get(CONTENT_LENGTH);
        let declared: u64 = declared.and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(0);
        let mut chunks = request.into_body().into_data_stream();
        if declared > limit as u64 {
            if !awaits_consent {
                discard(chunks);
            }
            return Err(too_large(limit));
        }

        let mut bytes = Vec::with_capacity(declared as usize);
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| Failure::invalid("body", error.to_string()))?;
            if bytes.len() + chunk.len() > limit {
                discard(chunks);
                return Err(too_large(limit));
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(Self(bytes))
    }
}

/// Many clients read nothing until they have sent everything. Closing on them would show as a
/// broken pipe, not as our answer.
pub fn discard(mut chunks: BodyDataStream) {
    let read_all = async move { while let Some(Ok(_)) = chunks.next().await {} };
    tokio::spawn(tokio::time::timeout(DISCARD_TIME, read_all));
}

fn too_large(limit: usize) -> ApiError {
    let message = format!("body: larger than the limit of {limit} bytes (--max-body)");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}
