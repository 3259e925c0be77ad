//! Errors in Anthropic's shape, as a response or as an event.

use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;

use crate::http::error::ApiError;

#[derive(Serialize, JsonSchema)]
pub struct MessagesError {
    /// Always `error`
    r#type: &'static str,
    error: MessagesErrorDetail,
}

#[derive(Serialize, JsonSchema)]
struct MessagesErrorDetail {
    r#type: &'static str,
    message: String,
}

impl From<ApiError> for MessagesError {
    fn from(ApiError { status, message, .. }: ApiError) -> Self {
        let r#type = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
            StatusCode::INTERNAL_SERVER_ERROR => "api_error",
            _ => "invalid_request_error",
        };
        Self { r#type: "error", error: MessagesErrorDetail { r#type, message } }
    }
}
