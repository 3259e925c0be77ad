use anyhow::Result;
use mlx_rs::Array;
use slabserve_kernels::{ActivationOp, AdapterChoices, LowRank, Matrix, Scale};

use crate::quantization::Role;
use crate::weights::Weights;

/// The embedding, which maps ids to vectors, and the head, which maps vectors to logits.
pub struct EmbeddingAndHead {
    pub size: usize,
    pub hidden: usize,
    pub embedding_scale: Scale,
    pub logit_scale: Scale,
    pub logit_cap: Option<Box<dyn ActivationOp>>,
    embedding: Box<dyn Matrix>,
    /// `None` if the head is tied to the embedding.
    head: Option<Box<dyn Matrix>>,
    /// LoRA updates to the head. They do not change a tied embedding.
    head_updates: Option<LowRank>,
}

impl EmbeddingAndHead {
    pub fn embed(&self, tokens: &Array) -> Result<Array> {
        self.embedding_scale.apply(self.embedding.rows(tokens)?)
    }

    pub fn logits(&self, hidden: &Array, adapters: &AdapterChoices) -> Result<Array> {
        let logits = self.head.as_ref().unwrap_or(&self.embedding).apply(hidden)?;
        let logits =
            self.head_updates.iter().try_fold(logits, |y, it| it.add(hidden, y, adapters))?;
        let logits = self.logit_scale.apply(logits)?;
        self.logit_cap.iter().try_fold(logits, |logits, cap| cap.apply(&logits))
    }

    pub fn load(
        weights: &Weights,
        [embedding, head]: [&str; 2],
        shape: [usize; 2],
        tied: bool,
    ) -> Result<Self> {
        let tied = tied && !has_own_head(weights, [embedding, head], shape)?;
        let roles = if tied { [Role::Tied; 2] } else { [Role::Embedding, Role::Head] };
        let mut output = [weights.module(if tied { embedding } else { head }, shape, roles[1])?];
        output[0].lora_target.iter_mut().for_each(|target| target.module = head.into());
        Ok(Self {
            size: shape[0],
            hidden: shape[1],
            embedding_scale: Scale::NONE,
            logit_scale: Scale::NONE,
            logit_cap: None,
            embedding: weights.matrix(&[weights.module(embedding, shape, roles[0])?])?,
            head: (!tied).then(|| weights.matrix(&output)).transpose()?,
            head_updates: weights.updates(&output)?,
        })
    }
}

/// Whether the checkpoint stores a head that differs from the embedding. Fine-tuning can untie the
/// two and leave the config as it was, so the stored head outranks the config, as in transformers.
fn has_own_head(weights: &Weights, names: [&str; 2], shape: [usize; 2]) -> Result<bool> {
    let [embedding, head] = names;
    if head == embedding || !weights.has_under(head) || weights.are_identical(names)? {
        return Ok(false);
    }
    if let Err(error) = weights.at(head).tensor("weight", &shape) {
        tracing::warn!("{error:#}; using the embedding, to which config.json ties {head}");
        return Ok(false);
    }
    tracing::info!("config.json ties {head} to the embedding, but they differ; using {head}");
    Ok(true)
}
