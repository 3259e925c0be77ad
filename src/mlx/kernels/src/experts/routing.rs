//! Which experts each token uses, and their routing weights (shares). Ties go to the lower id.

use anyhow::{Result, ensure};
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, ops};

use crate::Backend;
use crate::backend::Kernels;
use crate::cpu::math;
use crate::cuda::{Kernel, Source};
use crate::tensor::dims;

/// The CUDA kernel has a thread for each expert.
const MAX_THREADS: usize = 1024;

/// Keeps a sum of sigmoids from being zero.
const TINY: f32 = 1e-20;

#[derive(Clone, Debug)]
pub struct Routing {
    pub chosen: usize,
    /// Whether the shares of the chosen experts are scaled to add up to one.
    pub renormalises: bool,
    /// If `None`, the scores are a softmax of the logits.
    pub sigmoid: Option<SigmoidScores>,
}

/// DeepSeek-V3's scores (arXiv 2412.19437).
#[derive(Clone, Debug)]
pub struct SigmoidScores {
    /// A bias on each expert's score that affects which are chosen, but not their shares.
    pub correction: Vec<f32>,
    /// The experts form this many equal groups, each rated by the sum of its best two.
    pub groups: usize,
    /// Experts are chosen from this many of the best groups.
    pub chosen_groups: usize,
    /// Multiplies the shares, last of all.
    pub scale: f32,
}

impl Routing {
    pub fn softmax(chosen: usize, renormalises: bool) -> Self {
        Self { chosen, renormalises, sigmoid: None }
    }

    pub fn ensure_fits(&self, experts: usize) -> Result<()> {
        let mut open = experts;
        if let Some(SigmoidScores { correction, groups, chosen_groups, scale }) = &self.sigmoid {
            ensure!(correction.len() == experts, "each expert needs one correction");
            ensure!(scale.is_finite(), "cannot scale the experts by {scale}");
            ensure!(
                experts.is_multiple_of(*groups) && (1..=*groups).contains(chosen_groups),
                "a token cannot use {chosen_groups} of {groups} groups of {experts} experts"
            );
            open = experts / groups * chosen_groups;
        }
        let chosen = self.chosen;
        ensure!((1..=open).contains(&chosen), "a token cannot use {chosen} of {open} experts");
        Ok(())
    }

    /// One token's experts and their shares, on the host.
    pub(crate) fn choose(&self, logits: &[f32]) -> Vec<(usize, f32)> {
        let (chosen, scores, scale): (_, Vec<_>, _) = if let Some(sigmoid) = &self.sigmoid {
            let scores: Vec<_> = logits.iter().map(|&logit| math::sigmoid(logit)).collect();
            (math::highest(&sigmoid.ratings(&scores), self.chosen), scores, sigmoid.scale)
        } else {
            let chosen = math::highest(logits, self.chosen);
            let best = logits[chosen[0]];
            (chosen, logits.iter().map(|logit| math::exp(logit - best)).collect(), 1.0)
        };
        let total = match (self.renormalises, &self.sigmoid) {
            (true, _) => chosen.iter().map(|&id| scores[id]).sum::<f32>() + TINY,
            (false, None) => scores.iter().sum(),
            (false, Some(_)) => 1.0,
        };
        chosen.into_iter().map(|id| (id, scores[id] / total * scale)).collect()
    }
}

impl SigmoidScores {
    /// The corrected scores, with minus infinity outside the chosen groups.
    fn ratings(&self, scores: &[f32]) -> Vec<f32> {
        let mut ratings: Vec<_> = scores.iter().zip(&self.correction).map(|(a, b)| a + b).collect();
        let size = scores.len() / self.groups;
        let best_two = |group: &[f32]| math::highest(group, 2).iter().map(|&id| group[id]).sum();
        let of_groups: Vec<f32> = ratings.chunks(size).map(best_two).collect();
        let open = math::highest(&of_groups, self.chosen_groups);
        for (_, closed) in ratings.chunks_mut(size).enumerate().filter(|(id, _)| !open.contains(id))
        {
            closed.fill(f32::NEG_INFINITY);
        }
        ratings
    }
}

