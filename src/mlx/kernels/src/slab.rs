//! What one operation keeps for every sequence, allocated once.

use anyhow::{Result, bail, ensure};
use mlx_rs::ops::indexing::{TryIndexOp, scatter_single};
use mlx_rs::{Array, Dtype, ops};
use slabserve_core::{BlockCopy, StateKind};

use crate::backend::Kernels;
use crate::device::is_cuda_library;
use crate::{Backend, Device};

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
    /// kernel that makes them takes this fence and returns the next. In a portable version each
    /// write gives a new `storage` over the same buffer, and this stands for the reads since then.
    pub(crate) fence: Option<Array>,
    /// A CUDA stream runs its steps in order. Metal orders a kernel only after those whose results
    /// it takes, so there a write has to take something from the last read.
    is_in_stream_order: bool,
    pub(crate) units: usize,
}

impl Backend {
    pub(crate) fn slab(&self, units: usize, shape: &[i32], dtype: Dtype) -> Result<Slab> {
        let storage = self.allocate(shape, dtype)?;
        storage.eval()?;
        // On CUDA, a first fence of another type would compile each kernel a second time.
        let fence = matches!(self.kernels, Kernels::Cuda(_)).then(|| self.upload(&[0; 4]));
        let is_in_stream_order = self.device() == Device::Gpu && is_cuda_library();
        Ok(Slab { pool: None, storage, fence: fence.transpose()?, is_in_stream_order, units })
    }
}

impl Slab {
    /// Evaluating this completes everything done to the slab so far. Every step must evaluate it.
    pub fn fence(&self) -> &Array {
        self.fence.as_ref().unwrap_or(&self.storage)
    }

    /// Copies out rows of a portable slab. Unless the next write is computed from the result,
    /// call [`Self::mark_read`].
    pub(crate) fn read_rows(&self, indices: &Array) -> Result<Array> {
        // MLX's gather takes a thread for each element, so it gets the widest that fit.
        let word = match (self.storage.dim(-1) as usize * self.storage.item_size()).trailing_zeros()
        {
            0 => Dtype::Uint8,
            1 => Dtype::Uint16,
            2 => Dtype::Uint32,
            _ => Dtype::Uint64,
        };
        let words = self.storage.view_dtype(word)?.take_axis(indices, 0)?;
        Ok(words.view_dtype(self.storage.dtype())?)
    }

    /// Makes the next write wait for `result`, a matrix that was computed from the slab.
    pub(crate) fn mark_read(&mut self, result: &Array) -> Result<()> {
        let first = || result.try_index((0, 0))?.as_dtype(Dtype::Bool);
        self.fence = Some(if self.is_in_stream_order { result.clone() } else { first()? });
        Ok(())
    }

    /// Overwrites the start of some rows of a portable slab, in place and without waiting.
    pub(crate) fn replace_rows(&mut self, indices: &Array, rows: &Array) -> Result<()> {
        let indices = match self.fence.take().filter(|_| !self.is_in_stream_order) {
            Some(last_read) => ops::select(last_read, indices, indices)?,
            None => indices.clone(),
        };
        let rows = rows.expand_dims(indices.ndim() as i32)?;
        let scatter = scatter_single(&self.storage, indices, rows, 0)?;
        let mut written = mlx_sys::mlx_array::default();
        // SAFETY: `scatter` is alive for the call, and on success `written` is a handle that we own.
        self.storage = unsafe {
            let status = mlx_sys::slab_in_place(&mut written, scatter.as_ptr());
            ensure!(status == 0, "MLX refused to write in place");
            Array::from_ptr(written)
        };
        Ok(())
    }

    pub(crate) fn ensure_holds(&self, ids: impl IntoIterator<Item = u32>) -> Result<()> {
        let (highest, units) = (ids.into_iter().max().unwrap_or(0), self.units);
        ensure!((highest as usize) < units, "a slab of {units} has no unit {highest}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::mlx_alone;
    use crate::{BackendConfig, Float};

    fn slab_of_zeros() -> (Backend, Slab) {
        let config =
            BackendConfig { device: Device::Cpu, tuned: false, threads: 1, float: Float::F32 };
        let backend = Backend::open(config).unwrap();
        let mut slab = backend.slab(4, &[4, 2], Dtype::Uint32).unwrap();
        let zeros = ops::zeros::<u32>(&[4, 2]).unwrap();
        slab.replace_rows(&backend.upload(&[0, 1, 2, 3]).unwrap(), &zeros).unwrap();
        slab.fence().eval().unwrap();
        (backend, slab)
    }

    #[test]
    fn a_write_is_in_place_while_an_earlier_step_holds_the_slab() {
        let _alone = mlx_alone();
        let (backend, mut slab) = slab_of_zeros();
        let held = slab.fence().clone();
        let row = Array::from_slice(&[7_u32, 8], &[1, 2]);
        slab.replace_rows(&backend.upload(&[2]).unwrap(), &row).unwrap();
        slab.fence().eval().unwrap();
        assert_eq!(held.as_slice::<u32>(), [0, 0, 0, 0, 7, 8, 0, 0]);
        assert_eq!(held.as_slice::<u32>().as_ptr(), slab.storage.as_slice::<u32>().as_ptr());
    }

    #[test]
    fn a_write_does_not_overtake_a_read() {
        let _alone = mlx_alone();
        let (backend, mut slab) = slab_of_zeros();
        let index = backend.upload(&[2]).unwrap();
        let before = slab.read_rows(&index).unwrap();
        slab.mark_read(&before).unwrap();
        slab.replace_rows(&index, &Array::from_slice(&[7_u32, 8], &[1, 2])).unwrap();
        assert_eq!(slab.read_rows(&index).unwrap().as_slice::<u32>(), [7, 8]);
        assert_eq!(before.as_slice::<u32>(), [0, 0]);
    }
}
