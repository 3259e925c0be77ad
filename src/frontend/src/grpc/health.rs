//! `grpc.health.v1.Health`, with the same answer as `GET /health`.
//!
//! tonic's own service must be told of each change, but a stuck engine reports nothing, so this one
//! polls.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_server};

use super::proto::inference_server::SERVICE_NAME;
use crate::service::ModelRegistry;

const WATCH_INTERVAL: Duration = Duration::from_millis(250);

pub struct Health(pub Arc<ModelRegistry>);

#[tonic::async_trait]
impl health_server::Health for Health {
    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match status(&self.0, &request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("unknown service")),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let start = (self.0.clone(), request.into_inner().service, None);
        let changes = stream::unfold(start, |(models, service, last)| async move {
            loop {
                let now = status(&models, &service);
                if last != Some(now) {
                    let change = HealthCheckResponse { status: now.into() };
                    return Some((Ok(change), (models, service, Some(now))));
                }
                tokio::time::sleep(WATCH_INTERVAL).await;
            }
        });
        Ok(Response::new(changes.boxed()))
    }
}

/// The empty name stands for the whole server.
fn status(models: &ModelRegistry, service: &str) -> ServingStatus {
    match service {
        "" | SERVICE_NAME if models.health().is_ok() => ServingStatus::Serving,
        "" | SERVICE_NAME => ServingStatus::NotServing,
        _ => ServingStatus::ServiceUnknown,
    }
}
