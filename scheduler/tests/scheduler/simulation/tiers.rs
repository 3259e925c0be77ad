//! Fake tiers, whose loads and stores stay in flight for a while, and which lose entries at random.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use rand::RngExt;
use slabserve_scheduler::{CacheUnit, Load, TenantId, TierConfig, TierIndex, TierKey};

use super::History;
use crate::device::Contents;
use crate::workload::pick;

pub const CASES: [&str; 9] = [
    "loaded",
    "loaded a block beside shared ones",
    "loaded a snapshot",
    "load was in flight during a step",
    "load failed",
    "load was cancelled or preempted half-way",
    "store arrived after its unit was reused",
    "store in flight was forgotten",
    "entries were forgotten",
];

#[derive(Debug, Default)]
pub struct FakeTiers {
    entries: RefCell<BTreeMap<TierKey, Contents>>,
    stores: RefCell<Vec<(TierKey, CacheUnit, Contents)>>,
    /// Each load, and how many of its units are written.
    loads: RefCell<Vec<(Load, usize)>>,
    seen: RefCell<Vec<&'static str>>,
}

impl FakeTiers {
    pub fn is_loading(&self) -> bool {
        !self.loads.borrow().is_empty()
    }
}

impl TierIndex for FakeTiers {
    fn seed(&self, tenant: TenantId) -> TierKey {
        TierKey { digest: [tenant.0 as u8; 32], ..TierKey::default() }
    }

    fn set_weight(&self, _: TenantId, _: f64) {}

    fn has_any(&self, first: &TierKey, last: &TierKey) -> bool {
        self.entries.borrow().range(first..=last).next().is_some()
    }

    fn is_worth_loading(&self, keys: &[TierKey], tokens: usize) -> bool {
        !(keys.len() + tokens).is_multiple_of(11)
    }

    fn forget(&self, first: &TierKey, last: &TierKey) {
        let (mut entries, mut stores) = (self.entries.borrow_mut(), self.stores.borrow_mut());
        let removed = entries.extract_if(*first..=*last, |_, _| true).count();
        let dropped = stores.extract_if(.., |it| (first..=last).contains(&&it.0)).count();
        let mut seen = self.seen.borrow_mut();
        seen.extend((removed > 0).then_some("entries were forgotten"));
        seen.extend((dropped > 0).then_some("store in flight was forgotten"));
    }
}

impl History {
    pub(super) fn with_tiers(mut self) -> Self {
        let config = TierConfig {
            store_ahead: pick(&mut self.rng, &[1.0, 1.0, 0.3]),
            min_load_tokens: pick(&mut self.rng, &[1, 16]),
        };
        let tiers = Rc::<FakeTiers>::default();
        self.scheduler.set_tiers(tiers.clone(), config);
        Self { tiers: Some(tiers), ..self }
    }

    pub(super) fn advance_transfers(&mut self) {
        let Some(tiers) = self.tiers.clone() else { return };
        self.advance_stores(&tiers);
        self.collect_loads();
        tiers.loads.borrow_mut().retain_mut(|(load, written)| {
            let goes_on = self.advance_load(&tiers, load, written);
            self.check_accounts();
            goes_on
        });
        if tiers.is_loading() && self.rng.random_bool(0.2) {
            self.cancel();
        }
        tiers.entries.borrow_mut().retain(|_, _| !self.rng.random_bool(0.005));
        self.seen.extend(tiers.seen.take());
    }

    pub(super) fn collect_loads(&mut self) {
        let new = self.scheduler.take_loads().into_iter().map(|load| (load, 0));
        if let Some(tiers) = &self.tiers {
            tiers.loads.borrow_mut().extend(new);
        }
    }

    fn advance_stores(&mut self, tiers: &FakeTiers) {
        for (key, unit, contents) in tiers.stores.take() {
            if self.rng.random_bool(0.6) {
                tiers.stores.borrow_mut().push((key, unit, contents));
                continue;
            }
            let is_reused = self.device.copy_out(unit) != contents;
            self.note("store arrived after its unit was reused", is_reused);
            tiers.entries.borrow_mut().entry(key).or_insert(contents);
        }
        while self.rng.random_bool(0.9)
            && let Some(units) = self.scheduler.next_store()
        {
            let read = |(key, unit)| (key, unit, self.device.copy_out(unit));
            tiers.stores.borrow_mut().extend(units.into_iter().map(read));
        }
    }

    fn advance_load(&mut self, tiers: &FakeTiers, load: &Load, written: &mut usize) -> bool {
        if !self.scheduler.is_loading(load.id) {
            self.note("load was cancelled or preempted half-way", *written > 0);
            assert!(!self.scheduler.finish_load(load.id, true));
            return false;
        }
        self.note("load was in flight during a step", !self.in_flight.is_empty());
        while let Some((key, unit)) = load.units.get(*written) {
            if self.rng.random_bool(0.5) {
                return true;
            }
            let entry = tiers.entries.borrow().get(key).cloned();
            let Some(contents) = entry.filter(|_| self.rng.random_bool(0.97)) else {
                self.seen.insert("load failed");
                return self.scheduler.finish_load(load.id, false);
            };
            self.device.copy_in(*unit, contents);
            *written += 1;
        }
        let is_loaded = self.scheduler.finish_load(load.id, true);
        let has_slot = load.units.iter().any(|it| matches!(it.1, CacheUnit::Slot(_)));
        let is_below_root = |key: &TierKey| key.parent == key.namespace;
        let is_paged = self.config.pools.iter().map(|pool| pool.window).eq([None]);
        let shares = is_paged && !has_slot && !load.units.iter().any(|it| is_below_root(&it.0));
        self.note("loaded", is_loaded);
        self.note("loaded a snapshot", is_loaded && has_slot);
        self.note("loaded a block beside shared ones", is_loaded && shares);
        false
    }
}
