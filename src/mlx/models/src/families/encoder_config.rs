//! Reads the fields that every text encoder's config has.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use slabserve_kernels::{EncoderSpec, Matrix};

use super::MAX_LAYERS;
use crate::config::{ModelConfig, Size};
use crate::quantization::Role;
use crate::weights::Weights;

#[derive(Clone, Copy, Deserialize)]
pub struct EncoderConfig {
    pub vocab_size: Size,
    pub hidden_size: Size,
    pub intermediate_size: Size,
    pub num_hidden_layers: Size<1, MAX_LAYERS>,
    pub num_attention_heads: Size,
    pub max_position_embeddings: Size,
}

impl EncoderConfig {
    pub fn read(config: &ModelConfig) -> Result<Self> {
        let this @ Self { hidden_size: Size(hidden), num_attention_heads: Size(heads), .. } =
            config.parse()?;
        ensure!(
            hidden.is_multiple_of(heads),
            "hidden_size {hidden} is not a multiple of num_attention_heads {heads}"
        );
        Ok(this)
    }

    /// The heads, without RoPE.
    pub fn attention(self) -> EncoderSpec {
        let Size(heads) = self.num_attention_heads;
        EncoderSpec { heads, head_dim: self.hidden_size.0 / heads, frequencies: 0 }
    }

    pub fn word_embeddings(self, embeddings: &Weights, name: &str) -> Result<Box<dyn Matrix>> {
        let shape = [self.vocab_size.0, self.hidden_size.0];
        embeddings.table(embeddings.module(name, shape, Role::Embedding)?)
    }
}

/// Finds the encoder, which a checkpoint with a head nests under a name of its own.
pub fn find_body<'a>(weights: &Weights<'a>, layers: &str) -> Result<Weights<'a>> {
    weights.find_module("embeddings", layers, "model").context("the checkpoint has no embeddings")
}
