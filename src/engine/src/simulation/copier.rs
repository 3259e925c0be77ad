//! The fake executor's transfers. Each arrives only after it has been polled a few times.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use slabserve_core::{BLOCK_TOKENS, CacheCopier, CacheUnit, HostBuffer, TransferId};

use super::executor::Probe;

const MAX_IN_FLIGHT: usize = 3;

#[derive(Default)]
pub struct Transfers {
    stores: BTreeMap<TransferId, Vec<HostBuffer>>,
    loads: BTreeMap<TransferId, Vec<(CacheUnit, Arc<HostBuffer>)>>,
    polls_left: BTreeMap<TransferId, u64>,
    begun: u64,
}

pub struct FakeCopier<'a> {
    pub transfers: &'a mut Transfers,
    pub keys: &'a mut [Vec<u64>],
    pub slots: &'a mut [Vec<u64>],
    pub probe: &'a Probe,
}

impl FakeCopier<'_> {
    fn words(&mut self, unit: CacheUnit) -> &mut [u64] {
        match unit {
            CacheUnit::Block { pool, block } => {
                &mut self.keys[pool][block.0 as usize * BLOCK_TOKENS..][..BLOCK_TOKENS]
            }
            CacheUnit::Slot(slot) => &mut self.slots[slot.0 as usize][..1],
        }
    }

    fn begin(&mut self) -> Result<TransferId> {
        self.probe.call()?;
        assert!(self.has_room(0));
        self.transfers.begun += 1;
        let id = TransferId(self.transfers.begun);
        self.transfers.polls_left.insert(id, id.0 % 3);
        Ok(id)
    }

    fn has_arrived(&mut self, id: TransferId) -> Result<bool> {
        self.probe.call()?;
        let left = self.transfers.polls_left.remove(&id).expect("it is in flight").checked_sub(1);
        self.transfers.polls_left.extend(left.map(|left| (id, left)));
        Ok(left.is_none())
    }
}

impl CacheCopier for FakeCopier<'_> {
    fn unit_bytes(&self, unit: CacheUnit) -> usize {
        size_of::<u64>() * if matches!(unit, CacheUnit::Slot(_)) { 1 } else { BLOCK_TOKENS }
    }

    fn has_room(&self, _: usize) -> bool {
        self.transfers.polls_left.len() < MAX_IN_FLIGHT
    }

    fn start_store(&mut self, units: Vec<(CacheUnit, HostBuffer)>) -> Result<TransferId> {
        let id = self.begin()?;
        let fill = |(unit, mut buffer): (_, HostBuffer)| {
            let bytes = self.words(unit).iter().flat_map(|word| word.to_le_bytes());
            buffer.copy_from_slice(&Vec::from_iter(bytes));
            buffer
        };
        let buffers = units.into_iter().map(fill).collect();
        self.transfers.stores.insert(id, buffers);
        Ok(id)
    }

    fn poll_store(&mut self, id: TransferId) -> Result<Option<Vec<HostBuffer>>> {
        self.probe.note("a store was in flight during a step", self.probe.open_steps.get() > 0);
        Ok(self.has_arrived(id)?.then(|| self.transfers.stores.remove(&id).unwrap()))
    }

    fn start_load(&mut self, units: Vec<(CacheUnit, Arc<HostBuffer>)>) -> Result<TransferId> {
        let id = self.begin()?;
        self.transfers.loads.insert(id, units);
        Ok(id)
    }

    fn poll_load(&mut self, id: TransferId, is_wanted: bool) -> Result<bool> {
        if !self.has_arrived(id)? {
            return Ok(false);
        }
        self.probe.note("a load arrived that nobody wanted", !is_wanted);
        let units = self.transfers.loads.remove(&id).unwrap();
        for (unit, buffer) in units.into_iter().filter(|_| is_wanted) {
            let words =
                Vec::from_iter(buffer.as_chunks().0.iter().copied().map(u64::from_le_bytes));
            if let CacheUnit::Slot(slot) = unit {
                self.slots[slot.0 as usize] = vec![0];
            }
            self.words(unit).copy_from_slice(&words);
        }
        Ok(true)
    }
}
