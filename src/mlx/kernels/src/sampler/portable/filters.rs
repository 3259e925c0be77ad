//! The filters, on logits sorted once. A filter that no row uses adds nothing to the graph.

use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, ops};

use super::Columns;
use crate::sampler::{SamplerParams, ZIPF_TOKENS};
use crate::tensor::dims;

/// The logits that each row keeps. Some token has the ceiling.
pub struct Band {
    floor: Array,
    pub ceiling: Array,
    /// The logits, highest first. They are sorted only if a filter reads them.
    sorted: Array,
}

fn scalar(value: f32) -> Array {
    Array::from_f32(value)
}

impl Band {
    pub fn filtered(logits: &Array, params: &Columns, sharpness: &Array) -> Result<Self> {
        let sorted = ops::sort_axis(logits.negative()?, 1)?.negative()?;
        let mut band = Self { floor: scalar(f32::MIN), ceiling: logits.max_axis(1, true)?, sorted };
        if let Some(rows) = params.rows(|it| it.top_n_sigma > 0.0) {
            let depth = band.deviation()?.multiply(params.of(|it| it.top_n_sigma))?;
            band.raise_floor(rows, band.ceiling.subtract(depth)?)?;
        }
        if let Some(rows) = params.rows(|it| it.top_k < logits.dim(1) as u32) {
            band.raise_floor(rows, band.ranked(&params.of(|it| it.top_k as f32 - 1.0))?)?;
        }
        if let Some(rows) = params.rows(|it| it.typical_p < 1.0) {
            let (floor, ceiling) = band.typical(params.of(|it| it.typical_p))?;
            band.raise_floor(rows.clone(), floor)?;
            band.lower_ceiling(rows, ceiling)?;
        }
        if let Some(rows) = params.rows(|it| it.top_p < 1.0) {
            let weights = band.weights(&band.sorted, &scalar(1.0))?;
            band.raise_floor(
                rows,
                key_reaching(&band.sorted, &weights, params.of(|it| it.top_p))?,
            )?;
        }
        if let Some(rows) = params.rows(|it| it.min_p > 0.0) {
            band.raise_floor(rows, band.ceiling.add(params.of(|it| it.min_p.ln()))?)?;
        }
        if let Some(rows) = params.rows(SamplerParams::uses_xtc) {
            band.lower_ceiling(rows, band.least_as_likely(params.of(|it| it.xtc_threshold))?)?;
        }
        let two_to_mu = params.of(|it| it.mirostat_mu.exp2());
        if let Some(rows) = params.rows(|it| it.mirostat == 1) {
            band.raise_floor(rows, band.zipf_floor(&two_to_mu, sharpness)?)?;
        }
        if let Some(rows) = params.rows(|it| it.mirostat == 2) {
            let total = band.weights(logits, sharpness)?.sum_axis(1, true)?;
            let depth = total.divide(two_to_mu)?.log()?.divide(sharpness)?;
            band.raise_floor(rows, band.ceiling.add(ops::minimum(depth, scalar(0.0))?)?)?;
        }
        Ok(band)
    }

    /// Unnormalised softmax weights, which are zero outside the band.
    pub fn weights(&self, logits: &Array, sharpness: &Array) -> Result<Array> {
        let weights = logits.subtract(&self.ceiling)?.multiply(sharpness)?.exp()?;
        Ok(ops::select(self.holds(logits)?, weights, scalar(0.0))?)
    }

    fn holds(&self, logits: &Array) -> Result<Array> {
        Ok(logits.ge(&self.floor)?.logical_and(logits.le(&self.ceiling)?)?)
    }

    /// Sums the terms whose sorted logits are inside the band.
    fn sum(&self, terms: &Array) -> Result<Array> {
        Ok(ops::select(self.holds(&self.sorted)?, terms, scalar(0.0))?.sum_axis(1, true)?)
    }

    fn raise_floor(&mut self, rows: Array, floor: Array) -> Result<()> {
        self.floor = ops::select(rows, ops::maximum(&self.floor, floor)?, &self.floor)?;
        Ok(())
    }

    fn lower_ceiling(&mut self, rows: Array, ceiling: Array) -> Result<()> {
        self.ceiling = ops::select(rows, ops::minimum(&self.ceiling, ceiling)?, &self.ceiling)?;
        Ok(())
    }

