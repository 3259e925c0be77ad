//! The two ends of the channel between the engine's thread and all the others.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use slabserve_scheduler::SeqId;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::pulse::{Pulse, State, stopped};
use crate::request::{Engine, Failure, Limits, Request, TokenEvent, TokenStream};

pub struct EngineHandle {
    commands: mpsc::Sender<Command>,
    limits: Limits,
    pulse: Arc<Pulse>,
    next_seq: AtomicU64,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// The engine's end.
pub struct Link {
    commands: mpsc::Receiver<Command>,
    pulse: Arc<Pulse>,
    ready: Option<oneshot::Sender<Result<Limits>>>,
}

pub enum Command {
    /// With the way to say whether it was accepted.
    Submit(Box<Arrival>, oneshot::Sender<Result<(), Failure>>),
    Cancel(SeqId),
    Stop,
}

pub struct Arrival {
    pub seq: SeqId,
    pub request: Request,
    pub events: UnboundedSender<TokenEvent>,
    pub at: Instant,
}

impl EngineHandle {
    /// Runs `body` on the engine's thread, and resolves when it announces itself or fails.
    pub(super) async fn spawn(
        patience: Duration,
        body: impl FnOnce(&mut Link) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let (ready, announced) = oneshot::channel();
        let pulse = Arc::new(Pulse::new(patience));
        let mut link = Link { commands: inbox, pulse: pulse.clone(), ready: Some(ready) };
        let thread = thread::Builder::new().name("engine".into()).spawn(move || {
            let ended = catch_unwind(AssertUnwindSafe(|| body(&mut link)));
            link.pulse.set(State::Stopped);
            match (ended.unwrap_or_else(|_| Err(anyhow!("the engine panicked"))), link.ready) {
                (Err(error), Some(ready)) => _ = ready.send(Err(error)),
                (Err(error), None) => tracing::error!("the engine has died: {error:#}"),
                (Ok(()), _) => {}
            }
        })?;
        let limits = announced.await.context("the engine ended before it was ready")??;
        Ok(Self { commands, limits, pulse, next_seq: 0.into(), thread: Mutex::new(Some(thread)) })
    }

    /// Ends the thread after its current step. Fails if it is stuck or dead.
    pub async fn stop(&self) -> Result<(), Failure> {
        self.health()?;
        _ = self.commands.send(Command::Stop);
        let thread = self.thread.lock().expect("nothing panics under this lock").take();
        let joined = tokio::task::spawn_blocking(|| thread.map(JoinHandle::join));
        tokio::time::timeout(self.pulse.patience(), joined)
            .await
            .map_or_else(|_| self.health(), |_| Ok(()))
    }
}

impl Engine for EngineHandle {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn submit(&self, request: Request) -> BoxFuture<'_, Result<TokenStream, Failure>> {
        Box::pin(async move {
            let seq = SeqId(self.next_seq.fetch_add(1, Ordering::Relaxed));
            let (events, received) = unbounded_channel();
            let (verdict, judged) = oneshot::channel();
            let claim = Claim { seq, commands: self.commands.clone() };
            let arrival = Box::new(Arrival { seq, request, events, at: Instant::now() });
            _ = self.commands.send(Command::Submit(arrival, verdict));
            judged.await.map_err(|_| stopped())??;

            let events = stream::unfold(Some((received, claim)), |open| async {
                let (mut received, claim) = open?;
                let event = received.recv().await.unwrap_or_else(|| TokenEvent::Failed(stopped()));
                let is_last = matches!(event, TokenEvent::Finished(_) | TokenEvent::Failed(_));
                let open = (!is_last).then_some((received, claim));
                Some((event, open))
            });
            Ok(events.boxed())
        })
    }

    fn health(&self) -> Result<(), Failure> {
        self.pulse.health()
    }
}

/// Cancels its sequence when dropped, which is harmless if that has ended.
struct Claim {
    seq: SeqId,
    commands: mpsc::Sender<Command>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        _ = self.commands.send(Command::Cancel(self.seq));
    }
}

impl Link {
    pub fn announce(&mut self, limits: Limits) {
        if let Some(ready) = self.ready.take() {
            _ = ready.send(Ok(limits));
        }
    }

    /// The commands that have arrived. If `idle`, sleeps until there is one.
    pub fn commands(&self, idle: bool) -> Vec<Command> {
        let first = idle.then(|| {
            self.pulse.set(State::Idle);
            self.commands.recv().unwrap_or(Command::Stop)
        });
        self.pulse.set(State::BusySince(Instant::now()));
        first.into_iter().chain(self.commands.try_iter()).collect()
    }
}
