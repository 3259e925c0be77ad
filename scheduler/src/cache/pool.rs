//! A pool of reference-counted blocks or slots.

use std::fmt::Debug;

use super::eviction::{Evictor, Segment};
use super::tree::NodeId;
use crate::{BlockId, Cell, SlotId, TenantId};

/// An entry is active while a sequence holds it, cached while only the tree lists it, else free.
#[derive(Debug)]
pub struct Pool<Id> {
    capacity: usize,
    /// Entries past the end have never been used, and cost nothing here or in the slab.
    entries: Vec<Entry>,
    /// A stack of the free entries that have been used. They are taken before untouched ones.
    recycled: Vec<Id>,
    evictor: Evictor<Id>,
}

#[derive(Debug, Default)]
struct Entry {
    holders: usize,
    /// The tree nodes that list this entry. A block has several if snapshots lie within it.
    listed_in: Vec<NodeId>,
    released_at: u64,
    segment: Segment,
    /// The tenant that last took the entry. No other shares it.
    tenant: TenantId,
}

impl<Id: PoolId> Pool<Id> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, entries: Vec::new(), recycled: Vec::new(), evictor: Evictor::default() }
    }

    pub fn set_weight(&mut self, tenant: TenantId, weight: f64) {
        self.evictor.set_weight(tenant, weight);
    }

    pub fn active(&self) -> usize {
        self.capacity - self.available()
    }

    pub fn cached(&self) -> usize {
        self.evictor.cached()
    }

    pub fn free(&self) -> usize {
        self.capacity - self.entries.len() + self.recycled.len()
    }

    /// How many times [`Self::take`] can succeed.
    pub fn available(&self) -> usize {
        self.free() + self.cached()
    }

    pub fn map(&self, most_cells: usize) -> impl Iterator<Item = Cell> {
        let cells = most_cells.min(self.capacity);
        (0..cells).map(move |at| match self.entries.get(at * self.capacity / cells) {
            Some(entry) if entry.holders > 0 => Cell::Active,
            Some(entry) if !entry.listed_in.is_empty() => Cell::Cached,
            _ => Cell::Free,
        })
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn is_held(&self, id: Id) -> bool {
        self.holders(id) > 0
    }

    pub fn holders(&self, id: Id) -> usize {
        self.entries[id.index()].holders
    }

    /// Takes an entry to overwrite, evicting if need be. Calls `forget` for each node
    /// that lists it.
    pub fn take(&mut self, tenant: TenantId, forget: impl FnMut(NodeId)) -> Option<Id> {
        let id =
            self.recycled.pop().or_else(|| self.untouched()).or_else(|| self.evictor.evict())?;
        let entry = &mut self.entries[id.index()];
        entry.listed_in.drain(..).for_each(forget);
        (entry.holders, entry.segment, entry.tenant) = (1, Segment::Probationary, tenant);
        self.evictor.note_taken(tenant);
        Some(id)
    }

    fn untouched(&mut self) -> Option<Id> {
        (self.entries.len() < self.capacity).then(|| {
            self.entries.push(Entry::default());
            Id::at(self.entries.len() - 1)
        })
    }

    /// Adds a holder to an entry that is active or cached.
    pub fn hold(&mut self, id: Id) {
        let entry = &mut self.entries[id.index()];
        if entry.holders == 0 {
            self.evictor.remove(entry.tenant, entry.segment, entry.released_at);
        }
        entry.holders += 1;
    }

    pub fn release(&mut self, id: Id) {
        let entry = &mut self.entries[id.index()];
        assert!(entry.holders > 0, "{id:?} was released twice");
        entry.holders -= 1;
        if entry.holders > 0 {
            return;
        }
        if entry.listed_in.is_empty() {
            self.recycled.push(id);
            self.evictor.note_freed(entry.tenant);
        } else {
            entry.released_at = self.evictor.insert(entry.tenant, entry.segment, id);
        }
    }

    /// Keeps a held entry cached after its release.
    pub fn list(&mut self, id: Id, node: NodeId) {
        assert!(self.is_held(id), "{id:?} is not held");
        self.entries[id.index()].listed_in.push(node);
    }

    /// Removes `node`'s listing. The entry is freed if that was its last and it has no holder.
    pub fn unlist(&mut self, id: Id, node: NodeId) {
        self.hold(id);
        self.entries[id.index()].listed_in.retain(|&other| other != node);
        self.release(id);
    }

    /// Records a use of an active or cached entry. A protected entry stays protected until reused.
    pub fn touch(&mut self, id: Id, segment: Segment) {
        self.hold(id);
        let entry = &mut self.entries[id.index()];
        entry.segment = entry.segment.max(segment);
        self.release(id);
    }
}

pub trait PoolId: Copy + Debug {
    fn at(index: usize) -> Self;
    fn index(self) -> usize;
}

impl PoolId for BlockId {
    fn at(index: usize) -> Self {
        Self(index as u32)
    }

    fn index(self) -> usize {
        self.0 as usize
    }
}

impl PoolId for SlotId {
    fn at(index: usize) -> Self {
        Self(index as u32)
    }

    fn index(self) -> usize {
        self.0 as usize
    }
}
