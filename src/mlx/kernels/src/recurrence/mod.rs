//! The gated delta rule and Mamba-2's selective scan, which are one recurrence with two updates.
//!
//! Each head keeps a matrix `S`, `[key_dim, value_dim]`, in f32. For each token in turn:
//!
//! ```text
//! step  = clamp(softplus(raw_step + step_bias))
//! decay = exp(-rate * step)
//! u     = beta * (v - decay * Sᵀk)    the delta rule, with q and k of unit length
//!       = step * v                    the scan, whose C, B and x are q, k and v
//! S     = decay * S + k uᵀ
//! out   = Sᵀq + skip * v
//! ```
//!
//! Draft tokens are not applied to the stored `S`. The slot keeps a note of each one's `decay`, `k`
//! and `u`, and the next row replays those that were accepted. That gives the same `S`.

mod cpu;
mod cuda;
mod metal;
mod portable;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};
use slabserve_core::StateKind;

use crate::backend::Kernels;
use crate::cpu::PANEL;
use crate::tensor::dims;
use crate::{Backend, Batch, Slab, Stateful};

/// A CUDA thread keeps an eighth of a column in registers.
pub const MAX_KEY_DIM: usize = 512;

/// Added to a squared length before its root is taken.
const LENGTH_EPS: f32 = 1e-6;

#[derive(Clone, Debug)]
pub struct RecurrenceSpec {
    pub rule: Rule,
    /// Each key head is shared by `heads.len() / key_heads` consecutive heads.
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub heads: Vec<Head>,
    pub step_limits: [f32; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// `q` is also divided by the root of `key_dim`.
    GatedDelta,
    SelectiveScan,
}

#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Head {
    pub rate: f32,
    pub step_bias: f32,
    pub skip: f32,
}

pub struct Recurrence {
    backend: Backend,
    version: Box<dyn RecurrenceKernel>,
    spec: RecurrenceSpec,
}

trait RecurrenceKernel {
    /// The number of floats in one head's matrix and notes, in this version's layout.
    fn head_floats(&self) -> usize;

    fn apply(&self, controls: &Array, qkv: &Array, batch: &Batch, slab: &mut Slab)
    -> Result<Array>;
}

impl Backend {
    pub fn recurrence(&self, spec: RecurrenceSpec) -> Result<Recurrence> {
        let (heads, key_heads) = (spec.heads.len(), spec.key_heads);
        ensure!(
            heads.is_multiple_of(key_heads),
            "{heads} recurrent heads cannot share {key_heads} groups"
        );
        ensure!(
            spec.key_dim <= MAX_KEY_DIM,
            "a state size of {} is over {MAX_KEY_DIM}",
            spec.key_dim
        );
        let [least, most] = spec.step_limits;
        ensure!(least <= most && most.is_finite(), "the limits of the time step are out of order");
        let version: Box<dyn RecurrenceKernel> = match &self.kernels {
            Kernels::Portable if self.metal.is_some() => {
                Box::new(metal::Columns::new(self, spec.clone())?)
            }
            Kernels::Portable => Box::new(portable::Grouped::new(self, spec.clone())?),
            Kernels::Cuda(_) => Box::new(cuda::Columns::new(self, spec.clone())?),
            Kernels::Cpu(workers) => Box::new(cpu::ByPanel {
                spec: spec.clone().into(),
                workers: workers.clone(),
                room: self.draft_room,
            }),
        };
        Ok(Recurrence { backend: self.clone(), version, spec })
    }
}

impl Recurrence {
    /// `qkv` is all queries, all keys, then all values. `controls` may have any width: its last
    /// columns are each head's raw step, after each head's raw beta if the rule has one. Returns
    /// `[tokens, heads * value_dim]`, which the portable version leaves in f32 for the norm. The output
    /// for padding tokens is arbitrary.
    pub fn apply(
        &self,
        qkv: &Array,
        controls: &Array,
        batch: &Batch,
        slab: &mut Slab,
    ) -> Result<Array> {
        let needed = self.spec.heads.len() * if self.spec.rule == Rule::GatedDelta { 2 } else { 1 };
        let fits = qkv.shape() == dims([batch.tokens(), self.spec.qkv_width()])
            && controls.dim(0) == qkv.dim(0)
            && controls.dim(1) as usize >= needed;
        ensure!(fits, "the recurrence cannot take {:?} and {:?}", qkv.shape(), controls.shape());
        self.version.apply(controls, qkv, batch, slab)
    }
}

impl Stateful for Recurrence {
    fn kind(&self) -> StateKind {
        StateKind::Recurrent
    }

    fn unit_bytes(&self) -> usize {
        self.spec.heads.len() * self.version.head_floats() * size_of::<f32>()
    }

    fn new_slab(&self, slots: usize) -> Result<Slab> {
        // On a CPU, an extra slot leaves room to align the slab.
        let room = slots + usize::from(matches!(self.backend.kernels, Kernels::Cpu(_)));
        self.backend.slab(
            slots,
            &dims([room, self.spec.heads.len(), self.version.head_floats()]),
            Dtype::Float32,
        )
    }
}

impl RecurrenceSpec {
    pub fn qkv_width(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.output_width()
    }

    pub fn output_width(&self) -> usize {
        self.heads.len() * self.value_dim
    }

    fn group(&self) -> usize {
        self.heads.len() / self.key_heads
    }

    /// The size of a draft token's note, where it is not padded.
    fn note_floats(&self) -> usize {
        1 + self.key_dim + self.value_dim
    }

    fn value_panels(&self) -> usize {
        self.value_dim.div_ceil(PANEL)
    }
}
