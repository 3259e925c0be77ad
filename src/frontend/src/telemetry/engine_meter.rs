//! One engine's metrics.
//!
//! After a reload, two versions of a model run for a while under one label. So each adds its changes
//! to the series, and takes its part of the gauges back when it is unloaded.

use std::cell::Cell;

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
use slabserve_engine::{SchedulerStats, Stat, StatLogger};

use super::labels::{ModelLabel, tenant_name, with_model};
use super::pool_map::PublishedMap;
use super::{catalog, observe};

type Reading<T> = fn(&SchedulerStats) -> T;

/// Each gauge's name, its `state` label if it has one, and its value.
const GAUGES: [(&str, Option<&str>, Reading<usize>); 8] = [
    (catalog::SLAB_BLOCKS, Some("active"), |it| it.active_blocks),
    (catalog::SLAB_BLOCKS, Some("cached"), |it| it.cached_blocks),
    (catalog::SLAB_BLOCKS, Some("free"), |it| it.free_blocks),
    (catalog::STATE_SLOTS, Some("active"), |it| it.active_slots),
    (catalog::STATE_SLOTS, Some("cached"), |it| it.cached_slots),
    (catalog::STATE_SLOTS, Some("free"), |it| it.free_slots),
    (catalog::RUNNING, None, |it| it.running),
    (catalog::WAITING, None, |it| it.waiting),
];

const COUNTERS: [(&str, Reading<u64>); 5] = [
    (catalog::PREEMPTIONS, |it| it.preemptions),
    (catalog::ENCODED_TOKENS, |it| it.encoded_tokens),
    (catalog::UNSNAPSHOTTED_TOKENS, |it| it.unsnapshotted_tokens),
    (catalog::SPEC_DRAFTED_TOKENS, |it| it.drafted_tokens),
    (catalog::SPEC_ACCEPTED_TOKENS, |it| it.accepted_tokens),
];

pub struct EngineMeter {
    model: ModelLabel,
    series: EngineSeries,
    last: Cell<SchedulerStats>,
    map: PublishedMap,
}

/// Looked up once, because they are used in every step. Looking them up registers them at zero.
pub struct EngineSeries {
    gauges: [Gauge; GAUGES.len()],
    counters: [Counter; COUNTERS.len()],
    occupancy: Gauge,
    pressure: Gauge,
    steps: Counter,
    step_tokens: Histogram,
}

impl EngineMeter {
    pub fn logger(model: ModelLabel) -> StatLogger {
        let (series, map) = (EngineSeries::new(&model), PublishedMap::new(model.name.clone()));
        let meter = Self { model, series, last: Cell::default(), map };
        Box::new(move |stat| meter.record(stat))
    }

    fn record(&self, stat: Stat) {
        match stat {
            Stat::Scheduler(stats) => self.record_scheduler(stats),
            Stat::PoolMap(map, stats) => self.map.publish(&map, &stats),
            Stat::Step { tokens } => {
                self.series.steps.increment(1);
                observe(&self.series.step_tokens, tokens as f64);
            }
            Stat::QueueTime(tenant, waited) => {
                let labels = self.model.of_latency(&tenant_name(tenant));
                observe(&histogram!(catalog::QUEUE_TIME, labels), waited.as_secs_f64());
            }
        }
    }

    fn record_scheduler(&self, stats: SchedulerStats) {
        let (series, last) = (&self.series, self.last.replace(stats));
        for (gauge, (_, _, read)) in series.gauges.iter().zip(GAUGES) {
            gauge.increment(read(&stats) as f64 - read(&last) as f64);
        }
        for (counter, (_, read)) in series.counters.iter().zip(COUNTERS) {
            counter.increment(read(&stats).saturating_sub(read(&last)));
        }
        if self.map.is_newest() {
            let share = |active, others| active as f64 / usize::max(active + others, 1) as f64;
            let of_blocks = share(stats.active_blocks, stats.cached_blocks + stats.free_blocks);
            let of_slots = share(stats.active_slots, stats.cached_slots + stats.free_slots);
            series.occupancy.set(of_blocks);
            series.pressure.set(of_blocks.max(of_slots));
        }
    }
}

impl Drop for EngineMeter {
    fn drop(&mut self) {
        self.record_scheduler(SchedulerStats::default());
    }
}

impl EngineSeries {
    pub fn new(model: &ModelLabel) -> Self {
        let labels = || with_model(&[], Some(model));
        let gauge = |(name, state, _): (&'static str, Option<&str>, _)| {
            let state = state.map(|state| ("state", state.into()));
            gauge!(name, with_model(state.as_slice(), Some(model)))
        };
        Self {
            gauges: GAUGES.map(gauge),
            counters: COUNTERS.map(|(name, _)| counter!(name, labels())),
            occupancy: gauge!(catalog::SLAB_OCCUPANCY, labels()),
            pressure: gauge!(catalog::POOL_PRESSURE, labels()),
            steps: counter!(catalog::STEPS, labels()),
            step_tokens: histogram!(catalog::STEP_TOKENS, labels()),
        }
    }
}