    fn deviation(&self) -> Result<Array> {
        let count = self.sum(&scalar(1.0))?;
        let mean = self.sum(&self.sorted)?.divide(&count)?;
        Ok(self.sum(&self.sorted.subtract(mean)?.square()?)?.divide(count)?.sqrt()?)
    }

    /// The logits that many ranks under the ceiling, or else the row's last.
    fn ranked(&self, places: &Array) -> Result<Array> {
        let above = self.sorted.gt(&self.ceiling)?.as_dtype(Dtype::Float32)?.sum_axis(1, true)?;
        let places = ops::minimum(above.add(places)?, scalar(self.sorted.dim(1) as f32 - 1.0))?;
        Ok(self.sorted.take_along_axis(places.as_dtype(Dtype::Uint32)?, 1)?)
    }

    fn typical(&self, share: Array) -> Result<(Array, Array)> {
        let weights = self.weights(&self.sorted, &scalar(1.0))?;
        let shifted = self.sorted.subtract(&self.ceiling)?;
        let expected = self.sum(&weights.multiply(&shifted)?)?.divide(self.sum(&weights)?)?;
        let distance = shifted.subtract(expected)?.abs()?;
        let (order, nearness) = (ops::argsort_axis(&distance, 1)?, distance.negative()?);
        let (keys, weights) =
            (nearness.take_along_axis(&order, 1)?, weights.take_along_axis(order, 1)?);
        let kept = nearness.ge(key_reaching(&keys, &weights, share)?)?;
        let kept = kept.logical_and(self.holds(&self.sorted)?)?;
        let floor = ops::select(&kept, &self.sorted, &self.ceiling)?.min_axis(1, true)?;
        Ok((floor, ops::select(kept, &self.sorted, &self.floor)?.max_axis(1, true)?))
    }

    /// The lowest logit whose probability reaches the threshold, or else the ceiling.
    fn least_as_likely(&self, threshold: Array) -> Result<Array> {
        let weights = self.weights(&self.sorted, &scalar(1.0))?;
        let reaches = weights.ge(weights.sum_axis(1, true)?.multiply(threshold)?)?;
        let reaches = reaches.logical_and(self.holds(&self.sorted)?)?;
        Ok(ops::select(reaches, &self.sorted, &self.ceiling)?.min_axis(1, true)?)
    }

    /// Keeps as many tokens as would give the wanted surprise if they followed Zipf's law.
    fn zipf_floor(&self, two_to_mu: &Array, sharpness: &Array) -> Result<Array> {
        let (zero, one) = (scalar(0.0), scalar(1.0));
        let places =
            Array::from_iter((0..ZIPF_TOKENS).map(|it| it as f32), &dims([1, ZIPF_TOKENS]));
        let (likeliest, ranks) = (self.ranked(&places)?, places.try_index((.., 1..))?);
        let falls = likeliest.try_index((.., ..-1))?.subtract(likeliest.try_index((.., 1..))?)?;
        let is_kept = ranks.lt(self.sum(&one)?)?;
        let steps = ops::select(&is_kept, ranks.reciprocal()?.log1p()?, &zero)?;
        let slope = ops::select(is_kept, falls.multiply(&steps)?, zero)?.sum_axis(1, true)?;
        let exponent = slope.multiply(sharpness)?.divide(steps.square()?.sum_axis(1, true)?)?;
        let excess = exponent.subtract(&one)?;
        let tail = scalar(self.sorted.dim(1) as f32).power(excess.negative()?)?;
        let base = excess.multiply(two_to_mu)?.divide(one.subtract(tail)?)?;
        let k = base.power(exponent.reciprocal()?)?.floor()?;
        self.ranked(&ops::select(k.gt(&one)?, k, &one)?.subtract(one)?)
    }
}

/// The key of the token at which the weights, by descending key, reach `share` of their sum.
fn key_reaching(keys: &Array, weights: &Array, share: Array) -> Result<Array> {
    let target = weights.sum_axis(1, true)?.multiply(share)?;
    let before = weights.cumsum(1, false, false)?;
    let needed = before.lt(target)?.logical_or(before.eq(scalar(0.0))?)?;
    Ok(ops::select(needed, keys, scalar(f32::INFINITY))?.min_axis(1, true)?)
}
