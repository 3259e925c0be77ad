//! The one thread that steps every model of a device, and the channel to it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use slabserve_core::SeqId;
use tokio::sync::oneshot;

use crate::engines::Engines;
use crate::request::Failure;
use crate::watchdog::{State, Watchdog, stopped};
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
    watchdog: Arc<Watchdog>,
}

pub enum Command {
    /// One call's requests, and the channel that tells the caller whether they were admitted.
    Submit(EngineId, Vec<NewRequest>, oneshot::Sender<Result<(), Failure>>),
    Cancel(EngineId, SeqId),
    /// Work that needs the device, such as loading a model. No step is in flight while it runs.
    Run(Box<dyn FnOnce(&mut Engines) + Send>),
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
        (this, Inbox { commands, watchdog })
    }

    /// Adds the model that `load` makes. If that fails or panics, the other models go on.
    pub async fn load(
        &self,
        load: impl FnOnce() -> Result<StepLoop> + Send + 'static,
    ) -> Result<EngineHandle> {
        let this = self.clone();
        self.run_with_engines(move |engines| {
            let step_loop = load()?;
            let limits = step_loop.limits();
            Ok(EngineHandle::new(this, engines.insert(step_loop), limits))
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
        job: impl FnOnce(&mut Engines) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let ((finished, outcome), watchdog) = (oneshot::channel(), self.watchdog.clone());
        self.send(Command::Run(Box::new(move |engines| {
            // Reading weights takes as long as the disk needs.
            watchdog.set(State::Idle);
            _ = finished.send(catching_panics(|| job(engines)));
            watchdog.set(State::BusySince(Instant::now()));
        })));
        outcome.await.map_err(|_| stopped())?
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
    pub fn receive(&self, is_idle: bool) -> Vec<Command> {
        let first = is_idle.then(|| {
            self.watchdog.set(State::Idle);
            self.commands.recv().unwrap_or(Command::Stop)
        });
        self.watchdog.set(State::BusySince(Instant::now()));
        first.into_iter().chain(self.commands.try_iter()).collect()
    }
}

fn catching_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(anyhow!("the engine panicked")))
}
