//! The two ends of the channel between the engine's thread and all the others.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use slabserve_core::SeqId;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::request::{Engine, Failure, Limits, Request, TokenEvent, TokenStream};
use crate::watchdog::{State, Watchdog, stopped};

/// The callers' end of the channel.
pub struct EngineHandle {
    commands: mpsc::Sender<Command>,
    limits: Limits,
    watchdog: Arc<Watchdog>,
    next_seq: AtomicU64,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// The engine's end of the channel.
pub struct Inbox {
    commands: mpsc::Receiver<Command>,
    watchdog: Arc<Watchdog>,
    ready: Option<oneshot::Sender<Result<Limits>>>,
}

pub enum Command {
    /// One call's requests, and the channel that tells the caller whether they were admitted.
    Submit(Vec<NewRequest>, oneshot::Sender<Result<(), Failure>>),
    Cancel(SeqId),
    Stop,
}

pub struct NewRequest {
    pub seq: SeqId,
    pub request: Request,
    pub events: UnboundedSender<TokenEvent>,
    pub at: Instant,
}

impl EngineHandle {
    /// Runs `body` on a new thread, and resolves when it announces its limits or fails. A step that
    /// takes longer than `stall_timeout` fails the health check.
    pub async fn spawn(
        stall_timeout: Duration,
        body: impl FnOnce(&mut Inbox) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (commands, mut inbox) = Inbox::new(stall_timeout);
        let (ready, announced) = oneshot::channel();
        inbox.ready = Some(ready);
        let watchdog = inbox.watchdog.clone();
        let thread = thread::Builder::new().name("engine".into()).spawn(move || {
            let ended = catch_unwind(AssertUnwindSafe(|| body(&mut inbox)));
            inbox.watchdog.set(State::Stopped);
            match (ended.unwrap_or_else(|_| Err(anyhow!("the engine panicked"))), inbox.ready) {
                (Err(error), Some(ready)) => _ = ready.send(Err(error)),
                (Err(error), None) => tracing::error!("the engine has died: {error:#}"),
                (Ok(()), _) => {}
            }
        })?;
        let limits = announced.await.context("the engine ended before it was ready")??;
        Ok(Self { commands, limits, watchdog, next_seq: 0.into(), thread: Some(thread).into() })
    }

    /// Both ends of a channel with no thread, for a caller that steps the loop itself.
    #[cfg(test)]
    pub(crate) fn unthreaded(limits: Limits) -> (Self, Inbox) {
        let (commands, inbox) = Inbox::new(Duration::MAX);
        let watchdog = inbox.watchdog.clone();
        (Self { commands, limits, watchdog, next_seq: 0.into(), thread: None.into() }, inbox)
    }

    /// Numbers a request, and makes the stream of its events.
    fn open(&self, request: Request) -> (NewRequest, TokenStream) {
        let seq = SeqId(self.next_seq.fetch_add(1, Ordering::Relaxed));
        let (events, received) = unbounded_channel();
        let guard = CancelOnDrop { seq, commands: self.commands.clone() };
        let stream = stream::unfold(Some((received, guard)), |open| async {
            let (mut received, guard) = open?;
            let event = received.recv().await.unwrap_or_else(|| TokenEvent::Failed(stopped()));
            let is_last = matches!(event, TokenEvent::Finished(_) | TokenEvent::Failed(_));
            let open = (!is_last).then_some((received, guard));
            Some((event, open))
        });
        (NewRequest { seq, request, events, at: Instant::now() }, stream.boxed())
    }

    /// Ends the thread after its current step. Fails if the thread is stuck or dead.
    pub async fn stop(&self) -> Result<(), Failure> {
        self.health()?;
        _ = self.commands.send(Command::Stop);
        let thread = self.thread.lock().expect("nothing panics under this lock").take();
        let joined = tokio::task::spawn_blocking(|| thread.map(JoinHandle::join));
        tokio::time::timeout(self.watchdog.timeout, joined)
            .await
            .map_or_else(|_| self.health(), |_| Ok(()))
    }
}

impl Engine for EngineHandle {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn submit_all(
        &self,
        requests: Vec<Request>,
    ) -> BoxFuture<'_, Result<Vec<TokenStream>, Failure>> {
        Box::pin(async move {
            let (requests, streams) = requests.into_iter().map(|it| self.open(it)).unzip();
            let (admitted, admission) = oneshot::channel();
            _ = self.commands.send(Command::Submit(requests, admitted));
            admission.await.map_err(|_| stopped())??;
            Ok(streams)
        })
    }

    fn health(&self) -> Result<(), Failure> {
        self.watchdog.health()
    }
}

/// Cancelling a request that has already ended is harmless.
struct CancelOnDrop {
    seq: SeqId,
    commands: mpsc::Sender<Command>,
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        _ = self.commands.send(Command::Cancel(self.seq));
    }
}

impl Inbox {
    fn new(stall_timeout: Duration) -> (mpsc::Sender<Command>, Self) {
        let (sender, commands) = mpsc::channel();
        (sender, Self { commands, watchdog: Watchdog::new(stall_timeout).into(), ready: None })
    }

    /// Tells [`EngineHandle::spawn`] that the engine is ready.
    pub fn announce(&mut self, limits: Limits) {
        if let Some(ready) = self.ready.take() {
            _ = ready.send(Ok(limits));
        }
    }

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
