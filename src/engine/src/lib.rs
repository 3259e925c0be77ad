//! The one thread that touches MLX. It loads the model, steps every request in one loop, and
//! drops every array. Only plain data crosses to other threads.

mod adapters;
mod buckets;
mod capacity;
mod chooser;
mod drafting;
mod encoder;
mod estimate;
mod handle;
mod load;
mod options;
mod pools;
mod pulse;
mod queue_clock;
mod runner;
mod sequence;
mod setup;
mod step_loop;
#[cfg(test)]
mod tests;
mod verdict;
mod warm_up;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
pub use capacity::total_host_memory;
pub use estimate::{Estimate, estimate};
pub use handle::EngineHandle;
pub use options::{DeviceOptions, EngineOptions};

/// Resolves once the model in `dir` is loaded and warm.
pub async fn start(dir: PathBuf, options: EngineOptions) -> Result<EngineHandle> {
    let patience = Duration::from_secs(options.stall_seconds.get());
    EngineHandle::spawn(patience, move |link| {
        let steps = load::load(&dir, &options)?;
        link.announce(steps.limits());
        steps.run(link)
    })
    .await
}
