//! CUDA source as an operation on MLX's arrays and stream.
//!
//! MLX's own custom kernels build and hash their whole text at each launch, and cannot overlap.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use anyhow::{Result, ensure};
use mlx_rs::{Array, Dtype, Stream};
use mlx_sys::{self as sys, SLAB_MAX_ARRAYS, SLAB_MAX_SIZES, slab_box, slab_launch, slab_output};

use super::Card;
use super::compiler::compile;
use super::driver::Function;
use crate::Float;

/// `code` defines `run`, which takes a pointer for each of `IN` inputs and then `OUT` outputs.
#[derive(Clone, Copy)]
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
    /// `run` first takes the tensor maps of [`Kernel::launch_mapped`].
    pub takes_maps: bool,
    /// `run` calls `await_inputs` itself, having read what no recent kernel writes.
    pub starts_early: bool,
    /// It starts only once the card is idle, so that its blocks spread evenly over it.
    pub starts_alone: bool,
    /// The size of the dynamic shared memory.
    pub shared_bytes: usize,
    /// Limits registers so that this many blocks fit a multiprocessor.
    pub resident_blocks: usize,
}

pub struct Kernel<const IN: usize, const OUT: usize> {
    name: &'static str,
    /// All of the text before the entry point's parameters.
    head: Rc<str>,
    takes_width: bool,
    starts_early: bool,
    launch: slab_launch,
    /// One function for each set of array types, so that the compiler checks them against `run`.
    compiled: RefCell<Vec<(Types<IN, OUT>, Function)>>,
}

/// How much of an input one bulk copy takes: some rows, and some chunks of 128 bytes. Without rows,
/// the input gets no tensor map.
pub type TensorBox = slab_box;

/// The types of the inputs and of the outputs.
type Types<const IN: usize, const OUT: usize> = ([Dtype; IN], [Dtype; OUT]);

impl Default for Source<'_> {
    fn default() -> Self {
        Self {
            name: "",
            code: "",
            float: Float::F32,
            threads: 256,
            constants: &[],
            takes_width: false,
            takes_maps: false,
            starts_early: false,
            starts_alone: false,
            shared_bytes: 0,
            resident_blocks: 1,
        }
    }
}

impl<const IN: usize, const OUT: usize> Kernel<IN, OUT> {
    /// Creates a kernel, which is compiled when first launched.
    pub fn new(source: Source) -> Result<Self> {
        const { assert!(IN + OUT <= SLAB_MAX_ARRAYS as usize) };
        let Source { name, code, threads, resident_blocks, takes_width, starts_early, .. } = source;
        let constants: String =
            source.constants.iter().map(|each| format!("constexpr auto {each};\n")).collect();
        let (floats, prelude) = (include_str!("floats.cuh"), include_str!("prelude.cuh"));
        let (float, is_bf16) = (type_name(source.float.dtype()), source.float == Float::Bf16);
        let head = shared(format!(
            "namespace slab {{\n{floats}using T = {float};\nconstexpr int THREADS = {threads};\n\
             constexpr bool IS_BF16 = {is_bf16};\n{constants}{prelude}{code}\
             extern \"C\" __global__ void __launch_bounds__({threads}, {resident_blocks}) slab_{name}"
        ));
        let card = Card::get()?;
        ensure!(source.shared_bytes <= card.shared_bytes, "{name} needs too much shared memory");
        let launch = slab_launch {
            threads: threads.try_into()?,
            shared_bytes: source.shared_bytes.try_into()?,
            takes_maps: source.takes_maps,
            overlaps: card.arch >= Card::HOPPER && !source.starts_alone,
            ..slab_launch::default()
        };
        Ok(Self { name, head, takes_width, starts_early, launch, compiled: RefCell::default() })
    }

    /// Queues a grid of `blocks` at once. Evaluating a result waits for it.
    pub fn launch(
        &self,
        blocks: [usize; 2],
        inputs: [&Array; IN],
        outputs: [(&[i32], Dtype); OUT],
    ) -> Result<[Array; OUT]> {
        let width = self.takes_width.then(|| inputs[0].dim(1) as usize);
        self.launch_with(blocks, inputs, outputs, width.as_slice())
    }

    /// Launches with `sizes` as the last arguments of `run`, each an `int`. Every launch of a
    /// kernel must pass the same number of them.
    pub fn launch_with(
        &self,
        blocks: [usize; 2],
        inputs: [&Array; IN],
        outputs: [(&[i32], Dtype); OUT],
        sizes: &[usize],
    ) -> Result<[Array; OUT]> {
        self.launch_mapped(blocks, inputs, outputs, sizes, Default::default())
    }

