//! Each expert multiplies all of its tokens at once. A token's results add up in the order of the
//! experts' ids, whatever else is in the batch.

use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{Expert, Experts, Routing};
use crate::Activation;
use crate::cpu::{Workers, node};
use crate::matmul::{CpuMatmul, product};

pub struct ByExpert {
    experts: Vec<Mlp>,
    routing: Routing,
    activation: Activation,
    workers: Arc<Workers>,
    /// A single thread, for a matmul that runs inside a piece of `workers`.
    alone: Workers,
}

struct Mlp {
    gate_up: Arc<dyn CpuMatmul>,
    down: Arc<dyn CpuMatmul>,
}

impl ByExpert {
    pub fn load(
        experts: &[Expert],
        routing: Routing,
        activation: Activation,
        workers: &Arc<Workers>,
    ) -> Result<Self> {
        let load = |expert: Expert| {
            let (gate_up, Expert { down, biases, .. }) = (expert.gate_and_up(), expert);
            let [first, second] = biases.map_or([None, None], |both| both.map(Some));
            let gate_up = product(&gate_up, first, workers)?;
            Ok(Mlp { gate_up, down: product(&[down], second, workers)? })
        };
        let experts = experts.iter().cloned().map(load).collect::<Result<_>>()?;
        Ok(Self { experts, routing, activation, workers: workers.clone(), alone: Workers::new(1)? })
    }

    fn mix(&self, x: &[f32], logits: &[f32], y: &mut [f32]) {
        let (count, threads) = (self.experts.len(), self.workers.count());
        let ([hidden, _], mut tokens_of) = (self.experts[0].down.shape(), vec![Vec::new(); count]);
        let choices: Vec<_> = logits.chunks(count).map(|it| self.routing.choose(it)).collect();
        for (token, chosen) in choices.iter().enumerate() {
            chosen.iter().for_each(|&(id, _)| tokens_of[id].push(token));
        }

        // An expert with a large part of the work is shared among the threads. The others take one
        // thread each, the largest first, which saves waiting for all threads at each matmul.
        let pairs = choices.len() * self.routing.chosen;
        let mut ids: Vec<_> = (0..count).filter(|&id| !tokens_of[id].is_empty()).collect();
        ids.sort_by_key(|&id| std::cmp::Reverse(tokens_of[id].len()));
        let large = ids.partition_point(|&id| tokens_of[id].len() * 4 * threads > pairs);
        let run = |id: usize, workers| self.run(&self.experts[id], x, &tokens_of[id], workers);
        let mut results: Vec<_> = ids[..large].iter().map(|&id| run(id, &self.workers)).collect();
        results.extend(self.workers.map(ids.len() - large, |it| run(ids[large + it], &self.alone)));
        let mut outputs_of = vec![Vec::new(); count];
        ids.iter().zip(results).for_each(|(&id, outputs)| outputs_of[id] = outputs);

        self.workers.fill_rows(y, hidden, |token, y| {
            let mut chosen = choices[token].clone();
            chosen.sort_by_key(|&(id, _)| id);
            y.fill(0.0);
            for (id, share) in chosen {
                let place = tokens_of[id].partition_point(|&other| other < token);
                let output = &outputs_of[id][place * hidden..];
                y.iter_mut().zip(output).for_each(|(y, output)| *y += share * output);
            }
        });
    }

    fn run(&self, expert: &Mlp, x: &[f32], tokens: &[usize], workers: &Workers) -> Vec<f32> {
        let [hidden, width] = expert.down.shape();
        let multiply = |matrix: &Arc<dyn CpuMatmul>, x: &[f32]| {
            let mut y = vec![0.0; tokens.len() * matrix.shape()[0]];
            matrix.multiply(x, &mut y, workers);
            y
        };
        let rows: Vec<_> = tokens.iter().map(|token| &x[token * hidden..][..hidden]).collect();
        let both = multiply(&expert.gate_up, &rows.concat());
        let (mut gated, inputs) = (vec![0.0; tokens.len() * width], self.activation.inputs(width));
        workers.fill_rows(&mut gated, width, |row, gated| {
            self.activation.of_row(&both[row * inputs..][..inputs], gated)
        });
        multiply(&expert.down, &gated)
    }
}

impl Experts for Arc<ByExpert> {
    fn apply(&self, x: &Array, logits: &Array) -> Result<Array> {
        let experts = self.clone();
        let [y] = node([x, logits], [(x.shape(), Dtype::Float32)], move |[x, logits], [y]| {
            experts.mix(x.read(), logits.read(), y.write())
        })?;
        Ok(y)
    }
}
