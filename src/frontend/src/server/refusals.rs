//! The middleware that every response of both ports passes through, which logs the refusals.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use tonic::{Code, Status};

use crate::service::Caller;
use crate::telemetry::{Refusal, RefusalLog};

pub async fn log(State(log): State<Arc<RefusalLog>>, request: Request, next: Next) -> Response {
    let tenant = request.extensions().get::<Caller>().map(|caller| caller.tenant.name.clone());
    // A failed health check is an answer.
    let is_probe = matches!(request.uri().path(), "/health" | "/v1/health");
    let mut response = next.run(request).await;
    if let Some(refusal) = refusal_in(&mut response).filter(|_| !is_probe) {
        log.record(tenant, refusal);
    }
    response
}

fn refusal_in(response: &mut Response) -> Option<Refusal> {
    if response.status().as_u16() >= 400 {
        let status = response.status();
        let bare = || Refusal::new(status.as_str().into(), &status.to_string());
        return Some(response.extensions_mut().remove().unwrap_or_else(bare));
    }
    // gRPC puts the status among the headers if a call ends before its first message.
    let status = Status::from_header_map(response.headers())?;
    let name = format!("{:?}", status.code());
    match status.code() {
        Code::Ok => None,
        Code::InvalidArgument => Some(Refusal::invalid(name, status.message())),
        _ => Some(Refusal::new(name, status.message())),
    }
}
