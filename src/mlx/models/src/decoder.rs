//! The causal decoder that every family builds: an embedding, pre-norm residual branches, and a
//! head.

use anyhow::{Context, Result, ensure};
use mlx_rs::Array;
use slabserve_kernels::{AdapterChoices, Backend, Batch, Norm, Rope, Scale, Slab, Stateful};

use crate::VisionTower;
use crate::layers::{EmbeddingAndHead, PerLayerEmbedding, Rotary};

pub struct Decoder {
    pub(crate) vocabulary: EmbeddingAndHead,
    pub(crate) per_layer_embedding: Option<PerLayerEmbedding>,
    pub(crate) rope: Box<dyn Rope>,
    /// Some layers use this in place of `rope`, such as those with a sliding window.
    pub(crate) second_rope: Option<Box<dyn Rope>>,
    pub(crate) branches: Vec<Branch>,
    /// Multiplies the output of each branch before it is added.
    pub(crate) branch_scale: Scale,
    pub(crate) norm: Box<dyn Norm>,
    /// The longest sequence that the model was made for.
    pub context: usize,
    /// The length past which the rotary frequencies would be wrong, if there is one.
    pub(crate) max_context: Option<usize>,
    /// The number of LoRA adapters that a row may pick from.
    pub adapters: usize,
    /// The vision encoder. Its embeddings reach [`Self::forward`] in the batch.
    pub tower: Option<VisionTower>,
    /// A sequence longer than this has other rotary frequencies, at all of its positions.
    pub short_context: Option<usize>,
}

/// One residual branch, which computes `(x + layer(norm(x))) * stream_scale`.
pub struct Branch {
    pub norm: Box<dyn Norm>,
    pub layer: Box<dyn Layer>,
    pub stream_scale: Scale,
}

pub trait Layer {
    /// Maps `[tokens, hidden]` to the same shape. The layer takes one slab from `ctx` for each of
    /// its states.
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array>;

    /// Lists the KV and recurrent state that the layer keeps for a sequence.
    fn states(&self) -> Vec<&dyn Stateful> {
        Vec::new()
    }
}

pub struct ForwardContext<'a> {
    pub batch: &'a Batch,
    pub rotations: Array,
    pub second_rotations: Option<Array>,
    /// One array for each layer, if the model has a [`PerLayerEmbedding`].
    pub per_layer_inputs: Vec<Array>,
    slabs: &'a mut [Slab],
    slabs_taken: usize,
}

impl Decoder {
    /// Maps `[tokens]` of ids to `[tokens, hidden]`. `slabs` has one slab for each of
    /// [`Self::states`].
    pub fn forward(&self, tokens: &Array, batch: &Batch, slabs: &mut [Slab]) -> Result<Array> {
        let mut stream = batch.mm_embeddings.apply(0, self.vocabulary.embed(tokens)?)?;
        let per_layer_inputs =
            self.per_layer_embedding.as_ref().map(|it| it.embed(tokens, &stream, &batch.adapters));
        let mut ctx = ForwardContext {
            batch,
            rotations: self.rope.rotations(batch)?,
            second_rotations: self
                .second_rope
                .as_ref()
                .map(|it| it.rotations(batch))
                .transpose()?,
            per_layer_inputs: per_layer_inputs.transpose()?.unwrap_or_default(),
            slabs,
            slabs_taken: 0,
        };
        let mut normed = self.branches[0].norm.apply(&stream)?;
        // Each addition shares a kernel with the norm that follows it.
        let next_norms = self.branches[1..].iter().map(|branch| &branch.norm).chain([&self.norm]);
        for (index, (branch, next_norm)) in self.branches.iter().zip(next_norms).enumerate() {
            let mut delta = self.branch_scale.apply(branch.layer.forward(&normed, &mut ctx)?)?;
            // DeepStack features are added after each layer, and such models have two branches a
            // layer.
            if index % 2 == 1 {
                delta = batch.mm_embeddings.apply(1 + index / 2, delta)?;
            }
            let scale = &branch.stream_scale;
            [stream, normed] =
                next_norm.add_and_apply(&scale.apply(stream)?, &scale.apply(delta)?)?;
        }
        Ok(normed)
    }

    /// Maps rows of [`Self::forward`]'s result to `[rows, vocabulary]`.
    pub fn logits(&self, hidden: &Array, adapters: &AdapterChoices) -> Result<Array> {
        self.vocabulary.logits(hidden, adapters)
    }

    /// Lists the states of all the layers, in order.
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

    /// Sets the rotary frequencies of the layers that ask for a second set.
    pub(crate) fn with_second_rope(self, backend: &Backend, rotary: Rotary) -> Result<Self> {
        let second_rope = Some(backend.rope(rotary.frequencies, rotary.gain)?);
        Ok(Self { second_rope, max_context: self.max_context.or(rotary.max_context), ..self })
    }

    pub(crate) fn with_tower(self, tower: Option<VisionTower>) -> Result<Self> {
        let (hidden, outputs) = (self.vocabulary.hidden, tower.as_ref().map(|tower| tower.outputs));
        ensure!(
            outputs.is_none_or(|it| it == hidden),
            "the vision tower's outputs are not {hidden} wide"
        );
        Ok(Self { tower, ..self })
    }
}

impl Branch {
    pub fn new(norm: Box<dyn Norm>, layer: Box<dyn Layer>) -> Self {
        Self { norm, layer, stream_scale: Scale::NONE }
    }
}

impl ForwardContext<'_> {
    pub fn next_slab(&mut self) -> Result<&mut Slab> {
        self.slabs_taken += 1;
        self.earlier_slab(self.slabs_taken - 1)
    }

    /// The slab with this index, which a layer has already taken.
    pub fn earlier_slab(&mut self, index: usize) -> Result<&mut Slab> {
        let slab = self.slabs.get_mut(index).filter(|_| index < self.slabs_taken);
        slab.context("a layer has no slab")
    }
}
