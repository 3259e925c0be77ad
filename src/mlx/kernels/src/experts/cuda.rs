//! The tokens are grouped by expert on the device, and each matmul reads an expert once for a tile
//! of them.

use anyhow::{Context, Result};
use mlx_rs::{Array, Dtype, ops};

use super::routing::Router;
use super::{Expert, Experts, Routing, Stack, stacks};
use crate::cuda::{Kernel, Source};
use crate::matmul::cuda::{TensorCoreMatmul, Tiles, Weights, tile_for};
use crate::tensor::dims;
use crate::{Activation, ActivationOp, Backend};

const COMBINE_THREADS: usize = 128;

/// `group.cu` keeps a counter for each expert in shared memory.
const MAX_EXPERTS: usize = 2048;

pub struct Grouped {
    count: usize,
    router: Router,
    group: Kernel<1, 1>,
    gate_up: Vec<TensorCoreMatmul>,
    activation: Box<dyn ActivationOp>,
    down: TensorCoreMatmul,
    combine: Kernel<2, 1>,
}

impl Grouped {
    pub fn suits(backend: &Backend, experts: &[Expert]) -> Result<bool> {
        let Expert { up, down, .. } = &experts[0];
        Ok(experts.len() <= MAX_EXPERTS
            && TensorCoreMatmul::suits(backend, up.shape[1])?
            && TensorCoreMatmul::suits(backend, down.shape[1])?)
    }

    pub fn load(
        backend: &Backend,
        experts: &[Expert],
        routing: Routing,
        activation: Activation,
    ) -> Result<Self> {
        let count = experts.len();
        let load = |Stack { parts, bias }| {
            let bias = bias.map(|bias| backend.vector(&bias, backend.activations())).transpose()?;
            TensorCoreMatmul::new(backend, Weights::load(backend, &parts)?, bias, Some(count))
        };
        let mut gate_up = stacks(experts).into_iter().map(load).collect::<Result<Vec<_>>>()?;
        let constants = &[format!("EXPERTS = {count}"), format!("CHOSEN = {}", routing.chosen)];
        let base = Source { float: backend.float(), constants, ..Source::default() };
        let group = Source { name: "group", code: include_str!("group.cu"), threads: 1024, ..base };
        let combine = Source {
            name: "combine",
            code: include_str!("combine.cu"),
            threads: COMBINE_THREADS,
            takes_width: true,
            ..base
        };
        Ok(Self {
            count,
            router: Router::new(backend, routing, count)?,
            group: Kernel::new(group)?,
            down: gate_up.pop().context("there are no experts")?,
            gate_up,
            activation: backend.activation(activation, experts[0].up.shape[0])?,
            combine: Kernel::new(combine)?,
        })
    }

    fn tiles(&self, ids: &Array) -> Result<Tiles> {
        let (tokens, pairs) = (ids.dim(0) as usize, ids.size());
        // A tile holds twice an even share of the tokens, so that few experts need a second one.
        let size = tile_for(tokens.min(2 * pairs / self.count));
        // At worst each expert that is used ends in a tile of one.
        let used = self.count.min(pairs);
        let count = used + (pairs - used) / size;
        let output = (&dims([4 * count + pairs])[..], Dtype::Uint32);
        let [table] = self.group.launch_with([1, 1], [ids], [output], &[pairs, count, size])?;
        Ok(Tiles { table, count, size, rows: pairs })
    }
}

impl Experts for Grouped {
    fn apply(&self, x: &Array, logits: &Array) -> Result<Array> {
        let [ids, shares] = self.router.choose(logits)?;
        let tiles = self.tiles(&ids)?;
        let halves = self.gate_up.iter().map(|product| product.apply_by_tile(x, &tiles));
        let both = ops::concatenate(&halves.collect::<Result<Vec<_>>>()?, 1)?;
        let outputs = self.down.apply_by_tile(&self.activation.apply(&both)?, &tiles)?;
        let blocks = [x.dim(0) as usize, (x.dim(1) as usize).div_ceil(8 * COMBINE_THREADS)];
        self.combine.launch(blocks, [&outputs, &shares], [(x.shape(), x.dtype())]).map(|[y]| y)
    }
}
