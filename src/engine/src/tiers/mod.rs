//! The host and disk tiers of the prefix cache.
//!
//! All models share one [`TierStore`]. Each has its own [`Tiers`], which between two steps moves its
//! loads and stores on as far as it can without waiting. docs/prefix-cache.md has the design.

pub(crate) mod disk;
mod folder;
mod identity;
mod index;
mod loads;
mod lru;
mod speeds;
mod store;
mod stores;
#[cfg(test)]
mod tests;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
pub use identity::ModelFiles;
use index::ModelIndex;
pub use index::TenantNames;
use loads::Loads;
use slabserve_core::{BLOCK_TOKENS, BlockId, CacheUnit, SlotId};
use slabserve_scheduler::{Scheduler, TierConfig};
pub use store::{DiskSettings, Tier, TierFault, TierLogger, TierSettings, TierStat, TierStore};
use stores::Stores;

use crate::pipeline::Pipeline;
use crate::requests::Requests;

/// A transfer takes units until it has this many bytes, or [`BATCH_UNITS`] of them.
const BATCH_BYTES: usize = 32 << 20;
const BATCH_UNITS: usize = 256;

/// Where steps overlap, a load lasts two of them. It must save one part in this many of a full one.
const STEP_PARTS_TO_SAVE: usize = 8;

pub struct Tiers {
    index: Rc<ModelIndex>,
    loads: Loads,
    stores: Stores,
}

impl Tiers {
    /// `identity` is a digest of all that decides the model's bits. Returns `None` if the model has
    /// nothing that the tiers can take.
    pub fn new(
        store: Arc<TierStore>,
        identity: [u8; 32],
        tenant_names: TenantNames,
        pipeline: &mut Pipeline,
        scheduler: &mut Scheduler,
    ) -> Option<Self> {
        let (config, overlaps) = (scheduler.config().clone(), pipeline.overlaps());
        let copier = pipeline.executor_mut().copier().filter(|_| config.prefix_cache)?;
        let block = |pool| copier.unit_bytes(CacheUnit::Block { pool, block: BlockId(0) });
        let block_bytes = Vec::from_iter((0..config.pools.len()).map(block));
        let slot_bytes = copier.unit_bytes(CacheUnit::Slot(SlotId(0)));
        let largest_batch = BATCH_BYTES + block_bytes.iter().sum::<usize>() + slot_bytes;
        if largest_batch > store.largest_transfer {
            tracing::warn!("this model's state is too large for the tiers of the prefix cache");
            return None;
        }

        let kv_bytes = config.pools.iter().zip(&block_bytes).map(|(pool, it)| pool.blocks * it);
        let pool_bytes = kv_bytes.sum::<usize>() + config.state_slots.unwrap_or(0) * slot_bytes;
        let least = if overlaps { config.max_batch_tokens / STEP_PARTS_TO_SAVE } else { 0 };
        let tier_config = TierConfig {
            store_ahead: store.store_ahead(pool_bytes),
            min_load_tokens: least.max(BLOCK_TOKENS),
        };
        let index =
            Rc::new(ModelIndex::new(store, identity, tenant_names, block_bytes, slot_bytes));
        scheduler.set_tiers(index.clone(), tier_config);
        Some(Self { index, loads: Loads::default(), stores: Stores::new(largest_batch) })
    }

    /// Loads go first, since requests wait for them.
    pub fn advance(
        &mut self,
        now: Instant,
        requests: &mut Requests,
        pipeline: &mut Pipeline,
    ) -> Result<()> {
        let (computed, scheduler) = (&mut requests.computed_tokens, &mut requests.scheduler);
        let full_step = scheduler.config().max_batch_tokens;
        self.index.speeds.borrow_mut().note_step(now, std::mem::take(computed), full_step);
        let is_stepping = !pipeline.is_empty();
        let mut copier = pipeline.executor_mut().copier().expect("it had one at the start");
        self.loads.advance(now, &self.index, scheduler, &mut *copier)?;
        self.stores.advance(now, is_stepping, &self.index, scheduler, &mut *copier)
    }

    pub fn is_idle(&self, scheduler: &Scheduler) -> bool {
        self.loads.is_idle() && self.stores.is_idle() && !scheduler.has_store_due()
    }

    /// Keeps a loop that has nothing to run from spinning while transfers are in flight.
    pub fn wait_for_transfers(&self) {
        if !(self.loads.is_idle() && self.stores.is_idle()) {
            std::thread::sleep(self.index.store.poll_interval);
        }
    }

    /// Takes what is not yet stored off the device, before the pools are freed.
    pub fn close(
        &mut self,
        requests: &mut Requests,
        pipeline: &mut Pipeline,
        meanwhile: &dyn Fn(),
    ) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < self.store().closing_time && !self.is_idle(&requests.scheduler) {
            self.advance(Instant::now(), requests, pipeline)?;
            self.wait_for_transfers();
            meanwhile();
        }
        Ok(())
    }

    pub fn store(&self) -> &Arc<TierStore> {
        &self.index.store
    }
}
