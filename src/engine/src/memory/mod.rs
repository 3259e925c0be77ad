//! Whether the model fits the device, and how large the pools can be beside it.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use slabserve_kernels::{Device, free_gpu_memory};
use slabserve_scheduler::BLOCK_TOKENS;
use sysinfo::{Pid, Process, ProcessesToUpdate, System};

use super::EngineOptions;
use super::pools::{PoolSizes, Pools};

/// Kernels count tokens in 32 bits.
const MAX_POOL_TOKENS: usize = 1 << 30;
const MAX_BLOCKS: usize = MAX_POOL_TOKENS / BLOCK_TOKENS;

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
    pub step_tokens: usize,
}

/// A device's, before the model is loaded.
pub struct Memory {
    device: Device,
    free: usize,
    usable: usize,
}

impl Memory {
    pub fn measure(device: Device) -> Result<Self> {
        match device {
            Device::Cpu => host_memory().map(|(free, usable)| Self { device, free, usable }),
            Device::Gpu => Ok(Self::given(device, free_gpu_memory()?)),
        }
    }

    pub fn given(device: Device, free: usize) -> Self {
        let usable = if device == Device::Gpu { free / 100 * USABLE_GPU_PERCENT } else { free };
        Self { device, free, usable }
    }
}

impl Capacity {
    /// Refuses weights that cannot fit, before any is read.
    pub fn new(memory: Memory, tuned: bool, weights: usize, cache_limit: usize) -> Result<Self> {
        let Memory { device, free, usable } = memory;
        ensure!(
            weights < usable,
            "the model is too large for the {device}: its weights take {}, and {} of the {} there can be used",
            size(weights),
            size(usable),
            size(free),
        );
        Ok(Self { device, tuned, usable, cache_limit, weights })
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

        // What was asked for comes first; the defaults share what that leaves.
        let asked_blocks = asked_blocks(options, pools)?;
        let asked_slots = if pools.is_recurrent() { options.state_slots } else { Some(0) };
        let mut sizes =
            PoolSizes { blocks: asked_blocks.unwrap_or(0), slots: asked_slots.unwrap_or(0) };
        if asked_slots.is_none() {
            let bytes = if asked_blocks.is_none() {
                share / 2
            } else {
                share.saturating_sub(pools.bytes(sizes))
            };
            sizes.slots = (bytes / pools.slot_bytes).clamp(1, SLOTS_A_SEQUENCE * demand.parallel);
        }
        if asked_blocks.is_none() {
            let useful = demand
                .parallel
                .saturating_mul(pools.blocks_for(demand.context, demand.step_tokens));
            sizes.blocks = (share.saturating_sub(pools.bytes(sizes)) / pools.block_bytes)
                .min(useful)
                .min(MAX_BLOCKS);
            ensure!(
                sizes.blocks > 0,
                "no memory is left for the KV pool: weights, activations and MLX's cache take {} of {}; \
                 lower --batch-size, --mlx-cache-limit or --state-slots",
                size(taken),
                size(self.usable),
            );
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

fn asked_blocks(options: &EngineOptions, pools: &Pools) -> Result<Option<usize>> {
    let blocks = match (options.kv_tokens, options.kv_memory) {
        _ if pools.block_bytes == 0 => return Ok(Some(0)),
        (Some(tokens), _) => tokens.get().div_ceil(BLOCK_TOKENS),
        (_, Some(bytes)) => usize::try_from(bytes.as_u64())? / pools.block_bytes,
        _ => return Ok(None),
    };
    ensure!(blocks > 0, "--kv-memory must hold one block, which takes {}", size(pools.block_bytes));
    ensure!(blocks <= MAX_BLOCKS, "the KV pool can hold at most {MAX_POOL_TOKENS} tokens");
    Ok(Some(blocks))
}

/// That of the machine or its cgroup.
pub fn total_host_memory() -> Result<ByteSize> {
    host_memory().map(|(total, _)| size(total))
}

/// All the memory of the machine or its cgroup, and the part that other programs leave.
fn host_memory() -> Result<(usize, usize)> {
    let mut system = System::new()?;
    system.refresh_memory();
    let (mut total, mut available) = (system.total_memory(), system.available_memory());
    // The system's own figure is that of the root cgroup: a container's, but not a service's.
    let pid = Pid::from_u32(std::process::id());
    _ = system.refresh_processes(ProcessesToUpdate::Some(&[pid]), false);
    let own = system.process(pid).and_then(Process::cgroup_limits);
    for cgroup in own.into_iter().chain(system.cgroup_limits()) {
        // Its own figure for free memory counts cached files as used.
        total = total.min(cgroup.total_memory);
        available = available.min(total.saturating_sub(cgroup.rss));
    }
    Ok((total as usize, available as usize))
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}
