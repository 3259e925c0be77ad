//! Reads a quantised matrix's rows for MLX's arrays.

use std::num::NonZeroUsize;

use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, ops, random};

use super::cpu::{rows_of_parts, share};
use crate::quantized::Rows;
use crate::tensor::dims;
use crate::{Backend, Codes, Device, Origin, Scheme, Tensor};

/// A thread reads about this many weights at a time.
const PIECE_WEIGHTS: usize = 1 << 20;

/// The host would be slow to make and send a random matrix of more weights than this. It makes only
/// a few rows, which a GPU repeats with random numbers added to their codes.
const SAMPLES_ABOVE: usize = 1 << 22;
const SAMPLED_ROWS: usize = 61;

/// Which of a matrix's rows were read, and so how their arrays become the whole matrix's.
pub struct Reading {
    /// The number of rows that were read.
    pub count: usize,
    all: usize,
    seed: u64,
    is_fp8: bool,
}

impl Reading {
    /// Reads the parts, which have one format.
    pub fn of(backend: &Backend, parts: &[Tensor]) -> Result<(Rows, Self)> {
        let (first, all) = (&parts[0], parts.iter().map(|part| part.shape[0]).sum::<usize>());
        let is_fp8 = matches!(first.scheme(), Some(Scheme::Fp8 { .. }));
        let is_large = backend.device() == Device::Gpu && all * first.shape[1] > SAMPLES_ABOVE;
        let Some(seed) = random_seed(first).filter(|_| is_large) else {
            return Ok((read(parts, all)?, Self { count: all, all, seed: 0, is_fp8 }));
        };
        let count = SAMPLED_ROWS.min(first.shape[0]);
        Ok((read(&[first.rows(0..count)], count)?, Self { count, all, seed, is_fp8 }))
    }

    /// The whole matrix's factors, from a row of them for each row that was read.
    pub fn factors(&self, read: Array) -> Result<Array> {
        if self.count == self.all {
            return Ok(read);
        }
        let (copies, width) = (self.all.div_ceil(self.count), read.dim(1) as usize);
        let repeated = ops::broadcast_to(&read, &dims([copies, self.count, width]))?;
        Ok(repeated.reshape(&[-1, read.dim(1)])?.try_index(..self.all as i32)?)
    }

    /// The same for the bytes of its codes.
    pub fn codes(&self, read: Array) -> Result<Array> {
        if self.count == self.all {
            return Ok(read);
        }
        // Any bit of an FP8 code but its sign could make it NaN.
        let (choices, step) = if self.is_fp8 { (2, 128u8) } else { (256, 1) };
        let codes = self.factors(read)?;
        let added = random::randint::<_, u8>(0, choices, codes.shape(), &random::key(self.seed)?)?;
        Ok(codes.add(added.multiply(Array::from_slice(&[step], &[1]))?)?)
    }
}

/// The bytes of `count` rows. They go in pieces, as an array from the host has under 2^31 elements.
pub fn upload_codes(codes: &[u8], count: usize) -> Result<Array> {
    let row = codes.len() / count;
    let pieces = codes.chunks((1 << 30) / row * row);
    let pieces = pieces.map(|piece| Array::from_slice(piece, &dims([piece.len() / row, row])));
    Ok(ops::concatenate(&Vec::from_iter(pieces), 0)?)
}

fn random_seed(tensor: &Tensor) -> Option<u64> {
    let Origin::Quantized { whole, first } = &tensor.origin else { return None };
    let Codes::Random { seed, .. } = whole.codes else { return None };
    Some(seed ^ ((*first as u64) << 32))
}

/// Reads the parts on all cores, since quantising a large model takes one core minutes.
fn read(parts: &[Tensor], rows: usize) -> Result<Rows> {
    let step = PIECE_WEIGHTS.div_ceil(parts[0].shape[1]);
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let threads = cores.min(rows.div_ceil(step));
    let read_share = |thread| {
        let (own, mut read) = (share(0..rows, threads, thread), Rows::default());
        for start in own.clone().step_by(step) {
            for (part, wanted) in rows_of_parts(parts, start..own.end.min(start + step)) {
                part.read_codes(wanted, &mut read)?;
            }
        }
        anyhow::Ok(read)
    };
    std::thread::scope(|scope| {
        let readers = Vec::from_iter((0..threads).map(|it| scope.spawn(move || read_share(it))));
        let mut all = Rows::default();
        for reader in readers {
            all.append(reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(all)
    })
}

#[cfg(test)]
mod tests {
    use mlx_rs::Dtype;

    use super::*;

    #[test]
    #[ignore = "takes 5 GiB of memory"]
    fn codes_past_two_gibibytes_keep_their_rows() {
        let (count, row) = (2100, 1 << 20);
        let mut codes = vec![0; count * row];
        codes
            .chunks_mut(row)
            .zip(0u32..)
            .for_each(|(row, n)| row[..4].copy_from_slice(&n.to_le_bytes()));
        let words = upload_codes(&codes, count).unwrap().view_dtype(Dtype::Uint32).unwrap();
        for n in [0, 1023, 1024, 2048, 2099] {
            let taken = words.take_axis(Array::from_int(n), 0).unwrap();
            assert_eq!(taken.as_slice::<u32>()[0], n as u32);
        }
    }
}
