use std::array::from_fn;
use std::sync::Arc;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};
use pulp::Simd;

use super::{HeadMatrices, HeadWeights};
use crate::cpu::{
    Disjoint, Lanes, MAX_TILE_ROWS, PANEL, Prefetch, Stored, Workers, accumulate, node, vectorized,
    with_tile_rows,
};
use crate::tensor::dims;

pub struct Panels<W> {
    /// For each head, `[panel][input]`.
    heads: Vec<Vec<[W; PANEL]>>,
    inputs: usize,
    outputs: usize,
    workers: Arc<Workers>,
}

impl<W: Stored> Panels<W> {
    pub fn load(weights: &HeadWeights, workers: Arc<Workers>) -> Result<Arc<Self>> {
        let [heads, outputs, inputs] = weights.shape();
        let heads = workers.map(heads, |head| {
            let mut panels = vec![[W::zeroed(); PANEL]; outputs.div_ceil(PANEL) * inputs];
            for (at, weight) in
                weights.tensors[head].read::<W>(0..outputs * inputs)?.into_iter().enumerate()
            {
                let (output, input) = if weights.transposed {
                    (at % outputs, at / outputs)
                } else {
                    (at / inputs, at % inputs)
                };
                panels[output / PANEL * inputs + input][W::place(output % PANEL)] = weight;
            }
            Ok(panels)
        });
        Ok(Arc::new(Self {
            heads: heads.into_iter().collect::<Result<_>>()?,
            inputs,
            outputs,
            workers,
        }))
    }

    fn multiply(&self, x: &[f32], y: &mut [f32]) {
        let (tokens, y) = (y.len() / (self.heads.len() * self.outputs), Disjoint::new(y));
        self.workers.run(self.heads.len(), |head| {
            for first in (0..tokens).step_by(MAX_TILE_ROWS) {
                with_tile_rows!(MAX_TILE_ROWS.min(tokens - first), |ROWS| vectorized!(|simd| {
                    self.tile::<_, ROWS>(simd, head, first, x, &y)
                }));
            }
        });
    }

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        head: usize,
        first: usize,
        x: &[f32],
        y: &Disjoint<f32>,
    ) {
        let vector = |r: usize| (first + r) * self.heads.len() + head;
        let rows: [_; ROWS] = from_fn(|r| &x[vector(r) * self.inputs..]);
        for (index, panel) in self.heads[head].chunks(self.inputs).enumerate() {
            let mut sums = [[Lanes::default()]; ROWS];
            accumulate(simd, &mut sums, rows, [panel], [Prefetch::ahead_in(panel)]);
            let count = PANEL.min(self.outputs - index * PANEL);
            for (r, [sum]) in sums.iter().enumerate() {
                let start = vector(r) * self.outputs + index * PANEL;
                // SAFETY: each head's outputs are in one piece.
                unsafe { y.part(start..start + count) }.copy_from_slice(&sum.0[..count]);
            }
        }
    }
}

impl<W: Stored> HeadMatrices for Arc<Panels<W>> {
    fn apply(&self, x: &Array) -> Result<Array> {
        let (panels, heads) = (self.clone(), self.heads.len());
        ensure!(
            x.shape()[1..] == dims([heads, self.inputs]),
            "cannot project heads of {:?}",
            x.shape()
        );
        let shape = [x.dim(0), (heads * self.outputs) as i32];
        let [y] = node([x], [(&shape, Dtype::Float32)], move |[x], [y]| {
            panels.multiply(x.read(), y.write())
        })?;
        Ok(y)
    }
}