/// A [`Routing`] on the device.
pub struct Router {
    routing: Routing,
    correction: Array,
    kernel: Option<Kernel<2, 2>>,
}

impl Router {
    pub fn new(backend: &Backend, routing: Routing, experts: usize) -> Result<Self> {
        let unused = SigmoidScores {
            correction: vec![0.0; experts],
            groups: 1,
            chosen_groups: 1,
            scale: 1.0,
        };
        let scores = routing.sigmoid.as_ref().unwrap_or(&unused);
        let correction = backend.vector(&scores.correction, Dtype::Float32)?;
        let source = Source {
            name: "route",
            code: include_str!("routing.cu"),
            float: backend.float(),
            threads: experts.next_multiple_of(32),
            constants: &[
                format!("EXPERTS = {experts}"),
                format!("CHOSEN = {}", routing.chosen),
                format!("RENORMALISES = {}", routing.renormalises),
                format!("SIGMOID = {}", routing.sigmoid.is_some()),
                format!("GROUPS = {}", scores.groups),
                format!("CHOSEN_GROUPS = {}", scores.chosen_groups),
                format!("SCALE = {:e}", scores.scale),
            ],
            ..Source::default()
        };
        let is_tuned = matches!(backend.kernels, Kernels::Cuda(_)) && experts <= MAX_THREADS;
        Ok(Self { kernel: is_tuned.then(|| Kernel::new(source)).transpose()?, routing, correction })
    }

    /// `[tokens, experts]` to ids in u32 and shares in f32, both `[tokens, chosen]` and best first.
    /// The ids are valid whatever the logits are.
    pub fn choose(&self, logits: &Array) -> Result<[Array; 2]> {
        ensure!(logits.shape()[1..] == *self.correction.shape(), "cannot route by these logits");
        let (tokens, count) = (logits.dim(0) as usize, self.routing.chosen);
        if let Some(kernel) = &self.kernel {
            let shape = dims([tokens, count]);
            let outputs = [(&shape[..], Dtype::Uint32), (&shape, Dtype::Float32)];
            return kernel.launch([tokens, 1], [logits, &self.correction], outputs);
        }
        let logits = logits.as_dtype(Dtype::Float32)?;
        let (scores, ratings, scale) = if let Some(sigmoid) = &self.routing.sigmoid {
            let scores = ops::sigmoid(&logits)?;
            let ratings = close_groups(scores.add(&self.correction)?, sigmoid)?;
            (scores, ratings, sigmoid.scale)
        } else {
            (ops::softmax_axis(&logits, 1, true)?, logits, 1.0)
        };
        let ids = best_first(&ratings)?.try_index((.., ..count as i32))?;
        let mut shares = scores.take_along_axis(&ids, 1)?;
        if self.routing.renormalises {
            shares = shares.divide(shares.sum_axis(1, true)?.add(Array::from_f32(TINY))?)?;
        }
        Ok([ids, shares.multiply(Array::from_f32(scale))?])
    }
}

fn close_groups(ratings: Array, scores: &SigmoidScores) -> Result<Array> {
    let grouped = ratings.reshape(&[ratings.dim(0), scores.groups as i32, -1])?;
    let second_best = (grouped.dim(2) - 2).max(0);
    let best_two = ops::sort_axis(&grouped, 2)?.try_index((.., .., second_best..))?;
    let ranks = ops::argsort_axis(best_first(&best_two.sum_axis(2, false)?)?, 1)?;
    let open = ranks.lt(Array::from_int(scores.chosen_groups as i32))?.expand_dims(2)?;
    Ok(ops::select(open, grouped, Array::from_f32(f32::NEG_INFINITY))?.reshape(ratings.shape())?)
}

/// Orders the experts best first. A sort, unlike a partition, settles ties by id.
fn best_first(ratings: &Array) -> Result<Array> {
    Ok(ops::argsort_axis(ratings.negative()?, 1)?)
}
