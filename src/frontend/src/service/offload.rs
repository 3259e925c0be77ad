//! Keeps slow work off the async threads, which stream every request's tokens.

use std::sync::Arc;
use std::thread::available_parallelism;

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::Caller;
use crate::request::{Chat, Failure, MediaKind};

const MAX_TEXT_WORKERS: usize = 4;

/// The most calls of one tenant that may be parsed and waiting, if parsing made them much larger.
const MAX_LARGE_CALLS: usize = 4;

/// The kinds of work, from the quickest to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WorkKind {
    /// Parsing, rendering and tokenising, for a short body and for a long one.
    Text,
    LongText,
    /// A grammar gets a moment to compile, and starts again as a slow one if that is not enough.
    Grammar,
    SlowGrammar,
    Image,
    Video,
}

/// A tenant's own queue for each work kind, so that a slow job delays only that tenant's jobs of
/// the same kind. Each runs few jobs at a time, because a job may need much memory and competes
/// with the engine for cores.
pub struct WorkQueues {
    workers: [Arc<Semaphore>; 6],
    large_calls: Arc<Semaphore>,
}

impl WorkKind {
    /// `None` if the chat needs only work on text.
    pub fn slowest_in(chat: &Chat) -> Option<Self> {
        let decoding = chat.attachments().map(|attachment| match attachment.kind {
            MediaKind::Image => Self::Image,
            MediaKind::Video => Self::Video,
        });
        decoding.max().or(chat.constrains_calls().then_some(Self::Grammar))
    }
}

impl Default for WorkQueues {
    fn default() -> Self {
        let cores = available_parallelism().map_or(1, usize::from);
        let text_workers = (cores / 2).clamp(1, MAX_TEXT_WORKERS);
        let workers = |kind| if kind <= WorkKind::LongText as usize { text_workers } else { 1 };
        Self {
            workers: std::array::from_fn(|kind| Semaphore::new(workers(kind)).into()),
            large_calls: Semaphore::new(MAX_LARGE_CALLS).into(),
        }
    }
}

impl Caller {
    /// A body of many small values takes up to forty times its size once parsed, which the budget
    /// for bodies does not see. So it stays unparsed until its tenant has few such calls waiting.
    pub async fn wait_to_parse_large_call(&self) {
        let permit = self.tenant.work_queues.large_calls.clone().acquire_owned().await;
        self.admission.keep(permit.expect("the semaphore is never closed"));
    }

    /// Runs work on text on a blocking thread, in its turn among the tenant's own jobs.
    pub async fn offload<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        self.offload_as(None, |_| job()).await
    }

    /// For a job that may be long though its call's body was short.
    pub async fn offload_long<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        self.offload_as(Some(WorkKind::LongText), |_| job()).await
    }

    /// The job's token is cancelled once nobody waits for it. A panic there fails this request
    /// alone.
    pub(super) async fn offload_as<T: Send + 'static>(
        &self,
        work_kind: Option<WorkKind>,
        job: impl FnOnce(CancellationToken) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let text = if self.admission.is_long() { WorkKind::LongText } else { WorkKind::Text };
        let queue = self.tenant.work_queues.workers[work_kind.unwrap_or(text) as usize].clone();
        let worker = queue.acquire_owned().await.expect("the semaphore is never closed");
        let (abandoned, admission) = (CancellationToken::new(), self.admission.clone());
        let _cancel_on_drop = abandoned.clone().drop_guard();
        let finished = tokio::task::spawn_blocking(move || {
            // These are held by the job, which may run on after its caller has gone.
            let _held = (worker, admission);
            job(abandoned)
        });
        finished.await.map_err(|error| Failure::Internal(error.to_string()))?
    }
}

#[cfg(test)]
mod tests {
    use bytesize::ByteSize;
    use futures_util::FutureExt;
    use tokio::sync::oneshot;

    use super::WorkKind::*;
    use super::*;
    use crate::service::admission::Admissions;
    use crate::service::scripted::LIMITS;

    const ALL: [WorkKind; 6] = [Text, LongText, Grammar, SlowGrammar, Image, Video];

    #[tokio::test]
    async fn a_full_queue_delays_no_other_kind_of_work_and_no_other_tenant() {
        for full in ALL {
            let (busy, other) = (Caller::default(), Caller::default());
            let queue = &busy.tenant.work_queues.workers[full as usize];
            let _workers = queue.try_acquire_many(queue.available_permits() as u32).unwrap();
            assert!(busy.offload_as(Some(full), |_| Ok(())).now_or_never().is_none());
            other.offload_as(Some(full), |_| Ok(())).await.unwrap();
            for kind in ALL.into_iter().filter(|&kind| kind != full) {
                busy.offload_as(Some(kind), |_| Ok(())).await.unwrap();
            }
        }
    }

    #[tokio::test]
    async fn a_large_call_is_parsed_only_once_an_earlier_one_has_reached_the_engine() {
        let (admissions, tenant) = (Admissions::new(ByteSize::mib(1)), Caller::default().tenant);
        let admit = || {
            let caller = Caller { tenant: tenant.clone(), ..Caller::default() };
            admissions.admit(caller, 0, LIMITS).unwrap()
        };
        let (earlier, late) = ([(); MAX_LARGE_CALLS].map(|()| admit()), admit());
        for arrival in &earlier {
            arrival.caller.wait_to_parse_large_call().await;
        }
        assert!(late.caller.wait_to_parse_large_call().now_or_never().is_none());
        earlier[0].caller.admission.release();
        late.caller.wait_to_parse_large_call().await;
        earlier[1].caller.admission.return_permit();
        assert!(admit().caller.wait_to_parse_large_call().now_or_never().is_some());
    }

    #[tokio::test]
    async fn a_job_learns_that_its_caller_has_left() {
        let (sender, token) = oneshot::channel();
        let caller = Caller::default();
        let job = caller.offload_as(None, |abandoned| Ok(sender.send(abandoned)));
        drop(job.now_or_never());
        assert!(token.await.unwrap().is_cancelled());
    }
}
