//! Moves a step's few words between host and device, in stream order and without waiting.
//!
//! MLX's own way is managed memory: each new array costs a page fault on the GPU, and reading one
//! costs an allocation and a blocking copy. Here a kernel copies to or from a pinned buffer.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use anyhow::Result;
use mlx_rs::{Array, Dtype, transforms};

use super::driver::Pinned;
use super::{Kernel, Source};
use crate::tensor::dims;

/// Enough for several steps, so that a buffer is long idle when its turn comes again.
const BUFFERS: usize = 64;
const MIN_WORDS: usize = 1 << 16;
const HEADER_WORDS: usize = 32;
const THREADS: usize = 256;

pub struct Staging {
    copy: Kernel<2, 1>,
    /// Oldest use first.
    buffers: RefCell<VecDeque<Buffer>>,
}

struct Buffer {
    memory: Pinned,
    /// `memory`'s address, for the kernel.
    address: Array,
    /// Once this is evaluated, the device is done with `memory`.
    last_use: Option<Array>,
}

/// A download in progress.
pub struct Receipt {
    staging: Rc<Staging>,
    buffer: Buffer,
    count: usize,
}

impl Staging {
    pub fn new() -> Result<Self> {
        let constants = &[format!("HEADER_WORDS = {HEADER_WORDS}")];
        let code = include_str!("staging.cu");
        let copy = Kernel::new(Source {
            name: "staging",
            code,
            threads: THREADS,
            constants,
            ..Source::default()
        })?;
        Ok(Self { copy, buffers: RefCell::default() })
    }

    pub fn upload(&self, words: &[u32]) -> Result<Array> {
        let mut buffer = self.prepare(words.len(), false)?;
        buffer.idle()?[HEADER_WORDS..][..words.len()].copy_from_slice(words);
        let (blocks, shape) = ([words.len().div_ceil(THREADS), 1], dims([words.len()]));
        let [uploaded] =
            self.copy.launch(blocks, [&buffer.address; 2], [(&shape, Dtype::Uint32)])?;
        buffer.last_use = Some(uploaded.clone());
        self.buffers.borrow_mut().push_back(buffer);
        Ok(uploaded)
    }

    pub fn download(self: &Rc<Self>, words: &Array) -> Result<Receipt> {
        let count = words.size();
        let mut buffer = self.prepare(count, true)?;
        let [done] = self.copy.launch(
            [count.div_ceil(THREADS), 1],
            [&buffer.address, words],
            [(&[4], Dtype::Uint32)],
        )?;
        transforms::async_eval([&*buffer.last_use.insert(done)])?;
        Ok(Receipt { staging: self.clone(), buffer, count })
    }

    fn prepare(&self, count: usize, to_host: bool) -> Result<Buffer> {
        let words = HEADER_WORDS + count.next_power_of_two().max(MIN_WORDS);
        let mut buffers = self.buffers.borrow_mut();
        let oldest = if buffers.len() >= BUFFERS { buffers.pop_front() } else { None };
        let mut buffer = oldest
            .filter(|buffer| buffer.memory.words >= words)
            .map_or_else(|| Buffer::new(words), Ok)?;
        buffer.idle()?[..2].copy_from_slice(&[count.try_into()?, to_host.into()]);
        Ok(buffer)
    }
}

impl Receipt {
    pub fn wait(mut self) -> Result<Vec<u32>> {
        let words = self.buffer.idle()?[HEADER_WORDS..][..self.count].to_vec();
        self.staging.buffers.borrow_mut().push_back(self.buffer);
        Ok(words)
    }
}

impl Buffer {
    fn new(words: usize) -> Result<Self> {
        let memory = Pinned::new(words)?;
        // Two addresses long, to keep it out of MLX's pool of scalars, which the host writes to.
        let address: [u32; 4] = bytemuck::cast([memory.start as u64; 2]);
        Ok(Self { memory, address: Array::from_slice(&address, &[4]), last_use: None })
    }

    /// Waits until the device is done with the memory.
    fn idle(&mut self) -> Result<&mut [u32]> {
        self.last_use.take().map(|array| array.eval()).transpose()?;
        // SAFETY: the memory is ours, and no kernel that uses it is queued any more.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.memory.start, self.memory.words) })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        _ = self.idle();
    }
}
