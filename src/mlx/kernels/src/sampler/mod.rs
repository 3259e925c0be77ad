//! Samples one token for each row of logits, every row under its own settings.
//!
//! Each filter narrows a band of logits, so tokens that tie stay or go together. Sampling walks the
//! kept tokens in the order of their ids. A kernel has no random state: the caller supplies it.

mod cpu;
mod cuda;
mod portable;

use anyhow::{Result, ensure};
use mlx_rs::Array;
use slabserve_core::{LogitAdjustment, SampledToken, SamplerParams, SamplingInput};

use crate::Backend;
use crate::backend::Kernels;

/// A record is pairs of u32 words: the token and its surprise, then the token again and each
/// alternative with their logprobs. A row whose logits are unusable has token zero and a NaN
/// logprob; one with no token left has a NaN surprise.
const RECORD_HEAD: usize = 4;

/// Mirostat 1 fits Zipf's law to this many of the likeliest tokens.
const ZIPF_TOKENS: usize = 100;

trait SamplerKernel {
    /// Returns `[inputs, width]` records. Rows of `logits` past the inputs are padding.
    fn records(&self, logits: &Array, inputs: Vec<SamplingInput>, width: usize) -> Result<Array>;
}

pub struct Sampler {
    backend: Backend,
    version: Box<dyn SamplerKernel>,
    vocabulary: u32,
}

/// Sampling that has been launched but not yet read.
pub struct PendingTokens {
    records: Array,
    width: usize,
    top_logprobs: Vec<usize>,
    download: crate::backend::Download,
}

impl Backend {
    pub fn sampler(&self, vocabulary: usize) -> Result<Sampler> {
        let version: Box<dyn SamplerKernel> = match &self.kernels {
            Kernels::Portable => Box::new(portable::Sorting),
            Kernels::Cuda(_) => Box::new(cuda::Bisecting::new(self, vocabulary)?),
            Kernels::Cpu(workers) => Box::new(cpu::Scanning(workers.clone())),
        };
        Ok(Sampler { backend: self.clone(), version, vocabulary: vocabulary.try_into()? })
    }
}

impl Sampler {
    /// Queues sampling. `logits` is `[rows, vocabulary]`: a row for each input, then any padding.
    pub fn launch(&self, logits: &Array, mut inputs: Vec<SamplingInput>) -> Result<PendingTokens> {
        ensure!(
            (1..=logits.dim(0) as usize).contains(&inputs.len()),
            "each sampling input needs a row of logits"
        );
        let vocabulary = self.vocabulary;
        ensure!(logits.dim(1) as u32 == vocabulary, "the logits are not {vocabulary} wide");
        for input in &mut inputs {
            ensure!(
                input.adjustments.iter().all(|adjustment| adjustment.token < vocabulary),
                "a logit adjustment has no token"
            );
            input.normalize(vocabulary);
        }
        let top_logprobs: Vec<_> =
            inputs.iter().map(|input| input.params.top_logprobs as usize).collect();
        let width = RECORD_HEAD + 2 * top_logprobs.iter().max().unwrap_or(&0);
        let records = self.version.records(logits, inputs, width)?.flatten(None, None)?;
        Ok(PendingTokens {
            download: self.backend.download(&records)?,
            records,
            width,
            top_logprobs,
        })
    }
}

impl PendingTokens {
    /// An array on the device that holds each row's token at [`Self::token_index`].
    pub fn on_device(&self) -> &Array {
        &self.records
    }

    pub fn token_index(&self, row: usize) -> usize {
        row * self.width
    }

    /// Waits for the tokens. A row whose logits held NaN or had no finite maximum gives `None`.
    pub fn read(self) -> Result<Vec<Option<SampledToken>>> {
        let words = self.download.wait()?;
        let parse = |(record, count): (&[u32], usize)| {
            let pairs = record[RECORD_HEAD..].chunks(2).take(count);
            let top_logprobs = pairs.map(|pair| (pair[0], f32::from_bits(pair[1]))).collect();
            let number = |word| Some(f32::from_bits(word)).filter(|number| !number.is_nan());
            let (surprise, logprob) = (number(record[1]), number(record[3])?);
            Some(SampledToken { token: record[0], logprob, surprise, top_logprobs })
        };
        Ok(words.chunks(self.width).zip(self.top_logprobs).map(parse).collect())
    }
}
