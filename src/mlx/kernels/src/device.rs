//! What the loaded MLX library can run on.

use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use mlx_rs::{Stream, memory};

static IS_WIRED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Cpu,
    Gpu,
}

impl Device {
    /// The GPU if there is one.
    pub fn best() -> Self {
        if gpu_count() > 0 { Self::Gpu } else { Self::Cpu }
    }

    /// Whether this is a Mac's GPU.
    pub fn is_metal(self) -> bool {
        self == Self::Gpu && cfg!(target_os = "macos")
    }

    /// Makes this the device of all later operations.
    pub(crate) fn activate(self) -> Result<()> {
        ensure!(
            prepare_library()?,
            "the CUDA build of MLX is loaded, but it finds no GPU: check `nvidia-smi` and \
             CUDA_VISIBLE_DEVICES, or build without `--features cuda` to run on the CPU"
        );
        ensure!(
            gpu_count() > 0 || self == Self::Cpu,
            "there is no GPU to use, because the CPU build of MLX is loaded: for an NVIDIA card, \
             build with `--features cuda` or put the CUDA build's mlx/lib on LD_LIBRARY_PATH; \
             otherwise pass `--device cpu`"
        );
        match self {
            Self::Gpu => mlx_rs::Device::set_default(&mlx_rs::Device::gpu()),
            Self::Cpu => {
                mlx_rs::Device::set_default(&mlx_rs::Device::cpu());
                // MLX would count a pool's untouched pages as used, and throttle itself.
                memory::set_memory_limit(usize::MAX / 2)?;
            }
        }
        Ok(())
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(if *self == Self::Cpu { "CPU" } else { "GPU" })
    }
}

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

/// Waits until the device has finished all work and let go of its buffers.
pub fn synchronize() -> Result<()> {
    let wait =
        if is_cuda_library() { mlx_sys::slab_cuda_synchronize } else { mlx_sys::mlx_synchronize };
    // SAFETY: the stream is alive for the call.
    let status = unsafe { wait(Stream::thread_local_or_default().as_ptr()) };
    ensure!(status == 0, "the device failed");
    Ok(())
}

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

pub(crate) fn is_cuda_library() -> bool {
    let mut available = false;
    // SAFETY: it writes one bool, and does not touch the device.
    unsafe { mlx_sys::mlx_cuda_is_available(&mut available) };
    available
}

fn gpu_count() -> c_int {
    let mut count = 0;
    // SAFETY: it writes one int, and reports no error where there is no GPU.
    unsafe { mlx_sys::mlx_device_count(&mut count, mlx_sys::mlx_device_type__MLX_GPU) };
    count
}

/// The GPU's name and its architecture.
pub fn gpu_name() -> Result<String> {
    let [name, architecture] = [c"device_name", c"architecture"].map(|key| {
        read_gpu_info(key, |info| {
            let mut text = std::ptr::null();
            // SAFETY: on success `text` is a string inside `info`, which is alive for the call.
            unsafe {
                let found = mlx_sys::mlx_device_info_get_string(&mut text, info, key.as_ptr()) == 0;
                found.then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
            }
        })
    });
    Ok(format!("{} ({})", name?, architecture?))
}

fn gpu_property(key: &CStr) -> Result<usize> {
    read_gpu_info(key, |info| {
        let mut value = 0;
        // SAFETY: it writes one size, and `info` is alive for the call.
        let status = unsafe { mlx_sys::mlx_device_info_get_size(&mut value, info, key.as_ptr()) };
        (status == 0).then_some(value)
    })
}

fn read_gpu_info<T>(
    key: &CStr,
    read: impl FnOnce(mlx_sys::mlx_device_info) -> Option<T>,
) -> Result<T> {
    ensure!(gpu_count() > 0, "there is no GPU");
    // SAFETY: both handles are made, used and freed here.
    let value = unsafe {
        let device = mlx_sys::mlx_device_new_type(mlx_sys::mlx_device_type__MLX_GPU, 0);
        let mut info = mlx_sys::mlx_device_info_new();
        let has_info = mlx_sys::mlx_device_info_get(&mut info, device) == 0;
        let value = if has_info { read(info) } else { None };
        mlx_sys::mlx_device_info_free(info);
        mlx_sys::mlx_device_free(device);
        value
    };
    value.with_context(|| format!("the GPU does not report its {key:?}"))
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
