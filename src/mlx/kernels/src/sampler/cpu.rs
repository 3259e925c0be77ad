use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{Draw, Version};
use crate::cpu::{Workers, math, node, vectorized};
use crate::tensor::dims;

/// The draw skips whole runs of this many tokens by their sums.
const RUN: usize = 256;

pub struct Scanning(pub Arc<Workers>);

impl Version for Scanning {
    fn records(&self, logits: &Array, draws: &[Draw], width: usize) -> Result<Array> {
        let (workers, draws, vocabulary) = (self.0.clone(), draws.to_vec(), logits.dim(1) as usize);
        let shape = dims([draws.len(), width]);
        let [records] = node([logits], [(&shape, Dtype::Uint32)], move |[logits], [records]| {
            let logits = logits.read::<f32>();
            let drawn = workers.map(draws.len(), |row| {
                vectorized!(|_simd| record(&logits[row * vocabulary..][..vocabulary], &draws[row]))
            });
            for (words, pairs) in records.write::<u32>().chunks_mut(width).zip(drawn) {
                words.fill(0);
                for (words, (id, logprob)) in words.chunks_mut(2).zip(pairs) {
                    words.copy_from_slice(&[id as u32, logprob.to_bits()]);
                }
            }
        })?;
        Ok(records)
    }
}

/// The token drawn and then the alternatives, each with its logprob.
#[inline(always)]
fn record(logits: &[f32], draw: &Draw) -> Vec<(usize, f32)> {
    let highest = math::max(logits);
    let mut weights = vec![0.0; logits.len()];
    for (weight, logit) in weights.iter_mut().zip(logits) {
        *weight = math::exp(logit - highest);
    }
    let log_total = math::sum(&weights).ln();
    if log_total.is_nan() {
        return vec![(0, f32::NAN)];
    }

    let mut token = None;
    if draw.temperature > 0.0 {
        let floor = floor(logits, highest, draw);
        for (weight, logit) in weights.iter_mut().zip(logits) {
            let tempered = math::exp((logit - highest) / draw.temperature);
            *weight = if logit - highest >= floor { tempered } else { 0.0 };
        }
        token = pick(&weights, draw.uniform);
    }
    let token = token.or_else(|| logits.iter().position(|&logit| logit == highest));
    let ids = token.into_iter().chain(math::highest(logits, draw.alternatives as usize));
    ids.map(|id| (id, logits[id] - highest - log_total)).collect()
}

/// The lowest logit, less the highest, that the filters keep.
#[inline(always)]
fn floor(logits: &[f32], highest: f32, draw: &Draw) -> f32 {
    let (mut floor, top_k) = (f32::NEG_INFINITY, draw.top_k as usize);
    if top_k < logits.len() || draw.top_p < 1.0 {
        let descending = |a: &f32, b: &f32| b.total_cmp(a);
        let mut kept: Vec<f32> = logits.iter().map(|logit| logit - highest).collect();
        if top_k < logits.len() {
            floor = *kept.select_nth_unstable_by(top_k - 1, descending).1;
            kept.retain(|&logit| logit >= floor);
        }
        if draw.top_p < 1.0 {
            let total = math::sum(&kept.iter().map(|&logit| math::exp(logit)).collect::<Vec<_>>());
            // All the tokens under this together weigh less than top-p drops, so need no sorting.
            let negligible = ((1.0 - draw.top_p) * total / kept.len() as f32).ln().min(0.0);
            kept.retain(|&logit| logit >= negligible);
            kept.sort_unstable_by(descending);
            let mut before = 0.0;
            for logit in kept {
                floor = logit;
                before += f64::from(math::exp(logit));
                if before >= f64::from(draw.top_p * total) {
                    break;
                }
            }
        }
    }
    floor.max(draw.min_p.ln())
}

/// The token at which the running sum passes `uniform` of the total, unless rounding hides it.
#[inline(always)]
fn pick(weights: &[f32], uniform: f32) -> Option<usize> {
    let mut sums = Vec::with_capacity(weights.len().div_ceil(RUN));
    for run in weights.chunks(RUN) {
        sums.push(math::sum(run));
    }
    let mut left = f64::from(uniform) * sums.iter().map(|&sum| f64::from(sum)).sum::<f64>();
    let mut passes = |&weight: &f32| {
        let passed = left < f64::from(weight);
        left -= if passed { 0.0 } else { f64::from(weight) };
        passed
    };
    let start = sums.iter().position(&mut passes)? * RUN;
    Some(start + weights[start..].iter().position(passes)?)
}
