//! Starts the binary, talks to it, and makes model folders for it.

pub mod adapters;
mod config;
mod daemon;
mod drafts;
mod folder;
pub mod formats;
pub mod gguf;
pub mod images;
mod metrics;
mod mixed_batch;
mod process;
pub mod reference;
mod requests;
mod sampling;
mod terminal;

use std::time::{Duration, Instant};

pub use config::{ConfigFile, model_table};
pub use daemon::{Daemon, ROOM_FOR_ENDLESS, events};
pub use drafts::{drafted_by, repetitive};
pub use folder::{Folder, POISON, Tensor, WEIGHTS, files_in, smollm2_folder};
pub use metrics::Metrics;
pub use mixed_batch::MixedBatch;
pub use process::{Ended, Process, slabserve};
pub use requests::{Ask, Reply, assert_identical, cached, collect, endless, greedy, prompt, take};
pub use terminal::Terminal;

pub const FAMILIES: [&str; 5] = ["llama", "llama-biased", "mistral", "qwen2", "qwen3"];
pub const MORE_FAMILIES: [&str; 23] = [
    "cohere2",
    "deepseek_v2",
    "gemma2",
    "gemma3",
    "gemma4",
    "gemma4-experts",
    "glm",
    "glm4",
    "glm4_moe",
    "glm4_moe_lite",
    "gpt_oss",
    "granite",
    "lfm2_moe",
    "ministral3",
    "mixtral",
    "nemotron_h",
    "nemotron_h-latent",
    "olmo2",
    "olmo3",
    "phi3",
    "qwen3_moe",
    "smollm3",
    "starcoder2",
];
pub const HYBRIDS: [&str; 7] =
    ["granite4", "granite4-dense", "lfm2", "mamba2", "qwen3_5", "qwen3_5_moe", "qwen3_next"];
pub const QUANTIZED: [&str; 4] = ["mixed", "tied-experts", "mxfp4", "mxfp4-blocks"];
pub const KERNELS: [&str; 2] = ["tuned", "portable"];

/// The tiny models have this many logits, and their tokenizer knows fewer ids.
pub const VOCABULARY: u32 = 320;
pub const KNOWN_IDS: u32 = 300;

/// This only turns a hang into a failure, so it is far beyond what a loaded machine needs.
const TIMEOUT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Which requests share a batch depends on timing, so a test may need several rounds to reach the
/// case that it is about. Every round is checked, and one is nearly always enough.
pub const MAX_ROUNDS: usize = 20;

/// Every hybrid, and models with a window in no layer, in all layers and in one of two.
pub fn every_kind_of_state() -> impl Iterator<Item = &'static str> {
    ["llama", "mistral", "qwen2"].into_iter().chain(HYBRIDS)
}

/// Polls until `probe` gives a value. Its last error explains a failure.
pub async fn eventually<T>(mut probe: impl AsyncFnMut() -> Result<T, String>) -> T {
    let began = Instant::now();
    loop {
        match probe().await {
            Ok(value) => return value,
            Err(state) => assert!(began.elapsed() < TIMEOUT, "gave up waiting: {state}"),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

#[track_caller]
pub fn assert_mentions(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in: {message}");
    }
}
