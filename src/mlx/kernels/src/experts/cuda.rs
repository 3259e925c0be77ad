//! The tokens are grouped by expert on the device, and each matmul reads an expert once for a tile
//! of them.

use anyhow::{Context, Result};
use mlx_rs::{Array, Dtype};

use super::routing::Router;
use super::{Expert, Experts, Routing, Stack, stacks};
use crate::cuda::{Card, Kernel, Source};
use crate::matmul::cuda::{Matmul, Stacking, Tiles, Weights};
use crate::tensor::dims;
use crate::{Activation, ActivationOp, Backend, Concat};

const COMBINE_THREADS: usize = 128;

/// `group.cu` keeps a counter for each expert in shared memory.
const MAX_EXPERTS: usize = 2048;

/// With this many experts for each pair of a token and an expert, grouping saves less than it costs.
const SPARSE: usize = 8;

pub struct Grouped {
    count: usize,
    router: Router,
    group: Kernel<1, 1>,
    gate_up: Vec<Projection>,
    concat: Concat,
    activation: Box<dyn ActivationOp>,
    down: Projection,
    combine: Kernel<2, 1>,
    /// The outputs that each thread of `combine` adds up.
    pack: usize,
}

/// One projection of every expert.
struct Projection {
    matmul: Matmul,
    /// Each expert's order of columns, if any has one, and the kernel that gathers them.
    orders: Option<(Array, Kernel<3, 1>)>,
}

impl Grouped {
    pub fn suits(experts: &[Expert]) -> Result<bool> {
        Ok(experts.len() <= MAX_EXPERTS && Card::get()?.arch >= Card::AMPERE)
    }

    pub fn load(
        backend: &Backend,
        experts: &[Expert],
        routing: Routing,
        activation: Activation,
    ) -> Result<Self> {
        let count = experts.len();
        let load = |stack| Projection::load(backend, stack, count);
        let mut gate_up = stacks(experts).into_iter().map(load).collect::<Result<Vec<_>>>()?;
        let pack = if experts[0].down.shape[0].is_multiple_of(8) { 8 } else { 1 };
        let constants = &[format!("EXPERTS = {count}, CHOSEN = {}, PACK = {pack}", routing.chosen)];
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
            concat: backend.concat()?,
            activation: backend.activation(activation, experts[0].up.shape[0])?,
            combine: Kernel::new(combine)?,
            pack,
        })
    }

    fn tiles(&self, ids: &Array) -> Result<Tiles> {
        let (tokens, pairs) = (ids.dim(0) as usize, ids.size());
        // A tile holds twice an even share of the tokens, so that few experts need a second one.
        let share = tokens.min(2 * pairs / self.count);
        let projections = self.gate_up.iter().chain([&self.down]);
        let size = projections.map(|it| it.matmul.tile_for(share)).fold(0, usize::max);
        let is_new = true.into();
        if pairs * SPARSE <= self.count {
            let table = Some(ids.clone());
            return Ok(Tiles { table, is_sorted: false, count: pairs, size, rows: pairs, is_new });
        }
        // At worst each expert that is used ends in a tile of one.
        let used = self.count.min(pairs);
        let count = used + (pairs - used) / size;
        let output = (&dims([4 * count + pairs])[..], Dtype::Uint32);
        let [table] = self.group.launch_with([1, 1], [ids], [output], &[pairs, count, size])?;
        Ok(Tiles { table: Some(table), is_sorted: true, count, size, rows: pairs, is_new })
    }
}

impl Projection {
    fn load(backend: &Backend, Stack { parts, bias }: Stack, count: usize) -> Result<Self> {
        let weights = Weights::load(backend, &parts, count)?;
        let matmul = Matmul::new(backend, weights, bias, Stacking::Experts)?;
        if parts.iter().all(|part| part.order().is_none()) {
            return Ok(Self { matmul, orders: None });
        }
        let unsorted = Vec::from_iter(0..parts[0].shape[1] as u32);
        let of_experts = parts.iter().step_by(parts.len() / count);
        let orders = of_experts.flat_map(|part| part.order().map_or(&unsorted[..], |it| it));
        let orders = backend.upload(&Vec::from_iter(orders.copied()))?;
        orders.eval()?;
        let (code, float) = (include_str!("reorder.cu"), backend.float());
        let kernel = Kernel::new(Source { name: "reorder", code, float, ..Source::default() })?;
        Ok(Self { matmul, orders: Some((orders, kernel)) })
    }

    fn apply(
        &self,
        x: &Array,
        ids: &Array,
        tiles: &Tiles,
        activation: Option<&dyn ActivationOp>,
    ) -> Result<Array> {
        let Some((orders, kernel)) = &self.orders else {
            return self.matmul.multiply(x, Some(tiles), activation);
        };
        let (pairs, width) = (ids.size(), x.dim(1) as usize);
        let (output, fan) = ((&dims([pairs, width])[..], x.dtype()), pairs / x.dim(0) as usize);
        let [x] = kernel.launch_with([pairs, 1], [x, ids, orders], [output], &[width, fan])?;
        self.matmul.multiply(&x, Some(tiles), activation)
    }
}

impl Experts for Grouped {
    fn apply(&self, x: &Array, logits: &Array) -> Result<Array> {
        let [ids, shares] = self.router.choose(logits)?;
        let tiles = self.tiles(&ids)?;
        let activated = if let [fused] = &self.gate_up[..] {
            fused.apply(x, &ids, &tiles, Some(&*self.activation))?
        } else {
            let halves = self.gate_up.iter().map(|half| half.apply(x, &ids, &tiles, None));
            self.activation.apply(&self.concat.columns(&halves.collect::<Result<Vec<_>>>()?)?)?
        };
        let outputs = self.down.apply(&activated, &ids, &tiles, None)?;
        let blocks = [x.dim(0) as usize, (x.dim(1) as usize).div_ceil(self.pack * COMBINE_THREADS)];
        self.combine.launch(blocks, [&outputs, &shares], [(x.shape(), x.dtype())]).map(|[y]| y)
    }
}
