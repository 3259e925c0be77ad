use anyhow::Result;
use mlx_rs::Array;
use slabserve_kernels::Matrix;

use crate::weights::Weights;

/// Ids to vectors at one end of a model, and vectors to logits at the other.
pub struct Vocabulary {
    embed_tokens: Box<dyn Matrix>,
    /// Absent if tied to the embedding, even where the checkpoint has a spare one.
    lm_head: Option<Box<dyn Matrix>>,
}

impl Vocabulary {
    pub fn embed(&self, tokens: &Array) -> Result<Array> {
        self.embed_tokens.rows(tokens)
    }

    pub fn logits(&self, hidden: &Array) -> Result<Array> {
        self.lm_head.as_ref().unwrap_or(&self.embed_tokens).apply(hidden)
    }

    pub fn load(weights: &Weights, size: usize, hidden: usize, tied: bool) -> Result<Self> {
        let table = |name| weights.linear(&[(name, size)], hidden, false);
        let lm_head = (!tied).then(|| table("lm_head")).transpose()?;
        Ok(Self { embed_tokens: table("model.embed_tokens")?, lm_head })
    }
}
