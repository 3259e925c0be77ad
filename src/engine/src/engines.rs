//! The models of one device, which take turns at a step.
//!
//! A model's share of the time is the weight of the tenants that it is serving. Each step is a debt
//! to all the models that could have run instead, and the one that is owed most goes next.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use slabserve_scheduler::{DeviceClaim, ServiceClass, TenantCounts};

use crate::loading::Loading;
use crate::watchdog::State;
use crate::{Command, EngineId, Inbox, StepLoop, TierStore};

/// Beside foreground work, the models that have only background work get this share of the time.
const BACKGROUND_SHARE: f64 = 1.0 / 64.0;

#[derive(Default)]
pub struct Engines {
    engines: BTreeMap<EngineId, Entry>,
    next_id: u64,
    /// The engine that stepped last. No other has a step in flight.
    current: Option<EngineId>,
    turns: u64,
    /// What the models share of the prefix cache, which outlasts them.
    store: Option<Arc<TierStore>>,
}

struct Entry {
    step_loop: StepLoop,
    /// Set by any command, and cleared by a step that leaves nothing to do.
    is_awake: bool,
    /// The seconds of the device's time that it is owed. Negative if it has had more than its share.
    credit: f64,
    last_turn: u64,
}

/// The engines that want the device now, each with its share of the time. The shares add up to 1.
type Shares = Vec<(EngineId, f64)>;

impl Engines {
    /// Returns when told to stop. An error leaves the device in an unknown state, so it is fatal.
    pub(crate) fn run(mut self, inbox: &Inbox) -> Result<()> {
        while self.handle(inbox.receive(self.is_idle()), inbox)?.is_continue() {
            self.step(&Instant::now)?;
        }
        self.engines.values_mut().try_for_each(|entry| entry.step_loop.close(&|| ()))?;
        self.store.iter().for_each(|store| store.flush());
        Ok(())
    }

    /// Steps one engine.
    pub(crate) fn step(&mut self, clock: &dyn Fn() -> Instant) -> Result<()> {
        let (first, second) = {
            let mut awake = self.awake();
            (awake.next(), awake.next())
        };
        match (first, second) {
            (None, _) => Ok(()),
            (Some(only), None) => self.step_engine(only, clock()),
            (Some(first), Some(_)) => self.take_turn(first, clock),
        }
    }

    /// `fallback` is stepped if no engine has a sequence to run, which makes it wait for its workers.
    fn take_turn(&mut self, fallback: EngineId, clock: &dyn Fn() -> Instant) -> Result<()> {
        let shares = shares(&self.claims(clock())?);
        let credit = |id: &EngineId| self.engines[id].credit;
        let claimants = shares.iter().map(|&(id, _)| id);
        let next = claimants.max_by(|a, b| credit(a).total_cmp(&credit(b))).unwrap_or(fallback);
        if let Some(current) = self.current.filter(|&current| current != next) {
            let began = clock();
            self.flush()?;
            self.charge(current, clock() - began, &shares);
        }
        let began = clock();
        self.step_engine(next, began)?;
        self.charge(next, clock() - began, &shares);
        Ok(())
    }

    fn claims(&mut self, now: Instant) -> Result<Vec<(EngineId, DeviceClaim)>> {
        let mut claims = Vec::new();
        for id in self.admission_order() {
            let entry = self.up_to_date(id);
            claims.extend(entry.step_loop.claim_device(now)?.map(|claim| (id, claim)));
            if entry.step_loop.is_idle() {
                entry.step(now)?;
            }
        }
        Ok(claims)
    }

    /// The engine that has waited longest admits first, so a tenant that is at its `max_running`
    /// runs on each of its models in turn.
    fn admission_order(&self) -> Vec<EngineId> {
        let mut awake = Vec::from_iter(self.awake());
        awake.sort_by_key(|id| self.engines[id].last_turn);
        awake
    }

    fn charge(&mut self, id: EngineId, time: Duration, shares: &Shares) {
        for &(claimant, share) in shares {
            let owed = time.as_secs_f64() * share;
            self.entry(claimant).credit += owed;
            self.entry(id).credit -= owed;
        }
    }

