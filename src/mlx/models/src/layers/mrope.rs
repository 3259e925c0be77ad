//! Multimodal RoPE (arXiv 2409.12191): which frequencies turn with time, height and width.

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::config::ModelConfig;

#[derive(Clone, Copy)]
pub struct MropeSections {
    /// The number of frequencies for each axis.
    counts: [usize; 3],
    is_interleaved: bool,
}

impl MropeSections {
    pub fn chunked(counts: [usize; 3]) -> Self {
        Self { counts, is_interleaved: false }
    }

    pub fn interleaved(counts: [usize; 3]) -> Self {
        Self { counts, is_interleaved: true }
    }

    /// Takes the counts from the config's `mrope_section`, if it has one.
    pub fn overridden_by(self, config: &ModelConfig) -> Result<Self> {
        let stated = ["rope_scaling", "rope_parameters"].map(|key| &config.0[key]["mrope_section"]);
        let counts =
            stated.into_iter().find(|counts| !counts.is_null()).map(Deserialize::deserialize);
        Ok(Self {
            counts: counts
                .transpose()
                .context("mrope_section must be three counts")?
                .unwrap_or(self.counts),
            ..self
        })
    }

    pub fn axis(self, frequency: usize) -> usize {
        let [time, height, _] = self.counts;
        match self.is_interleaved {
            true if frequency / 3 < self.counts[frequency % 3] => frequency % 3,
            true => 0,
            false => {
                usize::from(frequency >= time)
                    + usize::from(frequency >= time.saturating_add(height))
            }
        }
    }
}
