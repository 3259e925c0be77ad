//! Keeps slow work off the async threads, which stream every request's tokens.

use std::sync::{Arc, LazyLock};

use tokio::sync::Semaphore;

use crate::request::{Chat, Failure, MediaKind};

/// Runs a few jobs at a time, because each may need much memory and competes with the engine for
/// cores.
struct WorkQueue(Arc<Semaphore>);

/// Work that can take long and cannot be interrupted, from the quickest kind to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WorkKind {
    Grammar,
    Image,
    Video,
}

/// A tenant's own queue for each work kind, so that a slow job delays only that tenant's jobs of
/// the same kind.
pub struct WorkQueues([WorkQueue; 3]);

impl WorkKind {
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
        Self(std::array::from_fn(|_| WorkQueue::new(1)))
    }
}

impl WorkQueues {
    /// A job with no work kind runs on the shared queue.
    pub async fn run<T: Send + 'static>(
        &self,
        work_kind: Option<WorkKind>,
        job: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        match work_kind {
            Some(work_kind) => self.0[work_kind as usize].run(job).await,
            None => offload(job).await,
        }
    }
}

/// Runs `job` on a blocking thread. A panic there fails this request alone.
pub async fn offload<T: Send + 'static>(
    job: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    static SHARED: LazyLock<WorkQueue> = LazyLock::new(|| WorkQueue::new(4));
    SHARED.run(job).await
}

impl WorkQueue {
    fn new(workers: usize) -> Self {
        Self(Semaphore::new(workers).into())
    }

    async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let worker = self.0.clone().acquire_owned().await.expect("the semaphore is never closed");
        let finished = tokio::task::spawn_blocking(move || {
            // The permit is held by the job, which runs on even if its caller goes away.
            let _worker = worker;
            job()
        });
        finished.await.map_err(|error| Failure::Internal(error.to_string()))?
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn a_clip_delays_no_other_kind_of_work() {
        let (work_queues, (release, released)) = (WorkQueues::default(), mpsc::channel());
        let clip = work_queues.run(Some(WorkKind::Video), move || Ok(released.recv().is_ok()));
        let others = async {
            for work_kind in [None, Some(WorkKind::Grammar), Some(WorkKind::Image)] {
                assert_eq!(
                    work_queues.run(work_kind, move || Ok(work_kind)).await.unwrap(),
                    work_kind
                );
            }
            release.send(()).unwrap();
        };
        assert!(tokio::join!(clip, others).0.unwrap());
    }
}
