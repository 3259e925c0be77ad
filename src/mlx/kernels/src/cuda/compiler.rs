//! Compiles CUDA source to a loaded function with NVRTC, which MLX has already loaded.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use anyhow::{Result, ensure};

use super::Card;
use super::driver::{self, Function, Loaded};

static NVRTC: Loaded = Loaded::new("libnvrtc.so.13");

type Program = *mut c_void;

/// Compiles `text` and returns its function of this name. Each text is compiled once on a thread,
/// however many layers ask for it.
pub fn compile(name: &str, text: String, shared_bytes: usize) -> Result<Function> {
    thread_local! {
        static COMPILED: RefCell<HashMap<String, Function>> = RefCell::default();
    }
    if let Some(function) = COMPILED.with_borrow(|compiled| compiled.get(&text).copied()) {
        return Ok(function);
    }
    let function = driver::load(&compile_for(Card::get()?, name, &text)?, name, shared_bytes)?;
    COMPILED.with_borrow_mut(|compiled| compiled.insert(text, function));
    Ok(function)
}

/// Returns machine code, or PTX for a capped card. Machine code runs only on its own generation,
/// whereas the driver compiles PTX for any later one.
pub fn compile_for(card: Card, name: &str, text: &str) -> Result<Vec<u8>> {
    type Texts = *const *const c_char;
    type Create = unsafe extern "C" fn(
        *mut Program,
        *const c_char,
        *const c_char,
        c_int,
        Texts,
        Texts,
    ) -> c_int;
    type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;
    type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

    let (prefix, code) = if card.is_capped { ("compute", "PTX") } else { ("sm", "CUBIN") };
    let target = format!("{prefix}_{}{}", card.arch, if card.is_hopper() { "a" } else { "" });
    let architecture = CString::new(format!("--gpu-architecture={target}"))?;
    let options = [architecture.as_ptr(), c"--device-as-default-execution-space".as_ptr()];
    let (text, file) = (CString::new(text)?, CString::new(format!("{name}.cu"))?);
    let (mut program, none) = (ptr::null_mut(), ptr::null());
    // SAFETY: these are the signatures in nvrtc.h, the strings outlive the calls, and the program
    // is destroyed after its last use.
    unsafe {
        let create = NVRTC.function::<Create>("nvrtcCreateProgram")?;
        let status = create(&mut program, text.as_ptr(), file.as_ptr(), 0, none, none);
        ensure!(status == 0, "cannot start to compile {name}: NVRTC error {status}");
        let compile = NVRTC.function::<Compile>("nvrtcCompileProgram")?;
        let status = compile(program, options.len() as c_int, options.as_ptr());
        let result = product(program, if status == 0 { code } else { "ProgramLog" });
        NVRTC.function::<Destroy>("nvrtcDestroyProgram")?(&mut program);
        ensure!(
            status == 0,
            "cannot compile {name} for {target}: {}",
            String::from_utf8_lossy(&result?)
        );
        result
    }
}

pub fn nvrtc_version() -> Result<[c_int; 2]> {
    type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: this is the signature in nvrtc.h, and the pointers are valid for the call.
    unsafe { NVRTC.function::<Version>("nvrtcVersion")?(&mut major, &mut minor) };
    Ok([major, minor])
}

/// # Safety
/// `program` must be alive, and `what` one of the things that NVRTC gives along with a size.
unsafe fn product(program: Program, what: &str) -> Result<Vec<u8>> {
    type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
    type Get = unsafe extern "C" fn(Program, *mut u8) -> c_int;
    let mut size = 0;
    // SAFETY: these are the signatures in nvrtc.h, and the buffer has the size that it asked for.
    unsafe {
        NVRTC.function::<Size>(&format!("nvrtcGet{what}Size"))?(program, &mut size);
        let mut bytes = vec![0; size];
        let status =
            NVRTC.function::<Get>(&format!("nvrtcGet{what}"))?(program, bytes.as_mut_ptr());
        ensure!(status == 0, "NVRTC gave no {what}: error {status}");
        Ok(bytes)
    }
}
