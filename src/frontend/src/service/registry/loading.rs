//! Loads and unloads models: at the start, on a reload, on demand and when idle.
//!
//! Unloading a model only takes it out of its entry. Its open calls go on, and its memory comes back
//! when the last of them ends.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Entry, Loaded, ModelRegistry, ModelSpec, State};
use crate::request::Failure;
use crate::service::Service;

/// A load that requests wait for. Its result counts as a call, so that they all get to use the model
/// before another takes its place. It is `None` if a reload has removed the model.
pub type PendingLoad =
    Shared<BoxFuture<'static, Result<Option<(Arc<ModelSpec>, Service)>, Failure>>>;

impl ModelRegistry {
    /// Loads the first models, and then starts to take requests.
    pub async fn open(self: &Arc<Self>, specs: Vec<ModelSpec>, budget: usize) -> Result<()> {
        self.reload(specs, budget).await.into_iter().next().map_or(Ok(()), Err)?;
        self.state().is_open = true;
        Ok(())
    }

    /// Makes these the models, which together may take `budget` bytes. One that fails to load stays
    /// as it was, and its error is returned.
    pub async fn reload(
        self: &Arc<Self>,
        specs: Vec<ModelSpec>,
        budget: usize,
    ) -> Vec<anyhow::Error> {
        let _turn = self.loading.lock().await;
        let order = Vec::from_iter(specs.iter().map(|spec| spec.name.clone()));
        let removed = self.state().divide_among(&specs, budget);
        drop(removed);
        let mut errors = Vec::new();
        for spec in specs {
            let is_current = (self.state().entry(&spec.name))
                .and_then(|it| it.loaded.as_ref().map(|_| it.spec.version == spec.version));
            // An on-demand model that is in use is replaced only by a version that loads.
            if is_current.unwrap_or(spec.idle_timeout.is_some()) {
                self.install(spec, None);
            } else {
                errors.extend(self.load(spec).await.err());
            }
            let place = |entry: &Entry| order.iter().position(|name| *name == entry.spec.name);
            self.state().entries.sort_by_key(place);
        }
        // These made room for another, or for a new version that then failed.
        let is_missing =
            |entry: &&Entry| entry.loaded.is_none() && entry.spec.idle_timeout.is_none();
        let missing = Vec::from_iter(
            self.state().entries.iter().filter(is_missing).map(|it| it.spec.clone()),
        );
        for spec in missing {
            errors.extend(self.load(ModelSpec::clone(&spec)).await.err());
        }
        errors
    }

    /// The load goes on even if every request for it leaves.
    pub(super) fn load_for_requests(self: &Arc<Self>, name: String) -> PendingLoad {
        let this = self.clone();
        let task = tokio::spawn(async move {
            let _turn = this.loading.lock().await;
            let loaded = this.load_unless_loaded(&name).await;
            this.state().entry(&name).into_iter().for_each(|entry| entry.pending = None);
            loaded.map_err(|error| {
                tracing::error!("{error:#}");
                Failure::Unavailable(
                    "the model failed to load, and the server's log says why".into(),
                )
            })
        });
        task.map(|joined| joined.map_err(|it| Failure::Internal(it.to_string()))?).boxed().shared()
    }

    async fn load_unless_loaded(
        self: &Arc<Self>,
        name: &str,
    ) -> Result<Option<(Arc<ModelSpec>, Service)>> {
        let begin =
            |entry: &mut Entry| (entry.spec.clone(), entry.loaded.as_mut().map(Loaded::begin_call));
        let Some((spec, service)) = self.state().entry(name).map(begin) else { return Ok(None) };
        let service = match service {
            Some(service) => service,
            None => self.load(ModelSpec::clone(&spec)).await?,
        };
        Ok(Some((spec, service)))
    }

    async fn load(self: &Arc<Self>, spec: ModelSpec) -> Result<Service> {
        self.make_room(&spec).await;
        let service = spec.loader.load().await;
        let service = service.with_context(|| format!("cannot load {}", spec.name))?;
        Ok(self.insert(spec, service))
    }

    /// Puts a model in service, in place of any of its name, and begins a call of it.
    pub(crate) fn insert(self: &Arc<Self>, spec: ModelSpec, service: Service) -> Service {
        let service = service.watching_readers(self.client_timeout);
        let service = Service { lifecycle: self.lifecycle.clone(), ..service };
        let spec = ModelSpec { limits: service.limits(), ..spec };
        let mut loaded = Loaded::new(service, spec.memory.total, self.held.clone());
        let call = loaded.begin_call();
        self.install(spec, Some(loaded));
        call
    }