    /// Launches with a tensor map for each of the first two inputs, which are matrices.
    pub fn launch_mapped(
        &self,
        blocks: [usize; 2],
        inputs: [&Array; IN],
        outputs: [(&[i32], Dtype); OUT],
        sizes: &[usize],
        boxes: [TensorBox; 2],
    ) -> Result<[Array; OUT]> {
        ensure!(sizes.len() <= SLAB_MAX_SIZES as usize, "{} has too many sizes", self.name);
        let types = (inputs.map(Array::dtype), outputs.map(|(_, dtype)| dtype));
        #[cfg(test)]
        if super::recording::card().is_some() {
            super::recording::record((self.name, self.text(types, sizes.len())));
            return Ok(outputs.map(|(shape, it)| mlx_rs::ops::zeros_dtype(shape, it).unwrap()));
        }
        let mut launch = slab_launch {
            function: self.function(types, sizes.len())?.0,
            blocks: [blocks[0].try_into()?, blocks[1].try_into()?],
            boxes,
            ..self.launch
        };
        for (argument, &size) in launch.sizes.iter_mut().zip(sizes) {
            *argument = size.try_into()?;
        }
        let inputs = inputs.map(Array::as_ptr);
        let outputs = outputs.map(|(shape, dtype)| slab_output {
            shape: shape.as_ptr(),
            rank: shape.len(),
            dtype: dtype.into(),
        });
        let mut results = [sys::mlx_array::default(); OUT];
        let stream = Stream::thread_local_or_default();
        // SAFETY: each pointer comes with its length and outlives the call. The function was
        // compiled for these arguments, and is never unloaded.
        let status = unsafe {
            let (results, inputs, outputs) =
                (results.as_mut_ptr(), inputs.as_ptr(), outputs.as_ptr());
            sys::slab_cuda_node(results, &launch, inputs, IN, outputs, OUT, stream.as_ptr())
        };
        ensure!(status == 0, "MLX refused the CUDA kernel {}", self.name);
        // SAFETY: on success each is a new handle that we own.
        Ok(results.map(|array| unsafe { Array::from_ptr(array) }))
    }

    fn function(&self, types: Types<IN, OUT>, sizes: usize) -> Result<Function> {
        let mut compiled = self.compiled.borrow_mut();
        if let Some(&(_, known)) = compiled.iter().find(|it| it.0 == types) {
            return Ok(known);
        }
        let name = format!("slab_{}", self.name);
        let function = compile(&name, self.text(types, sizes), self.launch.shared_bytes as usize)?;
        compiled.push((types, function));
        Ok(function)
    }

    fn text(&self, (inputs, outputs): Types<IN, OUT>, sizes: usize) -> String {
        let maps = self.launch.takes_maps.then(|| "const __grid_constant__ TensorMaps".to_owned());
        let types = (maps.into_iter())
            .chain(inputs.iter().map(|&it| format!("const {}*", type_name(it))))
            .chain(outputs.iter().map(|&it| format!("{}*", type_name(it))))
            .chain(std::iter::repeat_n("int".into(), sizes));
        let (parameters, arguments): (Vec<_>, Vec<_>) =
            types.enumerate().map(|(at, it)| (format!("{it} a{at}"), format!("a{at}"))).unzip();
        let wait = if self.starts_early { "" } else { "await_inputs();" };
        let (head, parameters, arguments) =
            (&self.head, parameters.join(", "), arguments.join(", "));
        format!("{head}({parameters}) {{ {wait} run({arguments}); }}\n}}\n")
    }
}

/// Returns the one copy of this text. Every layer has the same kernels.
fn shared(text: String) -> Rc<str> {
    thread_local! {
        static TEXTS: RefCell<HashSet<Rc<str>>> = RefCell::default();
    }
    TEXTS.with_borrow_mut(|texts| {
        let text = texts.get(&*text).cloned().unwrap_or_else(|| text.into());
        texts.insert(text.clone());
        text
    })
}

fn type_name(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::Float32 => "float",
        Dtype::Bfloat16 => "Bf16",
        Dtype::Float16 => "F16",
        Dtype::Uint8 => "unsigned char",
        Dtype::Uint32 => "unsigned",
        Dtype::Int32 => "int",
        _ => "void",
    }
}
