//! Whether the engine is making progress, as other threads see it.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::request::Failure;

pub struct Pulse {
    state: Mutex<State>,
    /// How long one step may take.
    patience: Duration,
}

#[derive(Clone, Copy)]
pub enum State {
    Idle,
    BusySince(Instant),
    Stopped,
}

impl Pulse {
    pub fn new(patience: Duration) -> Self {
        Self { state: Mutex::new(State::Idle), patience }
    }

    pub fn set(&self, state: State) {
        *self.state.lock().expect("nothing panics under this lock") = state;
    }

    pub fn health(&self) -> Result<(), Failure> {
        match self.state() {
            State::Stopped => Err(stopped()),
            State::BusySince(began) if began.elapsed() > self.patience => {
                let limit = self.patience;
                let problem = format!("a step has taken over {limit:?} (--stall-seconds)");
                Err(Failure::Unavailable(format!("the engine is stuck: {problem}")))
            }
            State::Idle | State::BusySince(_) => Ok(()),
        }
    }

    pub fn patience(&self) -> Duration {
        self.patience
    }

    fn state(&self) -> State {
        *self.state.lock().expect("nothing panics under this lock")
    }
}

pub fn stopped() -> Failure {
    Failure::Unavailable("the engine has stopped".into())
}
