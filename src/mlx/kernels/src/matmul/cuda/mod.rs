//! CUDA matmuls. MLX's own change their order of summing with the number of tokens.

mod gemm;
mod order;
mod weights;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Once;

use anyhow::{Result, ensure};
use gemm::Gemm;
use mlx_rs::{Array, Dtype};
use order::Place;
pub use weights::{Layout, Weights};

use crate::cuda::{Kernel, Source};
use crate::tensor::dims;
use crate::{Activation, ActivationOp, Backend, Matrix};

/// What a block of `plain.cu` takes.
const PLAIN_TOKENS: usize = 8;
const PLAIN_WARPS: usize = 4;
const PLAIN_WARP_ROWS: usize = 4;

/// The product with one matrix, or with a stack of them.
pub struct Matmul {
    weights: Weights,
    bias: Option<Array>,
    /// A kernel needs an array even for what it does not use. These have the types of a bias, of
    /// tokens' scales and of a table.
    unused: [Array; 3],
    kernel: MatmulKernel,
    quantize: Option<Kernel<1, 2>>,
    rows: Kernel<3, 1>,
    place: Rc<Place>,
}

enum MatmulKernel {
    TensorCores(Gemm),
    Plain(Kernel<5, 1>),
}

/// Which matrix of a stack makes each row of the result.
#[derive(Clone, Copy, PartialEq)]
pub enum Stacking {
    None,
    /// A table of tiles says.
    Experts,
    /// The rows take this many matrices in turn.
    Heads(usize),
}

/// Rows of a result, grouped by the matrix of a stack that makes them.
pub struct Tiles {
    /// The experts' table: see `tokens.cuh`.
    pub table: Option<Array>,
    pub is_sorted: bool,
    pub count: usize,
    /// The tokens in a tile, from [`Matmul::tile_for`].
    pub size: usize,
    pub rows: usize,
    /// Whether no matmul has waited for the table yet.
    pub is_new: Cell<bool>,
}

/// The operands of one launch.
struct Product<'a> {
    weights: &'a Weights,
    bias: &'a Array,
    is_biased: bool,
    x: &'a Array,
    tiles: Option<&'a Tiles>,
    table: &'a Array,
    /// The rows of the result.
    rows: usize,
    /// The first half of the outputs gates the second, as in SwiGLU.
    is_gated: bool,
    /// The weights that the next matmul is likely to read.
    next: Option<&'a Array>,
}

