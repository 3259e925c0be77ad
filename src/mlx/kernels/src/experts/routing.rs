//! Which experts each token uses, and their routing weights (shares). Ties go to the lower id.

use anyhow::{Result, ensure};
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, ops};

use crate::Backend;
use crate::cpu::math;
use crate::cuda::{Kernel, Source};
use crate::tensor::dims;

/// The CUDA kernel has a thread for each expert.
const MAX_THREADS: usize = 1024;

#[derive(Clone, Debug)]
pub struct Routing {
    pub chosen: usize,
    pub scoring: Scoring,
    /// The experts form this many equal groups.
    pub groups: usize,
    /// Experts are chosen from this many of the best groups.
    pub chosen_groups: usize,
    /// Whether the shares of the chosen experts are scaled to add up to one.
    pub renormalises: bool,
    /// This is added to the sum by which shares are renormalised, to keep it from being zero.
    pub eps: f32,
    /// A factor for each expert, which multiplies its share last of all.
    pub scales: Option<Vec<f32>>,
}

#[derive(Clone, Debug)]
pub enum Scoring {
    /// A softmax of the logits. A group is rated by its best expert.
    Softmax,
    /// DeepSeek-V3's sigmoids (arXiv 2412.19437). A group is rated by the sum of its best two.
    Sigmoid {
        /// A bias on each expert's score that affects which are chosen, but not their shares.
        correction: Vec<f32>,
    },
}

impl Routing {
    /// Routing with one group and no scales.
    pub fn new(scoring: Scoring, chosen: usize, renormalises: bool) -> Self {
        Self {
            chosen,
            scoring,
            groups: 1,
            chosen_groups: 1,
            renormalises,
            eps: 1e-20,
            scales: None,
        }
    }

    pub fn softmax(chosen: usize, renormalises: bool) -> Self {
        Self::new(Scoring::Softmax, chosen, renormalises)
    }

    pub fn ensure_fits(&self, experts: usize) -> Result<()> {
        let Self { chosen, groups, chosen_groups, .. } = *self;
        ensure!(
            self.correction().into_iter().chain(&self.scales).all(|each| each.len() == experts),
            "each expert needs one correction and one scale"
        );
        for scale in self.scales.iter().flatten() {
            ensure!(scale.is_finite(), "cannot scale the experts by {scale}");
        }
        ensure!(
            experts.is_multiple_of(groups) && (1..=groups).contains(&chosen_groups),
            "a token cannot use {chosen_groups} of {groups} groups of {experts} experts"
        );
        let open = experts / groups * chosen_groups;
        ensure!((1..=open).contains(&chosen), "a token cannot use {chosen} of {open} experts");
        Ok(())
    }

    /// One token's experts and their shares, on the host.
    pub(crate) fn choose(&self, logits: &[f32]) -> Vec<(usize, f32)> {
        let (scores, ratings): (Vec<_>, _) = if let Some(correction) = self.correction() {
            let scores: Vec<_> = logits.iter().map(|&logit| math::sigmoid(logit)).collect();
            let ratings = scores.iter().zip(correction).map(|(a, b)| a + b).collect();
            (scores, ratings)
        } else {
            let best = logits[math::highest(logits, 1)[0]];
            (logits.iter().map(|logit| math::exp(logit - best)).collect(), logits.to_vec())
        };
        let chosen = math::highest(&self.close_groups(ratings), self.chosen);
        let total = match (self.renormalises, &self.scoring) {
            (true, _) => chosen.iter().map(|&id| scores[id]).sum::<f32>() + self.eps,
            (false, Scoring::Softmax) => scores.iter().sum(),
            (false, Scoring::Sigmoid { .. }) => 1.0,
        };
        let scale = |id: usize| self.scales.as_ref().map_or(1.0, |scales| scales[id]);
        chosen.into_iter().map(|id| (id, scores[id] / total * scale(id))).collect()
    }

    /// Rates the experts outside the chosen groups at minus infinity.
    fn close_groups(&self, mut ratings: Vec<f32>) -> Vec<f32> {
        if self.chosen_groups == self.groups {
            return ratings;
        }
        let size = ratings.len() / self.groups;
        let rate = |group: &[f32]| -> f32 {
            math::highest(group, self.counted_in_group()).iter().map(|&id| group[id]).sum()
        };
        let of_groups = Vec::from_iter(ratings.chunks(size).map(rate));
        let open = math::highest(&of_groups, self.chosen_groups);
        for (_, closed) in ratings.chunks_mut(size).enumerate().filter(|(id, _)| !open.contains(id))
        {
            closed.fill(f32::NEG_INFINITY);
        }
        ratings
    }

