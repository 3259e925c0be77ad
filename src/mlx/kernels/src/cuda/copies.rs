//! The driver's streams, events and asynchronous copies, for work beside MLX's stream.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use anyhow::{Result, ensure};
use mlx_rs::Stream;

use super::driver::DRIVER;

/// `CU_STREAM_NON_BLOCKING`.
const NON_BLOCKING: c_uint = 1;
/// `CU_EVENT_DISABLE_TIMING`.
const DISABLE_TIMING: c_uint = 2;
/// `CUDA_ERROR_NOT_READY`.
const NOT_READY: c_int = 600;

/// A `CUcontext`, `CUstream` or `CUevent`.
type Handle = *mut c_void;
/// A `CUdeviceptr`.
type Address = u64;

/// Calls a function of the driver, whose arguments come with their types from cuda.h, and fails on
/// any status but those that are listed after `or`.
macro_rules! driver {
    ($name:ident($($value:expr => $type:ty),*) $(or $allowed:expr)?) => {{
        let name = stringify!($name);
        let function = DRIVER.function::<unsafe extern "C" fn($($type),*) -> c_int>(name);
        function.and_then(|function| {
            let status = function($($value),*);
            ensure!([0, $($allowed)?].contains(&status), "{name} failed: CUDA error {status}");
            Ok(status)
        })
    }};
}

pub struct CopyStream(Handle);

/// Dropping it waits for the work that it was recorded after.
pub struct Event(Handle);

pub struct DeviceBytes(Address);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CopyStream {}
// SAFETY: the driver locks a stream itself.
unsafe impl Sync for CopyStream {}

/// Makes the context that MLX uses this thread's, which MLX does only with its first work.
pub fn enter_primary_context() -> Result<()> {
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is valid for the call, and the context is never released.
    unsafe {
        driver!(cuDevicePrimaryCtxRetain(&mut context => *mut Handle, 0 => c_int))?;
        driver!(cuCtxSetCurrent(context => Handle)).map(drop)
    }
}

impl CopyStream {
    pub fn new() -> Result<Self> {
        let mut stream = ptr::null_mut();
        // SAFETY: the pointer is valid for the call.
        unsafe { driver!(cuStreamCreate(&mut stream => *mut Handle, NON_BLOCKING => c_uint))? };
        Ok(Self(stream))
    }

    /// Makes later copies wait for all that is on MLX's stream now. The host does not wait.
    pub fn follow_steps(&self) -> Result<()> {
        let (mut steps, mut event) = (ptr::null_mut(), ptr::null_mut());
        let mlx_stream = Stream::thread_local_or_default();
        // SAFETY: the pointers are valid for the calls. An event may be destroyed while a stream
        // still waits for it.
        unsafe {
            let status = mlx_sys::slab_cuda_stream(&mut steps, mlx_stream.as_ptr());
            ensure!(status == 0, "MLX has no CUDA stream");
            driver!(cuEventCreate(&mut event => *mut Handle, DISABLE_TIMING => c_uint))?;
            driver!(cuEventRecord(event => Handle, steps => Handle))?;
            driver!(cuStreamWaitEvent(self.0 => Handle, event => Handle, 0 => c_uint))?;
            driver!(cuEventDestroy_v2(event => Handle)).map(drop)
        }
    }

    /// # Safety
    /// Both sides must have `to.len()` bytes, and stay untouched until the stream has got past this.
    pub unsafe fn copy_to_host(&self, to: *mut [u8], from: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            driver!(cuMemcpyDtoHAsync_v2(
                to.cast() => *mut u8, from as Address => Address, to.len() => usize, self.0 => Handle
            ))
            .map(drop)
        }
    }

    /// # Safety
    /// As for [`Self::copy_to_host`].
    pub unsafe fn copy_to_device(&self, to: usize, from: *const [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            driver!(cuMemcpyHtoDAsync_v2(
                to as Address => Address, from.cast() => *const u8, from.len() => usize, self.0 => Handle
            ))
            .map(drop)
        }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { driver!(cuEventRecord(event.0 => Handle, self.0 => Handle)).map(drop) }
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours. The driver keeps it until its work is done.
        _ = unsafe { driver!(cuStreamDestroy_v2(self.0 => Handle)) };
    }
}

impl Event {
    pub fn new() -> Result<Self> {
        let mut event = ptr::null_mut();
        // SAFETY: the pointer is valid for the call.
        unsafe { driver!(cuEventCreate(&mut event => *mut Handle, DISABLE_TIMING => c_uint))? };
        Ok(Self(event))
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        Ok(unsafe { driver!(cuEventQuery(self.0 => Handle) or NOT_READY)? } == 0)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours.
        unsafe {
            _ = driver!(cuEventSynchronize(self.0 => Handle));
            _ = driver!(cuEventDestroy_v2(self.0 => Handle));
        }
    }
}

impl DeviceBytes {
    pub fn new(bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointer is valid for the call.
        unsafe { driver!(cuMemAlloc_v2(&mut address => *mut Address, bytes => usize))? };
        Ok(Self(address))
    }

    pub fn address(&self) -> usize {
        self.0 as usize
    }
}

impl Drop for DeviceBytes {
    fn drop(&mut self) {
        // SAFETY: the memory came from `new`.
        _ = unsafe { driver!(cuMemFree_v2(self.0 => Address)) };
    }
}
