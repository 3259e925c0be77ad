//! Lets the ports answer before there is a model to answer with.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Service;
use crate::request::Failure;

/// Long enough for open requests to hear of a failure, and for probes to see it.
const WATCHDOG_INTERVAL: Duration = Duration::from_secs(10);

/// The dialects' shared handle on the service, empty while the model loads.
#[derive(Clone, Default)]
pub struct Gate(Arc<OnceLock<Service>>);

impl Gate {
    pub fn open(&self, service: Service) {
        assert!(self.0.set(service).is_ok(), "a gate opens only once");
    }

    pub fn service(&self) -> Result<&Service, Failure> {
        self.0.get().ok_or_else(|| Failure::Unavailable("Loading model".into()))
    }

    pub fn health(&self) -> Result<(), Failure> {
        self.service()?.health()
    }

    /// Resolves once the engine has been found dead or stuck twice running.
    pub async fn lasting_failure(&self) -> Failure {
        let mut was_failing = false;
        loop {
            tokio::time::sleep(WATCHDOG_INTERVAL).await;
            match self.0.get().and_then(|service| service.engine.health().err()) {
                Some(failure) if was_failing => return failure,
                failure => was_failing = failure.is_some(),
            }
        }
    }
}
