//! What ends a request from outside: a shutdown, or an engine that has stopped.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::watch;

use super::registry::InUse;
use crate::request::{Engine, Failure};

/// A stuck engine cannot report itself, so each open request checks on it this often.
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Each open request holds a receiver, so the channel also knows when none is left.
#[derive(Clone, Default)]
pub struct Lifecycle(watch::Sender<Phase>);

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    #[default]
    Serving,
    /// Still serving, but failing health checks so that load balancers stop sending requests.
    Leaving,
    Draining,
    Closed,
}

impl Lifecycle {
    pub fn check_welcoming(&self) -> Result<(), Failure> {
        if *self.0.borrow() == Phase::Serving { Ok(()) } else { Err(shutting_down()) }
    }

    pub fn check_accepting(&self) -> Result<(), Failure> {
        if *self.0.borrow() < Phase::Draining { Ok(()) } else { Err(shutting_down()) }
    }

    pub fn admit(&self, engine: Arc<dyn Engine>, in_use: Option<Arc<InUse>>) -> RequestGuard {
        let phase = self.0.subscribe();
        let revoked = async move {
            tokio::select! {
                () = closed(phase) => shutting_down(),
                failure = engine_failure(&*engine) => failure,
            }
        };
        RequestGuard { revoked: revoked.boxed(), _in_use: in_use }
    }

    /// Waits for `work` as an open request, which a drain waits for too.
    pub async fn until_closed<T>(&self, work: impl Future<Output = T>) -> Result<T, Failure> {
        tokio::select! {
            done = work => Ok(done),
            () = closed(self.0.subscribe()) => Err(shutting_down()),
        }
    }

    pub async fn drain(&self, notice: Duration, deadline: impl Future<Output = ()>) {
        let drained = async {
            if !notice.is_zero() {
                self.0.send_replace(Phase::Leaving);
                tokio::time::sleep(notice).await;
            }
            self.0.send_replace(Phase::Draining);
            self.0.closed().await;
        };
        tokio::select! {
            biased;
            () = drained => {}
            () = deadline => {}
        }
        self.0.send_replace(Phase::Closed);
    }
}

/// Held by each open request. Draining waits for every guard to be dropped.
pub struct RequestGuard {
    revoked: BoxFuture<'static, Failure>,
    _in_use: Option<Arc<InUse>>,
}

impl RequestGuard {
    /// Waits for `work`, unless the guard is revoked first. Not to be called again after that.
    pub async fn guard<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Failure> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            failure = &mut self.revoked => Err(failure),
        }
    }
}

async fn closed(mut phase: watch::Receiver<Phase>) {
    if phase.wait_for(|&phase| phase == Phase::Closed).await.is_err() {
        // The service was dropped without a drain. Its replies may still finish.
        std::future::pending().await
    }
}

async fn engine_failure(engine: &dyn Engine) -> Failure {
    loop {
        tokio::time::sleep(HEALTH_CHECK_INTERVAL).await;
        if let Err(failure) = engine.health() {
            return failure;
        }
    }
}

fn shutting_down() -> Failure {
    Failure::Unavailable("the server is shutting down".into())
}
