//! The GPU's free memory, and wired memory on a Mac.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use mlx_rs::memory;

use super::{gpu_property, is_cuda_library, synchronize};

static IS_WIRED: AtomicBool = AtomicBool::new(false);

/// The bytes of GPU memory that are not in use.
pub fn free_gpu_memory() -> Result<usize> {
    if is_cuda_library() {
        return gpu_property(c"free_memory");
    }
    Ok(metal_working_set()?.saturating_sub(memory::active_memory()?))
}

/// Keeps macOS from paging out the buffers that are in use now, and returns their bytes. The limit
/// leaves no room for later buffers, since wiring each step's has been tied to kernel panics.
pub fn wire_memory() -> Result<usize> {
    synchronize()?;
    memory::clear_cache()?;
    let bytes = memory::active_memory()?.min(metal_working_set()?);
    memory::set_wired_limit(bytes)?;
    IS_WIRED.store(true, Ordering::Relaxed);
    Ok(bytes)
}

/// Lowers any wired limit to what is left after a model is unloaded.
pub(crate) fn shrink_wired_memory() -> Result<()> {
    if IS_WIRED.load(Ordering::Relaxed) {
        wire_memory()?;
    }
    Ok(())
}

fn metal_working_set() -> Result<usize> {
    gpu_property(c"max_recommended_working_set_size")
}
