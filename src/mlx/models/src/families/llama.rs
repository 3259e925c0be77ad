//! Llama (arXiv 2302.13971): a pre-norm decoder with rotary attention and a gated MLP.
//! Its relatives adjust the [`Layout`].

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use mlx_rs::Array;
use serde::Deserialize;
use slabserve_kernels::{Batch, Norm, Rope, Slab};

use crate::config::{Config, Size};
use crate::layers::{AttentionConfig, GatedMlp, Residual, Rotary, SelfAttention, Vocabulary};
use crate::weights::Weights;
use crate::{Architecture, LayerState, Model, Sizes};

struct Llama {
    vocabulary: Vocabulary,
    rope: Box<dyn Rope>,
    layers: Vec<Block>,
    norm: Box<dyn Norm>,
}

struct Block {
    input_layernorm: Box<dyn Norm>,
    self_attn: SelfAttention,
    post_attention_layernorm: Box<dyn Norm>,
    mlp: GatedMlp,
}

impl Model for Llama {
    fn forward(&self, tokens: &Array, batch: &Batch, slabs: &mut [Slab]) -> Result<Array> {
        let rotations = self.rope.rotations(batch)?;
        let mut stream = Residual::new(self.vocabulary.embed(tokens)?);
        for (block, slab) in self.layers.iter().zip(slabs) {
            stream.add(&*block.input_layernorm, |x| {
                block.self_attn.forward(x, &rotations, batch, slab)
            })?;
            stream.add(&*block.post_attention_layernorm, |x| block.mlp.forward(x))?;
        }
        stream.normed(&*self.norm)
    }

    fn logits(&self, hidden: &Array) -> Result<Array> {
        self.vocabulary.logits(hidden)
    }

    fn states(&self) -> Vec<LayerState<'_>> {
        self.layers.iter().map(|block| block.self_attn.state()).collect()
    }
}

pub fn llama(config: &Config) -> Result<Box<dyn Architecture>> {
    Ok(Box::new(Layout::read(config, &Defaults { context: 2048, head_dim: None })?))
}

pub struct Layout {
    pub attention: AttentionConfig,
    /// One for each layer.
    pub windows: Vec<Option<usize>>,
    mlp_bias: bool,
    pub eps: f32,
    mlp_width: usize,
    rotary: Rotary,
    vocabulary: usize,
    context: usize,
    tied: bool,
}

/// What a family assumes where its config is silent.
pub struct Defaults {
    pub context: usize,
    pub head_dim: Option<usize>,
}

#[derive(Deserialize)]
struct Fields {
    vocab_size: Size,
    hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: Size,
    num_attention_heads: Size,
    num_key_value_heads: Option<Size>,
    head_dim: Option<Size>,
    max_position_embeddings: Option<NonZeroUsize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
}

impl Layout {
    pub fn read(config: &Config, defaults: &Defaults) -> Result<Self> {
        let fields: Fields = config.parse()?;
        let activation = fields.hidden_act.as_deref().unwrap_or("silu");
        ensure!(
            matches!(activation, "silu" | "swish"),
            "hidden_act {activation:?} is not supported"
        );
        let (hidden, heads) = (fields.hidden_size.0, fields.num_attention_heads.0);
        let head_dim =
            fields.head_dim.map(|size| size.0).or(defaults.head_dim).unwrap_or(hidden / heads);
        ensure!(head_dim > 0, "hidden_size {hidden} is less than num_attention_heads {heads}");
        let kv_heads = fields.num_key_value_heads.map_or(heads, |size| size.0);
        ensure!(
            heads.is_multiple_of(kv_heads),
            "num_attention_heads {heads} is not a multiple of num_key_value_heads {kv_heads}"
        );
        let context = fields.max_position_embeddings.map_or(defaults.context, NonZeroUsize::get);
        let eps = fields.rms_norm_eps.unwrap_or(1e-6);
        ensure!(eps.is_finite() && eps >= 0.0, "rms_norm_eps must be 0 or more, not {eps}");
        let biased = fields.attention_bias.unwrap_or(false);
        Ok(Self {
            attention: AttentionConfig {
                hidden,
                heads,
                kv_heads,
                head_dim,
                qkv_bias: biased,
                o_bias: biased,
                head_norm_eps: None,
            },
            windows: vec![None; fields.num_hidden_layers.0],
            mlp_bias: fields.mlp_bias.unwrap_or(false),
            eps,
            mlp_width: fields.intermediate_size.0,
            rotary: Rotary::read(config, head_dim, context)?,
            vocabulary: fields.vocab_size.0,
            context,
            tied: fields.tie_word_embeddings.unwrap_or(false),
        })
    }

    fn load_block(&self, weights: &Weights, window: Option<usize>) -> Result<Block> {
        let hidden = self.attention.hidden;
        Ok(Block {
            input_layernorm: weights.rms_norm("input_layernorm", hidden, self.eps)?,
            self_attn: SelfAttention::load(&weights.at("self_attn"), self.attention, window)?,
            post_attention_layernorm: weights.rms_norm(
                "post_attention_layernorm",
                hidden,
                self.eps,
            )?,
            mlp: GatedMlp::load(&weights.at("mlp"), hidden, self.mlp_width, self.mlp_bias)?,
        })
    }
}

impl Architecture for Layout {
    fn sizes(&self) -> Sizes {
        let hidden = self.attention.hidden;
        let block = self.attention.parameters() + 3 * hidden * self.mlp_width;
        let tables = if self.tied { 1 } else { 2 } * self.vocabulary * hidden;
        let parameters = block.saturating_mul(self.windows.len()).saturating_add(tables);
        Sizes { vocabulary: self.vocabulary, context: self.context, parameters }
    }

    fn load(&self, weights: &Weights) -> Result<Box<dyn Model>> {
        let hidden = self.attention.hidden;
        let block =
            |(index, &window)| self.load_block(&weights.at("model.layers").at(index), window);
        Ok(Box::new(Llama {
            vocabulary: Vocabulary::load(weights, self.vocabulary, hidden, self.tied)?,
            rope: weights.backend.rope(self.rotary.frequencies.clone(), self.rotary.gain)?,
            layers: self.windows.iter().enumerate().map(block).collect::<Result<_>>()?,
            norm: weights.rms_norm("model.norm", hidden, self.eps)?,
        }))
    }
}