impl Matmul {
    pub fn new(
        backend: &Backend,
        weights: Weights,
        bias: Option<Vec<f32>>,
        stacking: Stacking,
    ) -> Result<Self> {
        let (layout, float) = (weights.layout, backend.float());
        let base = Source { float, constants: &layout.constants(), ..Source::default() };
        let kernel = if Gemm::suits(layout)? {
            MatmulKernel::TensorCores(Gemm::new(layout, stacking)?)
        } else {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| tracing::warn!("some quantised matrices take a slow kernel here"));
            let own = [format!("TOKENS = {PLAIN_TOKENS}, ROWS = {PLAIN_WARP_ROWS}")];
            MatmulKernel::Plain(Kernel::new(Source {
                name: "plain_matmul",
                code: concat!(
                    include_str!("weights.cuh"),
                    include_str!("tokens.cuh"),
                    include_str!("plain.cu")
                ),
                threads: 32 * PLAIN_WARPS,
                constants: &[base.constants, &stacking.constants(), &own].concat(),
                ..base
            })?)
        };
        let quantize = Source {
            name: "quantize",
            code: include_str!("quantize.cu"),
            threads: layout.inputs.div_ceil(16).next_multiple_of(32).min(512),
            constants: &[format!("WIDTH = {}", layout.inputs)],
            ..base
        };
        let code = concat!(include_str!("weights.cuh"), include_str!("rows.cu"));
        let unused = |dtype| backend.vector(&[0.0; 8], dtype);
        let is_read_whole = Gemm::suits(layout)? && stacking != Stacking::Experts;
        Ok(Self {
            place: Place::new(is_read_whole.then(|| weights.words()).transpose()?),
            weights,
            bias: bias.map(|bias| backend.vector(&bias, float.dtype())).transpose()?,
            unused: [unused(float.dtype())?, unused(Dtype::Float32)?, unused(Dtype::Uint32)?],
            kernel,
            quantize: layout.is_fp8().then(|| Kernel::new(quantize)).transpose()?,
            rows: Kernel::new(Source { name: "rows", code, threads: 1024, ..base })?,
        })
    }

    /// The size of tile for a matrix of the stack that has this many tokens.
    pub fn tile_for(&self, tokens: usize) -> usize {
        match &self.kernel {
            MatmulKernel::TensorCores(gemm) => gemm.tile_for(tokens),
            MatmulKernel::Plain(_) => PLAIN_TOKENS,
        }
    }

    /// Multiplies each tile by its matrix, and applies any activation. If the result has `n` times
    /// as many rows as `x`, each row of `x` makes `n` consecutive ones.
    pub fn multiply(
        &self,
        x: &Array,
        tiles: Option<&Tiles>,
        activation: Option<&dyn ActivationOp>,
    ) -> Result<Array> {
        let (weights, [no_bias, no_scales, no_table]) = (&self.weights, &self.unused);
        let fits = x.shape()[1..] == dims([weights.width]) && x.dtype() == no_bias.dtype();
        ensure!(fits, "cannot multiply {:?} of {:?}", x.shape(), x.dtype());
        let x = &weights::padded(x, weights.layout.inputs)?;
        let quantized = self.quantize.as_ref().map(|kernel| {
            let outputs = [(x.shape(), Dtype::Uint8), (&x.shape()[..1], Dtype::Float32)];
            kernel.launch([x.dim(0) as usize, 1], [x], outputs)
        });
        let quantized = quantized.transpose()?;
        let (x, scales) = quantized.as_ref().map_or((x, no_scales), |[x, scales]| (x, scales));
        let next = self.place.launch();
        let mut product = Product {
            weights,
            bias: self.bias.as_ref().unwrap_or(no_bias),
            is_biased: self.bias.is_some(),
            x,
            tiles,
            table: tiles.and_then(|tiles| tiles.table.as_ref()).unwrap_or(no_table),
            rows: tiles.map_or(x.dim(0) as usize, |tiles| tiles.rows),
            is_gated: false,
            next: next.as_deref().and_then(Place::weights),
        };
        let y = match &self.kernel {
            MatmulKernel::TensorCores(gemm) => {
                let is_swiglu = activation.is_some_and(|it| it.kind() == Activation::SWIGLU);
                product.is_gated = is_swiglu && gemm.can_gate(weights.outputs);
                gemm.launch(&product, scales)?
            }
            MatmulKernel::Plain(kernel) => {
                let tiles = tiles.map_or(product.rows.div_ceil(PLAIN_TOKENS), |it| it.count);
                let [y] = kernel.launch_with(
                    [tiles, weights.outputs.div_ceil(PLAIN_WARPS * PLAIN_WARP_ROWS)],
                    [&weights.plain, &weights.units, product.bias, x, product.table],
                    [(&product.shape(), x.dtype())],
                    &product.sizes(),
                )?;
                y
            }
        };
        activation.filter(|_| !product.is_gated).iter().try_fold(y, |y, it| it.apply(&y))
    }
}

impl Matrix for Matmul {
    fn apply(&self, x: &Array) -> Result<Array> {
        self.multiply(x, None, None)
    }

    fn apply_activated(&self, x: &Array, activation: &dyn ActivationOp) -> Result<Array> {
        self.multiply(x, None, Some(activation))
    }

    fn rows(&self, ids: &Array) -> Result<Array> {
        let Weights { layout, outputs, width, plain, units } = &self.weights;
        let output = (&dims([ids.size(), *width])[..], layout.float.dtype());
        let sizes = &[*outputs, layout.inputs, *width];
        self.rows.launch_with([ids.size(), 1], [plain, units, ids], [output], sizes).map(|[it]| it)
    }
}

impl Stacking {
    /// The constants of `tokens.cuh`.
    fn constants(self) -> [String; 2] {
        let heads = if let Self::Heads(heads) = self { heads } else { 0 };
        [format!("GROUPED = {}", self != Self::None), format!("HEADS = {heads}")]
    }
}

impl Product<'_> {
    fn shape(&self) -> [i32; 2] {
        dims([self.rows, self.weights.outputs >> usize::from(self.is_gated)])
    }

    /// The sizes that both kernels take first.
    fn sizes(&self) -> [usize; 6] {
        let (Weights { outputs, layout, .. }, fan) =
            (self.weights, self.rows / self.x.dim(0) as usize);
        let is_sorted = self.tiles.is_some_and(|tiles| tiles.is_sorted);
        [*outputs, layout.inputs, self.rows, fan, self.is_biased.into(), is_sorted.into()]
    }
}
