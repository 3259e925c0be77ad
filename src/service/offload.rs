//! Keeps slow work off the async threads, which carry everyone's tokens.

use std::sync::{Arc, LazyLock};

use tokio::sync::Semaphore;

use crate::request::Failure;

/// A few jobs at a time, because each may need much memory and competes with the engine for cores.
pub struct Lane(Arc<Semaphore>);

/// Runs `job` on a blocking thread. A panic there fails this request alone.
pub async fn offload<T: Send + 'static>(
    job: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    static SHARED: LazyLock<Lane> = LazyLock::new(|| Lane::new(4));
    SHARED.run(job).await
}

impl Lane {
    pub fn new(workers: usize) -> Self {
        Self(Semaphore::new(workers).into())
    }

    /// As [`offload`], but behind this lane's jobs alone.
    pub async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let worker = self.0.clone().acquire_owned().await.expect("the semaphore is never closed");
        let finished = tokio::task::spawn_blocking(move || {
            // Held by the job, which runs on even if its caller goes away.
            let _worker = worker;
            job()
        });
        finished.await.map_err(|error| Failure::Internal(error.to_string()))?
    }
}
