//! Element-wise operations that MLX compiles into one kernel on a GPU.

use std::cell::RefCell;

use anyhow::{Context, Result};
use mlx_rs::Array;
use mlx_rs::error::Exception;
use mlx_rs::transforms::compile::compile;

use crate::{Backend, Device};

type Function = dyn FnMut(&[Array]) -> Result<Vec<Array>, Exception>;

pub struct Fused<const IN: usize>(RefCell<Box<Function>>);

impl Backend {
    /// One kernel serves all shapes, so `function` may only broadcast and work element by element.
    pub(crate) fn fused<const IN: usize>(
        &self,
        function: impl Fn([&Array; IN]) -> Result<Array> + 'static,
    ) -> Fused<IN> {
        let plain = move |inputs: &[Array]| -> Result<Vec<Array>, Exception> {
            let output = function(std::array::from_fn(|index| &inputs[index]));
            Ok(vec![output.map_err(|error| Exception::custom(error.to_string()))?])
        };
        // On a CPU, MLX would run a C++ compiler, which the machine may lack.
        let is_compiled = self.device() == Device::Gpu;
        Fused(RefCell::new(if is_compiled {
            Box::new(compile(plain, true))
        } else {
            Box::new(plain)
        }))
    }
}

impl<const IN: usize> Fused<IN> {
    pub fn apply(&self, inputs: [&Array; IN]) -> Result<Array> {
        self.0.borrow_mut()(&inputs.map(Array::clone))?.pop().context("a kernel has no output")
    }
}
