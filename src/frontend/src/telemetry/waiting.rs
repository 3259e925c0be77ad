//! The gauge of waiting requests, to which both the front end and the engine add.

use std::cell::Cell;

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

/// Replaces the count that this thread's engine reported last.
pub fn record_queue_length(waiting: usize) {
    thread_local! {
        static LAST: Cell<usize> = const { Cell::new(0) };
    }
    gauge!(catalog::WAITING).increment(waiting as f64 - LAST.replace(waiting) as f64);
}
