//! Keeps slow work off the async threads, which carry everyone's tokens.

use tokio::sync::Semaphore;

use crate::request::Failure;

/// Few, because a job may need much memory and competes with the engine for cores.
static WORKERS: Semaphore = Semaphore::const_new(4);

/// Runs `job` on a blocking thread. A panic there fails this request alone.
pub async fn offload<T: Send + 'static>(
    job: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let worker = WORKERS.acquire().await.expect("the semaphore is never closed");
    let finished = tokio::task::spawn_blocking(move || {
        // Held by the job, which runs on even if its caller goes away.
        let _worker = worker;
        job()
    });
    finished.await.map_err(|error| Failure::Internal(error.to_string()))?
}
