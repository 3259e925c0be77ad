//! The gRPC dialect: `slabserve.v1.Inference`, with the standard health and reflection services.

mod codec;
mod deadline;
mod health;
mod inference;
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

use axum::middleware::{from_fn, map_response};
use axum::response::Response;
use tonic::service::Routes;
use tonic::{Code, Status};
use tonic_health::pb::health_server::HealthServer;

use crate::service::Gate;
pub use deadline::note_deadlines;
use proto::inference_server::InferenceServer;

pub fn routes(gate: Gate, max_body: usize) -> anyhow::Result<Routes> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let inference = InferenceServer::new(inference::Inference(gate.clone()));
    let routes = Routes::new(inference.max_decoding_message_size(max_body))
        .add_service(HealthServer::new(health::Health(gate)))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let router = routes.into_axum_router().layer(from_fn(deadline::until_the_response));
    Ok(router.layer(map_response(standardise_too_large)).into())
}

/// tonic refuses an oversized message with OUT_OF_RANGE, a code that nothing else here uses.
/// The gRPC specification, and so every client, expects RESOURCE_EXHAUSTED.
async fn standardise_too_large(response: Response) -> Response {
    match Status::from_header_map(response.headers()) {
        Some(status) if status.code() == Code::OutOfRange => {
            Status::resource_exhausted(format!("{} (--max-body)", status.message())).into_http()
        }
        _ => response,
    }
}
