mod filters;

use anyhow::Result;
use filters::Band;
use mlx_rs::ops::indexing::{TryIndexOp, argmax_axis};
use mlx_rs::{Array, Dtype, ops};

use super::{LogitAdjustment, RECORD_HEAD, SamplerKernel, SamplerParams, SamplingInput};
use crate::tensor::dims;

pub struct Sorting;

impl SamplerKernel for Sorting {
    fn records(&self, logits: &Array, inputs: Vec<SamplingInput>, width: usize) -> Result<Array> {
        let logits = logits.try_index(..inputs.len() as i32)?.as_dtype(Dtype::Float32)?;
        let shifted = logits.subtract(logits.max_axis(1, true)?)?;
        let log_total = shifted.exp()?.sum_axis(1, true)?.log()?;

        let params = Columns(inputs.iter().map(|input| input.params).collect());
        let (mut token, surprise) = if inputs.iter().all(SamplingInput::is_plain) {
            (argmax_axis(&logits, 1, true)?, ops::zeros_like(&log_total)?)
        } else {
            choose(&adjusted(&masked(&logits, &inputs)?, &inputs)?, &params)?
        };
        if let Some(rows) = params.rows(|it| it.forced_token < logits.dim(1) as u32) {
            let forced_token =
                Array::from_iter(params.0.iter().map(|it| it.forced_token), rows.shape());
            token = ops::select(rows, forced_token, token)?;
        }
        let token = ops::select(ops::is_nan(&log_total)?, ops::zeros_like(&token)?, token)?;

        let mut ids = vec![token.clone()];
        if width > RECORD_HEAD {
            let count = ((width - RECORD_HEAD) / 2) as i32;
            ids.push(ops::argsort_axis(shifted.negative()?, 1)?.try_index((.., ..count))?);
        }
        let ids = ops::concatenate(&ids, 1)?;
        let logprobs = shifted.take_along_axis(&ids, 1)?.subtract(log_total)?;
        let values = ops::concatenate(&[surprise, logprobs], 1)?.view_dtype(Dtype::Uint32)?;
        Ok(ops::stack(&[ops::concatenate(&[token, ids], 1)?, values], 2)?)
    }
}

/// Every row's sampler parameters, read as `[rows, 1]` arrays.
struct Columns(Vec<SamplerParams>);

impl Columns {
    fn of(&self, value: impl Fn(&SamplerParams) -> f32) -> Array {
        Array::from_iter(self.0.iter().map(value), &dims([self.0.len(), 1]))
    }

    /// Which rows pass the test, if any does.
    fn rows(&self, test: impl Fn(&SamplerParams) -> bool) -> Option<Array> {
        let passes = || Array::from_iter(self.0.iter().map(&test), &dims([self.0.len(), 1]));
        self.0.iter().any(&test).then(passes)
    }
}

fn masked(logits: &Array, inputs: &[SamplingInput]) -> Result<Array> {
    if inputs.iter().all(|input| input.allowed.is_none()) {
        return Ok(logits.clone());
    }
    let vocabulary = logits.dim(1) as usize;
    let mut allowed = vec![true; logits.size()];
    for (row, input) in allowed.chunks_mut(vocabulary).zip(inputs) {
        for (tokens, word) in row.chunks_mut(u32::BITS as usize).zip(input.allowed.iter().flatten())
        {
            tokens.iter_mut().enumerate().for_each(|(bit, token)| *token = word >> bit & 1 == 1);
        }
    }
    let allowed = Array::from_slice(&allowed, logits.shape());
    Ok(ops::select(allowed, logits, Array::from_f32(f32::NEG_INFINITY))?)
}

fn adjusted(logits: &Array, inputs: &[SamplingInput]) -> Result<Array> {
    let vocabulary = logits.dim(1) as u32;
    let rows = inputs.iter().zip(0..);
    let places = rows.flat_map(|(input, row)| {
        input.adjustments.iter().map(move |it| row * vocabulary + it.token)
    });
    let places = Vec::from_iter(places);
    if places.is_empty() {
        return Ok(logits.clone());
    }
    let shape = dims([places.len()]);
    let field = |value: fn(&LogitAdjustment) -> f32| {
        Array::from_iter(inputs.iter().flat_map(|input| &input.adjustments).map(value), &shape)
    };
    let (flat, places) = (logits.flatten(None, None)?, Array::from_slice(&places, &shape));
    let (biased, repeat) = (flat.take(&places)?.add(field(|it| it.bias))?, field(|it| it.repeat));
    let is_positive = biased.gt(Array::from_f32(0.0))?;
    let weakened = ops::select(is_positive, biased.divide(&repeat)?, biased.multiply(&repeat)?)?;
    let values = weakened.subtract(field(|it| it.penalty))?;
    Ok(flat.put_along_axis(places, values, 0)?.reshape(logits.shape())?)
}

/// Each row's token and its surprise.
fn choose(logits: &Array, params: &Columns) -> Result<(Array, Array)> {
    let zero = Array::from_f32(0.0);
    let sharpness = params.of(|it| if it.temperature > 0.0 { it.temperature.recip() } else { 1.0 });
    let band = Band::filtered(logits, params, &sharpness)?;
    let best = argmax_axis(logits.eq(&band.ceiling)?.as_dtype(Dtype::Uint8)?, 1, true)?;

    let weights = band.weights(logits, &sharpness)?;
    // A parallel scan rounds each sum its own way, so the total must be one that a token reaches.
    let reached = ops::select(weights.gt(&zero)?, weights.cumsum(1, false, true)?, &zero)?;
    let total = reached.max_axis(1, true)?;
    let past = reached.gt(total.multiply(params.of(|it| it.uniform))?)?;
    let is_sampled = params.of(|it| it.temperature).gt(&zero)?;
    let found = past.any_axis(1, true)?.logical_and(&is_sampled)?;
    let token = ops::select(found, argmax_axis(past.as_dtype(Dtype::Uint8)?, 1, true)?, best)?;

    let surprise = total.divide(weights.take_along_axis(&token, 1)?)?.log2()?;
    let surprise = ops::select(is_sampled, surprise, zero)?;
    let is_left = logits.max_axis(1, true)?.ge(Array::from_f32(f32::MIN))?;
    Ok((token, ops::select(is_left, surprise, Array::from_f32(f32::NAN))?))
}
