//! The flags for the tiers of the prefix cache, and what all models share of them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use slabserve_engine::{DeviceMemory, DiskSettings, ModelFiles, TierSettings, TierStore};
use slabserve_executor::ExecutorLoader;
use slabserve_files::source_files;
use slabserve_frontend::telemetry::tier_logger;
use slabserve_kernels::{Device, TransferMemory};
use sysinfo::{CpuRefreshKind, System};

use super::{EngineArgs, this_program, total_host_memory};

const DEFAULT_CACHE_SIZE: ByteSize = ByteSize::gib(16);
/// A card's staging area takes one part in this many of its memory, within these bounds.
const STAGING_PARTS: usize = 32;
const MIN_STAGING_BYTES: usize = 128 << 20;
const MAX_STAGING_BYTES: usize = 512 << 20;

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Cache tiers")]
pub struct TierArgs {
    /// Keep what the prefix cache evicts in this much host memory, such as 64GiB
    #[arg(long, value_name = "SIZE")]
    host_cache: Option<ByteSize>,

    /// Keep the prefix cache in this folder too, across restarts. Prompts can be recovered from it
    #[arg(long, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,

    /// The most that --cache-dir holds [default: 16GiB]
    #[arg(long, value_name = "SIZE")]
    cache_size: Option<ByteSize>,
}

#[derive(Clone)]
pub struct SharedTiers {
    pub store: Arc<TierStore>,
    pub memory: TransferMemory,
}

impl TierArgs {
    /// `None` if no tier is on.
    pub(super) fn settings(&self) -> Result<Option<TierSettings>> {
        ensure!(
            self.cache_size.is_none() || self.cache_dir.is_some(),
            "--cache-size is the size of --cache-dir, which is not set"
        );
        ensure!(self.cache_dir.as_deref() != Some(Path::new("")), "--cache-dir is empty");
        let (host, size) = (self.host_cache.unwrap_or_default(), self.cache_size);
        if host.as_u64() > 0 {
            let total = total_host_memory()?;
            ensure!(host < total, "--host-cache is {host}, but the host has {total} of memory");
        }
        let bytes = size.unwrap_or(DEFAULT_CACHE_SIZE).as_u64();
        let disk =
            self.cache_dir.clone().filter(|_| bytes > 0).map(|dir| DiskSettings { dir, bytes });
        let settings = TierSettings { host_bytes: host.as_u64().try_into()?, disk };
        Ok(Some(settings).filter(|it| it.memory_bytes() > 0))
    }

    /// What the tiers leave of a device's memory.
    pub(super) fn memory_left(&self, device: Device, memory: DeviceMemory) -> Result<DeviceMemory> {
        let Some(settings) = self.settings()? else { return Ok(memory) };
        let taken =
            if device.has_own_memory() { staging_bytes(memory) } else { settings.memory_bytes() };
        Ok(DeviceMemory { available: memory.available.saturating_sub(taken), ..memory })
    }
}

impl SharedTiers {
    /// A model must have opened the device first.
    pub fn open(settings: &TierSettings, device: Device, memory: DeviceMemory) -> Result<Self> {
        let (host_bytes, staging) = (settings.memory_bytes(), staging_bytes(memory));
        let memory = TransferMemory::new(device, host_bytes, staging).with_context(|| {
            let size = ByteSize(host_bytes as u64);
            format!("cannot allocate {size} for the cache's tiers; lower --host-cache")
        })?;
        let largest_transfer = if device.has_own_memory() { staging } else { MAX_STAGING_BYTES };
        let store =
            TierStore::open(settings, Box::new(memory.clone()), largest_transfer, tier_logger())?;
        Ok(Self { store: Arc::new(store), memory })
    }

    pub fn identity(
        &self,
        files: &ModelFiles,
        model: &ExecutorLoader,
        meanwhile: &dyn Fn(),
    ) -> Result<[u8; 32]> {
        // MLX and the C library pick their own routines by the processor.
        let mut system = System::new()?;
        system.refresh_cpu_list(CpuRefreshKind::nothing());
        let processor = system.cpus().first().map(|cpu| cpu.brand());
        // A Mac's system compiles the kernels for its GPU.
        let compiler = System::os_version().ok().filter(|_| cfg!(target_os = "macos"));
        let settings = format!("{} {processor:?} {compiler:?}", model.fingerprint()?);
        files.identity(&settings, &self.store, meanwhile)
    }
}

/// The program stands for the version of the kernels and of each family's code.
pub fn model_files(dir: &Path, args: &EngineArgs) -> Result<ModelFiles> {
    let places = [dir].into_iter().chain(args.adapters.dirs());
    Ok(ModelFiles::new([vec![this_program()?]].into_iter().chain(places.map(source_files))))
}

fn staging_bytes(memory: DeviceMemory) -> usize {
    (memory.total / STAGING_PARTS).clamp(MIN_STAGING_BYTES, MAX_STAGING_BYTES)
}
