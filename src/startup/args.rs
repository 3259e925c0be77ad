//! The engine's flags.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use slabserve_kernels::Device;

use super::adapters::AdapterArgs;
use super::tiers::TierArgs;

const MAX_DRAFT_TOKENS: u64 = 256;
const MAX_THREADS: u64 = 1024;
const MAX_SLOTS: u64 = 1 << 20;
const MAX_KV_SIZE: u64 = 1 << 30;
const MAX_STEP_TOKENS: u64 = 1 << 16;

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Engine")]
pub struct EngineArgs {
    #[command(flatten)]
    pub hardware: DeviceArgs,

    /// Which kernels to run; `portable` uses plain MLX operations only
    #[arg(long, value_enum, default_value_t = Kernels::Tuned)]
    pub kernels: Kernels,

    /// Quantise the weights as they load
    #[arg(long, value_enum, value_name = "TYPE")]
    pub quantize: Option<Quantize>,

    /// Most sequences in a step [default: 32 on a CPU, 256 on an NVIDIA card, 8 to 32 on a Mac]
    #[arg(long, visible_alias = "max-num-seqs", value_name = "N")]
    #[arg(value_parser = up_to(MAX_STEP_TOKENS))]
    pub parallel: Option<usize>,

    /// Token budget of one step [default: 128 on a CPU, 128 to 512 on a Mac, 1024 with tuned CUDA
    /// kernels (8192 for an encoder), else 512]
    #[arg(long, visible_alias = "max-num-batched-tokens", value_name = "N")]
    #[arg(value_parser = up_to(MAX_STEP_TOKENS))]
    pub batch_size: Option<usize>,

    /// Longest sequence, prompt and reply together; 0 is the model's own limit
    #[arg(long, visible_alias = "max-model-len", value_name = "N", default_value_t = 0)]
    pub ctx_size: usize,

    /// The share of the device's free memory that all models may use together [default: 0.92 on an
    /// NVIDIA card, else 1]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub gpu_memory_utilization: Option<f64>,

    /// Size of the KV pool in tokens [default: what fits the machine]
    #[arg(long, value_name = "N", conflicts_with = "kv_memory")]
    pub kv_tokens: Option<NonZeroUsize>,

    /// Size of the KV pool in bytes, such as 4GiB
    #[arg(long, value_name = "SIZE")]
    pub kv_memory: Option<ByteSize>,

    /// The type of the KV cache; `auto` is the checkpoint's float type. If several are given,
    /// the most precise is used
    #[arg(long, value_enum, value_name = "TYPE", default_value = "auto")]
    pub kv_cache_type: Vec<KvCacheType>,

    /// Attend only to a sequence's first 16 tokens and its last N, so that its KV stops growing
    #[arg(long, value_name = "N", value_parser = up_to(MAX_KV_SIZE))]
    pub max_kv_size: Option<usize>,

    /// Recurrent-state slots, live and cached together [default: four for each sequence, if they fit]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_SLOTS))]
    pub state_slots: Option<usize>,

    /// Never reuse what an earlier request computed
    #[arg(long, alias = "no-enable-prefix-caching")]
    pub no_prefix_cache: bool,

    /// The vision encoder's work in one step, in GFLOP [default: 40 on a CPU, 1000 on a Mac, 10000 on
    /// an NVIDIA card]
    #[arg(long, value_name = "GFLOP", value_parser = positive)]
    pub encoder_budget: Option<f64>,

    /// Tokens of encoded images to keep for later requests
    #[arg(long, value_name = "N", default_value_t = 16_384)]
    pub encoder_cache_tokens: usize,

    /// Do not load the vision encoder, and refuse images and video
    #[arg(long)]
    pub no_vision: bool,

    /// Most requests that may wait; one more is refused
    #[arg(long, value_name = "N", default_value_t = 1024)]
    pub max_queue: usize,

    /// A request that has waited this long for its first step fails
    #[arg(long, value_name = "N", default_value = "600")]
    pub queue_seconds: NonZeroU64,

    /// Most freed memory that MLX keeps for reuse [default: 0 on a CPU (32MiB in a GPU build), 2GiB
    /// on an NVIDIA card, 1/64 of a Mac's memory up to 2GiB]
    #[arg(long, value_name = "SIZE")]
    pub mlx_cache_limit: Option<ByteSize>,

    /// Keep macOS 15 or later from paging out the weights and the pools
    #[arg(long)]
    pub wire_memory: bool,

    /// A step that takes longer than this fails all requests and the health check
    #[arg(long, value_name = "N", default_value = "300")]
    pub stall_seconds: NonZeroU64,

    /// Use random weights, for benchmarks: the folder needs only config.json and a tokenizer
    #[arg(long)]
    pub random_weights: bool,

    #[command(flatten)]
    pub tiers: TierArgs,

    #[command(flatten)]
    pub drafts: SpeculationArgs,

    #[command(flatten)]
    pub adapters: AdapterArgs,
}

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct DeviceArgs {
    /// Where the model runs; `auto` takes the GPU if there is one
    #[arg(long, value_enum, default_value_t = DeviceChoice::Auto)]
    device: DeviceChoice,

    /// Threads for CPU kernels [default: one for each physical core]
    #[arg(long, value_name = "N", value_parser = up_to(MAX_THREADS))]
    threads: Option<usize>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum DeviceChoice {
    Auto,
    Cpu,
    Gpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kernels {
    Tuned,
    Portable,
}

/// KV cache types, from the most precise to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum KvCacheType {
    Auto,
    Q8,
    Fp8,
    Q4,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Quantize {
    Q8,
    Q4,
    Fp8,
}

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Speculation")]
pub struct SpeculationArgs {
    /// Speculation with no draft model; `ngram` proposes tokens that followed the same words earlier
    #[arg(long, value_enum, value_name = "TYPE", default_value_t = SpecType::None)]
    pub spec_type: SpecType,

    /// A smaller model with the same tokenizer, which proposes draft tokens: a hub id or a folder
    #[arg(long, value_name = "MODEL")]
    pub draft_model: Option<PathBuf>,

    /// Most tokens in one draft; 0 turns speculation off
    #[arg(long, value_name = "N", default_value_t = 8)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(..=MAX_DRAFT_TOKENS))]
    pub draft_max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum SpecType {
    None,
    Ngram,
}

impl DeviceArgs {
    pub fn device(&self) -> Device {
        match self.device {
            DeviceChoice::Auto => Device::best(),
            DeviceChoice::Cpu => Device::Cpu,
            DeviceChoice::Gpu => Device::Gpu,
        }
    }

    pub fn is_auto(&self) -> bool {
        matches!(self.device, DeviceChoice::Auto)
    }

    /// A core's second hardware thread shares its FMA units, so it would add only waiting.
    pub fn threads(&self) -> usize {
        self.threads.unwrap_or_else(|| {
            let allowed = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
            sysinfo::System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
        })
    }
}

fn positive(text: &str) -> Result<f64> {
    let number: f64 = text.parse()?;
    anyhow::ensure!(number > 0.0, "must be above zero");
    Ok(number)
}

fn share(text: &str) -> Result<f64> {
    let number: f64 = text.parse()?;
    anyhow::ensure!((0.01..=1.0).contains(&number), "must be from 0.01 to 1");
    Ok(number)
}

fn up_to(limit: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=limit)
}
