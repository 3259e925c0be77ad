//! One buffer that all matrices take turns to be dequantised into.
//!
//! MLX holds an array until the work that it has queued is done, so with an array of its own for
//! each matmul, most of a model would be alive as floats at once.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype, ops};
use mlx_sys as sys;

use crate::tensor::dims;

#[derive(Default)]
pub struct Scratch(RefCell<Option<Use>>);

struct Use {
    words: Array,
    /// The buffer is free once this is evaluated.
    result: Array,
}

impl Scratch {
    /// `x · Wᵀ`, where `fill` writes `W` in place. It gets the buffer and an array to wait for, and
    /// returns a fence.
    pub fn multiply(
        &self,
        x: &Array,
        outputs: usize,
        fill: impl FnOnce(&Array, &Array) -> Result<Array>,
    ) -> Result<Array> {
        let inputs = x.dim(1) as usize;
        let size = (outputs * inputs * x.item_size()).div_ceil(size_of::<u32>());
        let mut last = self.0.borrow_mut();
        let (words, ready) = match last.take().filter(|last| last.words.size() >= size) {
            Some(Use { words, result }) => (words, after(x, &result)?),
            None => (ops::zeros_dtype(&dims([size]), Dtype::Uint32)?, x.clone()),
        };
        let filled = after(&words, &fill(&words, &ready)?)?.view_dtype(x.dtype())?;
        let transposed =
            filled.as_strided(&dims([inputs, outputs])[..], &[1, inputs as i64][..], 0)?;
        Ok(last.insert(Use { result: x.matmul(transposed)?, words }).result.clone())
    }
}

/// Returns `array`, made to depend on `earlier` so that it is evaluated later.
fn after(array: &Array, earlier: &Array) -> Result<Array> {
    let mut result = sys::mlx_array::default();
    // SAFETY: the arrays are alive for the calls, and each list is freed once.
    let status = unsafe {
        let [arrays, earlier] =
            [array, earlier].map(|it| sys::mlx_vector_array_new_value(it.as_ptr()));
        let mut results = sys::mlx_vector_array_new();
        let status = sys::mlx_depends(&mut results, arrays, earlier)
            | sys::mlx_vector_array_get(&mut result, results, 0);
        for list in [arrays, earlier, results] {
            sys::mlx_vector_array_free(list);
        }
        status
    };
    ensure!(status == 0, "MLX refused to order two arrays");
    // SAFETY: on success it is a new handle that we own.
    Ok(unsafe { Array::from_ptr(result) })
}
