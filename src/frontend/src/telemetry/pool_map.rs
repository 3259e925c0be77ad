//! The latest map of the cache pools, which the engine publishes for the web page.

use std::sync::Mutex;

use schemars::JsonSchema;
use serde::Serialize;
use slabserve_engine::{Cell, SchedulerStats};

static LATEST: Mutex<PoolMap> = Mutex::new(PoolMap { blocks: Cells::NONE, slots: Cells::NONE });

#[derive(Clone, Serialize, JsonSchema)]
pub struct PoolMap {
    blocks: Cells,
    slots: Cells,
}

#[derive(Clone, Serialize, JsonSchema)]
struct Cells {
    total: usize,
    /// A letter for each entry of the pool, or for an even sample of 2,048: a is active, c cached
    /// and f free
    cells: String,
}

pub(super) fn record(map: &slabserve_engine::PoolMap, stats: &SchedulerStats) {
    *LATEST.lock().expect("nothing panics under this lock") = PoolMap {
        blocks: Cells::new(
            &map.blocks,
            stats.active_blocks + stats.cached_blocks + stats.free_blocks,
        ),
        slots: Cells::new(&map.slots, stats.active_slots + stats.cached_slots + stats.free_slots),
    };
}

pub fn pool_map() -> PoolMap {
    LATEST.lock().expect("nothing panics under this lock").clone()
}

impl Cells {
    const NONE: Self = Self { total: 0, cells: String::new() };

    fn new(cells: &[Cell], total: usize) -> Self {
        let letter = |cell: &Cell| match cell {
            Cell::Active => 'a',
            Cell::Cached => 'c',
            Cell::Free => 'f',
        };
        Self { total, cells: cells.iter().map(letter).collect() }
    }
}
