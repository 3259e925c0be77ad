use anyhow::Result;
use mlx_rs::ops::indexing::{TryIndexOp, argmax_axis};
use mlx_rs::{Array, Dtype, ops};

use super::{Draw, RECORD_HEAD, Version};
use crate::tensor::dims;

pub struct Sorting;

impl Version for Sorting {
    fn records(&self, logits: &Array, draws: &[Draw], width: usize) -> Result<Array> {
        let logits = logits.try_index(..draws.len() as i32)?.as_dtype(Dtype::Float32)?;
        let shifted = logits.subtract(logits.max_axis(1, true)?)?;
        let log_total = shifted.exp()?.sum_axis(1, true)?.log()?;

        let mut token = argmax_axis(&logits, 1, true)?;
        if draws.iter().any(|draw| draw.temperature > 0.0) {
            token = sample(&shifted, draws, &token)?;
        }
        let token = ops::select(ops::is_nan(&log_total)?, ops::zeros_like(&token)?, token)?;

        let mut ids = vec![token];
        if width > RECORD_HEAD {
            let count = ((width - RECORD_HEAD) / 2) as i32;
            ids.push(ops::argsort_axis(shifted.negative()?, 1)?.try_index((.., ..count))?);
        }
        let ids = ops::concatenate(&ids, 1)?;
        let logprobs = shifted.take_along_axis(&ids, 1)?.subtract(log_total)?;
        Ok(ops::stack(&[ids, logprobs.view_dtype(Dtype::Uint32)?], 2)?)
    }
}

fn column(draws: &[Draw], value: impl Fn(&Draw) -> f32) -> Array {
    Array::from_iter(draws.iter().map(value), &dims([draws.len(), 1]))
}

/// `shifted` is the logits less their maximum. Greedy rows keep `best`.
fn sample(shifted: &Array, draws: &[Draw], best: &Array) -> Result<Array> {
    let zero = Array::from_f32(0.0);
    let temperature = column(draws, |draw| draw.temperature);
    let sampled = temperature.gt(&zero)?;
    let weights =
        shifted.divide(ops::select(&sampled, temperature, Array::from_f32(1.0))?)?.exp()?;
    let weights = ops::select(shifted.ge(floor(shifted, draws)?)?, weights, &zero)?;

    let reached = weights.cumsum(1, false, true)?;
    let target = reached.try_index((.., -1..))?.multiply(column(draws, |draw| draw.uniform))?;
    let past = reached.gt(target)?.logical_and(weights.gt(&zero)?)?;
    let found = past.any_axis(1, true)?.logical_and(sampled)?;
    Ok(ops::select(found, argmax_axis(past.as_dtype(Dtype::Uint8)?, 1, true)?, best)?)
}

/// The lowest shifted logit that each row's filters keep.
fn floor(shifted: &Array, draws: &[Draw]) -> Result<Array> {
    let min_p = column(draws, |draw| draw.min_p.ln());
    if draws.iter().all(|draw| draw.top_p >= 1.0 && draw.top_k == shifted.dim(1) as u32) {
        return Ok(min_p);
    }
    let zero = Array::from_f32(0.0);
    let sorted = ops::sort_axis(shifted.negative()?, 1)?.negative()?;
    let kth = Array::from_iter(draws.iter().map(|draw| draw.top_k - 1), &dims([draws.len(), 1]));
    let top_k = sorted.take_along_axis(kth, 1)?;

    let mass = ops::select(sorted.ge(&top_k)?, sorted.exp()?, &zero)?;
    let share = column(draws, |draw| if draw.top_p < 1.0 { draw.top_p } else { f32::INFINITY });
    let kept = mass.cumsum(1, false, false)?.lt(mass.sum_axis(1, true)?.multiply(share)?)?;
    let top_p = ops::select(kept, sorted, zero)?.min_axis(1, true)?;
    Ok(ops::maximum(ops::maximum(top_k, top_p)?, min_p)?)
}
