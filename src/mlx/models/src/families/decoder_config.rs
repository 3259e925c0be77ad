//! Reads the fields that nearly every config has, and builds the decoder around a family's
//! branches.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use serde::Deserialize;
use slabserve_kernels::{Norm, Scale};

use crate::Decoder;
use crate::config::{Epsilon, ModelConfig, Size};
use crate::decoder::{Branch, Layer};
use crate::layers::{EmbeddingAndHead, MropeSections, NoNorm, PostNormed, Rotary};
use crate::weights::Weights;

pub const MAX_LAYERS: usize = 1024;

/// The settings of a decoder. They start as Llama's, and a family changes what differs.
pub struct DecoderConfig {
    pub hidden: usize,
    pub layers: usize,
    pub norm: NormKind,
    pub eps: f32,
    pub context: usize,
    pub tied: bool,
    pub names: ModuleNames,
    /// This is set if positions have three axes.
    pub sections: Option<MropeSections>,
    vocabulary: usize,
}

/// The paths of the model's parts.
pub struct ModuleNames {
    pub embedding: String,
    pub layers: String,
    /// The final norm.
    pub norm: String,
    pub head: String,
}

#[derive(Clone, Copy)]
pub enum NormKind {
    Rms,
    Layer { biased: bool },
}

#[derive(Deserialize)]
struct Fields {
    vocab_size: Size,
    hidden_size: Size,
    num_hidden_layers: Size,
    max_position_embeddings: Option<NonZeroUsize>,
    rms_norm_eps: Option<Epsilon>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
}

impl DecoderConfig {
    pub fn read(config: &ModelConfig, default_context: usize) -> Result<Self> {
        let fields: Fields = config.parse()?;
        let activation = fields.hidden_act.as_deref().unwrap_or("silu");
        ensure!(
            matches!(activation, "silu" | "swish"),
            "hidden_act {activation:?} is not supported"
        );
        Self::of_any_activation(config, default_context)
    }

    /// Reads the config without checking `hidden_act`, for a family that reads that field itself.
    pub fn of_any_activation(config: &ModelConfig, default_context: usize) -> Result<Self> {
        let fields: Fields = config.parse()?;
        let layers = fields.num_hidden_layers.0;
        ensure!(
            layers <= MAX_LAYERS,
            "num_hidden_layers is {layers}, but the limit is {MAX_LAYERS}"
        );
        Ok(Self {
            hidden: fields.hidden_size.0,
            layers,
            norm: NormKind::Rms,
            eps: fields.rms_norm_eps.map_or(1e-6, |eps| eps.0),
            context: fields.max_position_embeddings.map_or(default_context, NonZeroUsize::get),
            tied: fields.tie_word_embeddings == Some(true),
            names: ModuleNames::under("model."),
            sections: None,
            vocabulary: fields.vocab_size.0,
        })
    }

    /// Finds the text model of a multimodal checkpoint, whose nesting depends on the tool that
    /// saved it.
    pub fn find_text_model(&mut self, weights: &Weights) {
        let body = weights.find_prefix("layers", "embed_tokens").unwrap_or("model.");
        self.names = ModuleNames::under(body);
        // The head lies beside the text model, or beside one of the modules that wrap it.
        let ends = body.rmatch_indices('.').map(|(dot, _)| dot + 1).chain([0]);
        let mut heads = ends.map(|end| format!("{}lm_head", &body[..end]));
        if let Some(head) = heads.find(|head| weights.has_under(head)) {
            self.names.head = head;
        }
    }

    /// Makes a branch of `layer` and the norm of this name before it.
    pub fn branch(&self, block: &Weights, norm: &str, layer: Box<dyn Layer>) -> Result<Branch> {
        Ok(Branch::new(self.load_norm(block, norm)?, layer))
    }

    /// Makes a branch of `layer` between two norms.
    pub fn sandwich(
        &self,
        block: &Weights,
        [before, after]: [&str; 2],
        layer: Box<dyn Layer>,
    ) -> Result<Branch> {
        self.branch(block, before, self.post_normed(block, after, layer)?.layer)
    }

    /// Makes a branch of `layer` and the norm of this name after it, with none before.
    pub fn post_normed(
        &self,
        block: &Weights,
        norm: &str,
        layer: Box<dyn Layer>,
    ) -> Result<Branch> {
        let layer = PostNormed { layer, norm: self.load_norm(block, norm)? };
        Ok(Branch::new(Box::new(NoNorm), Box::new(layer)))
    }

    pub fn load_norm(&self, weights: &Weights, name: &str) -> Result<Box<dyn Norm>> {
        match self.norm {
            NormKind::Rms => weights.rms_norm(name, self.hidden, self.eps),
            NormKind::Layer { biased } => weights.layer_norm(name, self.hidden, self.eps, biased),
        }
    }

    /// Makes the two branches of a layer, a token mixer and an MLP, with the usual names for their
    /// norms.
    pub fn block(
        &self,
        block: &Weights,
        mixer: Box<dyn Layer>,
        mlp: Box<dyn Layer>,
    ) -> Result<[Branch; 2]> {
        Ok([
            self.branch(block, "input_layernorm", mixer)?,
            self.branch(block, "post_attention_layernorm", mlp)?,
        ])
    }

    /// Builds the decoder. `block` loads the branches of the layer with the given index.
    pub fn build<Block: IntoIterator<Item = Branch>>(
        &self,
        weights: &Weights,
        rotary: Rotary,
        block: impl Fn(usize) -> Result<Block>,
    ) -> Result<Decoder> {
        let ModuleNames { embedding, norm, head, .. } = &self.names;
        let blocks = (0..self.layers).map(block).collect::<Result<Vec<_>>>()?;
        let axis = |frequency| self.sections.map_or(0, |sections| sections.axis(frequency));
        let axes = (0..rotary.frequencies.len()).map(axis).collect();
        Ok(Decoder {
            vocabulary: EmbeddingAndHead::load(
                weights,
                [embedding, head],
                [self.vocabulary, self.hidden],
                self.tied,
            )?,
            per_layer_embedding: None,
            rope: weights.backend.axial_rope(axes, rotary.frequencies, rotary.gain)?,
            branches: blocks.into_iter().flatten().collect(),
            branch_scale: Scale::NONE,
            norm: self.load_norm(weights, norm)?,
            second_rope: None,
            short_context: None,
            context: self.context,
            max_context: rotary.max_context,
            adapters: weights.adapter_count(),
            tower: None,
        })
    }
}

impl ModuleNames {
    /// `body` is empty or ends in a dot.
    fn under(body: &str) -> Self {
        let [embedding, layers, norm] =
            ["embed_tokens", "layers", "norm"].map(|part| format!("{body}{part}"));
        let head =
            if body.starts_with("language_model") { "language_model.lm_head" } else { "lm_head" };
        Self { embedding, layers, norm, head: head.into() }
    }
}
