//! A loaded model: the calls that use it, and the memory that it holds until the last has ended.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::DropGuard;

use crate::service::{Activity, Caller, Service};

/// Dropping this unloads the model, once no call uses it.
pub struct Loaded {
    service: Service,
    shared: Arc<Shared>,
    /// When its latest call began.
    pub used_at: Instant,
    /// Ends the task that unloads the model when it is idle.
    pub idle_watch: Option<DropGuard>,
}

/// Held by a call, and dropped after its hold on the engine.
pub struct InUse(Arc<Shared>);

struct Shared {
    users: watch::Sender<usize>,
    bytes: usize,
    /// The sum of `bytes` over all models, those that only finish their calls included.
    held: watch::Sender<usize>,
}

impl Loaded {
    pub fn new(service: Service, bytes: usize, held: watch::Sender<usize>) -> Self {
        held.send_modify(|held| *held += bytes);
        let shared = Shared { users: Default::default(), bytes, held }.into();
        Self { service, shared, used_at: Instant::now(), idle_watch: None }
    }

    pub fn begin_call(&mut self) -> Service {
        self.used_at = Instant::now();
        self.shared.users.send_modify(|users| *users += 1);
        Service { in_use: Some(InUse(self.shared.clone()).into()), ..self.service.clone() }
    }

    pub fn activity(&self, caller: &Caller) -> Vec<Activity> {
        self.service.activity(caller)
    }

    pub fn bytes(&self) -> usize {
        self.shared.bytes
    }

    pub fn users(&self) -> watch::Receiver<usize> {
        self.shared.users.subscribe()
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.users.send_modify(|users| *users -= 1);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.held.send_modify(|held| *held -= self.bytes);
    }
}
