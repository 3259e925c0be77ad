use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};

use super::{GatedNorm, GatedNormSpec};
use crate::Backend;
use crate::cuda::{Kernel, Source};

const THREADS: usize = 256;

pub struct GroupNorm {
    kernel: Kernel<3, 1>,
    weight: Array,
    blocks_a_token: usize,
    columns_needed: usize,
}

impl GroupNorm {
    pub fn new(backend: &Backend, spec: GatedNormSpec) -> Result<Self> {
        let (width, team) = (spec.weight.len(), if spec.group <= THREADS { 32 } else { THREADS });
        let kernel = Kernel::new(Source {
            name: "gated_norm",
            code: include_str!("cuda.cu"),
            float: backend.float(),
            threads: THREADS,
            constants: &[
                format!("WIDTH = {width}"),
                format!("GROUP = {}", spec.group),
                format!("TEAM = {team}"),
                format!("EPS = {:e}", spec.eps),
                format!("FIRST_GATE_COLUMN = {}", spec.first_gate_column),
                format!("GATES_FIRST = {}", spec.gates_first),
            ],
            takes_width: true,
            starts_early: true,
            ..Source::default()
        })?;
        Ok(Self {
            kernel,
            weight: backend.vector(&spec.weight, Dtype::Float32)?,
            blocks_a_token: (width / spec.group).div_ceil(THREADS / team),
            columns_needed: spec.first_gate_column + width,
        })
    }
}

impl GatedNorm for GroupNorm {
    fn apply(&self, x: &Array, projected: &Array) -> Result<Array> {
        let fits = x.shape() == [projected.dim(0), self.weight.dim(0)]
            && projected.dim(1) as usize >= self.columns_needed;
        ensure!(fits, "cannot gate {:?} with {:?}", x.shape(), projected.shape());
        let blocks = [x.dim(0) as usize, self.blocks_a_token];
        self.kernel
            .launch(blocks, [projected, x, &self.weight], [(x.shape(), x.dtype())])
            .map(|[y]| y)
    }
}
