//! Whether the model fits the device, and how large the pools can be beside it.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use slabserve_kernels::{Backend, Device, free_gpu_memory};
use slabserve_scheduler::BLOCK_TOKENS;
use sysinfo::System;

use super::EngineOptions;
use super::pools::{PoolSizes, Pools};

/// Slots are counted in 32 bits.
const MAX_POOL_TOKENS: usize = 1 << 30;

/// The rest is for the driver, its libraries and fragmentation.
const USABLE_GPU_PERCENT: usize = 92;

/// One to run in, and three checkpoints.
const SLOTS_A_SEQUENCE: usize = 4;

pub struct Capacity {
    device: Device,
    tuned: bool,
    /// Before the model was loaded.
    usable: usize,
    cache_limit: usize,
    weights: usize,
}

pub struct Demand {
    /// What MLX held at the height of the warm-up.
    pub peak: usize,
    pub parallel: usize,
    pub context: usize,
}

impl Capacity {
    /// Refuses weights that cannot fit, before any is read.
    pub fn measure(backend: &Backend, weights: usize, cache_limit: usize) -> Result<Self> {
        let (free, usable) = match backend.device() {
            Device::Cpu => host_memory()?,
            Device::Gpu => free_gpu_memory().map(|free| (free, free / 100 * USABLE_GPU_PERCENT))?,
        };
        ensure!(
            weights < usable,
            "the model is too large for the {}: its weights take {}, and {} of the {} there can be used",
            backend.device(),
            size(weights),
            size(usable),
            size(free),
        );
        Ok(Self {
            device: backend.device(),
            tuned: backend.is_tuned(),
            usable,
            cache_limit,
            weights,
        })
    }

    /// As many as the warm-up can safely use.
    pub fn scratch_slots(&self, pools: &Pools) -> usize {
        ((self.usable - self.weights) / 4 / pools.slot_bytes.max(1)).max(1)
    }

    pub fn pool_sizes(
        &self,
        options: &EngineOptions,
        pools: &Pools,
        demand: Demand,
    ) -> Result<PoolSizes> {
        let taken = demand.peak.max(self.weights).saturating_add(self.cache_limit);
        let room = self.usable.saturating_sub(taken);
        // A host has other programs, and portable attention copies what it reads.
        let share = if self.device == Device::Gpu && self.tuned { room } else { room / 2 };
        let fitting = |bytes: usize, unit: usize| -> Result<usize> {
            ensure!(
                bytes >= unit,
                "no memory is left for the pools: weights, activations and MLX's cache take {} of {}; \
                 lower --batch-size, --mlx-cache-limit or --state-slots",
                size(taken),
                size(self.usable),
            );
            Ok(bytes / unit)
        };

        let mut sizes = PoolSizes { blocks: 0, slots: 0 };
        if pools.is_recurrent() {
            let bytes = if pools.block_bytes > 0 { share / 2 } else { share };
            let default = || {
                fitting(bytes, pools.slot_bytes)
                    .map(|slots| slots.min(SLOTS_A_SEQUENCE * demand.parallel))
            };
            sizes.slots = options.state_slots.map_or_else(default, Ok)?;
        }
        if pools.block_bytes > 0 {
            let most = MAX_POOL_TOKENS / BLOCK_TOKENS;
            sizes.blocks = match (options.kv_tokens, options.kv_memory) {
                (Some(tokens), _) => tokens.get().div_ceil(BLOCK_TOKENS),
                (_, Some(bytes)) => usize::try_from(bytes.as_u64())? / pools.block_bytes,
                _ => {
                    let useful =
                        demand.parallel.saturating_mul(demand.context.div_ceil(BLOCK_TOKENS));
                    fitting(share.saturating_sub(pools.bytes(sizes)), pools.block_bytes)?
                        .min(useful)
                        .min(most)
                }
            };
            ensure!(
                sizes.blocks > 0,
                "--kv-memory must hold one block, which takes {}",
                size(pools.block_bytes)
            );
            ensure!(sizes.blocks <= most, "the KV pool can hold at most {MAX_POOL_TOKENS} tokens");
        }

        if pools.bytes(sizes) > room {
            let (wanted, room) = (size(pools.bytes(sizes)), size(room));
            let problem = format!(
                "the pools take {wanted}, but only {room} is left after the weights and activations"
            );
            // On a host, a page costs nothing until it is used.
            ensure!(
                self.device == Device::Cpu,
                "{problem}: lower --kv-tokens, --kv-memory or --state-slots"
            );
            tracing::warn!("{problem}; the process may be killed when they fill");
        }
        Ok(sizes)
    }
}

/// All the memory of the machine or its cgroup, and the part that other programs leave.
fn host_memory() -> Result<(usize, usize)> {
    let mut system = System::new()?;
    system.refresh_memory();
    let (mut total, mut available) = (system.total_memory(), system.available_memory());
    if let Some(cgroup) = system.cgroup_limits() {
        // Its own figure for free memory counts cached files as used.
        total = total.min(cgroup.total_memory);
        available = available.min(total.saturating_sub(cgroup.rss));
    }
    Ok((total as usize, available as usize))
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}
