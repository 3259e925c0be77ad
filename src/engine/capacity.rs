//! Whether the model fits the device, and how large a KV pool fits beside it.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use slabserve_kernels::{Backend, Device, free_gpu_memory};
use slabserve_scheduler::BLOCK_TOKENS;
use sysinfo::System;

use super::EngineOptions;

/// Slots are counted in 32 bits.
const MAX_POOL_TOKENS: usize = 1 << 30;

/// The rest is for the driver, its libraries and fragmentation.
const USABLE_GPU_PERCENT: usize = 92;

pub struct Capacity {
    device: Device,
    tuned: bool,
    /// Before the model was loaded.
    usable: usize,
    cache_limit: usize,
    weights: usize,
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

    /// Call it after the warm-up, whose peak it counts.
    pub fn pool_blocks(
        &self,
        options: &EngineOptions,
        block_bytes: usize,
        parallel: usize,
        context: usize,
    ) -> Result<usize> {
        let taken =
            mlx_rs::memory::peak_memory()?.max(self.weights).saturating_add(self.cache_limit);
        let room = self.usable.saturating_sub(taken);
        let asked = match (options.kv_tokens, options.kv_memory) {
            (Some(tokens), _) => tokens.get().div_ceil(BLOCK_TOKENS),
            (_, Some(bytes)) => usize::try_from(bytes.as_u64())? / block_bytes,
            _ => {
                // A host has other programs, and portable attention copies what it reads.
                let share = if self.device == Device::Gpu && self.tuned { room } else { room / 2 };
                let useful = parallel.saturating_mul(context.div_ceil(BLOCK_TOKENS));
                ensure!(
                    share >= block_bytes,
                    "no memory is left for the KV pool: weights, activations and MLX's cache take {} of {}; \
                     lower --batch-size or --mlx-cache-limit",
                    size(taken),
                    size(self.usable),
                );
                (share / block_bytes).min(useful).min(MAX_POOL_TOKENS / BLOCK_TOKENS)
            }
        };
        ensure!(asked > 0, "--kv-memory must hold one block, which takes {}", size(block_bytes));
        ensure!(
            asked <= MAX_POOL_TOKENS / BLOCK_TOKENS,
            "the KV pool can hold at most {MAX_POOL_TOKENS} tokens"
        );
        if asked * block_bytes > room {
            let problem = format!(
                "the KV pool takes {}, but only {} is left after the weights and activations",
                size(asked * block_bytes),
                size(room)
            );
            // On a host, a page costs nothing until it is used.
            ensure!(self.device == Device::Cpu, "{problem}: lower --kv-tokens or --kv-memory");
            tracing::warn!("{problem}; the process may be killed when it fills");
        }
        Ok(asked)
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
