//! A mixture of MLPs, of which each token uses the few that its router scores highest.

mod cpu;
mod cuda;
mod portable;
mod routing;

use std::sync::Arc;

use anyhow::{Result, ensure};
use mlx_rs::Array;
pub use routing::{Routing, Scoring};

use crate::backend::Kernels;
use crate::{Activation, Backend, Tensor};

pub trait Experts {
    /// `[tokens, hidden]` and the router's `[tokens, experts]` logits, to `[tokens, hidden]`.
    fn apply(&self, x: &Array, logits: &Array) -> Result<Array>;
}

/// `gate` and `up` are `[width, hidden]`; `down` is `[hidden, width]`. For an interleaved
/// activation, `gate` and `up` are the halves of one matrix whose rows alternate.
#[derive(Clone, Debug)]
pub struct Expert {
    /// This is `None` exactly if the activation is not gated.
    pub gate: Option<Tensor>,
    pub up: Tensor,
    pub down: Tensor,
    /// The bias of `gate` and `up` together, and that of `down`. All experts have them, or none.
    pub biases: Option<[Vec<f32>; 2]>,
}

impl Expert {
    /// The matrices whose outputs, side by side, are the activation's input.
    pub fn gate_and_up(&self) -> Vec<Tensor> {
        self.gate.iter().chain([&self.up]).cloned().collect()
    }

    pub fn matrices(&self) -> impl Iterator<Item = &Tensor> {
        self.gate.iter().chain([&self.up, &self.down])
    }
}

impl Backend {
    pub fn experts(
        &self,
        experts: &[Expert],
        routing: Routing,
        activation: Activation,
    ) -> Result<Box<dyn Experts>> {
        routing.ensure_fits(experts.len())?;
        let formats = |it: &Expert| Vec::from_iter(it.matrices().map(Tensor::format));
        ensure!(
            experts.iter().all(|expert| formats(expert) == formats(&experts[0])),
            "the experts of a layer must all be quantised alike"
        );
        Ok(match &self.kernels {
            Kernels::Cpu(workers) => {
                Box::new(Arc::new(cpu::ByExpert::load(experts, routing, activation, workers)?))
            }
            Kernels::Cuda(_) if cuda::Grouped::suits(experts)? => {
                Box::new(cuda::Grouped::load(self, experts, routing, activation)?)
            }
            _ => Box::new(portable::Stacked::load(self, experts, routing, activation)?),
        })
    }
}

/// One projection of every expert, in one format.
struct Stack {
    /// The weights of each expert in turn.
    parts: Vec<Tensor>,
    bias: Option<Vec<f32>>,
}

/// The stacks for the gate and up projections, which are one if their formats and orders agree, and
/// the last for the down projection.
fn stacks(experts: &[Expert]) -> Vec<Stack> {
    let are_alike = experts.iter().all(|it| it.gate.iter().all(|gate| gate.stacks_with(&it.up)));
    let mut stacks = Vec::new();
    for expert in experts {
        let [mut first, second] = expert.biases.clone().map_or([None, None], |both| both.map(Some));
        let (gate_up, down) = (expert.gate_and_up(), [expert.down.clone()]);
        let runs = gate_up.chunks(if are_alike { 2 } else { 1 }).map(|run| {
            let outputs = run.len() * run[0].shape[0];
            (run, first.as_mut().map(|bias| bias.drain(..outputs).collect()))
        });
        let runs = runs.chain([(&down[..], second)]);
        for (index, (parts, bias)) in runs.enumerate() {
            let Some(Stack { parts: all, bias: biases }) = stacks.get_mut(index) else {
                stacks.push(Stack { parts: parts.to_vec(), bias });
                continue;
            };
            all.extend_from_slice(parts);
            biases.iter_mut().zip(bias).for_each(|(biases, bias)| biases.extend(bias));
        }
    }
    stacks
}
