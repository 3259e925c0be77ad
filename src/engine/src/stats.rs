//! What the engine reports about itself. Naming the metrics is the front end's job.

use std::time::Duration;

use slabserve_core::TenantId;
use slabserve_scheduler::{PoolMap, SchedulerStats};

/// Called on the engine's thread, so it must not block.
pub type StatLogger = Box<dyn Fn(Stat)>;

#[derive(Debug)]
pub enum Stat {
    /// Logged before a client hears that its request has ended, so that the client never sees its
    /// own blocks still counted.
    Scheduler(SchedulerStats),
    /// A sample of the pools' blocks and slots, with the counts of the same moment.
    PoolMap(PoolMap, SchedulerStats),
    Step {
        tokens: usize,
    },
    /// How long a request waited for its first step.
    QueueTime(TenantId, Duration),
}
