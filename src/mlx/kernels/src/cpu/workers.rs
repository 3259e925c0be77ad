//! The threads that share each CPU kernel.
//!
//! A decode step is hundreds of jobs of some 30 µs, less than waking a sleeping thread can cost.
//! So workers spin between jobs, and park only when none has come for a while.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{CACHE_LINE, Disjoint, prefetch};

const SPIN_BEFORE_PARKING: Duration = Duration::from_micros(200);

/// How much of the next weights a waiting worker loads, and how much between two looks for a job.
const IDLE_PREFETCH_BYTES: usize = 384 << 10;
const IDLE_PREFETCH_STEP: usize = 16 * CACHE_LINE;

/// Smaller pieces of an element-wise kernel cost more to hand over than to compute.
const MIN_PIECE_ELEMENTS: usize = 4096;

pub struct Workers {
    board: Arc<SharedState>,
    threads: Vec<JoinHandle<()>>,
    one_caller: Mutex<()>,
}

#[derive(Default)]
struct SharedState {
    /// Points to a `Job` on the caller's stack, or is null.
    job: AtomicPtr<()>,
    posted: AtomicUsize,
    /// The number of workers that may be reading `job`.
    visitors: AtomicUsize,
    /// The address of the weights that are likely to be read next.
    upcoming: AtomicUsize,
    closed: AtomicBool,
}

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    pieces: usize,
    next: AtomicUsize,
    panicked: AtomicBool,
}

impl Workers {
    /// `count` includes the calling thread, which works too.
    pub fn new(count: usize) -> std::io::Result<Self> {
        let mut workers =
            Self { board: Arc::default(), threads: vec![], one_caller: Mutex::new(()) };
        for index in 1..count {
            let board = workers.board.clone();
            let builder = thread::Builder::new().name(format!("kernel-{index}"));
            workers.threads.push(builder.spawn(move || board.serve(index - 1))?);
        }
        Ok(workers)
    }

    pub fn count(&self) -> usize {
        self.threads.len() + 1
    }

    /// Between jobs memory would stand idle, so the workers then load what lies from here on.
    pub fn prefetch_when_idle(&self, start: *const u8) {
        self.board.upcoming.store(start.addr(), Relaxed);
    }

    /// Calls `work` once with each of `0..pieces`, and returns when all calls have.
    pub fn run(&self, pieces: usize, work: impl Fn(usize) + Sync) {
        if pieces <= 1 || self.threads.is_empty() {
            return (0..pieces).for_each(work);
        }
        let job = Job { work: &work, pieces, next: 0.into(), panicked: false.into() };
        let turn = self.one_caller.lock();
        self.board.job.store(ptr::from_ref(&job).cast_mut().cast(), SeqCst);
        self.board.posted.fetch_add(1, SeqCst);
        self.threads.iter().take(pieces - 1).for_each(|worker| worker.thread().unpark());
        job.take_pieces();
        self.board.job.store(ptr::null_mut(), SeqCst);
        while !spin_until(|| self.board.visitors.load(SeqCst) == 0) {
            thread::yield_now();
        }
        drop(turn);
        assert!(!job.panicked.load(Relaxed), "a piece of a CPU kernel panicked");
    }

    /// Calls `work` with the index and the elements of each row of `output`.
    pub fn fill_rows<T: Send>(
        &self,
        output: &mut [T],
        width: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let rows = output.len() / width;
        let step = MIN_PIECE_ELEMENTS.div_ceil(width);
        let output = Disjoint::new(output);
        self.run(rows.div_ceil(step), |piece| {
            for row in piece * step..rows.min((piece + 1) * step) {
                // SAFETY: each row is in one piece.
                work(row, unsafe { output.part(row * width..(row + 1) * width) });
            }
        });
    }

    /// The results of `work` for each of `0..pieces`, in order.
    pub fn map<T: Send>(&self, pieces: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let mut results: Vec<_> = (0..pieces).map(|_| None).collect();
        let places = Disjoint::new(&mut results);
        // SAFETY: each piece has its own element.
        self.run(pieces, |piece| unsafe { places.part(piece..piece + 1)[0] = Some(work(piece)) });
        results.into_iter().flatten().collect()
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.board.closed.store(true, SeqCst);
        for worker in self.threads.drain(..) {
            worker.thread().unpark();
            // A worker catches its pieces' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

impl SharedState {
    fn serve(&self, worker: usize) {
        let (mut seen, mut ahead) = (0, 0..0);
        let mut last_job = Instant::now();
        while !self.closed.load(Relaxed) {
            self.prefetch_until_posted(&mut ahead, seen);
            if spin_until(|| self.posted.load(Relaxed) != seen) {
                seen = self.posted.load(SeqCst);
                self.visit();
                let start = self.upcoming.load(Relaxed) + worker * IDLE_PREFETCH_BYTES;
                if ahead.end != start + IDLE_PREFETCH_BYTES {
                    ahead = start..start + IDLE_PREFETCH_BYTES;
                }
                last_job = Instant::now();
            } else if last_job.elapsed() < SPIN_BEFORE_PARKING {
                thread::yield_now();
            } else {
                thread::park();
            }
        }
    }

    fn prefetch_until_posted(&self, ahead: &mut Range<usize>, seen: usize) {
        while ahead.start < ahead.end && self.posted.load(Relaxed) == seen {
            let lines = (0..IDLE_PREFETCH_STEP).step_by(CACHE_LINE);
            lines.for_each(|line| prefetch(ptr::without_provenance(ahead.start + line)));
            ahead.start += IDLE_PREFETCH_STEP;
        }
    }

    fn visit(&self) {
        self.visitors.fetch_add(1, SeqCst);
        // SAFETY: `run` clears the pointer and then waits for every visitor before its job dies.
        if let Some(job) = unsafe { self.job.load(SeqCst).cast::<Job>().as_ref() } {
            job.take_pieces();
        }
        self.visitors.fetch_sub(1, SeqCst);
    }
}

impl Job<'_> {
    /// Runs pieces until none is left. It never unwinds: other threads may be using the
    /// caller's stack.
    fn take_pieces(&self) {
        let pieces = std::iter::repeat_with(|| self.next.fetch_add(1, Relaxed));
        let work = || pieces.take_while(|&piece| piece < self.pieces).for_each(self.work);
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// Spins until `ready`, or returns false after a few microseconds.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    (0..256).any(|_| {
        std::hint::spin_loop();
        ready()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_piece_runs_once_with_any_thread_count() {
        for count in [1, 2, 5] {
            let workers = Workers::new(count).unwrap();
            for pieces in (0..40).cycle().take(2000) {
                let calls = AtomicUsize::new(0);
                let squares = workers.map(pieces, |piece| {
                    calls.fetch_add(1, Relaxed);
                    piece * piece
                });
                assert!(squares.into_iter().eq((0..pieces).map(|piece| piece * piece)));
                assert_eq!(calls.into_inner(), pieces);
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_workers() {
        let workers = Workers::new(3).unwrap();
        let failing = || workers.run(9, |piece| assert_ne!(piece, 4));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        assert_eq!(workers.map(3, |piece| piece), [0, 1, 2]);
    }
}
