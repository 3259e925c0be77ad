//! A matrix whose columns were sorted at load, as GPTQ's act-order needs. The activations' columns
//! are gathered into the same order, so no kernel knows of it.

use std::sync::Arc;

use anyhow::Result;
use mlx_rs::{Array, Dtype, ops};

use super::{CpuMatmul, Matrix};
use crate::Backend;
use crate::cpu::Workers;
use crate::quantized::unsort;

pub struct Sorted {
    matrix: Box<dyn Matrix>,
    order: Array,
}

impl Sorted {
    pub fn new(backend: &Backend, matrix: Box<dyn Matrix>, order: &[u32]) -> Result<Self> {
        Ok(Self { matrix, order: upload_order(backend, order)? })
    }
}

/// Uploads an order, and evaluates it.
pub fn upload_order(backend: &Backend, order: &[u32]) -> Result<Array> {
    let order = backend.upload(order)?.as_dtype(Dtype::Int32)?;
    order.eval()?;
    Ok(order)
}

impl Matrix for Sorted {
    fn apply(&self, x: &Array) -> Result<Array> {
        self.matrix.apply(&x.take_axis(&self.order, 1)?)
    }

    fn apply_finely(&self, x: &Array) -> Result<Array> {
        self.matrix.apply_finely(&x.take_axis(&self.order, 1)?)
    }

    fn rows(&self, ids: &Array) -> Result<Array> {
        Ok(self.matrix.rows(ids)?.take_axis(ops::argsort(&self.order)?, 1)?)
    }
}

/// The same outside MLX's graph, where it also serves each expert.
pub struct SortedOnCpu {
    pub matrix: Arc<dyn CpuMatmul>,
    pub order: Arc<[u32]>,
}

impl SortedOnCpu {
    fn gather(&self, x: &[f32], workers: &Workers) -> Vec<f32> {
        let (mut gathered, width) = (vec![0.0; x.len()], self.order.len());
        workers.fill_rows(&mut gathered, width, |token, row| {
            let x = &x[token * width..][..width];
            row.iter_mut().zip(&*self.order).for_each(|(value, &input)| *value = x[input as usize]);
        });
        gathered
    }
}

impl CpuMatmul for SortedOnCpu {
    fn shape(&self) -> [usize; 2] {
        self.matrix.shape()
    }

    fn multiply(&self, x: &[f32], y: &mut [f32], workers: &Workers) {
        self.matrix.multiply(&self.gather(x, workers), y, workers);
    }

    fn multiply_finely(&self, x: &[f32], y: &mut [f32], workers: &Workers) {
        self.matrix.multiply_finely(&self.gather(x, workers), y, workers);
    }

    fn row(&self, id: usize, row: &mut [f32]) {
        self.matrix.row(id, row);
        unsort(row, &self.order);
    }
}
