mod filters;

use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{SamplerKernel, SamplerParams, SamplingInput};
use crate::cpu::{Workers, math, node, vectorized};
use crate::tensor::dims;

/// Sampling skips whole runs of this many tokens by their sums.
const RUN: usize = 256;

pub struct Scanning(pub Arc<Workers>);

impl SamplerKernel for Scanning {
    fn records(&self, logits: &Array, inputs: Vec<SamplingInput>, width: usize) -> Result<Array> {
        let (workers, vocabulary) = (self.0.clone(), logits.dim(1) as usize);
        let shape = dims([inputs.len(), width]);
        let [records] = node([logits], [(&shape, Dtype::Uint32)], move |[logits], [records]| {
            let logits = logits.read::<f32>();
            let sampled = workers.map(inputs.len(), |row| {
                vectorized!(|_simd| record(&logits[row * vocabulary..][..vocabulary], &inputs[row]))
            });
            for (words, pairs) in records.write::<u32>().chunks_mut(width).zip(sampled) {
                words.fill(0);
                for (words, (id, value)) in words.chunks_mut(2).zip(pairs) {
                    words.copy_from_slice(&[id as u32, value.to_bits()]);
                }
            }
        })?;
        Ok(records)
    }
}

#[inline(always)]
fn record(logits: &[f32], input: &SamplingInput) -> Vec<(usize, f32)> {
    let highest = math::max(logits);
    let log_total = mass(logits, highest, 1.0).ln() as f32;
    if log_total.is_nan() {
        return vec![(0, 0.0), (0, f32::NAN)];
    }
    let (token, surprise) = match input.params.forced_token as usize {
        forced_token if forced_token < logits.len() => (forced_token, 0.0),
        _ if input.is_plain() => (first_at(logits, highest), 0.0),
        _ => choose(adjusted(logits, input), &input.params).unwrap_or((0, f32::NAN)),
    };
    let ids = [token].into_iter().chain(math::highest(logits, input.params.top_logprobs as usize));
    let logprobs = ids.map(|id| (id, logits[id] - highest - log_total));
    [(token, surprise)].into_iter().chain(logprobs).collect()
}

#[inline(always)]
fn adjusted(logits: &[f32], input: &SamplingInput) -> Vec<f32> {
    let mut logits = logits.to_vec();
    for (logits, &word) in logits.chunks_mut(u32::BITS as usize).zip(input.allowed.iter().flatten())
    {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
        }
    }
    for adjustment in &input.adjustments {
        logits[adjustment.token as usize] = adjustment.apply(logits[adjustment.token as usize]);
    }
    logits
}

/// Samples a token and returns it with its surprise, or `None` if no token is left.
#[inline(always)]
fn choose(mut logits: Vec<f32>, params: &SamplerParams) -> Option<(usize, f32)> {
    let highest = Some(math::max(&logits)).filter(|highest| highest.is_finite())?;
    let (floor, ceiling) = if params.filters(logits.len()) {
        filters::band(&logits, highest, params)
    } else {
        (highest + params.min_p.ln(), highest)
    };
    if params.temperature == 0.0 {
        return Some((first_at(&logits, ceiling), 0.0));
    }
    let sharpness = params.temperature.recip();
    for logit in &mut logits {
        let weight = math::exp((*logit - ceiling) * sharpness);
        *logit = if (*logit >= floor) & (*logit <= ceiling) { weight } else { 0.0 };
    }
    let weights = logits;
    let mut sums = Vec::with_capacity(weights.len().div_ceil(RUN));
    for run in weights.chunks(RUN) {
        sums.push(math::sum(run));
    }
    let total: f64 = sums.iter().map(|&sum| f64::from(sum)).sum();
    let last = || weights.iter().rposition(|&weight| weight > 0.0);
    let token = pick(&weights, &sums, f64::from(params.uniform) * total).or_else(last)?;
    Some((token, (total / f64::from(weights[token])).log2() as f32))
}

#[inline(always)]
fn first_at(logits: &[f32], wanted: f32) -> usize {
    logits.iter().position(|&logit| logit == wanted).expect("a token has this logit")
}

/// The sum of `exp((logit - top) * sharpness)`.
#[inline(always)]
fn mass(logits: &[f32], top: f32, sharpness: f32) -> f64 {
    sum(logits, |logit| math::exp((logit - top) * sharpness))
}

#[inline(always)]
fn sum(logits: &[f32], term: impl Fn(f32) -> f32) -> f64 {
    let (mut terms, mut total) = ([0.0; RUN], 0.0);
    for run in logits.chunks(RUN) {
        for (slot, &logit) in terms.iter_mut().zip(run) {
            *slot = term(logit);
        }
        total += f64::from(math::sum(&terms[..run.len()]));
    }
    total
}

/// The token at which the running sum passes `left`, unless rounding hides it.
fn pick(weights: &[f32], sums: &[f32], mut left: f64) -> Option<usize> {
    let mut passes = |&weight: &f32| {
        let passed = left < f64::from(weight);
        left -= if passed { 0.0 } else { f64::from(weight) };
        passed
    };
    let start = sums.iter().position(&mut passes)? * RUN;
    Some(start + weights[start..].iter().position(passes)?)
}
