//! The few calls to the CUDA driver that MLX does not make for us. MLX has already loaded it.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use libloading::{Library, Symbol};

/// `CU_MEMPOOL_ATTR_RELEASE_THRESHOLD`.
const RELEASE_THRESHOLD: c_int = 4;
/// `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`.
const MOST_SHARED_BYTES: c_int = 8;

pub(super) static DRIVER: Loaded = Loaded::new("libcuda.so.1");

/// A kernel's entry point, which stays loaded for good.
#[derive(Clone, Copy)]
pub struct Function(pub *mut c_void);

/// Loads code from NVRTC, and returns its function of this name.
pub fn load(code: &[u8], name: &str, shared_bytes: usize) -> Result<Function> {
    type Load = unsafe extern "C" fn(*mut *mut c_void, *const u8) -> c_int;
    type Find = unsafe extern "C" fn(*mut *mut c_void, *mut c_void, *const c_char) -> c_int;
    type SetAttribute = unsafe extern "C" fn(*mut c_void, c_int, c_int) -> c_int;
    let check = |status: c_int| {
        ensure!(status == 0, "cannot load {name}: CUDA error {status}");
        Ok(())
    };
    let (mut module, mut found, symbol) = (ptr::null_mut(), ptr::null_mut(), CString::new(name)?);
    // SAFETY: these are the signatures in cuda.h, and the pointers are valid for the calls.
    unsafe {
        check(DRIVER.function::<Load>("cuModuleLoadData")?(&mut module, code.as_ptr()))?;
        check(DRIVER.function::<Find>("cuModuleGetFunction")?(
            &mut found,
            module,
            symbol.as_ptr(),
        ))?;
        let set = DRIVER.function::<SetAttribute>("cuFuncSetAttribute")?;
        check(set(found, MOST_SHARED_BYTES, shared_bytes.try_into()?))?;
    }
    Ok(Function(found))
}

/// Reads one `CUdevice_attribute` of the first card, which is the one that MLX uses.
pub fn device_attribute(attribute: c_int) -> Result<usize> {
    type Get = unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int;
    let mut value = 0;
    // SAFETY: this is the signature in cuda.h, and the pointer is valid for the call.
    let status =
        unsafe { DRIVER.function::<Get>("cuDeviceGetAttribute")?(&mut value, attribute, 0) };
    ensure!(status == 0, "cannot read the GPU's attribute {attribute}: CUDA error {status}");
    Ok(value.try_into()?)
}

/// Makes the driver keep freed memory for the next step, whatever that step's size. By default it
/// returns the memory to the system at every wait, and mapping it again costs milliseconds.
pub fn keep_freed_memory() -> Result<()> {
    type SetAttribute = unsafe extern "C" fn(*mut c_void, c_int, *mut u64) -> c_int;
    let (mut pool, mut threshold) = (ptr::null_mut(), u64::MAX);
    // SAFETY: these are the signatures in cuda.h, and the pointers are valid for the calls.
    unsafe {
        // A device without memory pools has nothing to set.
        if DRIVER.function::<GetPool>("cuDeviceGetDefaultMemPool")?(&mut pool, 0) == 0 {
            let status = DRIVER.function::<SetAttribute>("cuMemPoolSetAttribute")?(
                pool,
                RELEASE_THRESHOLD,
                &mut threshold,
            );
            ensure!(status == 0, "cannot set up the GPU's memory pool: CUDA error {status}");
        }
    }
    Ok(())
}

/// Returns to the system what [`keep_freed_memory`] has made the pool keep.
pub fn release_freed_memory() -> Result<()> {
    type TrimTo = unsafe extern "C" fn(*mut c_void, usize) -> c_int;
    let mut pool = ptr::null_mut();
    // SAFETY: these are the signatures in cuda.h, and the pointers are valid for the calls.
    unsafe {
        if DRIVER.function::<GetPool>("cuDeviceGetDefaultMemPool")?(&mut pool, 0) == 0 {
            // The pool holds a buffer until the host has seen its stream pass the free.
            DRIVER.function::<unsafe extern "C" fn() -> c_int>("cuCtxSynchronize")?();
            let status = DRIVER.function::<TrimTo>("cuMemPoolTrimTo")?(pool, 0);
            ensure!(status == 0, "cannot shrink the GPU's memory pool: CUDA error {status}");
        }
    }
    Ok(())
}

type GetPool = unsafe extern "C" fn(*mut *mut c_void, c_int) -> c_int;

/// Host memory that kernels can read and write at the same address.
pub struct Pinned {
    pub start: *mut u32,
    pub words: usize,
}

impl Pinned {
    pub fn new(words: usize) -> Result<Self> {
        type Allocate = unsafe extern "C" fn(*mut *mut u32, usize, c_uint) -> c_int;
        #[cfg(test)]
        if super::recording::card().is_some() {
            return Ok(Self { start: vec![0; words].leak().as_mut_ptr(), words });
        }
        let mut start = ptr::null_mut();
        // SAFETY: this is the signature in cuda.h, and the pointer is valid for the call.
        let status = unsafe {
            DRIVER.function::<Allocate>("cuMemHostAlloc")?(&mut start, words * size_of::<u32>(), 0)
        };
        ensure!(status == 0, "cannot allocate pinned memory: CUDA error {status}");
        Ok(Self { start, words })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        type Free = unsafe extern "C" fn(*mut u32) -> c_int;
        // SAFETY: this is the signature in cuda.h, and the memory came from `new`.
        _ = unsafe { DRIVER.function::<Free>("cuMemFreeHost").map(|free| free(self.start)) };
    }
}

/// A library that MLX links.
pub struct Loaded {
    name: &'static str,
    library: OnceLock<Result<Library, libloading::Error>>,
}

impl Loaded {
    pub const fn new(name: &'static str) -> Self {
        Self { name, library: OnceLock::new() }
    }

    /// # Safety
    /// `Signature` must be the function's own.
    pub unsafe fn function<Signature>(&self, name: &str) -> Result<Symbol<'_, Signature>> {
        // SAFETY: the library is already loaded, so no initialiser runs.
        let library = self.library.get_or_init(|| unsafe { Library::new(self.name) });
        let library =
            library.as_ref().map_err(|error| anyhow!("cannot open {}: {error}", self.name))?;
        // SAFETY: the caller vouches for the signature.
        Ok(unsafe { library.get(name.as_bytes()) }?)
    }
}
