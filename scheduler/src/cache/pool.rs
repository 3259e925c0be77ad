//! A pool of reference-counted blocks or slots. Cached entries are evicted by segmented LRU.

use std::collections::BTreeMap;
use std::fmt::Debug;

use super::tree::NodeId;
use crate::{BlockId, Cell, SlotId};

/// The LRU's protected segment is evicted last while it has at most this many entries for each
/// probationary one. Without a limit, entries that were useful once would keep new ones out.
const PROTECTED_PER_PROBATIONARY: usize = 2;

/// An entry is active while a sequence holds it, cached while only the tree lists it, else free.
#[derive(Debug)]
pub struct Pool<Id> {
    capacity: usize,
    /// Entries past the end have never been used, and cost nothing here or in the slab.
    entries: Vec<Entry>,
    /// A stack of the free entries that have been used. They are taken before untouched ones.
    recycled: Vec<Id>,
    /// The two segments of the LRU, which hold the cached entries by time of release.
    probationary: BTreeMap<u64, Id>,
    protected: BTreeMap<u64, Id>,
    releases: u64,
}

#[derive(Debug, Default)]
struct Entry {
    holders: usize,
    /// The tree nodes that list this entry. A block has several if snapshots lie within it.
    listed_in: Vec<NodeId>,
    released_at: u64,
    is_protected: bool,
}

impl<Id: PoolId> Pool<Id> {
    pub fn new(capacity: usize) -> Self {
        let (entries, recycled, probationary, protected) = Default::default();
        Self { capacity, entries, recycled, probationary, protected, releases: 0 }
    }

    pub fn active(&self) -> usize {
        self.capacity - self.available()
    }

    pub fn cached(&self) -> usize {
        self.probationary.len() + self.protected.len()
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
        self.entries[id.index()].holders > 0
    }

    /// Takes an entry to overwrite, evicting if need be. Calls `forget` for each node
    /// that lists it.
    pub fn take(&mut self, forget: impl FnMut(NodeId)) -> Option<Id> {
        let id = self.recycled.pop().or_else(|| self.untouched()).or_else(|| self.evict())?;
        let entry = &mut self.entries[id.index()];
        entry.listed_in.drain(..).for_each(forget);
        (entry.holders, entry.is_protected) = (1, false);
        Some(id)
    }

    fn untouched(&mut self) -> Option<Id> {
        (self.entries.len() < self.capacity).then(|| {
            self.entries.push(Entry::default());
            Id::at(self.entries.len() - 1)
        })
    }

    fn evict(&mut self) -> Option<Id> {
        let too_many_protected =
            self.protected.len() > PROTECTED_PER_PROBATIONARY * self.probationary.len();
        let queue = if too_many_protected { &mut self.protected } else { &mut self.probationary };
        queue.pop_first().map(|(_, id)| id)
    }

    /// Adds a holder to an entry that is active or cached.
    pub fn hold(&mut self, id: Id) {
        let entry = &mut self.entries[id.index()];
        if entry.holders == 0 {
            let queue =
                if entry.is_protected { &mut self.protected } else { &mut self.probationary };
            queue.remove(&entry.released_at).unwrap_or_else(|| panic!("{id:?} is free"));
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
        } else {
            self.releases += 1;
            entry.released_at = self.releases;
            let queue =
                if entry.is_protected { &mut self.protected } else { &mut self.probationary };
            queue.insert(entry.released_at, id);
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
        self.entries[id.index()].is_protected |= segment == Segment::Protected;
        self.release(id);
    }
}

/// The two segments of the segmented LRU. Probationary entries are usually evicted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Segment {
    Probationary,
    /// A second sequence has used the entry, or would have if it had been cached.
    Protected,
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
