//! What one operation keeps for every sequence, allocated once.

use anyhow::{Result, bail, ensure};
use mlx_rs::ops::indexing::scatter_single;
use mlx_rs::{Array, Dtype};
use slabserve_core::{BlockCopy, StateKind};

use crate::Backend;
use crate::backend::Kernels;

/// The shape and type of a fence, an array that holds no data and only orders in-place writes.
pub(crate) const FENCE: (&[i32], Dtype) = (&[4], Dtype::Uint32);

/// An operation that keeps state between steps. Its slab is counted in units: blocks of KV, or
/// slots of state.
pub trait Stateful {
    fn kind(&self) -> StateKind;

    fn unit_bytes(&self) -> usize;

    fn new_slab(&self, units: usize) -> Result<Slab>;

    /// Copies KV blocks. No source may also be a target. Slots are never copied.
    fn copy_blocks(&self, _copies: &[BlockCopy], _slab: &mut Slab) -> Result<()> {
        bail!("only blocks of KV can be copied")
    }
}

/// One layer's KV blocks or state slots. The layout belongs to the operation that made it.
pub struct Slab {
    /// Which of a row's block tables points into this slab, if it holds KV.
    pub pool: Option<usize>,
    pub(crate) storage: Array,
    /// MLX orders work by data dependencies and knows nothing of in-place writes. A
    /// kernel that makes them takes this fence and returns the next. Portable versions
    /// replace `storage` instead.
    pub(crate) fence: Option<Array>,
    units: usize,
}

impl Backend {
    pub(crate) fn slab(&self, units: usize, shape: &[i32], dtype: Dtype) -> Result<Slab> {
        let storage = self.allocate(shape, dtype)?;
        storage.eval()?;
        // On CUDA, a first fence of another type would compile each kernel a second time.
        let fence = matches!(self.kernels, Kernels::Cuda(_)).then(|| self.upload(&[0; 4]));
        Ok(Slab { pool: None, storage, fence: fence.transpose()?, units })
    }
}

impl Slab {
    /// Evaluating this completes everything done to the slab so far. Every step must evaluate it.
    pub fn fence(&self) -> &Array {
        self.fence.as_ref().unwrap_or(&self.storage)
    }

    /// Lets a portable version write `rows` that were computed from the slab itself. It waits for
    /// them, because MLX would copy the whole slab to update it while a read is still queued.
    pub(crate) fn replace_rows(&mut self, indices: &Array, rows: &Array) -> Result<()> {
        rows.eval()?;
        crate::synchronize()?;
        self.storage = scatter_single(&self.storage, indices, rows.expand_dims(1)?, 0)?;
        Ok(())
    }

    pub(crate) fn ensure_holds(&self, ids: impl IntoIterator<Item = u32>) -> Result<()> {
        let (highest, units) = (ids.into_iter().max().unwrap_or(0), self.units);
        ensure!((highest as usize) < units, "a slab of {units} has no unit {highest}");
        Ok(())
    }
}
