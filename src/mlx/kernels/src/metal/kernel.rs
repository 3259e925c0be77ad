//! One kernel for MLX's `metal_kernel`, which writes its signature and compiles it at first use.

use std::cell::OnceCell;

use anyhow::{Context, Result, anyhow};
use mlx_rs::fast::{
    MetalKernel, MetalKernelApplyOptions, MetalKernelOptions, MetalKernelOutput, TemplateArg,
};
use mlx_rs::{Array, Dtype};

use super::{LANES, Policy};
use crate::Backend;
use crate::check::{CheckContext, self_check};
use crate::tensor::dims;

/// MLX passes an array of fewer elements in another address space, and compiles the kernel again.
const MIN_TABLE: usize = 8;

/// The SIMD groups in a threadgroup, for a kernel that shares no memory between threads.
const UNITS_TOGETHER: i32 = 4;

pub struct Source<const IN: usize, const OUT: usize> {
    pub name: &'static str,
    /// Functions for the body, besides those of `prelude.metal`.
    pub header: &'static str,
    pub body: &'static str,
    pub inputs: [&'static str; IN],
    pub outputs: [&'static str; OUT],
}

pub struct Kernel<const IN: usize, const OUT: usize> {
    backend: Backend,
    source: Source<IN, OUT>,
    constants: Vec<(String, TemplateArg)>,
    in_mlx: MetalKernel,
    is_usable: OnceCell<bool>,
}

impl<const IN: usize, const OUT: usize> Kernel<IN, OUT> {
    /// The body gets `types` and `sizes` as template parameters, and the activations' type as `T`.
    pub fn new(
        backend: &Backend,
        source: Source<IN, OUT>,
        types: &[(&str, Dtype)],
        sizes: &[(&str, usize)],
    ) -> Result<Self> {
        let types = [&[("T", backend.activations())][..], types].concat();
        let types = types.into_iter().map(|(name, it)| (name.into(), TemplateArg::Dtype(it)));
        let sizes = sizes.iter().map(|&(name, it)| (name.into(), TemplateArg::Int(it as i32)));
        let options = MetalKernelOptions {
            header: source.whole_header(),
            ensure_row_contiguous: true,
            atomic_outputs: false,
        };
        let Source { name, body, inputs, outputs, .. } = source;
        Ok(Self {
            backend: backend.clone(),
            source,
            constants: types.chain(sizes).collect(),
            in_mlx: MetalKernel::new(name, &inputs, &outputs, body, options)?,
            is_usable: OnceCell::new(),
        })
    }

    /// The first call, which comes in the warm-up, runs `case` with this kernel alone turned on.
    pub fn is_usable(&self, case: impl FnOnce(&mut CheckContext) -> Result<()>) -> bool {
        *self.is_usable.get_or_init(|| {
            let (name, variant) = (self.source.name, format!("{:?}", self.constants));
            let check = || self_check(self.backend.clone().with_policy(Policy::Only(name)), case);
            self.backend.metal.as_ref().is_some_and(|metal| metal.allows(name, &variant, check))
        })
    }

    /// Runs a SIMD group for each of `units`. Whatever it does not write of its outputs is garbage.
    pub fn launch(
        &self,
        units: [usize; 2],
        inputs: [&Array; IN],
        outputs: [(&[i32], Dtype); OUT],
    ) -> Result<[Array; OUT]> {
        #[cfg(test)]
        if let Some(shim) = self.backend.metal.as_ref().and_then(|metal| metal.shim) {
            return shim.launch(&self.source, &self.constants, units, inputs, outputs);
        }
        let outputs =
            outputs.map(|(shape, dtype)| MetalKernelOutput { shape: shape.to_vec(), dtype });
        let [lanes, across, down] = dims([LANES, units[0], units[1]]);
        let together = if self.source.body.contains("threadgroup") { 1 } else { UNITS_TOGETHER };
        let options =
            MetalKernelApplyOptions { template_args: self.constants.clone(), ..Default::default() };
        // SAFETY: no kernel writes an input, and each takes its indices from a checked `Batch`.
        let results = unsafe {
            self.in_mlx.apply(
                &inputs,
                &outputs,
                (lanes, across, down),
                (lanes, together, 1),
                options,
            )
        };
        let results = results.with_context(|| format!("cannot launch `{}`", self.source.name))?;
        results.try_into().map_err(|_| anyhow!("a kernel has the wrong number of outputs"))
    }
}

impl<const IN: usize, const OUT: usize> Source<IN, OUT> {
    pub(super) fn whole_header(&self) -> String {
        [include_str!("prelude.metal"), self.header].concat()
    }
}

/// Uploads a step's indices for a kernel.
pub fn table(backend: &Backend, mut words: Vec<u32>) -> Result<Array> {
    words.resize(words.len().max(MIN_TABLE), 0);
    backend.upload(&words)
}

/// Uploads a kernel's floats, which cannot be template parameters.
pub fn float_table(backend: &Backend, mut floats: Vec<f32>) -> Result<Array> {
    floats.resize(floats.len().max(MIN_TABLE), 0.0);
    backend.vector(&floats, Dtype::Float32)
}