    /// Without `loaded`, the entry keeps what it has if that is of the same version.
    fn install(self: &Arc<Self>, mut spec: ModelSpec, loaded: Option<Loaded>) {
        let mut state = self.state();
        let at = state.entries.iter().position(|entry| entry.spec.name == spec.name);
        let mut old = at.map(|at| state.entries.remove(at));
        let same = old.as_mut().filter(|old| old.spec.version == spec.version && loaded.is_none());
        let mut loaded = loaded.or_else(|| {
            let Entry { spec: old, loaded, .. } = same?;
            let mut loaded = loaded.take()?;
            loaded.idle_watch.take_if(|_| old.idle_timeout != spec.idle_timeout);
            spec.limits = old.limits;
            Some(loaded)
        });
        if let Some((loaded, timeout)) = loaded.as_mut().zip(spec.idle_timeout)
            && loaded.idle_watch.is_none()
        {
            let (stop, registry) = (CancellationToken::new(), Arc::downgrade(self));
            loaded.idle_watch = Some(stop.clone().drop_guard());
            tokio::spawn(unload_when_idle(
                registry,
                spec.name.clone(),
                loaded.users(),
                timeout,
                stop,
            ));
        }
        let pending = old.as_mut().and_then(|old| old.pending.take());
        let (at, share) = (at.unwrap_or(state.entries.len()), spec.memory.total);
        state.entries.insert(at, Entry { spec: spec.into(), share, loaded, pending });
        // Freeing a tokenizer takes too long for others to wait.
        drop(state);
    }

    /// Unloads models until `spec` fits, and waits for their open calls. If that is not enough, the
    /// load itself finds out.
    async fn make_room(&self, spec: &ModelSpec) {
        let room = self.state().budget.saturating_sub(spec.memory.to_load);
        while self.state().loaded_bytes() > room {
            let Some((name, loaded)) = self.state().take_victim(&spec.name) else { break };
            tracing::info!("unloading {name} to make room for {}", spec.name);
            drop(loaded);
        }
        let most = room.max(self.state().loaded_bytes());
        _ = self.held.subscribe().wait_for(|&held| held <= most).await;
    }

    /// Starts to take requests for the models that were inserted.
    #[cfg(test)]
    pub(crate) fn open_as_it_is(&self) {
        self.state().is_open = true;
    }
}

impl State {
    /// Gives each entry its new share, and returns those that have none.
    fn divide_among(&mut self, specs: &[ModelSpec], budget: usize) -> Vec<Entry> {
        self.budget = budget;
        let is_gone = |entry: &mut Entry| {
            let spec = specs.iter().find(|spec| spec.name == entry.spec.name);
            spec.inspect(|spec| entry.share = spec.memory.total).is_none()
        };
        self.entries.extract_if(.., is_gone).collect()
    }

    fn loaded_bytes(&self) -> usize {
        self.entries.iter().flat_map(|entry| &entry.loaded).map(Loaded::bytes).sum()
    }

    /// First goes the old version of `claimant`, then a model that holds more than its share, and then
    /// the on-demand model that has been idle longest.
    fn take_victim(&mut self, claimant: &str) -> Option<(String, Loaded)> {
        let rank = |entry: &Entry| {
            let loaded = entry.loaded.as_ref()?;
            let (is_other, is_in_share) =
                (entry.spec.name != claimant, loaded.bytes() <= entry.share);
            let rank = (is_other, is_in_share, *loaded.users().borrow() > 0, loaded.used_at);
            (!is_other || !is_in_share || entry.spec.idle_timeout.is_some()).then_some(rank)
        };
        let ranked = self.entries.iter_mut().filter_map(|entry| Some((rank(entry)?, entry)));
        let (_, victim) = ranked.min_by_key(|&(rank, _)| rank)?;
        Some((victim.spec.name.clone(), victim.loaded.take()?))
    }
}

async fn unload_when_idle(
    registry: Weak<ModelRegistry>,
    name: String,
    mut users: watch::Receiver<usize>,
    timeout: Duration,
    stop: CancellationToken,
) -> Option<()> {
    loop {
        stop.run_until_cancelled(users.wait_for(|&users| users == 0)).await?.ok()?;
        _ = stop
            .run_until_cancelled(tokio::time::timeout(timeout, users.clone().changed()))
            .await?;
        let registry = registry.upgrade()?;
        let mut state = registry.state();
        // A call begins only under this lock.
        if !stop.is_cancelled() && !users.has_changed().ok()? {
            let unloaded = state.entry(&name)?.loaded.take();
            drop((state, unloaded));
            tracing::info!("unloaded {name} after {timeout:?} without a request");
            return Some(());
        }
    }
}
