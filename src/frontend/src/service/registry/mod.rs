//! Finds the model that a request names. It lets the ports answer before any model has loaded.
//!
//! `loading.rs` decides which models are in memory.

mod loaded;
mod loading;
mod spec;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytesize::ByteSize;
pub use loaded::InUse;
use loaded::Loaded;
use loading::PendingLoad;
pub use spec::{ModelLoader, ModelSpec};
use tokio::sync::watch;

use super::admission::{Admissions, Arrival};
use super::lifecycle::Lifecycle;
use super::{Activity, Caller, Service, check_task};
use crate::request::{Failure, Limits, Task};

/// Long enough for open requests to hear of a failure, and for probes to see it.
const WATCHDOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct ModelRegistry {
    state: Mutex<State>,
    /// Held while a model loads, so that only one at a time counts on the free memory.
    loading: tokio::sync::Mutex<()>,
    /// The bytes of all models in memory.
    held: watch::Sender<usize>,
    lifecycle: Lifecycle,
    admissions: Admissions,
    /// How long a reply may go unread, and how far a body may fall behind.
    client_timeout: Duration,
}

#[derive(Default)]
struct State {
    /// In the order of the config file.
    entries: Vec<Entry>,
    /// The bytes that the models in memory may take together.
    budget: usize,
    /// Set once the first models have loaded.
    is_open: bool,
}

struct Entry {
    spec: Arc<ModelSpec>,
    /// The bytes that the latest division of memory gives the model. It may hold more from before.
    share: usize,
    loaded: Option<Loaded>,
    pending: Option<PendingLoad>,
}

impl ModelRegistry {
    pub fn new(body_memory: ByteSize, client_timeout: Duration) -> Self {
        let (state, loading, held, lifecycle) = Default::default();
        let admissions = Admissions::new(body_memory);
        Self { state, loading, held, lifecycle, admissions, client_timeout }
    }

    /// Admits a call before its body is read. The body is known to have at least `bytes`.
    pub fn admit(&self, caller: Caller, bytes: usize) -> Result<Arrival, Failure> {
        // The call's model is not yet known, so there is room for as many as all models take.
        let add = |sum: Limits, it: Limits| Limits {
            max_num_seqs: sum.max_num_seqs.saturating_add(it.max_num_seqs),
            max_queue: sum.max_queue.saturating_add(it.max_queue),
            ..sum
        };
        let limits = self.open_state()?.entries.iter().map(|entry| entry.spec.limits).reduce(add);
        let arrival = self.admissions.admit(caller, bytes, limits.ok_or_else(loading)?)?;
        Ok(arrival.with_timeout(Some(self.client_timeout)))
    }

    /// The model that answers to `name`, or else the first that can do `task`. It is loaded if need
    /// be, and stays so while the result or any of its replies is alive.
    pub async fn resolve(
        self: &Arc<Self>,
        caller: &Caller,
        name: Option<&str>,
        task: Option<Task>,
    ) -> Result<Service, Failure> {
        loop {
            let (spec, pending) = {
                let mut state = self.open_state()?;
                let entry = state.find(caller, name, task)?;
                if let Some(loaded) = &mut entry.loaded {
                    return Ok(loaded.begin_call());
                }
                self.lifecycle.check_accepting()?;
                // A load that has panicked could not take itself out.
                entry.pending.take_if(|pending| pending.peek().is_some());
                let start = || self.load_for_requests(entry.spec.name.clone());
                (entry.spec.clone(), entry.pending.get_or_insert_with(start).clone())
            };
            let limit = spec.limits.queue_timeout;
            let loaded = tokio::time::timeout(limit, self.lifecycle.until_closed(pending)).await;
            let loaded =
                loaded.map_err(|_| Failure::waited_too_long(limit, "for its model"))???;
            // After a reload, the name may mean something else.
            if let Some((_, service)) = loaded.filter(|(it, _)| it.version == spec.version) {
                return Ok(service);
            }
        }
    }

    /// Like [`resolve`](Self::resolve), but gives `None` in place of waiting for a model to load.
    pub fn resolve_if_loaded(
        &self,
        caller: &Caller,
        name: Option<&str>,
        task: Option<Task>,
    ) -> Result<Option<Service>, Failure> {
        Ok(self.open_state()?.find(caller, name, task)?.loaded.as_mut().map(Loaded::begin_call))
    }

    /// The caller's open replies on a model, and its limits. Asking is no use of the model.
    pub fn activity(
        &self,
        caller: &Caller,
        name: Option<&str>,
    ) -> Result<(Vec<Activity>, Limits), Failure> {
        let mut state = self.open_state()?;
        let Entry { loaded, spec, .. } = state.find(caller, name, Some(Task::Generate))?;
        Ok((loaded.as_ref().map_or_else(Vec::new, |it| it.activity(caller)), spec.limits))
    }

    /// Describes the model that [`resolve`](Self::resolve) would give, and does not load it.
    pub fn describe(&self, caller: &Caller, name: Option<&str>) -> Result<Arc<ModelSpec>, Failure> {
        Ok(self.open_state()?.find(caller, name, None)?.spec.clone())
    }

    /// Every model, whoever may use it.
    pub fn specs(&self) -> Result<Vec<Arc<ModelSpec>>, Failure> {
        Ok(self.open_state()?.entries.iter().map(|entry| entry.spec.clone()).collect())
    }

    /// The error for a name that no model of this caller has.
    pub fn unknown_model(&self, caller: &Caller) -> Failure {
        self.state().unknown_model(caller)
    }

    pub fn check_loaded(&self) -> Result<(), Failure> {
        self.open_state().map(drop)
    }

    pub fn health(&self) -> Result<(), Failure> {
        self.check_loaded()?;
        self.lifecycle.check_welcoming()?;
        self.engine_health()
    }

    /// Resolves once the engine has been found dead or stuck twice in a row.
    pub async fn lasting_failure(&self) -> Failure {
        let mut was_failing = false;
        loop {
            tokio::time::sleep(WATCHDOG_INTERVAL).await;
            match self.engine_health().err() {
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

    fn engine_health(&self) -> Result<(), Failure> {
        self.state().entries.iter().try_for_each(|entry| entry.spec.loader.health())
    }

    fn open_state(&self) -> Result<MutexGuard<'_, State>, Failure> {
        Some(self.state()).filter(|state| state.is_open).ok_or_else(loading)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}

impl State {
    /// A model that the caller may not use is not told apart from one that does not exist.
    fn find(
        &mut self,
        caller: &Caller,
        name: Option<&str>,
        task: Option<Task>,
    ) -> Result<&mut Entry, Failure> {
        let is_meant = |spec: &ModelSpec| {
            name.is_none_or(|name| spec.answers_to_any_name || spec.has_name(name))
                && spec.allows(caller, name)
        };
        let check = |entry: &Entry| task.map_or(Ok(()), |task| check_task(entry.spec.limits, task));
        let meant = self.entries.iter().enumerate().filter(|(_, entry)| is_meant(&entry.spec));
        let found = meant.min_by_key(|(_, entry)| check(entry).is_err());
        let (index, entry) = found.ok_or_else(|| self.unknown_model(caller))?;
        check(entry)?;
        Ok(&mut self.entries[index])
    }

    fn unknown_model(&self, caller: &Caller) -> Failure {
        let served = self.entries.iter().flat_map(|entry| entry.spec.names_for(caller));
        Failure::UnknownModel { served: served.cloned().collect() }
    }

    fn entry(&mut self, name: &str) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.spec.name == name)
    }
}

fn loading() -> Failure {
    Failure::Unavailable("Loading model".into())
}
