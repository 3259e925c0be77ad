//! Which blocks of the KV slabs are free.

use crate::BlockId;

/// Hands out the blocks freed last, and the lowest untouched one only when there are none. So the
/// slabs are touched no further than their peak use, and the pages beyond stay uncommitted.
#[derive(Debug)]
pub struct BlockPool {
    capacity: usize,
    /// Whether each block has an owner. Blocks past the end have never had one.
    owned: Vec<bool>,
    /// A stack of the free blocks that have had an owner.
    recycled: Vec<BlockId>,
}

impl BlockPool {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, owned: Vec::new(), recycled: Vec::new() }
    }

    pub fn active(&self) -> usize {
        self.owned.len() - self.recycled.len()
    }

    pub fn free(&self) -> usize {
        self.capacity - self.active()
    }

    /// Appends `count` free blocks to a block table.
    pub fn allocate(&mut self, count: usize, table: &mut Vec<BlockId>) {
        assert!(count <= self.free(), "{count} blocks wanted, {} free", self.free());
        for _ in 0..count {
            let block = self.recycled.pop().unwrap_or_else(|| {
                self.owned.push(false);
                BlockId(self.owned.len() as u32 - 1)
            });
            self.owned[block.0 as usize] = true;
            table.push(block);
        }
    }

    /// Empties a block table into the pool.
    pub fn release(&mut self, table: &mut Vec<BlockId>) {
        // In reverse, so that neighbours in the slab are handed out again in ascending order.
        for block in table.drain(..).rev() {
            let was_owned = std::mem::replace(&mut self.owned[block.0 as usize], false);
            assert!(was_owned, "{block:?} was freed twice");
            self.recycled.push(block);
        }
    }
}
