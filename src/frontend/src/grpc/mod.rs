//! The gRPC API: `slabserve.v1.Inference`, with the standard health and reflection services.

mod admission;
mod codec;
mod deadline;
mod health;
mod inference;
mod pooling;
mod replies;
mod requests;
mod sampling;
#[cfg(test)]
mod tests;

/// The messages, server and client generated from `proto/`.
pub mod proto {
    tonic::include_proto!("slabserve.v1");

    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}

use std::sync::Arc;

use axum::Router;
use axum::middleware::{from_fn, from_fn_with_state, map_response};
use axum::response::Response;
use tonic::codec::CompressionEncoding::Gzip;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::{Code, Request, Status};
use tonic_health::pb::health_server::HealthServer;

use crate::request::Failure;
use crate::service::{Caller, ModelRegistry};
use crate::telemetry;
use proto::inference_server::InferenceServer;

/// The limit on the messages of calls that are not admitted, most of which need no key.
const MAX_SMALL_MESSAGE: usize = 4 << 10;

pub fn router(models: Arc<ModelRegistry>, max_body: usize) -> anyhow::Result<Router> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let inference = InferenceServer::new(inference::Inference(models.clone()));
    let inference = inference.max_decoding_message_size(max_body).send_compressed(Gzip);
    let routes = Routes::new(InterceptedService::new(inference, require_caller))
        .add_service(
            HealthServer::new(health::Health(models.clone()))
                .accept_compressed(Gzip)
                .max_decoding_message_size(MAX_SMALL_MESSAGE),
        )
        .add_service(
            reflection()
                .build_v1()?
                .accept_compressed(Gzip)
                .max_decoding_message_size(MAX_SMALL_MESSAGE),
        )
        .add_service(
            reflection()
                .build_v1alpha()?
                .accept_compressed(Gzip)
                .max_decoding_message_size(MAX_SMALL_MESSAGE),
        );
    let router = routes
        .into_axum_router()
        .layer(from_fn_with_state((models, max_body), admission::admit))
        .layer(from_fn(deadline::until_the_response));
    Ok(router.layer(map_response(standardise_too_large)))
}

/// Answers a call that is rejected before routing.
pub fn refuse(_: axum::extract::Request, failure: Failure) -> Response {
    replies::status(failure).into_http()
}

/// Runs before the message is read.
fn require_caller(request: Request<()>) -> Result<Request<()>, Status> {
    caller(&request).inspect_err(|_| telemetry::record_unauthorized()).map_err(replies::status)?;
    Ok(request)
}

fn caller<T>(request: &Request<T>) -> Result<Caller, Failure> {
    request.extensions().get().cloned().ok_or(Failure::Unauthorized)
}

/// tonic refuses an oversized message with OUT_OF_RANGE, a code that nothing else here uses.
/// The gRPC specification, and so every client, expects RESOURCE_EXHAUSTED.
async fn standardise_too_large(response: Response) -> Response {
    match Status::from_header_map(response.headers()) {
        Some(status) if status.code() == Code::OutOfRange => {
            Status::resource_exhausted(status.message()).into_http()
        }
        _ => response,
    }
}
