//! A vision encoder is a transformer over an image's patches, and a merger that makes one token of
//! each square of patches. `encoding.rs` runs an encoder in slices, and `qwen.rs` and `siglip.rs`
//! load one.

mod embedding;
mod encoding;
mod layout;
pub(crate) mod qwen;
pub(crate) mod siglip;

use anyhow::Result;
use embedding::PatchEmbedding;
pub use encoding::ImageEncoding;
use mlx_rs::{Array, Dtype};
use slabserve_core::{Image, PatchGeometry};
use slabserve_kernels::{EncoderAttention, Matrix, Norm, Prepared, Rope, Run};

use crate::layers::Mlp;

/// Whether a module or a tensor is part of a vision encoder, under any of its usual names.
pub(crate) fn is_in_tower(path: &str) -> bool {
    const TOWERS: [&str; 5] =
        ["visual", "vision_tower", "vision_model", "connector", "multi_modal_projector"];
    path.split('.').any(|part| TOWERS.contains(&part))
}

pub struct VisionTower {
    pub geometry: PatchGeometry,
    /// The number of tokens in every image, if the encoder takes only one size.
    pub tile_tokens: Option<usize>,
    /// Whether the tokens of an image attend to each other in both directions in the decoder.
    pub is_bidirectional: bool,
    hidden: usize,
    /// The width of a token's vectors.
    pub(crate) outputs: usize,
    embedding: PatchEmbedding,
    rope: Box<dyn Rope>,
    /// The side of a window in tokens, for the blocks that have one.
    window: Option<usize>,
    blocks: Vec<VisionBlock>,
    /// The number of parameters in the matrices of one block.
    block_parameters: usize,
    merger: PatchMerger,
}

struct VisionBlock {
    norm1: Box<dyn Norm>,
    qkv: Box<dyn Matrix>,
    attention: EncoderAttention,
    is_windowed: bool,
    proj: Box<dyn Matrix>,
    norm2: Box<dyn Norm>,
    mlp: Mlp,
    /// Makes a level of DeepStack features from this block's output.
    deepstack: Option<PatchMerger>,
}

struct PatchMerger {
    norm: Box<dyn Norm>,
    /// The width that `norm` takes, which is that of one patch or of a whole token.
    norm_width: usize,
    projector: Projector,
}

enum Projector {
    Linear(Box<dyn Matrix>),
    Mlp(Mlp),
    /// Takes the mean of a token's patches, then a norm and a matrix.
    Pooled(Box<dyn Norm>, Box<dyn Matrix>),
}

impl VisionBlock {
    /// Computes the queries, keys and values, for which a patch needs no other patch.
    fn begin(&self, x: &Array) -> Result<Array> {
        self.qkv.apply(&self.norm1.apply(x)?)
    }

    /// Runs attention and the MLP, once [`Self::begin`] has run for every patch.
    fn finish(&self, x: &Array, all: &Prepared, runs: &[Run]) -> Result<Array> {
        let attended = self.proj.apply(&self.attention.attend(all, runs)?)?;
        let [x, normed] = self.norm2.add_and_apply(x, &attended)?;
        Ok(x.add(self.mlp.apply(&normed)?)?)
    }
}

impl PatchMerger {
    /// Maps `[patches, hidden]` to `[tokens, outputs]`.
    fn apply(&self, x: &Array, tokens: usize) -> Result<Array> {
        let normed = self.norm.apply(&x.reshape(&[-1, self.norm_width as i32])?)?;
        let merged = normed.reshape(&[tokens as i32, -1])?;
        match &self.projector {
            Projector::Linear(matrix) => matrix.apply(&merged),
            Projector::Mlp(mlp) => mlp.apply(&merged),
            Projector::Pooled(norm, matrix) => {
                let patches = normed.reshape(&[tokens as i32, -1, self.norm_width as i32])?;
                let mean = patches.as_dtype(Dtype::Float32)?.mean_axis(1, false)?;
                matrix.apply(&norm.apply(&mean.as_dtype(x.dtype())?)?)
            }
        }
    }
}

impl VisionTower {
    /// Counts the floating-point operations in the blocks, for an image of this many tokens.
    pub fn work(&self, tokens: usize) -> u64 {
        self.blocks.iter().map(|block| self.work_per_token(block, tokens) * tokens as u64).sum()
    }

    fn work_per_token(&self, block: &VisionBlock, tokens: usize) -> u64 {
        let window = self.window.filter(|_| block.is_windowed);
        let seen = window.map_or(tokens, |side| tokens.min(side * side));
        let patches = self.geometry.patches_per_token();
        (patches * (2 * self.block_parameters + 4 * seen * patches * self.hidden)) as u64
    }

    /// Counts the floating-point operations of [`VisionBlock::begin`] for one token.
    fn qkv_work_per_token(&self) -> u64 {
        (self.geometry.patches_per_token() * 2 * 3 * self.hidden * self.hidden) as u64
    }

    /// Counts the values of one token's embedding and DeepStack features.
    pub fn result_values(&self) -> usize {
        self.outputs * (1 + self.blocks.iter().filter(|block| block.deepstack.is_some()).count())
    }

    /// Counts the values that one token holds between slices: its hidden states, and three copies
    /// of its queries, keys and values.
    pub fn working_values(&self) -> usize {
        self.geometry.patches_per_token() * self.hidden * 10
    }
}
