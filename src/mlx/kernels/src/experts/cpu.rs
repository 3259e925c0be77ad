//! Each expert multiplies all of its tokens at once. A token's results add up in the order of the
//! experts' ids, whatever else is in the batch.

use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{Expert, Experts, Routing};
use crate::cpu::{Stored, Workers, math, node, vectorized};
use crate::matmul::Panels;

pub struct ByExpert<W> {
    /// The gate and up projections, then the down projection.
    experts: Arc<[[Panels<W>; 2]]>,
    routing: Routing,
    width: usize,
}

impl<W: Stored> ByExpert<W> {
    pub fn load(experts: &[Expert], routing: Routing, workers: &Arc<Workers>) -> Result<Self> {
        let pack = |parts: &[_]| Panels::load(parts, None, workers.clone());
        let load = |Expert { gate, up, down }| Ok([pack(&[gate, up])?, pack(&[down])?]);
        let width = experts[0].gate.shape[0];
        Ok(Self {
            experts: experts.iter().cloned().map(load).collect::<Result<_>>()?,
            routing,
            width,
        })
    }
}

impl<W: Stored> Experts for ByExpert<W> {
    fn apply(&self, x: &Array, logits: &Array) -> Result<Array> {
        let (experts, routing, width, hidden) =
            (self.experts.clone(), self.routing, self.width, x.dim(1) as usize);
        let [y] = node([x, logits], [(x.shape(), Dtype::Float32)], move |[x, logits], [y]| {
            let (x, y) = (x.read::<f32>(), y.write::<f32>());
            y.fill(0.0);
            let [mut inputs, mut both, mut gated, mut outputs]: [Vec<f32>; 4] = Default::default();
            let assigned = assign(logits.read(), experts.len(), routing);
            for ([gate_up, down], tokens) in
                experts.iter().zip(assigned).filter(|(_, tokens)| !tokens.is_empty())
            {
                inputs.clear();
                tokens.iter().for_each(|&(token, _)| inputs.extend(&x[token * hidden..][..hidden]));
                for (buffer, size) in
                    [(&mut both, 2 * width), (&mut gated, width), (&mut outputs, hidden)]
                {
                    buffer.resize(tokens.len() * size, 0.0);
                }
                gate_up.multiply(&inputs, &mut both);
                for (gated, both) in gated.chunks_mut(width).zip(both.chunks(2 * width)) {
                    vectorized!(|_simd| math::swiglu(gated, both));
                }
                down.multiply(&gated, &mut outputs);
                for ((token, share), output) in tokens.into_iter().zip(outputs.chunks(hidden)) {
                    y[token * hidden..]
                        .iter_mut()
                        .zip(output)
                        .for_each(|(y, output)| *y += share * output);
                }
            }
        })?;
        Ok(y)
    }
}

/// For each expert, its tokens and its share in each.
fn assign(logits: &[f32], experts: usize, routing: Routing) -> Vec<Vec<(usize, f32)>> {
    let mut assigned = vec![Vec::new(); experts];
    for (token, logits) in logits.chunks(experts).enumerate() {
        let chosen = math::highest(logits, routing.chosen);
        let weight = |id: usize| math::exp(logits[id] - logits[chosen[0]]);
        let total: f32 = if routing.renormalises {
            chosen.iter().copied().map(weight).sum()
        } else {
            (0..experts).map(weight).sum()
        };
        chosen.iter().for_each(|&id| assigned[id].push((token, weight(id) / total)));
    }
    assigned
}
