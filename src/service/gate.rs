//! Lets the ports answer before there is a model to answer with.

use std::sync::{Arc, OnceLock};

use super::Service;
use crate::request::Failure;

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
}
