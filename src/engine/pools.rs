//! Groups what a model's layers keep into the pools that the scheduler counts.

use anyhow::{Context, Result};
use slabserve_kernels::{Slab, Stateful};
use slabserve_scheduler::{PoolConfig, StateKind};

/// Attention layers with the same window share a pool of blocks. All recurrent state shares slots.
pub struct Pools {
    windows: Vec<Option<usize>>,
    /// One block of every pool. Zero if the model has no attention.
    pub block_bytes: usize,
    /// Zero if the model has no recurrent layer.
    pub slot_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct PoolSizes {
    /// In each pool.
    pub blocks: usize,
    pub slots: usize,
}

impl Pools {
    pub fn of(states: &[&dyn Stateful]) -> Self {
        let mut pools = Self { windows: Vec::new(), block_bytes: 0, slot_bytes: 0 };
        for state in states {
            match window_of(state.kind()) {
                None => pools.slot_bytes += state.unit_bytes(),
                Some(window) => {
                    pools.block_bytes += state.unit_bytes();
                    if !pools.windows.contains(&window) {
                        pools.windows.push(window);
                    }
                }
            }
        }
        pools
    }

    pub fn allocate(&self, states: &[&dyn Stateful], sizes: PoolSizes) -> Result<Vec<Slab>> {
        let slab = |state: &&dyn Stateful| {
            let Some(window) = window_of(state.kind()) else { return state.new_slab(sizes.slots) };
            let mut slab = state.new_slab(sizes.blocks)?;
            slab.pool = self.windows.iter().position(|&other| other == window);
            Ok(slab)
        };
        states.iter().map(slab).collect::<Result<_>>().context("cannot allocate the pools")
    }

    pub fn count(&self) -> usize {
        self.windows.len()
    }

    pub fn is_recurrent(&self) -> bool {
        self.slot_bytes > 0
    }

    /// Such a model can resume only at a checkpoint, which may lie inside a block.
    pub fn needs_checkpoints(&self) -> bool {
        self.is_recurrent() || self.windows.iter().any(Option::is_some)
    }

    pub fn bytes(&self, sizes: PoolSizes) -> usize {
        sizes
            .blocks
            .saturating_mul(self.block_bytes)
            .saturating_add(sizes.slots.saturating_mul(self.slot_bytes))
    }

    pub fn configs(&self, blocks: usize) -> Vec<PoolConfig> {
        self.windows.iter().map(|&window| PoolConfig { window, blocks }).collect()
    }
}

/// `None` if the state is not KV.
fn window_of(kind: StateKind) -> Option<Option<usize>> {
    match kind {
        StateKind::PagedKv => Some(None),
        StateKind::WindowedKv { window } => Some(Some(window)),
        StateKind::Recurrent => None,
    }
}
