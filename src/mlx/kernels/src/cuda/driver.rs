//! The few calls to the CUDA driver that MLX does not make for us. MLX has already loaded it.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use libloading::{Library, Symbol};

/// `CU_MEMPOOL_ATTR_RELEASE_THRESHOLD`.
const RELEASE_THRESHOLD: c_int = 4;

/// By default the driver returns freed memory to the system at every wait, and mapping it again
/// costs milliseconds. Kept, it serves the next step whatever that step's size.
pub fn keep_freed_memory() -> Result<()> {
    type GetPool = unsafe extern "C" fn(*mut *mut c_void, c_int) -> c_int;
    type SetAttribute = unsafe extern "C" fn(*mut c_void, c_int, *mut u64) -> c_int;
    let (mut pool, mut threshold) = (ptr::null_mut(), u64::MAX);
    // SAFETY: these are the signatures in cuda.h, and the pointers are valid for the calls.
    unsafe {
        // A device without memory pools has nothing to set.
        if function::<GetPool>("cuDeviceGetDefaultMemPool")?(&mut pool, 0) == 0 {
            let status = function::<SetAttribute>("cuMemPoolSetAttribute")?(
                pool,
                RELEASE_THRESHOLD,
                &mut threshold,
            );
            ensure!(status == 0, "cannot set up the GPU's memory pool: CUDA error {status}");
        }
    }
    Ok(())
}

/// Host memory that kernels can read and write at the same address.
pub struct Pinned {
    pub start: *mut u32,
    pub words: usize,
}

impl Pinned {
    pub fn new(words: usize) -> Result<Self> {
        type Allocate = unsafe extern "C" fn(*mut *mut u32, usize, c_uint) -> c_int;
        let mut start = ptr::null_mut();
        // SAFETY: this is the signature in cuda.h, and the pointer is valid for the call.
        let status = unsafe {
            function::<Allocate>("cuMemHostAlloc")?(&mut start, words * size_of::<u32>(), 0)
        };
        ensure!(status == 0, "cannot allocate pinned memory: CUDA error {status}");
        Ok(Self { start, words })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        type Free = unsafe extern "C" fn(*mut u32) -> c_int;
        // SAFETY: this is the signature in cuda.h, and the memory came from `new`.
        _ = unsafe { function::<Free>("cuMemFreeHost").map(|free| free(self.start)) };
    }
}

/// # Safety
/// `Signature` must be the function's own.
unsafe fn function<Signature>(name: &str) -> Result<Symbol<'static, Signature>> {
    static DRIVER: OnceLock<Result<Library, libloading::Error>> = OnceLock::new();
    // SAFETY: the library is already loaded, so no initialiser runs.
    let driver = DRIVER.get_or_init(|| unsafe { Library::new("libcuda.so.1") });
    let driver =
        driver.as_ref().map_err(|error| anyhow!("cannot open the CUDA driver: {error}"))?;
    // SAFETY: the caller vouches for the signature.
    Ok(unsafe { driver.get(name.as_bytes()) }?)
}