    fn step_engine(&mut self, id: EngineId, now: Instant) -> Result<()> {
        (self.current, self.turns) = (Some(id), self.turns + 1);
        self.entry(id).last_turn = self.turns;
        self.up_to_date(id).step(now)
    }

    /// Waits for the step in flight, if there is one.
    pub(crate) fn flush(&mut self) -> Result<()> {
        self.current.take().map_or(Ok(()), |id| self.entry(id).step_loop.flush())
    }

    pub(crate) fn handle(
        &mut self,
        commands: Vec<Command>,
        inbox: &Inbox,
    ) -> Result<ControlFlow<()>> {
        for command in commands {
            match command {
                Command::Submit(id, call, admitted) => {
                    // A submission admits too, so a stream of them could otherwise keep every place.
                    for earlier in self.admission_order().into_iter().take_while(|&it| it != id) {
                        self.up_to_date(earlier).step_loop.requests.scheduler.claim_device();
                    }
                    _ = admitted.send(self.up_to_date(id).wake().submit(call));
                }
                Command::Cancel(id, seq) => _ = self.entry(id).wake().requests.cancel(seq),
                Command::Run(job) => {
                    self.flush()?;
                    job(self, inbox)?;
                }
                Command::Unload(id) => self.unload(id, inbox)?,
                Command::Stop => return Ok(ControlFlow::Break(())),
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// The other models are stepped while its cache is stored.
    fn unload(&mut self, id: EngineId, inbox: &Inbox) -> Result<()> {
        self.flush()?;
        let mut entry = self.engines.remove(&id).expect("an engine is unloaded once");
        let loading = Loading::new(self, inbox, &Instant::now);
        entry.step_loop.close(&|| loading.give_turn())?;
        inbox.watchdog.set(State::BusySince(Instant::now()));
        loading.finish()
    }

    pub(crate) fn insert(&mut self, step_loop: StepLoop) -> EngineId {
        let id = EngineId(self.next_id);
        self.next_id += 1;
        if let Some(tiers) = &step_loop.tiers {
            self.store = Some(tiers.store().clone());
        }
        self.engines.insert(id, Entry { step_loop, is_awake: false, credit: 0.0, last_turn: 0 });
        id
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.awake().next().is_none()
    }

    #[cfg(test)]
    pub(crate) fn get(&self, id: EngineId) -> Option<&StepLoop> {
        self.engines.get(&id).map(|entry| &entry.step_loop)
    }

    /// Returns an engine whose scheduler has just been told what the tenants have on the others.
    fn up_to_date(&mut self, id: EngineId) -> &mut Entry {
        let mut counts = TenantCounts::new();
        for other in self.awake().filter(|&other| other != id) {
            self.engines[&other].step_loop.requests.scheduler.add_counts_to(&mut counts);
        }
        let entry = self.entry(id);
        entry.step_loop.requests.scheduler.set_counts_elsewhere(counts);
        entry
    }

    fn awake(&self) -> impl Iterator<Item = EngineId> {
        self.engines.iter().filter(|(_, entry)| entry.is_awake).map(|(&id, _)| id)
    }

    fn entry(&mut self, id: EngineId) -> &mut Entry {
        self.engines.get_mut(&id).expect("unloading is an engine's last command")
    }
}

impl Entry {
    fn wake(&mut self) -> &mut StepLoop {
        self.is_awake = true;
        &mut self.step_loop
    }

    fn step(&mut self, now: Instant) -> Result<()> {
        self.step_loop.step(now)?;
        self.is_awake = !self.step_loop.is_idle();
        Ok(())
    }
}

fn shares(claims: &[(EngineId, DeviceClaim)]) -> Shares {
    let weight_of = |class| -> f64 {
        claims.iter().filter(|(_, it)| it.class == class).map(|(_, it)| it.weight).sum()
    };
    let has_both = claims.iter().any(|(_, it)| it.class != claims[0].1.class);
    let share = |DeviceClaim { class, weight }| {
        let of_class = match class {
            _ if !has_both => 1.0,
            ServiceClass::Foreground => 1.0 - BACKGROUND_SHARE,
            ServiceClass::Background => BACKGROUND_SHARE,
        };
        of_class * weight / weight_of(class)
    };
    claims.iter().map(|&(id, claim)| (id, share(claim))).collect()
}
