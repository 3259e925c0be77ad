//! Models on fake executors, which share one loop and one clock.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::FutureExt;
use slabserve_core::ModelInfo;

use super::executor::{FakeExecutor, Probe};
use super::tiers::FakeTiers;
use super::workers::FakePool;
use super::workload::{Rng, STEP_TIME};
use crate::engines::Engines;
use crate::loading::Loading;
use crate::request::{Engine, Failure, Request, TokenStream};
use crate::workers::SamplingWorkers;
use crate::{
    Command, DeviceMemory, EngineBuilder, EngineConfig, EngineHandle, EngineId, EngineThread,
    Inbox, SchedulerStats, Stat, StepLoop,
};

pub struct FakeDevice {
    /// `None` once the device has failed.
    pub engines: Option<Engines>,
    /// Every model that was ever loaded.
    pub models: Vec<FakeModel>,
    pub tiers: Option<FakeTiers>,
    thread: EngineThread,
    inbox: Inbox,
    now: Instant,
}

pub struct FakeModel {
    pub info: ModelInfo,
    pub id: EngineId,
    /// `None` once the model has been replaced. Its open requests go on.
    pub handle: Option<EngineHandle>,
    pub probe: Rc<Probe>,
    /// What the loop last logged, and what it logged first.
    pub stats: Rc<Cell<SchedulerStats>>,
    pub stats_at_start: SchedulerStats,
    /// The sizes of step that the warm-up ran, if steps are padded.
    pub warm_sizes: Option<BTreeSet<usize>>,
    /// How long each forward pass takes.
    pub pass_time: Duration,
}

impl FakeDevice {
    pub fn new() -> Self {
        let (thread, inbox) = EngineThread::unthreaded(Duration::MAX);
        let (engines, models) = (Some(Engines::default()), Vec::new());
        Self { engines, models, tiers: None, thread, inbox, now: Instant::now() }
    }

    pub fn load(
        &mut self,
        config: EngineConfig,
        (info, draft): (ModelInfo, Option<ModelInfo>),
        pass_time: Duration,
        rng: Rng,
    ) -> &FakeModel {
        let (probe, stats) = (Rc::<Probe>::default(), Rc::<Cell<SchedulerStats>>::default());
        let logged = stats.clone();
        let log = move |stat| {
            if let Stat::Scheduler(stats) = stat {
                logged.set(stats);
            }
        };
        let (is_padded, memory) = (config.pad_batches, 1 << 40);
        let memory = DeviceMemory { total: memory, available: memory };
        let builder = EngineBuilder::new(config, info.clone(), draft.as_ref(), memory).unwrap();
        let executor = FakeExecutor::boxed(info.clone(), probe.clone());
        let draft = draft.map(|draft| FakeExecutor::boxed(draft, Rc::default()));
        let (mut step_loop, _) = builder.start(executor, draft, Box::new(log)).unwrap();
        step_loop.requests.workers = SamplingWorkers::new(FakePool::boxed(rng));
        self.tiers.iter().for_each(|tiers| tiers.attach(&mut step_loop, &info));
        probe.seen.take();
        probe.forward_passes.take();

        // A step that samples nothing has no logits.
        let warm_sizes = is_padded.then(|| &*probe.sizes.borrow() | &[0].into());
        let (limits, stats_at_start) = (step_loop.limits(), stats.get());
        let id = self.engines.as_mut().unwrap().insert(step_loop);
        let handle = Some(EngineHandle::new(self.thread.clone(), id, limits));
        let model =
            FakeModel { info, id, handle, probe, stats, stats_at_start, warm_sizes, pass_time };
        self.models.push(model);
        self.models.last().unwrap()
    }

    pub fn submit(&mut self, model: usize, request: Request) -> Result<TokenStream, Failure> {
        let mut admission = self.models[model].handle.as_ref().unwrap().submit(request);
        assert!((&mut admission).now_or_never().is_none());
        if deliver(&self.inbox, self.engines.as_mut().unwrap(), self.now).is_err() {
            self.engines = None;
        }
        admission.now_or_never().expect("a request is admitted or refused at once")
    }

    pub fn step(&mut self) {
        let Some(engines) = &mut self.engines else { return };
        self.now += STEP_TIME;
        let clock = || self.now + self.models.iter().map(FakeModel::busy_time).sum::<Duration>();
        if let Err(error) =
            deliver(&self.inbox, engines, self.now).and_then(|()| engines.step(&clock))
        {
            let was_to_fail = |it: &FakeModel| it.probe.calls_until_failure.get() == Some(0);
            assert!(self.models.iter().any(was_to_fail), "{error}");
            self.engines = None;
        }
    }

    /// Loads a model of `parts` matrices, each of which takes `time`. `between` is called after each.
    pub fn load_slowly(&mut self, parts: usize, time: Duration, between: impl Fn(&EngineThread)) {
        let loaded = Cell::new(Duration::ZERO);
        let busy = || self.models.iter().map(FakeModel::busy_time).sum::<Duration>();
        let clock = || self.now + loaded.get() + busy();
        let loading = Loading::new(self.engines.as_mut().unwrap(), &self.inbox, &clock);
        for _ in 0..parts {
            loaded.update(|so_far| so_far + time);
            between(&self.thread);
            loading.give_turn();
            assert!(self.models.iter().all(|model| model.probe.open_steps.get() == 0));
        }
        loading.finish().unwrap();
    }

    /// The loops of the models that are still loaded.
    pub fn step_loops(&self) -> impl Iterator<Item = &StepLoop> {
        self.models.iter().filter_map(|model| self.engines.as_ref()?.get(model.id))
    }
}

impl FakeModel {
    pub fn busy_time(&self) -> Duration {
        self.pass_time * self.probe.forward_passes.get() as u32
    }
}

/// Hands the loop its commands, with arrival times on the simulation's clock.
fn deliver(inbox: &Inbox, engines: &mut Engines, now: Instant) -> Result<()> {
    loop {
        let mut commands = inbox.receive(false);
        if commands.is_empty() {
            return Ok(());
        }
        for command in &mut commands {
            if let Command::Submit(_, call, _) = command {
                call.iter_mut().for_each(|request| request.at = now);
            }
        }
        assert!(engines.handle(commands, inbox)?.is_continue());
    }
}
