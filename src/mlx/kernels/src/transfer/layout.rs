//! Where a unit's bytes lie. Every operation keeps its slab as equal units, one after another.

use anyhow::{Result, ensure};
use slabserve_core::CacheUnit;

use crate::Slab;
use crate::cpu::CACHE_LINE;

/// One layer's part of a unit.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// Its address on the slab's device.
    pub in_slab: usize,
    /// Which of the transfer's buffers it belongs to, and where it starts there.
    pub buffer: usize,
    pub offset: usize,
    pub bytes: usize,
}

/// Lists the pieces of units that come with the sizes of their buffers.
pub fn pieces(
    slabs: &[Slab],
    is_on_card: bool,
    units: impl Iterator<Item = (CacheUnit, usize)>,
) -> Result<Vec<Piece>> {
    let place = |slab: &Slab| Ok((slab.first_unit(is_on_card)?, slab.unit_bytes()));
    let places = slabs.iter().map(place).collect::<Result<Vec<_>>>()?;
    let mut pieces = Vec::new();
    for (buffer, (unit, buffer_bytes)) in units.enumerate() {
        let ((pool, index), mut offset) = (pool_and_index(unit), 0);
        for (slab, &(start, bytes)) in slabs.iter().zip(&places).filter(|it| it.0.pool == pool) {
            slab.ensure_holds([index])?;
            pieces.push(Piece { in_slab: start + index as usize * bytes, buffer, offset, bytes });
            offset += bytes;
        }
        ensure!(offset == buffer_bytes, "{unit:?} has {offset} bytes, not {buffer_bytes}");
    }
    Ok(pieces)
}

pub fn unit_bytes(slabs: &[Slab], unit: CacheUnit) -> usize {
    let (pool, _) = pool_and_index(unit);
    slabs.iter().filter(|slab| slab.pool == pool).map(Slab::unit_bytes).sum()
}

fn pool_and_index(unit: CacheUnit) -> (Option<usize>, u32) {
    match unit {
        CacheUnit::Block { pool, block } => (Some(pool), block.0),
        CacheUnit::Slot(slot) => (None, slot.0),
    }
}

impl Slab {
    /// A CPU kernel adds a unit to its slab in order to start at the first cache line.
    fn has_spare_unit(&self) -> bool {
        self.storage.dim(0) as usize == self.units + 1
    }

    fn unit_bytes(&self) -> usize {
        self.storage.nbytes() / (self.units + usize::from(self.has_spare_unit()))
    }

    /// The address of the first unit. The storage must have been evaluated.
    fn first_unit(&self, is_on_card: bool) -> Result<usize> {
        let (array, mut is_dense) = (self.storage.as_ptr(), false);
        // SAFETY: the array is alive and has its memory. Asking MLX for the data of one that is on
        // a card would move it to the host.
        let start = unsafe {
            mlx_sys::_mlx_array_is_row_contiguous(&mut is_dense, array);
            if is_on_card {
                mlx_sys::slab_cuda_address(array) as usize
            } else {
                mlx_sys::mlx_array_data_uint8(array) as usize
            }
        };
        ensure!(is_dense && start != 0, "a slab is not in one piece");
        Ok(if self.has_spare_unit() { start.next_multiple_of(CACHE_LINE) } else { start })
    }
}
