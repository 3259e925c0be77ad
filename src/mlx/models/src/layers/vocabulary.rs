use anyhow::Result;
use mlx_rs::Array;
use slabserve_kernels::{AdapterChoices, Gate, LowRank, Matrix, Scale};

use crate::weights::Weights;

/// Ids to vectors at one end of a model, and vectors to logits at the other.
pub struct Vocabulary {
    pub size: usize,
    pub hidden: usize,
    pub embedding_scale: Scale,
    pub logit_scale: Scale,
    pub logit_cap: Option<Box<dyn Gate>>,
    embedding: Box<dyn Matrix>,
    /// Absent if tied to the embedding, even where the checkpoint has a spare one.
    head: Option<Box<dyn Matrix>>,
    /// They leave a tied embedding as it is.
    head_updates: Option<LowRank>,
}

impl Vocabulary {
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
        if tied && weights.at(head).shape_of("weight") == Some(&shape) {
            let first_row = |name| weights.at(name).tensor("weight", &shape)?.rows(0..1).to_f32();
            if first_row(head)? != first_row(embedding)? {
                tracing::warn!(
                    "{head} differs from the embedding, but config.json ties them, so it is not used; to use it, set tie_word_embeddings to false"
                );
            }
        }
        let mut output = [weights.projection(if tied { embedding } else { head }, shape, false)?];
        output[0].place.iter_mut().for_each(|place| place.module = head.into());
        Ok(Self {
            size: shape[0],
            hidden: shape[1],
            embedding_scale: Scale::NONE,
            logit_scale: Scale::NONE,
            logit_cap: None,
            embedding: weights.matrix(&[weights.projection(embedding, shape, false)?])?,
            head: (!tied).then(|| weights.matrix(&output)).transpose()?,
            head_updates: weights.updates(&output)?,
        })
    }
}
