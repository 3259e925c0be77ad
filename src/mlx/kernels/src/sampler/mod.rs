//! Draws one token for each row of logits, every row under its own settings.
//!
//! Each filter is a floor on the logit, so tokens that tie stay or go together. The draw walks the
//! kept tokens in the order of their ids. A kernel has no random state: the caller supplies it.

mod cpu;
mod cuda;
mod portable;

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};
use mlx_rs::Array;

use crate::Backend;
use crate::backend::Kernels;

/// One row's settings.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Draw {
    /// Applied after the filters. Zero is greedy.
    pub temperature: f32,
    /// At least one. The size of the vocabulary or more is off.
    pub top_k: u32,
    /// Keeps the token that crosses this share of what `top_k` left. One is off.
    pub top_p: f32,
    /// Zero is off.
    pub min_p: f32,
    /// In `0..1`.
    pub uniform: f32,
    /// How many of the likeliest tokens to report.
    pub alternatives: u32,
}

/// Logprobs are those of the raw logits.
#[derive(Clone, Debug, PartialEq)]
pub struct Drawn {
    pub token: u32,
    pub logprob: f32,
    pub alternatives: Vec<(u32, f32)>,
}

/// A record is u32 words: the token, its logprob's bits, then an id and a logprob for each
/// alternative. A row whose logits are unusable has token zero and a NaN logprob.
const RECORD_HEAD: usize = 2;

trait Version {
    /// `[draws, width]` records. Rows of `logits` past the draws are padding.
    fn records(&self, logits: &Array, draws: &[Draw], width: usize) -> Result<Array>;
}

pub struct Sampler {
    backend: Backend,
    version: Box<dyn Version>,
    vocabulary: u32,
}

/// Draws that have been launched.
pub struct Sampled {
    records: Array,
    width: usize,
    alternatives: Vec<usize>,
    download: crate::backend::Download,
}

impl Backend {
    pub fn sampler(&self, vocabulary: usize) -> Result<Sampler> {
        let version: Box<dyn Version> = match &self.kernels {
            Kernels::Portable => Box::new(portable::Sorting),
            Kernels::Cuda(_) => Box::new(cuda::Bisecting::new(self, vocabulary)?),
            Kernels::Cpu(workers) => Box::new(cpu::Scanning(workers.clone())),
        };
        Ok(Sampler { backend: self.clone(), version, vocabulary: vocabulary.try_into()? })
    }
}

impl Sampler {
    /// `logits` is `[rows, vocabulary]`, with a row for each draw and perhaps padding.
    pub fn launch(&self, logits: &Array, mut draws: Vec<Draw>) -> Result<Sampled> {
        ensure!(
            (1..=logits.dim(0) as usize).contains(&draws.len()),
            "each draw needs a row of logits"
        );
        let vocabulary = self.vocabulary;
        ensure!(logits.dim(1) as u32 == vocabulary, "the logits are not {vocabulary} wide");
        for draw in &mut draws {
            draw.top_k = draw.top_k.clamp(1, vocabulary);
            draw.alternatives = draw.alternatives.min(vocabulary);
            // These ask for one token, even among ties.
            if draw.top_k == 1 || draw.top_p <= 0.0 {
                draw.temperature = 0.0;
            }
        }
        let alternatives: Vec<_> = draws.iter().map(|draw| draw.alternatives as usize).collect();
        let width = RECORD_HEAD + 2 * alternatives.iter().max().unwrap_or(&0);
        let records = self.version.records(logits, &draws, width)?.flatten(None, None)?;
        Ok(Sampled { download: self.backend.download(&records)?, records, width, alternatives })
    }
}

impl Sampled {
    /// An array on the device that holds each row's token at [`Self::token_index`].
    pub fn on_device(&self) -> &Array {
        &self.records
    }

    pub fn token_index(&self, row: usize) -> usize {
        row * self.width
    }

    /// Waits for the draws. A row whose logits held NaN or had no finite maximum gives `None`.
    pub fn read(self) -> Result<Vec<Option<Drawn>>> {
        let words = self.download.wait()?;
        let parse = |(record, count): (&[u32], usize)| {
            let pairs = record[RECORD_HEAD..].chunks(2).take(count);
            let alternatives = pairs.map(|pair| (pair[0], f32::from_bits(pair[1]))).collect();
            let logprob = f32::from_bits(record[1]);
            (!logprob.is_nan()).then_some(Drawn { token: record[0], logprob, alternatives })
        };
        Ok(words.chunks(self.width).zip(self.alternatives).map(parse).collect())
    }
}
