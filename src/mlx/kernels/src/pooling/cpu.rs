use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use super::{PoolingKernel, Reduction};
use crate::cpu::{Workers, node};
use crate::tensor::dims;

#[derive(Clone)]
pub struct BySpan {
    pub reduction: Reduction,
    pub workers: Arc<Workers>,
}

impl PoolingKernel for BySpan {
    fn apply(&self, x: &Array, spans: &[Range<usize>]) -> Result<Array> {
        let Self { reduction, workers } = self.clone();
        let (spans, width) = (spans.to_vec(), x.dim(1) as usize);
        let shape = dims([spans.len(), width]);
        let [pooled] = node([x], [(&shape, Dtype::Float32)], move |[x], [pooled]| {
            let x = x.read::<f32>();
            workers.fill_rows(pooled.write(), width, |index, row| {
                reduce(reduction, &x[spans[index].start * width..spans[index].end * width], row);
            });
        })?;
        Ok(pooled)
    }
}

fn reduce(reduction: Reduction, tokens: &[f32], row: &mut [f32]) {
    let (first, rest) = tokens.split_at(row.len());
    row.copy_from_slice(first);
    for token in rest.chunks(first.len()) {
        let pairs = row.iter_mut().zip(token);
        match reduction {
            Reduction::Mean => pairs.for_each(|(sum, value)| *sum += value),
            Reduction::Max => pairs.for_each(|(most, &value)| *most = most.max(value)),
        }
    }
    if reduction == Reduction::Mean {
        let count = (tokens.len() / first.len()) as f32;
        row.iter_mut().for_each(|sum| *sum /= count);
    }
}
