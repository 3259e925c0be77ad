//! Moves a step's few words between host and device, in stream order and without waiting.
//!
//! MLX's own way is managed memory: each new array costs a page fault on the GPU, and reading one
//! costs an allocation and a blocking copy. Here a kernel copies to or from a pinned buffer.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use anyhow::Result;
use mlx_rs::{Array, Dtype, transforms};

use super::driver::Pinned;
use super::{Kernel, Source};
use crate::slab::FENCE;
use crate::tensor::dims;

/// This covers several steps, so that a buffer is long idle when it is reused.
const BUFFERS: usize = 64;
const TOLD_TOGETHER: usize = BUFFERS / 4;
const MIN_WORDS: usize = 1 << 16;
const THREADS: usize = 256;
/// An address reaches the kernel as two `int`s.
const LOW_BITS: usize = 31;

pub struct Staging {
    to_device: Kernel<0, 1>,
    to_host: Kernel<1, 1>,
    /// The pinned buffers, least recently used first.
    buffers: RefCell<VecDeque<Buffer>>,
    uploads: Cell<usize>,
}

struct Buffer {
    memory: Pinned,
    /// Once this is evaluated, the device is done with `memory`.
    last_use: Option<Array>,
}

/// A download in progress.
pub struct PendingDownload {
    staging: Rc<Staging>,
    buffer: Buffer,
    count: usize,
}

impl Staging {
    pub fn new() -> Result<Self> {
        let source = Source {
            name: "staging",
            code: include_str!("staging.cu"),
            threads: THREADS,
            constants: &[format!("LOW_BITS = {LOW_BITS}")],
            starts_early: true,
            ..Source::default()
        };
        let (to_device, to_host) = (Kernel::new(source)?, Kernel::new(source)?);
        Ok(Self { to_device, to_host, buffers: RefCell::default(), uploads: Cell::new(0) })
    }

    pub fn upload(&self, words: &[u32]) -> Result<Array> {
        let count = words.len();
        let mut buffer = self.take_buffer(count)?;
        buffer.idle()?[..count].copy_from_slice(words);
        let uploaded = buffer.copy(&self.to_device, [], count, (&dims([count]), Dtype::Uint32))?;
        let mut buffers = self.buffers.borrow_mut();
        buffers.push_back(buffer);
        self.uploads.set(self.uploads.get() + 1);
        // Evaluating an array waits for all that was queued by then. So MLX is told of these copies
        // now, long before their buffers are needed again.
        if self.uploads.get().is_multiple_of(TOLD_TOGETHER) {
            transforms::async_eval(buffers.iter().filter_map(|it| it.last_use.as_ref()))?;
        }
        Ok(uploaded)
    }

    pub fn download(self: &Rc<Self>, words: &Array) -> Result<PendingDownload> {
        let count = words.size();
        let mut buffer = self.take_buffer(count)?;
        buffer.idle()?;
        transforms::async_eval([&buffer.copy(&self.to_host, [words], count, FENCE)?])?;
        Ok(PendingDownload { staging: self.clone(), buffer, count })
    }

    fn take_buffer(&self, count: usize) -> Result<Buffer> {
        let words = count.next_power_of_two().max(MIN_WORDS);
        let mut buffers = self.buffers.borrow_mut();
        let oldest = if buffers.len() >= BUFFERS { buffers.pop_front() } else { None };
        match oldest {
            Some(buffer) if buffer.memory.words >= words => Ok(buffer),
            _ => Ok(Buffer { memory: Pinned::new(words)?, last_use: None }),
        }
    }
}

impl PendingDownload {
    pub fn wait(mut self) -> Result<Vec<u32>> {
        let words = self.buffer.idle()?[..self.count].to_vec();
        self.staging.buffers.borrow_mut().push_back(self.buffer);
        Ok(words)
    }
}

impl Buffer {
    /// Launches the copy. The count is a kernel argument because reads of one word of host memory
    /// are serialised, at a microsecond each.
    fn copy<const IN: usize>(
        &mut self,
        kernel: &Kernel<IN, 1>,
        inputs: [&Array; IN],
        count: usize,
        output: (&[i32], Dtype),
    ) -> Result<Array> {
        let address = self.memory.start as usize;
        let sizes = [address >> LOW_BITS, address % (1 << LOW_BITS), count];
        let [result] =
            kernel.launch_with([count.div_ceil(THREADS), 1], inputs, [output], &sizes)?;
        Ok(self.last_use.insert(result).clone())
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
