//! The host's side of `softmax.cuh`, which the attention of text and of images share.

use anyhow::Result;

use crate::Float;
use crate::cuda::Card;
use crate::cuda::wgmma::{self, Operands};

pub const THREADS: usize = 128;
/// The queries that a thread block takes.
pub const QUERIES: usize = 64;
pub const PANEL_WIDTH: usize = 64;

/// The code, for tiles of this many keys.
pub fn code(float: Float, keys: usize) -> Result<String> {
    Ok([
        &format!("constexpr bool WGMMA = {};\n", Card::get()?.is_hopper()),
        include_str!("../../cuda/tensor_cores.cuh"),
        include_str!("../../cuda/panels.cuh"),
        &wgmma::function("wgmma_keys", float, Operands::Registers, keys),
        &wgmma::function("wgmma_values", float, Operands::RegistersAndTransposed, PANEL_WIDTH),
        include_str!("softmax.cuh"),
    ]
    .concat())
}

/// The size of `Tile`.
pub fn tile_bytes(keys: usize, key_dim: usize, value_dim: usize) -> usize {
    let [key_dim, value_dim] = [key_dim, value_dim].map(|dim| dim.next_multiple_of(PANEL_WIDTH));
    keys * (key_dim + value_dim) * size_of::<u16>()
}
