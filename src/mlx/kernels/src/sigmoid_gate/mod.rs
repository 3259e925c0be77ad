//! `x * sigmoid(gates)`, with a gate for each element or one for each token.

use std::sync::Arc;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype, ops};

use crate::Backend;
use crate::backend::Kernels;
use crate::cpu::{Workers, math, node, vectorized};
use crate::cuda::{Kernel, Source};

const THREADS: usize = 256;
/// The elements that each thread of `cuda.cu` takes.
const OWN: usize = 8;

pub struct SigmoidGate(Version);

enum Version {
    Portable,
    Cpu(Arc<Workers>),
    Cuda(Kernel<2, 1>),
}

impl Backend {
    pub fn sigmoid_gate(&self) -> Result<SigmoidGate> {
        Ok(SigmoidGate(match &self.kernels {
            Kernels::Portable => Version::Portable,
            Kernels::Cpu(workers) => Version::Cpu(workers.clone()),
            Kernels::Cuda(_) => Version::Cuda(Kernel::new(Source {
                name: "sigmoid_gate",
                code: include_str!("cuda.cu"),
                float: self.float(),
                threads: THREADS,
                constants: &[format!("OWN = {OWN}")],
                ..Source::default()
            })?),
        }))
    }
}

impl SigmoidGate {
    pub fn apply(&self, x: &Array, gates: &Array) -> Result<Array> {
        let fits = gates.shape() == x.shape() || gates.shape() == [x.dim(0), 1];
        ensure!(fits, "cannot gate {:?} with {:?}", x.shape(), gates.shape());
        let (width, gate_count) = (x.dim(1) as usize, gates.dim(1) as usize);
        let [y] = match &self.0 {
            Version::Portable => [x.multiply(ops::sigmoid(gates)?)?],
            Version::Cpu(workers) => on_cpu(workers.clone(), x, gates)?,
            Version::Cuda(kernel) => kernel.launch_with(
                [x.dim(0) as usize, width.div_ceil(OWN * THREADS)],
                [x, gates],
                [(x.shape(), x.dtype())],
                &[width, gate_count],
            )?,
        };
        Ok(y)
    }
}

fn on_cpu(workers: Arc<Workers>, x: &Array, gates: &Array) -> Result<[Array; 1]> {
    let (width, gate_count) = (x.dim(1) as usize, gates.dim(1) as usize);
    node([x, gates], [(x.shape(), Dtype::Float32)], move |[x, gates], [y]| {
        let (x, gates) = (x.read::<f32>(), gates.read::<f32>());
        workers.fill_rows(y.write(), width, |token, y: &mut [f32]| {
            match &gates[token * gate_count..][..gate_count] {
                &[gate] => y.fill(gate),
                gates => y.copy_from_slice(gates),
            }
            vectorized!(|_simd| for (y, x) in y.iter_mut().zip(&x[token * width..]) {
                *y = x * math::sigmoid(*y);
            });
        });
    })
}
