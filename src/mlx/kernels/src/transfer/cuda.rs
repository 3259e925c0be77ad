//! Transfers to and from a card, through a staging area in its memory.
//!
//! A kernel on MLX's stream gathers or scatters the pieces, which takes microseconds and needs no
//! order but the stream's. The card's copy engines move whole units over the bus meanwhile, on a
//! stream for each direction. They take no multiprocessor from a step.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::arena::{Arena, Lease};
use super::layout::Piece;
use crate::Backend;
use crate::cuda::copies::{CopyStream, Event, enter_primary_context};
use crate::cuda::{Kernel, Source};
use crate::slab::FENCE;

/// What one thread block copies.
const BYTES_A_BLOCK: usize = 64 << 10;
const WORDS_A_COPY: usize = 5;

/// What all models on the card share.
pub struct Link {
    staging: Arc<Arena>,
    to_host: CopyStream,
    to_device: CopyStream,
}

pub struct Bus {
    link: Arc<Link>,
    kernel: CopyKernel,
}

/// A transfer's buffers, end to end in the staging area.
pub struct Staged {
    /// This comes first, because dropping it waits for the copies.
    arrival: Event,
    /// The address of each buffer's bytes.
    starts: Vec<usize>,
    _lease: Lease,
}

pub struct CopyKernel {
    backend: Backend,
    kernel: Kernel<1, 1>,
}

impl Link {
    pub fn new(staging_bytes: usize) -> Result<Self> {
        enter_primary_context()?;
        let staging = Arena::on_card(staging_bytes)?;
        Ok(Self { staging, to_host: CopyStream::new()?, to_device: CopyStream::new()? })
    }
}

impl Bus {
    pub fn new(backend: &Backend, link: Arc<Link>) -> Result<Self> {
        Ok(Self { link, kernel: CopyKernel::new(backend)? })
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.link.staging.lease(bytes).is_some()
    }

    /// # Safety
    /// The pieces must lie in the slabs and in the buffers, which must outlive the result.
    pub unsafe fn start_store(&self, pieces: &[Piece], buffers: &[*mut [u8]]) -> Result<Staged> {
        let (staged, stream) = (self.stage(buffers)?, &self.link.to_host);
        let gather = pieces.iter().map(|it| (it.in_slab, staged.address_of(it), it.bytes));
        // SAFETY: the staged bytes are ours, and the caller vouches for the others.
        unsafe {
            self.kernel.launch(gather)?;
            stream.follow_steps()?;
            for (&buffer, &start) in buffers.iter().zip(&staged.starts) {
                stream.copy_to_host(buffer, start)?;
            }
        }
        stream.record(&staged.arrival)?;
        Ok(staged)
    }

    /// # Safety
    /// The buffers must outlive the result, and not be written meanwhile.
    pub unsafe fn start_load(&self, buffers: &[*mut [u8]]) -> Result<Staged> {
        let (staged, stream) = (self.stage(buffers)?, &self.link.to_device);
        // The kernel that reads an earlier load from these bytes may still be queued.
        stream.follow_steps()?;
        for (&buffer, &start) in buffers.iter().zip(&staged.starts) {
            // SAFETY: the staged bytes are ours, and the caller vouches for the buffer.
            unsafe { stream.copy_to_device(start, buffer)? };
        }
        stream.record(&staged.arrival)?;
        Ok(staged)
    }

    /// # Safety
    /// The pieces must lie in the slabs and in the staged buffers, which must have arrived.
    pub unsafe fn finish_load(&self, pieces: &[Piece], staged: &Staged) -> Result<()> {
        let scatter = pieces.iter().map(|it| (staged.address_of(it), it.in_slab, it.bytes));
        // SAFETY: the caller vouches for both sides. The staged bytes' next user comes later.
        unsafe { self.kernel.launch(scatter) }
    }

    fn stage(&self, buffers: &[*mut [u8]]) -> Result<Staged> {
        let lease = self.link.staging.lease(buffers.iter().map(|it| it.len()).sum());
        let lease = lease.context("the staging area has no room for a transfer")?;
        let advance =
            |next: &mut usize, it: &*mut [u8]| Some(std::mem::replace(next, *next + it.len()));
        let starts = buffers.iter().scan(lease.address(), advance).collect();
        Ok(Staged { arrival: Event::new()?, starts, _lease: lease })
    }
}

impl Staged {
    pub fn has_arrived(&self) -> Result<bool> {
        self.arrival.has_passed()
    }

    fn address_of(&self, piece: &Piece) -> usize {
        self.starts[piece.buffer] + piece.offset
    }
}

impl CopyKernel {
    /// Compiles the kernel now, so that no step waits for that.
    pub fn new(backend: &Backend) -> Result<Self> {
        let kernel = Kernel::new(Source {
            name: "copy_pieces",
            code: include_str!("cuda.cu"),
            constants: &[format!("WORDS_A_COPY = {WORDS_A_COPY}")],
            starts_alone: true,
            ..Source::default()
        })?;
        kernel.launch([1, 1], [&backend.upload(&[0; WORDS_A_COPY])?], [FENCE])?;
        Ok(Self { backend: backend.clone(), kernel })
    }

    /// # Safety
    /// Each copy's source and target must be addresses on the card, of that many bytes.
    unsafe fn launch(&self, copies: impl Iterator<Item = (usize, usize, usize)>) -> Result<()> {
        let table = table(copies);
        let words = self.backend.upload(table.as_flattened())?;
        self.kernel.launch([table.len(), 1], [&words], [FENCE]).map(drop)
    }
}

/// The kernel's work: for each thread block a source and a target, low word first, and a size.
fn table(copies: impl Iterator<Item = (usize, usize, usize)>) -> Vec<[u32; WORDS_A_COPY]> {
    let cut = |(from, to, bytes): (usize, usize, usize)| {
        (0..bytes).step_by(BYTES_A_BLOCK).map(move |done| {
            let (from, to, bytes) = (from + done, to + done, BYTES_A_BLOCK.min(bytes - done));
            [from, from >> 32, to, to >> 32, bytes].map(|word| word as u32)
        })
    };
    copies.flat_map(cut).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_piece_is_cut_among_thread_blocks_and_its_address_carries_into_the_high_word() {
        let from = (7 << 32) - BYTES_A_BLOCK;
        let table = table([(from, 1 << 32, BYTES_A_BLOCK + 4), (8, 16, 12)].into_iter());
        let block = BYTES_A_BLOCK as u32;
        let expected =
            [[block.wrapping_neg(), 6, 0, 1, block], [0, 7, block, 1, 4], [8, 0, 16, 0, 12]];
        assert_eq!(table, expected);
    }
}
