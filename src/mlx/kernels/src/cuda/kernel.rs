//! CUDA source as an operation in the MLX graph.

use std::ffi::CString;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype, Stream};
use mlx_sys as sys;

use crate::Float;
use crate::tensor::dims;

/// `code` defines `run`, which takes a pointer for each of `IN` inputs and then `OUT` outputs.
pub struct Source<'a> {
    pub name: &'static str,
    pub code: &'a str,
    /// Known to `code` as `T`.
    pub float: Float,
    /// Known to `code` as `THREADS`.
    pub threads: usize,
    /// More `constexpr` values, as `NAME = value`.
    pub constants: &'a [String],
    /// `run` also takes the second dimension of the first input, so one text serves all widths.
    pub takes_width: bool,
    /// Dynamic shared memory.
    pub shared_bytes: usize,
    /// Limits registers so that this many blocks fit a multiprocessor.
    pub resident_blocks: usize,
}

pub struct Kernel<const IN: usize, const OUT: usize> {
    handle: sys::mlx_fast_cuda_kernel,
    name: &'static str,
    threads: usize,
}

impl Default for Source<'_> {
    fn default() -> Self {
        Self {
            name: "",
            code: "",
            float: Float::F32,
            threads: 256,
            constants: &[],
            takes_width: false,
            shared_bytes: 0,
            resident_blocks: 1,
        }
    }
}

impl<const IN: usize, const OUT: usize> Kernel<IN, OUT> {
    /// MLX compiles each distinct text once, however many layers make it.
    pub fn new(source: Source) -> Result<Self> {
        let inputs: Vec<_> = (0..IN).map(|index| format!("input{index}")).collect();
        let outputs: Vec<_> = (0..OUT).map(|index| format!("output{index}")).collect();
        let width = Vec::from_iter(source.takes_width.then(|| "input0_shape[1]".to_owned()));
        let (header, body) = source.text(&[&inputs[..], &outputs, &width].concat());
        let (name, header, body) =
            (CString::new(source.name)?, CString::new(header)?, CString::new(body)?);
        let (inputs, outputs) = (names(inputs)?, names(outputs)?);
        // SAFETY: MLX copies the strings and the lists, which are freed once.
        let handle = unsafe {
            let (name, body, header, shared) =
                (name.as_ptr(), body.as_ptr(), header.as_ptr(), source.shared_bytes as i32);
            let handle =
                sys::mlx_fast_cuda_kernel_new(name, inputs, outputs, body, header, true, shared);
            sys::mlx_vector_string_free(inputs);
            sys::mlx_vector_string_free(outputs);
            handle
        };
        ensure!(!handle.ctx.is_null(), "MLX refused the CUDA kernel {}", source.name);
        Ok(Self { handle, name: source.name, threads: source.threads })
    }

    /// Returns lazy arrays, which a grid of `blocks` fills when they are evaluated.
    pub fn launch(
        &self,
        blocks: [usize; 2],
        inputs: [&Array; IN],
        outputs: [(&[i32], Dtype); OUT],
    ) -> Result<[Array; OUT]> {
        let [threads, across, down] = dims([self.threads, blocks[0] * self.threads, blocks[1]]);
        let stream = Stream::thread_local_or_default();
        let mut made = [sys::mlx_array::default(); OUT];
        // SAFETY: every handle is alive while it is used, and those made here are freed once.
        let status = unsafe {
            let config = sys::mlx_fast_cuda_kernel_config_new();
            let mut status = sys::mlx_fast_cuda_kernel_config_set_grid(config, across, down, 1)
                | sys::mlx_fast_cuda_kernel_config_set_thread_group(config, threads, 1, 1);
            for (shape, dtype) in outputs {
                status |= sys::mlx_fast_cuda_kernel_config_add_output_arg(
                    config,
                    shape.as_ptr(),
                    shape.len(),
                    dtype.into(),
                );
            }
            let inputs = sys::mlx_vector_array_new_data(inputs.map(Array::as_ptr).as_ptr(), IN);
            let mut results = sys::mlx_vector_array_new();
            status |= sys::mlx_fast_cuda_kernel_apply(
                &mut results,
                self.handle,
                inputs,
                config,
                stream.as_ptr(),
            );
            for (index, array) in made.iter_mut().enumerate() {
                status |= sys::mlx_vector_array_get(array, results, index);
            }
            sys::mlx_vector_array_free(results);
            sys::mlx_vector_array_free(inputs);
            sys::mlx_fast_cuda_kernel_config_free(config);
            status
        };
        ensure!(status == 0, "MLX refused to launch the CUDA kernel {}", self.name);
        // SAFETY: on success each is a new handle that we own.
        Ok(made.map(|array| unsafe { Array::from_ptr(array) }))
    }
}

impl<const IN: usize, const OUT: usize> Drop for Kernel<IN, OUT> {
    fn drop(&mut self) {
        // SAFETY: we own the handle, and arrays that it made do not refer to it.
        unsafe { sys::mlx_fast_cuda_kernel_free(self.handle) }
    }
}

impl Source<'_> {
    /// What goes before the function that MLX writes, and what goes inside it.
    fn text(&self, arguments: &[String]) -> (String, String) {
        let Self { name, code, threads, resident_blocks, .. } = self;
        let float = match self.float {
            Float::F32 => "float",
            Float::Bf16 => "__nv_bfloat16",
            Float::F16 => "__half",
        };
        let constants: String =
            self.constants.iter().map(|each| format!("constexpr auto {each};\n")).collect();
        let prelude = include_str!("prelude.cuh");
        // MLX writes the signature, so launch bounds can enter it only as part of the name.
        let function = format!("custom_kernel_{name}");
        let header = format!(
            "namespace slab {{\nusing T = {float};\nconstexpr int THREADS = {threads};\n{constants}{prelude}{code}}}\n\
             #define {function} __launch_bounds__({threads}, {resident_blocks}) {function}\n"
        );
        (header, format!("#undef {function}\nslab::run({});", arguments.join(", ")))
    }
}

fn names(names: Vec<String>) -> Result<sys::mlx_vector_string> {
    let names = names.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: MLX copies the strings, which are alive for the call.
    Ok(unsafe { sys::mlx_vector_string_new_data(pointers.as_mut_ptr(), pointers.len()) })
}