    fn correction(&self) -> Option<&Vec<f32>> {
        if let Scoring::Sigmoid { correction } = &self.scoring { Some(correction) } else { None }
    }

    /// How many of a group's best experts add up to its rating.
    fn counted_in_group(&self) -> usize {
        if let Scoring::Sigmoid { .. } = self.scoring { 2 } else { 1 }
    }
}

/// A [`Routing`] on the device.
pub struct Router {
    routing: Routing,
    correction: Array,
    scales: Array,
    kernel: Option<Kernel<3, 2>>,
}

impl Router {
    pub fn new(backend: &Backend, routing: Routing, experts: usize) -> Result<Self> {
        let for_each_expert = |values: Option<&Vec<f32>>, neutral| {
            backend.vector(values.unwrap_or(&vec![neutral; experts]), Dtype::Float32)
        };
        let correction = for_each_expert(routing.correction(), 0.0)?;
        let scales = for_each_expert(routing.scales.as_ref(), 1.0)?;
        let source = Source {
            name: "route",
            code: include_str!("routing.cu"),
            float: backend.float(),
            threads: experts.next_multiple_of(32),
            constants: &[
                format!("EXPERTS = {experts}"),
                format!("CHOSEN = {}", routing.chosen),
                format!("RENORMALISES = {}", routing.renormalises),
                format!("SIGMOID = {}", routing.correction().is_some()),
                format!("GROUPS = {}", routing.groups),
                format!("CHOSEN_GROUPS = {}", routing.chosen_groups),
                format!("EPS = {:e}", routing.eps),
            ],
            starts_early: true,
            ..Source::default()
        };
        let kernel = if experts <= MAX_THREADS { backend.kernel_if_cuda(source)? } else { None };
        Ok(Self { routing, correction, scales, kernel })
    }

    /// `[tokens, experts]` to ids in u32 and shares in f32, both `[tokens, chosen]` and best first.
    /// The ids are valid whatever the logits are.
    pub fn choose(&self, logits: &Array) -> Result<[Array; 2]> {
        ensure!(logits.shape()[1..] == *self.correction.shape(), "cannot route by these logits");
        let (tokens, count) = (logits.dim(0) as usize, self.routing.chosen);
        if let Some(kernel) = &self.kernel {
            let shape = dims([tokens, count]);
            let outputs = [(&shape[..], Dtype::Uint32), (&shape, Dtype::Float32)];
            return kernel.launch([tokens, 1], [logits, &self.correction, &self.scales], outputs);
        }
        let logits = logits.as_dtype(Dtype::Float32)?;
        let (scores, ratings) = if let Scoring::Sigmoid { .. } = self.routing.scoring {
            let scores = ops::sigmoid(&logits)?;
            (scores.clone(), scores.add(&self.correction)?)
        } else {
            (ops::softmax_axis(&logits, 1, true)?, logits)
        };
        let ids = best_first(&self.close_groups(ratings)?)?.try_index((.., ..count as i32))?;
        let mut shares = scores.take_along_axis(&ids, 1)?;
        if self.routing.renormalises {
            let eps = Array::from_f32(self.routing.eps);
            shares = shares.divide(shares.sum_axis(1, true)?.add(eps)?)?;
        }
        let shares = shares.multiply(self.scales.take(&ids)?)?;
        // Otherwise each CUDA kernel would get a copy of its own, and one that starts early must not.
        Ok([ids.contiguous()?, shares])
    }

    fn close_groups(&self, ratings: Array) -> Result<Array> {
        let Routing { groups, chosen_groups, .. } = self.routing;
        if chosen_groups == groups {
            return Ok(ratings);
        }
        let grouped = ratings.reshape(&[ratings.dim(0), groups as i32, -1])?;
        let uncounted = (grouped.dim(2) - self.routing.counted_in_group() as i32).max(0);
        let counted = ops::sort_axis(&grouped, 2)?.try_index((.., .., uncounted..))?;
        let ranks = ops::argsort_axis(best_first(&counted.sum_axis(2, false)?)?, 1)?;
        let open = ranks.lt(Array::from_int(chosen_groups as i32))?.expand_dims(2)?;
        let closed = Array::from_f32(f32::NEG_INFINITY);
        Ok(ops::select(open, grouped, closed)?.reshape(ratings.shape())?)
    }
}

/// Orders the experts best first. A sort, unlike a partition, settles ties by id.
fn best_first(ratings: &Array) -> Result<Array> {
    Ok(ops::argsort_axis(ratings.negative()?, 1)?)
}
