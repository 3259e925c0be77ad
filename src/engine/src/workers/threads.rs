//! A few worker threads, at which tenants take turns.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use slabserve_core::SeqId;

use super::{Job, Owner, Prepared, WorkerPool};
use crate::request::Failure;

const MAX_THREADS: usize = 8;

pub struct ThreadPool {
    shared: Arc<Shared>,
    results: mpsc::Receiver<(SeqId, Prepared)>,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    owners: HashMap<Owner, OwnerJobs>,
    turns: u64,
    is_closed: bool,
}

#[derive(Default)]
struct OwnerJobs {
    waiting: VecDeque<(SeqId, Job)>,
    running: usize,
    last_turn: u64,
}

impl ThreadPool {
    /// A job cannot be interrupted, so one tenant never gets every thread.
    pub fn new() -> std::io::Result<Self> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = (cores / 2).clamp(2, MAX_THREADS);
        let (shared, (sender, results)) = (Arc::<Shared>::default(), mpsc::channel());
        for _ in 0..threads {
            let (shared, sender) = (shared.clone(), sender.clone());
            let work = move || shared.work(threads - 1, &sender);
            thread::Builder::new().name("sampling".into()).spawn(work)?;
        }
        Ok(Self { shared, results })
    }
}

impl WorkerPool for ThreadPool {
    fn spawn(&mut self, owner: Owner, seq: SeqId, job: Job) {
        self.shared.lock().owners.entry(owner).or_default().waiting.push_back((seq, job));
        self.shared.changed.notify_one();
    }

    fn cancel(&mut self, owner: Owner, seq: SeqId) {
        if let Some(jobs) = self.shared.lock().owners.get_mut(&owner) {
            jobs.waiting.retain(|(other, _)| *other != seq);
        }
    }

    fn receive(&mut self, timeout: Duration) -> Option<(SeqId, Prepared)> {
        self.results.recv_timeout(timeout).ok()
    }

    fn now(&self) -> Instant {
        Instant::now()
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.lock().is_closed = true;
        self.shared.changed.notify_all();
    }
}

impl Shared {
    fn work(&self, max_per_owner: usize, results: &mpsc::Sender<(SeqId, Prepared)>) {
        let mut queue = self.lock();
        while !queue.is_closed {
            let Some((owner, seq, job)) = queue.pop(max_per_owner) else {
                queue = self.changed.wait(queue).expect("nothing panics under this lock");
                continue;
            };
            drop(queue);
            let panicked = |_| Err(Failure::Internal("a logits processor panicked".into()));
            _ = results.send((seq, catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(panicked)));
            queue = self.lock();
            queue.owners.get_mut(&owner).expect("the tenant has a running job").running -= 1;
            queue.owners.retain(|_, jobs| jobs.running + jobs.waiting.len() > 0);
            // This thread may take another tenant's job, and leave this tenant's next for another.
            if queue.owners.len() > 1 {
                self.changed.notify_one();
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().expect("nothing panics under this lock")
    }
}

impl Queue {
    /// Takes the next job of the tenant whose turn lies furthest back.
    fn pop(&mut self, max_per_owner: usize) -> Option<(Owner, SeqId, Job)> {
        let may_run = |jobs: &OwnerJobs| !jobs.waiting.is_empty() && jobs.running < max_per_owner;
        let owners = self.owners.iter_mut().filter(|(_, jobs)| may_run(jobs));
        let (&owner, jobs) = owners.min_by_key(|(_, jobs)| jobs.last_turn)?;
        self.turns += 1;
        (jobs.running, jobs.last_turn) = (jobs.running + 1, self.turns);
        jobs.waiting.pop_front().map(|(seq, job)| (owner, seq, job))
    }
}

#[cfg(test)]
mod tests {
    use slabserve_core::TenantId;

    use super::*;

    const FOREVER: Duration = Duration::from_secs(600);

    fn failure(pool: &mut ThreadPool) -> (u64, String) {
        let (seq, prepared) = pool.receive(FOREVER).unwrap();
        (seq.0, prepared.err().unwrap().to_string())
    }

    #[test]
    fn a_tenant_whose_jobs_never_end_does_not_hold_up_another() {
        let (mut pool, mut releases) = (ThreadPool::new().unwrap(), Vec::new());
        for seq in 1..100 {
            let (release, released) = mpsc::channel::<()>();
            releases.push(release);
            let job = move || Err(Failure::Internal(format!("{:?}", released.recv())));
            pool.spawn((TenantId(1), Default::default()), SeqId(seq), Box::new(job));
        }
        pool.spawn(
            (TenantId(2), Default::default()),
            SeqId(0),
            Box::new(|| Err(Failure::Internal("done".into()))),
        );
        assert_eq!(failure(&mut pool), (0, "done".into()));
    }

    #[test]
    fn a_job_that_panics_fails_alone() {
        let mut pool = ThreadPool::new().unwrap();
        for seq in 0..2 * MAX_THREADS as u64 {
            pool.spawn(
                (TenantId(0), Default::default()),
                SeqId(seq),
                Box::new(|| panic!("a fault in a grammar")),
            );
            assert_eq!(failure(&mut pool), (seq, "a logits processor panicked".into()));
        }
    }
}
