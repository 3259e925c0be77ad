//! A Rust closure as an operation in the MLX graph.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{ptr, slice};

use anyhow::{Result, ensure};
use bytemuck::Pod;
use mlx_rs::{Array, Dtype, Stream};
use mlx_sys::{mlx_array, slab_buffer, slab_function, slab_output};

/// `kernel` fills the outputs at once if the inputs are ready. Otherwise they are lazy, and it runs
/// on MLX's CPU stream when they are evaluated.
pub fn node<const IN: usize, const OUT: usize, Kernel>(
    inputs: [&Array; IN],
    outputs: [(&[i32], Dtype); OUT],
    kernel: Kernel,
) -> Result<[Array; OUT]>
where
    Kernel: FnOnce([Input; IN], [Output; OUT]) + Send + 'static,
{
    let function = slab_function {
        state: Box::into_raw(Box::new(Some(kernel))).cast(),
        run: Some(run::<IN, OUT, Kernel>),
        drop: Some(free::<Kernel>),
    };
    let inputs = inputs.map(Array::as_ptr);
    let outputs = outputs.map(|(shape, dtype)| slab_output {
        shape: shape.as_ptr(),
        rank: shape.len(),
        dtype: dtype.into(),
    });
    let mut results = [mlx_array::default(); OUT];
    let stream = Stream::thread_local_or_default();
    // SAFETY: each pointer comes with its length and outlives the call. The node owns `state`.
    let status = unsafe {
        let results = results.as_mut_ptr();
        let (inputs, outputs) = (inputs.as_ptr(), outputs.as_ptr());
        mlx_sys::slab_cpu_node(results, function, inputs, IN, outputs, OUT, stream.as_ptr())
    };
    ensure!(status == 0, "MLX refused a CPU kernel");
    // SAFETY: on success each result is a new handle that we own.
    Ok(results.map(|result| unsafe { Array::from_ptr(result) }))
}

pub struct Input<'a>(&'a slab_buffer);

pub struct Output<'a>(&'a slab_buffer);

impl<'a> Input<'a> {
    pub fn read<T: Pod>(self) -> &'a [T] {
        // SAFETY: the bridge passes evaluated, contiguous arrays that live until the kernel ends.
        bytemuck::cast_slice(unsafe {
            slice::from_raw_parts(self.0.data.cast::<u8>(), self.0.bytes)
        })
    }

    /// # Safety
    /// The array must be a pool that only kernels holding its fence touch.
    pub unsafe fn update(self) -> &'a mut [u8] {
        Output(self.0).write()
    }
}

impl<'a> Output<'a> {
    pub fn write<T: Pod>(self) -> &'a mut [T] {
        // SAFETY: nothing else uses the buffer until the kernel ends, and any bytes are a
        // valid `T`.
        let bytes = unsafe { slice::from_raw_parts_mut(self.0.data.cast::<u8>(), self.0.bytes) };
        bytemuck::cast_slice_mut(bytes)
    }
}

unsafe extern "C" fn run<const IN: usize, const OUT: usize, Kernel>(
    state: *mut c_void,
    buffers: *const slab_buffer,
    count: usize,
) -> bool
where
    Kernel: FnOnce([Input; IN], [Output; OUT]),
{
    // SAFETY: `state` is the box made in `node`, and the bridge passes `count` buffers.
    let (kernel, buffers) = unsafe {
        (ptr::replace(state.cast::<Option<Kernel>>(), None), slice::from_raw_parts(buffers, count))
    };
    let inputs = std::array::from_fn(|index| Input(&buffers[index]));
    let outputs = std::array::from_fn(|index| Output(&buffers[IN + index]));
    kernel.is_some_and(|kernel| catch_unwind(AssertUnwindSafe(|| kernel(inputs, outputs))).is_ok())
}

unsafe extern "C" fn free<Kernel>(state: *mut c_void) {
    // SAFETY: `state` is the box made in `node`, and the bridge drops it once.
    drop(unsafe { Box::from_raw(state.cast::<Option<Kernel>>()) });
}
