//! How other threads reach one model's engine.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use slabserve_core::SeqId;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::request::{Engine, Failure, Limits, Request, TokenEvent, TokenStream};
use crate::{Command, EngineThread};

/// The model is unloaded once this handle and all its streams have been dropped.
pub struct EngineHandle {
    engine: Arc<UnloadOnDrop>,
    limits: Limits,
    next_seq: AtomicU64,
}

/// Names one model's engine on its thread. Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EngineId(pub u64);

pub struct NewRequest {
    pub seq: SeqId,
    pub request: Request,
    pub events: UnboundedSender<TokenEvent>,
    pub at: Instant,
}

impl EngineHandle {
    pub fn new(thread: EngineThread, id: EngineId, limits: Limits) -> Self {
        Self { engine: UnloadOnDrop { thread, id }.into(), limits, next_seq: 0.into() }
    }

    /// Numbers a request, and makes the stream of its events.
    fn open(&self, request: Request) -> (NewRequest, TokenStream) {
        let seq = SeqId(self.next_seq.fetch_add(1, Ordering::Relaxed));
        let (events, received) = unbounded_channel();
        let guard = CancelOnDrop { seq, engine: self.engine.clone() };
        let stream = stream::unfold(Some((received, guard)), |open| async {
            let (mut received, guard) = open?;
            let event = received
                .recv()
                .await
                .unwrap_or_else(|| TokenEvent::Failed(Failure::engine_stopped()));
            let is_last = matches!(event, TokenEvent::Finished(_) | TokenEvent::Failed(_));
            let open = (!is_last).then_some((received, guard));
            Some((event, open))
        });
        (NewRequest { seq, request, events, at: Instant::now() }, stream.boxed())
    }

    pub fn thread(&self) -> &EngineThread {
        &self.engine.thread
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
            self.thread().send(Command::Submit(self.engine.id, requests, admitted));
            admission.await.map_err(|_| Failure::engine_stopped())??;
            Ok(streams)
        })
    }

    fn health(&self) -> Result<(), Failure> {
        self.thread().health()
    }
}

struct UnloadOnDrop {
    thread: EngineThread,
    id: EngineId,
}

impl Drop for UnloadOnDrop {
    fn drop(&mut self) {
        self.thread.send(Command::Unload(self.id));
    }
}

/// Cancelling a request that has already ended is harmless.
struct CancelOnDrop {
    seq: SeqId,
    engine: Arc<UnloadOnDrop>,
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.engine.thread.send(Command::Cancel(self.engine.id, self.seq));
    }
}
