//! Keeps the other models serving while one loads or unloads on their thread. If they are busy, they
//! get half of the time.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use anyhow::{Error, Result};

use crate::engines::Engines;
use crate::thread::catching_panics;
use crate::watchdog::State;
use crate::{EngineId, Inbox, StepLoop};

pub struct Loading<'a> {
    engines: RefCell<&'a mut Engines>,
    inbox: &'a Inbox,
    clock: &'a dyn Fn() -> Instant,
    /// The engines are owed the time from here to now. It lies ahead if they have had too much.
    even_at: Cell<Instant>,
    failure: RefCell<Option<Error>>,
}

impl<'a> Loading<'a> {
    pub fn new(engines: &'a mut Engines, inbox: &'a Inbox, clock: &'a dyn Fn() -> Instant) -> Self {
        Self {
            engines: engines.into(),
            inbox,
            clock,
            even_at: clock().into(),
            failure: None.into(),
        }
    }

    /// Steps the engines for the time that they are owed, and leaves no step in flight.
    pub fn give_turn(&self) {
        let (began, mut failure) = ((self.clock)(), self.failure.borrow_mut());
        let Some(owed) = began.checked_duration_since(self.even_at.get()) else { return };
        if failure.is_none() {
            *failure = catching_panics(|| self.step_until(began + owed)).err();
            self.inbox.watchdog.set(State::Idle);
        }
        let ended = (self.clock)();
        self.even_at.set(ended + (ended - began).saturating_sub(owed));
    }

    pub fn insert(&self, step_loop: StepLoop) -> EngineId {
        self.engines.borrow_mut().insert(step_loop)
    }

    /// Fails if a step did, which is fatal.
    pub fn finish(self) -> Result<()> {
        self.failure.into_inner().map_or(Ok(()), Err)
    }

    fn step_until(&self, deadline: Instant) -> Result<()> {
        let mut engines = self.engines.borrow_mut();
        loop {
            self.inbox.watchdog.set(State::BusySince(Instant::now()));
            _ = engines.handle(self.inbox.receive_requests(), self.inbox)?;
            engines.step(self.clock)?;
            if engines.is_idle() || (self.clock)() >= deadline {
                return engines.flush();
            }
        }
    }
}
