//! Puts the columns of an array in another order.

use std::sync::Arc;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype};

use crate::Backend;
use crate::backend::Kernels;
use crate::cpu::{Workers, node};
use crate::cuda::{Kernel, Source};
use crate::tensor::dims;

const THREADS: usize = 256;

pub struct Shuffle {
    sources: Array,
    version: Version,
}

enum Version {
    Portable,
    Cpu(Arc<Workers>),
    Cuda(Kernel<2, 1>),
}

impl Backend {
    /// Column `i` of the result is column `sources[i]`.
    pub fn shuffle(&self, sources: &[u32]) -> Result<Shuffle> {
        ensure!(sources.iter().all(|&it| (it as usize) < sources.len()), "there is no such column");
        let version = match &self.kernels {
            Kernels::Portable => Version::Portable,
            Kernels::Cpu(workers) => Version::Cpu(workers.clone()),
            Kernels::Cuda(_) => Version::Cuda(Kernel::new(Source {
                name: "shuffle",
                code: include_str!("cuda.cu"),
                float: self.float(),
                threads: THREADS,
                takes_width: true,
                ..Source::default()
            })?),
        };
        let sources = self.upload(sources)?;
        sources.eval()?;
        Ok(Shuffle { sources, version })
    }
}

impl Shuffle {
    /// `[tokens, width]` in and out.
    pub fn apply(&self, x: &Array) -> Result<Array> {
        let (inputs, width) = ([x, &self.sources], self.sources.size());
        ensure!(x.shape()[1..] == dims([width]), "cannot shuffle {:?}", x.shape());
        let [y] = match &self.version {
            Version::Portable => [x.take_axis(&self.sources, 1)?],
            Version::Cuda(kernel) => {
                let blocks = [x.dim(0) as usize, width.div_ceil(THREADS)];
                kernel.launch(blocks, inputs, [(x.shape(), x.dtype())])?
            }
            Version::Cpu(workers) => {
                let workers = workers.clone();
                node(inputs, [(x.shape(), Dtype::Float32)], move |[x, sources], [y]| {
                    let (x, sources) = (x.read::<f32>(), sources.read::<u32>());
                    workers.fill_rows(y.write(), width, |token, y| {
                        for (y, &source) in y.iter_mut().zip(sources) {
                            *y = x[token * width + source as usize];
                        }
                    });
                })?
            }
        };
        Ok(y)
    }
}
