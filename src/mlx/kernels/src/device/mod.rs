//! The device that MLX runs on.

mod library;
mod memory;

use std::ffi::{CStr, c_int};

use anyhow::{Context, Result, ensure};
pub use library::{exit_at_once, mlx_version};
pub(crate) use library::{is_cuda_library, prepare_library};
pub(crate) use memory::shrink_wired_memory;
pub use memory::{free_gpu_memory, wire_memory};
use mlx_rs::Stream;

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

    /// Whether the host reaches the device's memory only over a bus.
    pub fn has_own_memory(self) -> bool {
        self == Self::Gpu && is_cuda_library()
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
                mlx_rs::memory::set_memory_limit(usize::MAX / 2)?;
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

/// Waits until the device has finished all work and let go of its buffers.
pub fn synchronize() -> Result<()> {
    let wait =
        if is_cuda_library() { mlx_sys::slab_cuda_synchronize } else { mlx_sys::mlx_synchronize };
    // SAFETY: the stream is alive for the call.
    let status = unsafe { wait(Stream::thread_local_or_default().as_ptr()) };
    ensure!(status == 0, "the device failed");
    Ok(())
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
