//! The gauge of waiting requests, to which both the front end and the engine add.

use metrics::{Gauge, gauge};

use super::catalog;

/// Counts a call that has not reached the engine, until it is dropped.
pub struct WaitingCall(Gauge);

impl WaitingCall {
    pub fn start() -> Self {
        let gauge = gauge!(catalog::WAITING);
        gauge.increment(1);
        Self(gauge)
    }
}

impl Drop for WaitingCall {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}
