//! A vision encoder's attention: every patch sees all of its image, or all of its window.
//!
//! It comes in two parts, so that a large image's queries can be spread over many steps.

mod cpu;
mod cuda;
mod portable;

use std::ops::Range;

use anyhow::{Result, ensure};
use mlx_rs::Array;

use crate::Backend;
use crate::backend::Kernels;

pub struct PatchAttention {
    spec: PatchSpec,
    version: Box<dyn PatchKernel>,
}

#[derive(Clone, Copy, Debug)]
pub struct PatchSpec {
    pub heads: usize,
    pub head_dim: usize,
    /// The number of rotated pairs, as in [`crate::AttentionSpec`].
    pub frequencies: usize,
}

/// A whole image's rotated queries, keys and values, in one version's own layout.
pub struct Prepared {
    pub array: Array,
    patches: usize,
}

/// Neighbouring queries that see the same keys.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

trait PatchKernel {
    fn prepare(&self, qkv: &Array, rotations: &Array) -> Result<Array>;

    fn attend(&self, prepared: &Prepared, runs: &[Run]) -> Result<Array>;
}

impl Backend {
    pub fn patch_attention(&self, spec: PatchSpec) -> Result<PatchAttention> {
        ensure!(
            (1..=spec.head_dim / 2).contains(&spec.frequencies),
            "heads of size {} cannot be rotated",
            spec.head_dim
        );
        let version: Box<dyn PatchKernel> = match &self.kernels {
            Kernels::Cpu(workers) => Box::new(cpu::Tiled { spec, workers: workers.clone() }),
            Kernels::Cuda(_) if cuda::Flash::suits(self, spec)? => {
                Box::new(cuda::Flash::new(self, spec)?)
            }
            _ => Box::new(portable::Builtin(spec)),
        };
        Ok(PatchAttention { spec, version })
    }
}

impl PatchAttention {
    /// `qkv` is `[patches, 3 * heads * head_dim]`, and `rotations` comes from a [`crate::Rope`].
    pub fn prepare(&self, qkv: &Array, rotations: &Array) -> Result<Prepared> {
        let patches = qkv.dim(0) as usize;
        let fits = qkv.size() == patches * 3 * self.spec.width()
            && rotations.size() == patches * 2 * self.spec.frequencies;
        ensure!(fits, "{:?} does not fit the attention or its rotations", qkv.shape());
        Ok(Prepared { array: self.version.prepare(qkv, rotations)?, patches })
    }

    /// `[queries, heads * head_dim]` for `runs`, whose queries follow on from each other.
    pub fn attend(&self, prepared: &Prepared, runs: &[Run]) -> Result<Array> {
        let is_inside = |range: &Range<usize>| !range.is_empty() && range.end <= prepared.patches;
        let are_sound = !runs.is_empty()
            && runs.iter().all(|run| is_inside(&run.queries) && is_inside(&run.keys))
            && runs.windows(2).all(|pair| pair[0].queries.end == pair[1].queries.start);
        ensure!(are_sound, "the runs do not fit an image of {} patches", prepared.patches);
        self.version.attend(prepared, runs)
    }
}

impl PatchSpec {
    fn width(self) -> usize {
        self.heads * self.head_dim
    }

    fn scale(self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }
}

/// The same runs, cut so that none has more than `size` queries.
fn pieces(runs: &[Run], size: usize) -> impl Iterator<Item = Run> {
    runs.iter().flat_map(move |Run { queries, keys }| {
        let piece =
            move |start| Run { queries: start..queries.end.min(start + size), keys: keys.clone() };
        queries.clone().step_by(size).map(piece)
    })
}

fn all_queries(runs: &[Run]) -> Range<usize> {
    runs[0].queries.start..runs[runs.len() - 1].queries.end
}
