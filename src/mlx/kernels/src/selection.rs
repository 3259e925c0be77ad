//! How the portable versions batch a step's rows, and put the results back in order.

use std::ops::Range;

use anyhow::Result;
use mlx_rs::Array;
use mlx_rs::ops::indexing::TryIndexOp;

use crate::Backend;

/// Some entries along an array's first axis. Consecutive ones are a view, which costs no kernel.
pub enum Selection {
    Consecutive(Range<i32>),
    Scattered(Array),
}

impl Selection {
    pub fn new(backend: &Backend, indices: &[u32]) -> Result<Self> {
        let first = indices.first().copied().unwrap_or(0);
        if indices.iter().copied().eq(first..first + indices.len() as u32) {
            return Ok(Self::Consecutive(first as i32..first as i32 + indices.len() as i32));
        }
        backend.upload(indices).map(Self::Scattered)
    }

    /// Selects each of `tokens` from results that are in `order`. A token that is there twice gets
    /// its first result, and one that is not there gets any.
    pub fn inverse(backend: &Backend, order: &[u32], tokens: usize) -> Result<Self> {
        let mut places = vec![0; tokens];
        for (place, &token) in order.iter().enumerate().rev() {
            places[token as usize] = place as u32;
        }
        Self::new(backend, &places)
    }

    pub fn of(&self, array: &Array) -> Result<Array> {
        Ok(match self {
            Self::Consecutive(range) if *range == (0..array.dim(0)) => array.clone(),
            Self::Consecutive(range) => array.try_index(range.clone())?,
            Self::Scattered(indices) => array.take_axis(indices, 0)?,
        })
    }
}

/// Rows of one class are batched together. That keeps a long row from padding all the others.
pub fn length_class(tokens: usize) -> u32 {
    tokens.next_power_of_two().ilog2().div_ceil(2)
}

/// Repeats the last of `tokens` until there are `length`.
pub fn padded(tokens: Range<usize>, length: usize) -> impl Iterator<Item = usize> {
    (tokens.start..).take(length).map(move |token| token.min(tokens.end - 1))
}
