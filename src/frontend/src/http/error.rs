//! Why a request failed, and OpenAI's shape for that, which llama-server shares.

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;

use super::routes;
use crate::request::Failure;
use crate::telemetry::Refusal;

pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub param: Option<String>,
    retry_after: Option<u64>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: String) -> Self {
        Self { status, message, param: None, retry_after: None }
    }

    pub fn unavailable(message: String) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn into_response_as<Body: Serialize + From<Self>>(self) -> Response {
        let (retry_after, refusal) = (self.retry_after, self.refusal());
        let mut response = (self.status, Json(Body::from(self))).into_response();
        response.extensions_mut().insert(refusal);
        response.headers_mut().extend(retry_after.map(|seconds| (RETRY_AFTER, seconds.into())));
        if response.status() == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }

    fn refusal(&self) -> Refusal {
        let status = self.status.as_str().into();
        match self.status {
            StatusCode::BAD_REQUEST => Refusal::invalid(status, &self.message),
            _ => Refusal::new(status, &self.message),
        }
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        let (message, retry_after) = (failure.to_string(), failure.retry_after());
        let (status, param) = match failure {
            Failure::Invalid { field, .. } => (StatusCode::BAD_REQUEST, Some(field)),
            Failure::Unauthorized => (StatusCode::UNAUTHORIZED, None),
            Failure::Forbidden(_) => (StatusCode::FORBIDDEN, None),
            Failure::UnknownModel { .. } => (StatusCode::NOT_FOUND, Some("model".into())),
            Failure::QueueFull { .. }
            | Failure::TenantQueueFull { .. }
            | Failure::ImagesFull { .. }
            | Failure::BodiesFull { .. }
            | Failure::RateLimited { .. } => (StatusCode::TOO_MANY_REQUESTS, None),
            Failure::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, None),
            Failure::Internal(_) => (StatusCode::INTERNAL_SERVER_ERROR, None),
        };
        Self { status, message, param, retry_after }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.into_response_as::<ErrorBody>()
    }
}

#[derive(Serialize, JsonSchema)]
pub struct ErrorBody {
    pub error: ErrorDetail,
}

#[derive(Clone, Serialize, JsonSchema)]
pub struct ErrorDetail {
    /// The HTTP status
    code: u16,
    pub message: String,
    pub r#type: &'static str,
    /// The field at fault
    #[serde(skip_serializing_if = "Option::is_none")]
    pub param: Option<String>,
}

impl From<ApiError> for ErrorBody {
    fn from(ApiError { status, message, param, .. }: ApiError) -> Self {
        let r#type = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::SERVICE_UNAVAILABLE => "unavailable_error",
            StatusCode::INTERNAL_SERVER_ERROR => "server_error",
            _ => "invalid_request_error",
        };
        Self { error: ErrorDetail { code: status.as_u16(), message, r#type, param } }
    }
}

pub async fn not_found(uri: Uri) -> ApiError {
    let path = uri.path();
    let is_route = |path: &str| routes::all().iter().any(|route| route.paths.contains(&path));
    let advice = if path.strip_prefix("/v1").is_some_and(is_route) {
        "leave /v1 out of this client's base URL"
    } else if is_route(&format!("/v1{path}")) {
        "add /v1 to this client's base URL"
    } else if path.starts_with("/api/") {
        "Ollama's own API is not served, so use an OpenAI client and /v1/chat/completions"
    } else {
        "/openapi.json lists the routes"
    };
    ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {path}: {advice}"))
}

pub async fn method_not_allowed(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
