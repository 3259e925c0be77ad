//! Runs two matmuls for each adapter, on that adapter's tokens.

use anyhow::Result;
use mlx_rs::{Array, ops};

use super::{AdapterChoices, Factors, LoraKernel, Span, on_device};
use crate::Backend;

pub struct Grouped {
    backend: Backend,
    adapters: Vec<Option<Matrices>>,
}

struct Matrices {
    down: Array,
    scales: Array,
    /// `[outputs, ranks]`, with zeros where an output does not read a rank.
    up: Array,
}

impl Grouped {
    pub fn load(backend: &Backend, [outputs, inputs]: [usize; 2], all: &[Factors]) -> Result<Self> {
        let load = |Factors { down, scales, spans }: &Factors| {
            let width = scales.len();
            let mut dense = vec![0.0; outputs * width];
            for Span { outputs, ranks, up } in spans {
                for (output, row) in outputs.clone().zip(up.chunks(ranks.len())) {
                    dense[output * width..][ranks.clone()].copy_from_slice(row);
                }
            }
            anyhow::Ok(Matrices {
                down: on_device(backend, down, inputs)?,
                scales: backend.vector(scales, backend.activations())?,
                up: on_device(backend, &dense, width)?,
            })
        };
        let adapters = all.iter().map(|it| (!it.spans.is_empty()).then(|| load(it)).transpose());
        Ok(Self { backend: backend.clone(), adapters: adapters.collect::<Result<_>>()? })
    }
}

impl LoraKernel for Grouped {
    fn add(&self, x: &Array, y: &Array, choices: &AdapterChoices) -> Result<Array> {
        let groups = choices.groups();
        // Each group's tokens, and last where each token lies once the groups are joined.
        let tables = choices.tables(|| {
            let mut places = vec![0; choices.tokens()];
            for (place, &token) in groups.iter().flat_map(|group| &group.tokens).enumerate() {
                places[token as usize] = place as u32;
            }
            let lists = groups.iter().map(|group| &group.tokens).chain([&places]);
            lists.map(|list| self.backend.upload(list)).collect()
        })?;
        let mut parts = Vec::new();
        for (group, tokens) in groups.iter().zip(tables) {
            let mut part = y.take_axis(tokens, 0)?;
            if let Some(Some(own)) = group.adapter.and_then(|it| self.adapters.get(it)) {
                let low = x.take_axis(tokens, 0)?.matmul(own.down.transpose()?)?;
                part = part.add(low.multiply(&own.scales)?.matmul(own.up.transpose()?)?)?;
            }
            parts.push(part);
        }
        Ok(ops::concatenate(&parts, 0)?.take_axis(&tables[groups.len()], 0)?)
    }
}
