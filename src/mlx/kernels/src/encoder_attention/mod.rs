//! An encoder's attention: every token sees all of its text, its image or its window. The tokens of
//! an image are its patches. Nothing is kept between steps.
//!
//! It comes in two parts, so that a large image's queries can be spread over many steps.

mod cpu;
mod cuda;
mod portable;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use mlx_rs::Array;

use crate::Backend;
use crate::backend::Kernels;

pub struct EncoderAttention {
    spec: EncoderSpec,
    version: Box<dyn EncoderKernel>,
}

#[derive(Clone, Copy, Debug)]
pub struct EncoderSpec {
    pub heads: usize,
    pub head_dim: usize,
    /// The number of rotated pairs, as in [`crate::AttentionSpec`]. Zero turns RoPE off.
    pub frequencies: usize,
}

/// What is added to a score, by the distance from its query to its key.
#[derive(Clone, Debug)]
pub enum AttentionBias {
    None,
    /// A query sees no key that is further away than this, on either side.
    Window(usize),
    /// For each head, a value for each distance from `-max_distance` to `max_distance`. Keys that are further away
    /// get the outermost one.
    Relative {
        max_distance: usize,
        values: Vec<f32>,
    },
}

/// Either bias as a table of `[heads, 2 * max_distance + 1]`.
#[derive(Clone)]
struct BiasTable {
    max_distance: usize,
    values: Arc<[f32]>,
    /// The outermost values are minus infinity, so keys that get them need not be read.
    is_window: bool,
}

/// The rotated queries, keys and values, in one version's own layout.
pub struct Prepared {
    pub array: Array,
    tokens: usize,
}

/// Neighbouring queries that see the same keys, among which are their own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

trait EncoderKernel {
    fn prepare(&self, qkv: &Array, rotations: Option<&Array>) -> Result<Array>;

    fn attend(&self, prepared: &Prepared, runs: &[Run]) -> Result<Array>;
}

impl Backend {
    pub fn encoder_attention(
        &self,
        spec: EncoderSpec,
        bias: AttentionBias,
    ) -> Result<EncoderAttention> {
        ensure!(
            spec.frequencies <= spec.head_dim / 2,
            "heads of size {} cannot be rotated",
            spec.head_dim
        );
        let bias = BiasTable::new(bias, spec.heads)?;
        let version: Box<dyn EncoderKernel> = match &self.kernels {
            Kernels::Cpu(workers) => Box::new(cpu::Tiled { spec, bias, workers: workers.clone() }),
            Kernels::Cuda(_) if cuda::Flash::suits(self, spec)? => {
                Box::new(cuda::Flash::new(self, spec, bias)?)
            }
            _ => Box::new(portable::Builtin::new(self, spec, bias)?),
        };
        Ok(EncoderAttention { spec, version })
    }
}

impl EncoderAttention {
    /// `qkv` is `[tokens, 3 * heads * head_dim]`, and `rotations` comes from a [`crate::Rope`].
    pub fn prepare(&self, qkv: &Array, rotations: Option<&Array>) -> Result<Prepared> {
        let tokens = qkv.dim(0) as usize;
        let fits = qkv.size() == tokens * 3 * self.spec.width()
            && rotations.map_or(0, Array::size) == tokens * 2 * self.spec.frequencies;
        ensure!(fits, "{:?} does not fit the attention or its rotations", qkv.shape());
        Ok(Prepared { array: self.version.prepare(qkv, rotations)?, tokens })
    }

    /// `[queries, heads * head_dim]` for `runs`, whose queries follow on from each other. With
    /// the tuned kernels, a run's result has the same bits wherever the run lies.
    pub fn attend(&self, prepared: &Prepared, runs: &[Run]) -> Result<Array> {
        let is_inside = |range: &Range<usize>| !range.is_empty() && range.end <= prepared.tokens;
        let are_sound = !runs.is_empty()
            && runs.iter().all(|run| is_inside(&run.queries) && is_inside(&run.keys))
            && runs
                .iter()
                .all(|run| run.keys.start <= run.queries.start && run.queries.end <= run.keys.end)
            && runs.windows(2).all(|pair| pair[0].queries.end == pair[1].queries.start);
        ensure!(are_sound, "the runs do not fit {} tokens", prepared.tokens);
        self.version.attend(prepared, runs)
    }
}

impl EncoderSpec {
    fn width(self) -> usize {
        self.heads * self.head_dim
    }

    fn scale(self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }
}

impl BiasTable {
    fn new(bias: AttentionBias, heads: usize) -> Result<Option<Self>> {
        Ok(match bias {
            AttentionBias::None => None,
            AttentionBias::Window(window) => {
                let hidden = [f32::NEG_INFINITY];
                let of_head = [&hidden[..], &vec![0.0; 2 * window + 1], &hidden].concat();
                Some(Self {
                    max_distance: window + 1,
                    values: of_head.repeat(heads).into(),
                    is_window: true,
                })
            }
            AttentionBias::Relative { max_distance, values } => {
                ensure!(
                    values.len() == heads * (2 * max_distance + 1),
                    "a bias does not fit its heads"
                );
                Some(Self { max_distance, values: values.into(), is_window: false })
            }
        })
    }
}

/// The same runs, cut so that none has more than `size` queries, or keys outside all of their windows.
fn pieces(runs: &[Run], size: usize, bias: Option<&BiasTable>) -> Vec<Run> {
    let window =
        bias.filter(|bias| bias.is_window).map_or(usize::MAX, |bias| bias.max_distance - 1);
    let cut = runs.iter().flat_map(|Run { queries, keys }| {
        queries.clone().step_by(size).map(move |start| {
            let end = queries.end.min(start + size);
            let first_key = keys.start.max(start.saturating_sub(window));
            Run { queries: start..end, keys: first_key..keys.end.min(end.saturating_add(window)) }
        })
    });
    cut.collect()
}

fn all_queries(runs: &[Run]) -> Range<usize> {
    runs[0].queries.start..runs[runs.len() - 1].queries.end
}
