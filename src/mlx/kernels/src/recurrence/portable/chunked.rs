//! The chunked form of the recurrence (arXiv 2412.06464 and 2405.21060). Within a chunk that starts
//! from `S`, with `d(i)` the decay up to token `i` and `d(j, i)` the decay from `j` to `i`:
//!
//! ```text
//! u(i)   = beta(i) * (v(i) - d(i) * Sᵀk(i) - Σ_{j<i} d(j, i) * (k(i)·k(j)) * u(j))
//! out(i) = d(i) * Sᵀq(i) + Σ_{j≤i} d(j, i) * (q(i)·k(j)) * u(j)
//! ```
//!
//! All chunks solve for their `u` at once. Only handing `S` from one to the next takes a loop.

use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, ops};

use super::{Inputs, recall};
use crate::batch::RecurrentRow;
use crate::tensor::dims;
use crate::{Backend, Rule};

const MAX_CHUNK_TOKENS: usize = 64;

/// How a group's rows are cut. Arrays in chunks are `[count * rows, heads, size, _]`.
pub struct Chunks {
    count: usize,
    size: usize,
    /// Zero for padding, which then leaves the state as it is.
    is_real: Array,
    /// Masks of `[size, size]`.
    identity: Array,
    below_diagonal: Array,
    /// For blocks of 2, 4, 8 and so on along the diagonal: their lower left quarters.
    quarters: Vec<Array>,
}

/// `Sᵀq` and `u` for each token, shaped as the inputs are, and each row's last `Sᵀ`.
pub struct Outcome {
    pub recalled: Array,
    pub updates: Array,
    pub state: Array,
}

impl Chunks {
    pub fn new(backend: &Backend, rows: &[RecurrentRow], longest: usize) -> Result<Self> {
        let size = longest.next_power_of_two().min(MAX_CHUNK_TOKENS);
        let count = longest.div_ceil(size);
        let mask = |lines: usize, is_set: &dyn Fn(usize, usize) -> bool| -> Result<Array> {
            let entries = (0..lines * size).map(|at| f32::from(is_set(at / size, at % size)));
            let words = backend.upload(&Vec::from_iter(entries.map(f32::to_bits)))?;
            Ok(words.view_dtype(Dtype::Float32)?.reshape(&dims([lines, size]))?)
        };
        let is_real = mask(count * rows.len(), &|line, token| {
            line / rows.len() * size + token < rows[line % rows.len()].tokens.len()
        })?;
        let quarters =
            (0..size.ilog2()).map(|bit| mask(size, &|i, j| i > j && (i ^ j) >> bit == 1));
        Ok(Self {
            count,
            size,
            is_real: is_real.expand_dims_axes(&[1, 3])?,
            identity: mask(size, &|i, j| i == j)?,
            below_diagonal: mask(size, &|i, j| i > j)?,
            quarters: quarters.collect::<Result<_>>()?,
        })
    }

    pub fn padded_length(&self) -> usize {
        self.count * self.size
    }

    pub(super) fn run(&self, rule: Rule, inputs: &Inputs, start: &Array) -> Result<Outcome> {
        let Inputs { q, k, v, log_decay, gain } = inputs.map(|it| self.cut(it))?;
        let (log_decay, gain) = (log_decay.multiply(&self.is_real)?, gain.multiply(&self.is_real)?);
        let from_start = log_decay.cumsum(2, false, true)?.exp()?;
        // Each sum starts at its own token. A difference of two long sums would lose digits.
        let between = log_decay.multiply(&self.below_diagonal)?.cumsum(2, false, true)?.exp()?;
        let between = between.multiply(self.below_diagonal.add(&self.identity)?)?;
        let with_keys = |x: &Array| x.matmul(k.swap_axes(2, 3)?)?.multiply(&between);
        let each_chunk = |array: Array| array.split_equal(self.count as i32, 0);

        // A chunk's `u` is `updates`, less what `erased` recalls from its `S`.
        let (mut updates, mut erased) = (v.multiply(&gain)?, vec![]);
        if rule == Rule::GatedDelta {
            let inverse = self.invert(&with_keys(&k)?.multiply(&gain)?)?;
            updates = inverse.matmul(updates)?;
            erased = each_chunk(inverse.matmul(k.multiply(gain.multiply(&from_start)?)?)?)?;
        }
        let last = |array: &Array| array.try_index((.., .., self.size as i32 - 1..));
        let keys_at_end = each_chunk(k.multiply(last(&between)?.swap_axes(2, 3)?)?)?;
        let (decays, mut updates) = (each_chunk(last(&from_start)?)?, each_chunk(updates)?);

        let (mut state, mut starts) = (start.clone(), vec![]);
        for (chunk, update) in updates.iter_mut().enumerate() {
            if let Some(erased) = erased.get(chunk) {
                *update = update.subtract(recall(erased, &state)?)?;
            }
            let added = update.swap_axes(2, 3)?.matmul(&keys_at_end[chunk])?;
            let next = state.multiply(&decays[chunk])?.add(added)?;
            starts.push(std::mem::replace(&mut state, next));
        }
        let (starts, updates) = (ops::concatenate(&starts, 0)?, ops::concatenate(&updates, 0)?);
        let earlier = recall(&q, &starts)?.multiply(&from_start)?;
        let recalled = earlier.add(with_keys(&q)?.matmul(&updates)?)?;
        Ok(Outcome { recalled: self.join(&recalled)?, updates: self.join(&updates)?, state })
    }

    /// The inverse of the identity plus what `matrices` have below the diagonal. It doubles the
    /// blocks that are solved. A series of powers is shorter, but loses all digits if keys repeat.
    fn invert(&self, matrices: &Array) -> Result<Array> {
        let mut inverse = self.identity.subtract(matrices.multiply(&self.quarters[0])?)?;
        for quarters in &self.quarters[1..] {
            let lower_left = inverse.matmul(matrices.multiply(quarters)?)?.matmul(&inverse)?;
            inverse = inverse.subtract(lower_left)?;
        }
        Ok(inverse)
    }

    /// From `[rows * count * size, heads, 1, _]` to chunks.
    fn cut(&self, tokens: &Array) -> Result<Array> {
        let ([count, size], heads, width) =
            (dims([self.count, self.size]), tokens.dim(1), tokens.dim(3));
        let chunks = tokens.reshape(&[-1, count, size, heads, width])?;
        let chunks = chunks.transpose_axes(&[1, 0, 3, 2, 4])?.contiguous()?;
        Ok(chunks.reshape(&[-1, heads, size, width])?)
    }

    /// Undoes [`Self::cut`].
    fn join(&self, chunks: &Array) -> Result<Array> {
        let ([count, size], heads, width) =
            (dims([self.count, self.size]), chunks.dim(1), chunks.dim(3));
        let tokens = chunks.reshape(&[count, -1, heads, size, width])?;
        Ok(tokens.transpose_axes(&[1, 0, 3, 2, 4])?.reshape(&[-1, heads, 1, width])?)
    }
}
