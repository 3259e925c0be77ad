//! Tells other threads whether the engine is making progress.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::request::Failure;

pub struct Watchdog {
    state: Mutex<State>,
    /// How long one step may take.
    pub timeout: Duration,
}

#[derive(Clone, Copy)]
pub enum State {
    Idle,
    BusySince(Instant),
    Stopped,
}

impl Watchdog {
    pub fn new(timeout: Duration) -> Self {
        Self { state: Mutex::new(State::Idle), timeout }
    }

    pub fn set(&self, state: State) {
        *self.state.lock().expect("nothing panics under this lock") = state;
    }

    pub fn health(&self) -> Result<(), Failure> {
        let state = *self.state.lock().expect("nothing panics under this lock");
        match state {
            State::Stopped => Err(Failure::engine_stopped()),
            State::BusySince(began) if began.elapsed() > self.timeout => {
                let problem = format!("a step has taken over {:?} (--stall-seconds)", self.timeout);
                Err(Failure::Unavailable(format!("the engine is stuck: {problem}")))
            }
            State::Idle | State::BusySince(_) => Ok(()),
        }
    }
}
