//! What every family is: an embedding, a stack of pre-norm residual branches, and a head.

use std::slice::IterMut;

use anyhow::{Context, Result, ensure};
use mlx_rs::Array;
use slabserve_kernels::{AdapterChoices, Backend, Batch, Norm, Rope, Scale, Slab, Stateful};

use crate::VisionTower;
use crate::layers::{EmbeddingAndHead, Rotary};

pub struct Decoder {
    pub(crate) vocabulary: EmbeddingAndHead,
    pub(crate) rope: Box<dyn Rope>,
    /// Takes the place of `rope` in layers with a window.
    pub(crate) sliding_rope: Option<Box<dyn Rope>>,
    pub(crate) branches: Vec<Branch>,
    /// Multiplies what each branch adds.
    pub(crate) branch_scale: Scale,
    pub(crate) norm: Box<dyn Norm>,
    /// The longest sequence that the model was made for.
    pub context: usize,
    /// The length past which the rotary frequencies would be wrong, if there is one.
    pub(crate) max_context: Option<usize>,
    /// How many a row may pick from.
    pub adapters: usize,
    /// Its results reach [`Self::forward`] as the batch's inlays.
    pub tower: Option<VisionTower>,
    /// A sequence longer than this has other rotary frequencies, at all of its positions.
    pub short_context: Option<usize>,
}

/// `x += layer(norm(x))`.
pub struct Branch {
    pub norm: Box<dyn Norm>,
    pub layer: Box<dyn Layer>,
}

pub trait Layer {
    /// `[tokens, hidden]` in and out. It takes one slab from `context` for each of its states.
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array>;

    /// Any number, of any kinds.
    fn states(&self) -> Vec<&dyn Stateful> {
        Vec::new()
    }
}

pub struct ForwardContext<'a> {
    pub batch: &'a Batch,
    pub rotations: Array,
    pub sliding_rotations: Option<Array>,
    slabs: IterMut<'a, Slab>,
}

impl Decoder {
    /// `[tokens]` of ids to `[tokens, hidden]`. `slabs` go with [`Self::states`].
    pub fn forward(&self, tokens: &Array, batch: &Batch, slabs: &mut [Slab]) -> Result<Array> {
        let mut ctx = ForwardContext {
            batch,
            rotations: self.rope.rotations(batch)?,
            sliding_rotations: self
                .sliding_rope
                .as_ref()
                .map(|it| it.rotations(batch))
                .transpose()?,
            slabs: slabs.iter_mut(),
        };
        let mut stream = batch.inlays.apply(0, self.vocabulary.embed(tokens)?)?;
        let mut normed = self.branches[0].norm.apply(&stream)?;
        // Each addition shares a kernel with the norm that follows it.
        let next_norms = self.branches[1..].iter().map(|branch| &branch.norm).chain([&self.norm]);
        for (index, (branch, next_norm)) in self.branches.iter().zip(next_norms).enumerate() {
            let mut delta =
                self.branch_scale.apply(branch.layer.forward(&normed, &mut ctx)?)?;
            // A model whose pictures have more levels has two branches in each layer.
            if index % 2 == 1 {
                delta = batch.inlays.apply(1 + index / 2, delta)?;
            }
            [stream, normed] = next_norm.add_and_apply(&stream, &delta)?;
        }
        Ok(normed)
    }

    /// Some rows of `forward`'s result to `[rows, vocabulary]`.
    pub fn logits(&self, hidden: &Array, adapters: &AdapterChoices) -> Result<Array> {
        self.vocabulary.logits(hidden, adapters)
    }

    /// All that the layers keep for a sequence.
    pub fn states(&self) -> Vec<&dyn Stateful> {
        self.branches.iter().flat_map(|branch| branch.layer.states()).collect()
    }

    /// Refuses a context length at which the model would give wrong results.
    pub fn check_context(&self, context: usize) -> Result<()> {
        let limit = self.max_context.unwrap_or(usize::MAX);
        ensure!(
            context <= limit,
            "--ctx-size is {context}, but dynamic RoPE is supported only up to the model's \
             max_position_embeddings; pass --ctx-size {limit} or less"
        );
        Ok(())
    }

    /// Gives the sliding-window layers rotary frequencies of their own.
    pub(crate) fn with_sliding_rope(self, backend: &Backend, rotary: Rotary) -> Result<Self> {
        let sliding_rope = Some(backend.rope(rotary.frequencies, rotary.gain)?);
        Ok(Self { sliding_rope, max_context: self.max_context.or(rotary.max_context), ..self })
    }

    pub(crate) fn with_tower(self, tower: Option<VisionTower>) -> Result<Self> {
        let (hidden, outputs) = (self.vocabulary.hidden, tower.as_ref().map(|tower| tower.outputs));
        ensure!(
            outputs.is_none_or(|it| it == hidden),
            "the vision tower's outputs are not {hidden} wide"
        );
        Ok(Self { tower, ..self })
    }

    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary.size
    }
}

impl<'a> ForwardContext<'a> {
    pub fn next_slab(&mut self) -> Result<&'a mut Slab> {
        self.slabs.next().context("a layer has no slab")
    }
}
