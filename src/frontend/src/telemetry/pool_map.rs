//! The latest map of each engine's pools, which the engine publishes for the web page.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use schemars::JsonSchema;
use serde::Serialize;
use slabserve_engine::{Cell, SchedulerStats};

/// Oldest first. A model that is being replaced has two.
static MAPS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

struct Entry {
    id: u64,
    model: Arc<str>,
    map: PoolMap,
}

/// One engine's place among the maps.
pub struct PublishedMap {
    id: u64,
    model: Arc<str>,
}

#[derive(Clone, Default, Serialize, JsonSchema)]
pub struct PoolMap {
    blocks: Cells,
    slots: Cells,
}

#[derive(Clone, Default, Serialize, JsonSchema)]
struct Cells {
    total: usize,
    /// A letter for each entry of the pool, or for an even sample of 2,048: a is active, c cached
    /// and f free
    cells: String,
}

/// The map of the model's newest version, if one is loaded.
pub fn pool_map(model: &str) -> Option<PoolMap> {
    maps().iter().rfind(|entry| *entry.model == *model).map(|entry| entry.map.clone())
}

fn maps() -> MutexGuard<'static, Vec<Entry>> {
    MAPS.lock().expect("nothing panics under this lock")
}

impl PublishedMap {
    pub fn new(model: Arc<str>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        maps().push(Entry { id, model: model.clone(), map: PoolMap::default() });
        Self { id, model }
    }

    pub fn publish(&self, map: &slabserve_engine::PoolMap, stats: &SchedulerStats) {
        let blocks = stats.active_blocks + stats.cached_blocks + stats.free_blocks;
        let slots = stats.active_slots + stats.cached_slots + stats.free_slots;
        let map = PoolMap {
            blocks: Cells::new(&map.blocks, blocks),
            slots: Cells::new(&map.slots, slots),
        };
        if let Some(entry) = maps().iter_mut().find(|entry| entry.id == self.id) {
            entry.map = map;
        }
    }

    /// Whether no later version of the model is loaded.
    pub fn is_newest(&self) -> bool {
        maps().iter().rfind(|entry| entry.model == self.model).is_some_and(|it| it.id == self.id)
    }
}

impl Drop for PublishedMap {
    fn drop(&mut self) {
        maps().retain(|entry| entry.id != self.id);
    }
}

impl Cells {
    fn new(cells: &[Cell], total: usize) -> Self {
        let letter = |cell: &Cell| match cell {
            Cell::Active => 'a',
            Cell::Cached => 'c',
            Cell::Free => 'f',
        };
        Self { total, cells: cells.iter().map(letter).collect() }
    }
}
