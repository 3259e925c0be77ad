//! An unquantised matrix. MLX's matmul is near the GPU's limit for many tokens, so our kernels take
//! only small batches.

use anyhow::Result;
use mlx_rs::Array;

use super::{TensorCoreMatmul, Weights};
use crate::cuda::{Kernel, Source};
use crate::matmul::portable::Dense;
use crate::{Backend, Matrix};

const OUTPUTS_A_BLOCK: i32 = 4;

/// Up to this many tokens, [`TensorCoreMatmul`] is faster than MLX's matmul.
const MOST_TOKENS: i32 = 8;
/// A smaller matrix is read in less time than the host takes to start MLX's matmul.
const SMALL_BYTES: usize = 32 << 20;
const MOST_TOKENS_IF_SMALL: i32 = 32;

pub struct Floats {
    dense: Dense,
    matvec: Option<Kernel<2, 1>>,
    product: Option<TensorCoreMatmul>,
}

impl Floats {
    pub fn new(backend: &Backend, dense: Dense) -> Result<Self> {
        let Dense { weight, bias, .. } = &dense;
        let inputs = weight.dim(1) as usize;
        let fits_matvec = bias.is_none()
            && weight.dim(0) % OUTPUTS_A_BLOCK == 0
            && (inputs * weight.item_size()).is_multiple_of(16);
        let matvec = Source {
            name: "matvec",
            code: include_str!("matvec.cu"),
            float: backend.float(),
            threads: 128,
            constants: &[format!("OUTPUTS = {OUTPUTS_A_BLOCK}")],
            takes_width: true,
            starts_early: true,
            resident_blocks: 8,
            ..Source::default()
        };
        let matvec = fits_matvec.then(|| Kernel::new(matvec)).transpose()?;
        let product = TensorCoreMatmul::suits(backend, inputs)?
            .then(|| {
                TensorCoreMatmul::new(backend, Weights::plain(weight.clone()), bias.clone(), None)
            })
            .transpose()?;
        Ok(Self { dense, matvec, product })
    }
}

impl Matrix for Floats {
    fn apply(&self, x: &Array) -> Result<Array> {
        let weight = &self.dense.weight;
        let most = if weight.nbytes() < SMALL_BYTES { MOST_TOKENS_IF_SMALL } else { MOST_TOKENS };
        match (&self.matvec, &self.product) {
            (Some(matvec), _) if x.shape() == [1, weight.dim(1)] => {
                let blocks = [(weight.dim(0) / OUTPUTS_A_BLOCK) as usize, 1];
                matvec.launch(blocks, [weight, x], [(&[1, weight.dim(0)], x.dtype())]).map(|[y]| y)
            }
            (_, Some(product)) if x.dim(0) <= most => product.apply(x),
            _ => self.dense.apply(x),
        }
    }

    fn rows(&self, ids: &Array) -> Result<Array> {
        self.dense.rows(ids)
    }
}
