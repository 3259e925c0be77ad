//! What the CUDA kernels share. They are source text, compiled when first run, so one binary serves
//! the CPU and the CUDA library.

mod card;
mod compiler;
mod driver;
mod kernel;
#[cfg(test)]
pub mod recording;
mod scratch;
mod staging;

use std::rc::Rc;

pub use card::Card;
#[cfg(test)]
pub use compiler::compile_for;
pub use driver::{keep_freed_memory, release_freed_memory};
pub use kernel::{Kernel, Source};
pub use scratch::Scratch;
pub use staging::PendingDownload;
use staging::Staging;

/// The buffers that all of a backend's operations use.
#[derive(Clone)]
pub struct Buffers {
    pub staging: Rc<Staging>,
    pub scratch: Rc<Scratch>,
}

impl Buffers {
    pub fn new() -> anyhow::Result<Self> {
        Ok(Self { staging: Rc::new(Staging::new()?), scratch: Rc::default() })
    }
}
