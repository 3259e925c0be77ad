//! What some families do to queries and keys between their projection and attention.

use anyhow::Result;
use mlx_rs::{Array, ops};
use slabserve_kernels::{AttentionSpec, Norm, Shuffle};

use crate::weights::Weights;

#[derive(Clone, Copy)]
pub enum QkForm {
    Plain,
    /// RoPE pairs neighbouring elements of a head, whereas the attention kernel pairs its two
    /// halves.
    Interleaved,
    /// `q_norm` and `k_norm` each span all heads.
    Normed {
        eps: f32,
    },
}

pub enum QkChange {
    None,
    Reorder(Shuffle),
    Normalise { norms: [Box<dyn Norm>; 2], ends: [i32; 2] },
}

impl QkChange {
    /// Both the input and the result hold queries, then keys, then values.
    pub fn apply(&self, qkv: Array) -> Result<Array> {
        match self {
            Self::None => Ok(qkv),
            Self::Reorder(shuffle) => shuffle.apply(&qkv),
            Self::Normalise { norms, ends } => {
                let mut parts = qkv.split_at_indices(ends, 1)?;
                for (part, norm) in parts.iter_mut().zip(norms) {
                    *part = norm.apply(&part.contiguous()?)?;
                }
                Ok(ops::concatenate(&parts, 1)?)
            }
        }
    }

    pub fn load(weights: &Weights, form: QkForm, spec: &AttentionSpec) -> Result<Self> {
        let AttentionSpec { heads, kv_heads, head_dim, frequencies, .. } = *spec;
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        Ok(match form {
            QkForm::Plain => Self::None,
            // Queries and keys are reordered alike, so their dot products stay the same.
            QkForm::Interleaved => {
                let source = |column: usize| match column % head_dim {
                    at if at >= 2 * frequencies || column >= queries + keys => column,
                    at => column - at + at % frequencies * 2 + at / frequencies,
                };
                let sources = (0..queries + 2 * keys).map(|column| source(column) as u32);
                Self::Reorder(weights.backend.shuffle(&Vec::from_iter(sources))?)
            }
            QkForm::Normed { eps } => Self::Normalise {
                norms: [
                    weights.rms_norm("q_norm", queries, eps)?,
                    weights.rms_norm("k_norm", keys, eps)?,
                ],
                ends: [queries as i32, (queries + keys) as i32],
            },
        })
    }
}
