//! Which build of MLX is loaded.

use std::ffi::{CStr, c_int};

use anyhow::{Result, ensure};
use mlx_rs::memory;

use super::gpu_count;

/// Returns whether the loaded library can be used at all.
pub(crate) fn prepare_library() -> Result<bool> {
    check_version(&mlx_version())?;
    if gpu_count() == 0 && is_cuda_library() {
        return Ok(false);
    }
    // The first checked call makes mlx-rs replace the C API's error handler, which would exit.
    memory::active_memory()?;
    Ok(true)
}

/// Refuses any MLX but the pinned one. `LD_LIBRARY_PATH` can load any version, and the CUDA bridge
/// writes into private fields of this one.
fn check_version(loaded: &str) -> Result<()> {
    const PINNED: &str = "0.32.2";
    // A build from source appends its date and commit.
    let release = Vec::from_iter(loaded.split(['.', '+']).take(3)).join(".");
    ensure!(
        release == PINNED,
        "MLX {loaded} is loaded, but slabserve needs {PINNED}: check LD_LIBRARY_PATH"
    );
    Ok(())
}

pub fn mlx_version() -> String {
    // SAFETY: the string is made, copied and freed here.
    unsafe {
        let mut version = mlx_sys::mlx_string_new();
        mlx_sys::mlx_version(&mut version);
        let text = CStr::from_ptr(mlx_sys::mlx_string_data(version)).to_string_lossy().into_owned();
        mlx_sys::mlx_string_free(version);
        text
    }
}

pub(crate) fn is_cuda_library() -> bool {
    let mut available = false;
    // SAFETY: it writes one bool, and does not touch the device.
    unsafe { mlx_sys::mlx_cuda_is_available(&mut available) };
    available
}

/// Ends the process without running destructors. MLX has detached threads that outlive ours, and
/// they abort the process if they touch the CUDA driver while it unloads.
pub fn exit_at_once(status: u8) -> ! {
    unsafe extern "C" {
        safe fn _exit(status: c_int) -> !;
    }
    _exit(status.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pinned_mlx_is_accepted() {
        for version in [&mlx_version(), "0.32.2.dev20260101+abc"] {
            check_version(version).unwrap();
        }
        for version in ["0.32.5", "0.32.20", ""] {
            assert!(check_version(version).unwrap_err().to_string().contains("LD_LIBRARY_PATH"));
        }
    }
}
