//! The one thread that steps every model of a device, and the channel to it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use slabserve_core::SeqId;
use tokio::sync::oneshot;

use crate::engines::Engines;
use crate::loading::Loading;
use crate::request::Failure;
use crate::watchdog::{State, Watchdog};
use crate::{EngineHandle, EngineId, NewRequest, StepLoop};

/// The callers' end of the channel. The thread ends with the last clone.
#[derive(Clone)]
pub struct EngineThread {
    commands: mpsc::Sender<Command>,
    watchdog: Arc<Watchdog>,
    thread: Arc<Mutex<Option<JoinHandle<()>>>>,
}

/// The thread's end of the channel.
pub struct Inbox {
    commands: mpsc::Receiver<Command>,
    /// The commands that arrived during a load and have to wait for its end.
    deferred: RefCell<VecDeque<Command>>,
    pub(crate) watchdog: Arc<Watchdog>,
}

/// It fails only if the device has, in another model's step.
type Job = Box<dyn FnOnce(&mut Engines, &Inbox) -> Result<()> + Send>;

pub enum Command {
    /// One call's requests, and the channel that tells the caller whether they were admitted.
    Submit(EngineId, Vec<NewRequest>, oneshot::Sender<Result<(), Failure>>),
    Cancel(EngineId, SeqId),
    /// Work that needs the device, such as loading a model. No step is in flight when it begins.
    Run(Job),
    Unload(EngineId),
    Stop,
}

impl EngineThread {
    /// A step that takes longer than `stall_timeout` fails the health check.
    pub fn spawn(stall_timeout: Duration) -> Result<Self> {
        Self::spawn_with(stall_timeout, |inbox| Engines::default().run(inbox))
    }

    /// Runs `body` in place of the loop.
    pub fn spawn_with(
        stall_timeout: Duration,
        body: impl FnOnce(&Inbox) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (this, inbox) = Self::unthreaded(stall_timeout);
        let thread = thread::Builder::new().name("engine".into()).spawn(move || {
            let ended = catching_panics(|| body(&inbox));
            inbox.watchdog.set(State::Stopped);
            if let Err(error) = ended {
                tracing::error!("the engine has died: {error:#}");
            }
        })?;
        Ok(Self { thread: Arc::new(Some(thread).into()), ..this })
    }

    /// Both ends of a channel with no thread, for a caller that steps the loop itself.
    pub(crate) fn unthreaded(stall_timeout: Duration) -> (Self, Inbox) {
        let (sender, commands) = mpsc::channel();
        let watchdog = Arc::new(Watchdog::new(stall_timeout));
        let this = Self { commands: sender, watchdog: watchdog.clone(), thread: Arc::default() };
        (this, Inbox { commands, deferred: RefCell::default(), watchdog })
    }

    /// Adds the model that `load` makes. If that fails or panics, the other models go on. They get
    /// their turns whenever `load` calls its argument.
    pub async fn load(
        &self,
        load: impl FnOnce(&dyn Fn()) -> Result<StepLoop> + Send + 'static,
    ) -> Result<EngineHandle> {
        let this = self.clone();
        self.run_with_engines(move |loading| {
            let step_loop = load(&|| loading.give_turn())?;
            let limits = step_loop.limits();
            Ok(EngineHandle::new(this, loading.insert(step_loop), limits))
        })
        .await
    }

    /// Runs `job` on the thread, between two steps.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_with_engines(|_| job()).await
    }

    async fn run_with_engines<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Loading) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let ((finished, outcome), watchdog) = (oneshot::channel(), self.watchdog.clone());
        self.send(Command::Run(Box::new(move |engines, inbox| {
            // Reading weights takes as long as the disk needs.
            watchdog.set(State::Idle);
            let loading = Loading::new(engines, inbox, &Instant::now);
            _ = finished.send(catching_panics(|| job(&loading)));
            watchdog.set(State::BusySince(Instant::now()));
            loading.finish()
        })));
        outcome.await.map_err(|_| Failure::engine_stopped())?
    }

    /// Fails once the thread has died or stopped making progress. Never waits for it.
    pub fn health(&self) -> Result<(), Failure> {
        self.watchdog.health()
    }

    /// Ends the thread after its current step. Fails if the thread is stuck or dead.
    pub async fn stop(&self) -> Result<(), Failure> {
        self.health()?;
        self.send(Command::Stop);
        let thread = self.thread.lock().expect("nothing panics under this lock").take();
        let joined = tokio::task::spawn_blocking(|| thread.map(JoinHandle::join));
        tokio::time::timeout(self.watchdog.timeout, joined)
            .await
            .map_or_else(|_| self.health(), |_| Ok(()))
    }

    /// A thread that has ended drops the command, which its caller then learns.
    pub(crate) fn send(&self, command: Command) {
        _ = self.commands.send(command);
    }
}

impl Inbox {
    /// Returns the commands that have arrived. If `is_idle`, sleeps until there is one.
    /// A job or an unloading is the last of them, since it may handle commands that came after it.
    pub fn receive(&self, is_idle: bool) -> Vec<Command> {
        let mut deferred = self.deferred.borrow_mut();
        let first = (is_idle && deferred.is_empty()).then(|| {
            self.watchdog.set(State::Idle);
            self.commands.recv().unwrap_or(Command::Stop)
        });
        self.watchdog.set(State::BusySince(Instant::now()));
        let mut commands = Vec::new();
        let deferred = std::iter::from_fn(|| deferred.pop_front());
        for command in first.into_iter().chain(deferred).chain(self.commands.try_iter()) {
            commands.push(command);
            if let Some(Command::Run(_) | Command::Unload(_)) = commands.last() {
                break;
            }
        }
        commands
    }

    /// Returns the submissions and cancellations that have arrived, and defers all else.
    pub(crate) fn receive_requests(&self) -> Vec<Command> {
        let is_request = |it: &Command| matches!(it, Command::Submit(..) | Command::Cancel(..));
        let (requests, others): (Vec<_>, Vec<_>) = self.commands.try_iter().partition(is_request);
        self.deferred.borrow_mut().extend(others);
        requests
    }
}

pub(crate) fn catching_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("the engine panicked")))
}
