//! Writes the log on a thread of its own, so that a stalled or closed stderr stops nothing else.
//!
//! tracing-appender does not count failed writes, and prints to stdout when its queue is stuck.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use metrics::counter;

use super::catalog;

const MAX_QUEUED_BYTES: usize = 1 << 20;
/// A flush gives up once a line has waited this long.
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// Each write is one line, which is queued whole or dropped whole.
#[derive(Default)]
pub struct LogQueue {
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

#[derive(Default)]
struct Backlog {
    /// A line stays here until it has been written, with the time at which it was queued.
    lines: VecDeque<(Arc<[u8]>, Instant)>,
    bytes: usize,
}

impl LogQueue {
    pub fn start(mut output: impl Write + Send + 'static) -> Arc<Self> {
        let queue = Arc::new(Self::default());
        let shared = queue.clone();
        let write_lines = move || {
            loop {
                shared.write_next(&mut output);
            }
        };
        let thread = std::thread::Builder::new().name("log".into()).spawn(write_lines);
        thread.expect("the system can start threads");
        queue
    }

    pub fn push(&self, line: &[u8]) {
        let mut backlog = self.lock();
        if backlog.bytes + line.len() > MAX_QUEUED_BYTES {
            drop(backlog);
            return count_dropped_line();
        }
        backlog.bytes += line.len();
        backlog.lines.push_back((line.into(), Instant::now()));
        self.changed.notify_all();
    }

    /// Waits until the lines so far are written, unless the output is not keeping up.
    pub fn drain(&self) {
        let (mut backlog, began) = (self.lock(), Instant::now());
        while let Some(&(_, queued)) = backlog.lines.front().filter(|(_, queued)| *queued <= began)
            && let Some(time_left) = FLUSH_TIME.checked_sub(queued.elapsed())
        {
            let woken = self.changed.wait_timeout(backlog, time_left);
            backlog = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    fn write_next(&self, output: &mut impl Write) {
        let backlog = self.changed.wait_while(self.lock(), |backlog| backlog.lines.is_empty());
        let line = backlog.unwrap_or_else(PoisonError::into_inner).lines[0].0.clone();
        if output.write_all(&line).is_err() {
            count_dropped_line();
        }
        let mut backlog = self.lock();
        backlog.lines.pop_front();
        backlog.bytes -= line.len();
        self.changed.notify_all();
    }

    /// The panic hook logs too, so this must not panic.
    fn lock(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Write for &LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn count_dropped_line() {
    counter!(catalog::DROPPED_LOG_LINES).increment(1);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::telemetry::tests::Scraper;

    #[test]
    fn a_full_queue_drops_and_counts_new_lines_and_writes_the_rest_in_order() {
        let (scraper, queue) = (Scraper::new(), LogQueue::default());
        let _attached = scraper.attach();
        let lines = Vec::from_iter((0..7).map(|byte| vec![byte; MAX_QUEUED_BYTES / 4]));
        lines.iter().for_each(|line| queue.push(line));
        assert_eq!(scraper.sum(catalog::DROPPED_LOG_LINES), 3.0);
        // Nothing writes yet, so this has to give up.
        queue.drain();

        let mut output = Vec::new();
        queue.write_next(&mut output);
        queue.push(&lines[6]);
        (0..4).for_each(|_| queue.write_next(&mut output));
        assert!(output == [&lines[..4], &lines[6..]].concat().concat());
    }
}
