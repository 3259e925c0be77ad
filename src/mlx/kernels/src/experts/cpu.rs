//! Each expert multiplies all of its tokens at once. A token's results add up in the order of the
//! experts' ids, whatever else is in the batch.

use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{Expert, Experts, Routing};
use crate::Activation;
use crate::cpu::{Stored, Workers, node};
use crate::matmul::Panels;

pub struct ByExpert<W> {
    /// The gate and up projections, then the down projection.
    experts: Arc<[[Panels<W>; 2]]>,
    routing: Arc<Routing>,
    activation: Activation,
    width: usize,
}

impl<W: Stored> ByExpert<W> {
    pub fn load(
        experts: &[Expert],
        routing: Routing,
        activation: Activation,
        workers: &Arc<Workers>,
    ) -> Result<Self> {
        let pack = |parts: &[_], bias| Panels::load(parts, bias, workers.clone());
        let load = |Expert { gate, up, down, biases }| {
            let [first, second] = biases.map_or([None, None], |both| both.map(Some));
            Ok([pack(&[gate, up], first)?, pack(&[down], second)?])
        };
        let width = experts[0].gate.shape[0];
        Ok(Self {
            experts: experts.iter().cloned().map(load).collect::<Result<_>>()?,
            routing: Arc::new(routing),
            activation,
            width,
        })
    }
}

impl<W: Stored> Experts for ByExpert<W> {
    fn apply(&self, x: &Array, logits: &Array) -> Result<Array> {
        let (experts, routing, width, hidden) =
            (self.experts.clone(), self.routing.clone(), self.width, x.dim(1) as usize);
        let activation = self.activation;
        let [y] = node([x, logits], [(x.shape(), Dtype::Float32)], move |[x, logits], [y]| {
            let (x, y) = (x.read::<f32>(), y.write::<f32>());
            y.fill(0.0);
            let [mut inputs, mut both, mut gated, mut outputs]: [Vec<f32>; 4] = Default::default();
            let assigned = assign(logits.read(), experts.len(), &routing);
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
                    activation.of_row(both, gated);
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
fn assign(logits: &[f32], experts: usize, routing: &Routing) -> Vec<Vec<(usize, f32)>> {
    let mut assigned = vec![Vec::new(); experts];
    for (token, logits) in logits.chunks(experts).enumerate() {
        routing
            .choose(logits)
            .into_iter()
            .for_each(|(id, share)| assigned[id].push((token, share)));
    }
    assigned
}
