//! Finds the model that a request names. It lets the ports answer before a model has loaded.

use std::sync::{Arc, RwLock};
use std::time::Duration;

use bytesize::ByteSize;

use super::admission::{Admissions, Arrival};
use super::lifecycle::Lifecycle;
use super::{Caller, Service};
use crate::request::Failure;

/// Long enough for open requests to hear of a failure, and for probes to see it.
const WATCHDOG_INTERVAL: Duration = Duration::from_secs(10);

/// Holds one model, or none while it loads.
pub struct ModelRegistry {
    service: RwLock<Option<Arc<Service>>>,
    lifecycle: Lifecycle,
    admissions: Admissions,
}

impl ModelRegistry {
    pub fn new(body_memory: ByteSize) -> Self {
        let (service, lifecycle) = Default::default();
        Self { service, lifecycle, admissions: Admissions::new(body_memory) }
    }

    /// Admits a call before its body is read. The body is known to have at least `bytes`.
    pub fn admit(&self, caller: Caller, bytes: usize) -> Result<Arrival, Failure> {
        let service = self.loaded()?;
        let arrival = self.admissions.admit(caller, bytes, service.limits())?;
        Ok(arrival.with_timeout(service.reader_timeout))
    }

    /// Returns the model that this one replaces. Its open requests go on, and a drain waits for them.
    pub fn insert(&self, service: Service) -> Option<Arc<Service>> {
        let service = Service { lifecycle: self.lifecycle.clone(), ..service };
        self.service.write().expect("nothing panics under this lock").replace(service.into())
    }

    /// The model that answers to `name`, or the default one.
    pub fn resolve(&self, name: Option<&str>) -> Result<Arc<Service>, Failure> {
        let service = self.loaded()?;
        // A lone model answers to any name, because no other could have been meant.
        if name.is_none_or(|name| service.has_name(name)) || service.adapter_names().is_empty() {
            return Ok(service);
        }
        Err(service.unknown_model())
    }

    pub fn check_loaded(&self) -> Result<(), Failure> {
        self.loaded().map(drop)
    }

    pub fn health(&self) -> Result<(), Failure> {
        self.loaded()?.health()
    }

    /// Resolves once the engine has been found dead or stuck twice in a row.
    pub async fn lasting_failure(&self) -> Failure {
        let mut was_failing = false;
        loop {
            tokio::time::sleep(WATCHDOG_INTERVAL).await;
            match self.loaded().ok().and_then(|service| service.engine.health().err()) {
                Some(failure) if was_failing => return failure,
                failure => was_failing = failure.is_some(),
            }
        }
    }

    /// Fails health checks, after `notice` refuses new requests too, and waits for the open ones.
    /// At `deadline`, fails those that remain.
    pub async fn drain(&self, notice: Duration, deadline: impl Future<Output = ()>) {
        self.lifecycle.drain(notice, deadline).await;
    }

    fn loaded(&self) -> Result<Arc<Service>, Failure> {
        let service = self.service.read().expect("nothing panics under this lock").clone();
        service.ok_or_else(|| Failure::Unavailable("Loading model".into()))
    }
}
