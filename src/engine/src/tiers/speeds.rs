//! How fast prompts are computed and the disk is read, which decides between the two.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::disk::READERS;

/// The medians are of this many samples, and need a quarter of them.
const SAMPLES: usize = 32;
/// A disk that is too slow is not read, and so not measured. It is tried again after this long.
const DISK_MEMORY: Duration = Duration::from_mins(1);
/// A difference below this many seconds is noise.
const MARGIN: f64 = 0.02;

#[derive(Default)]
pub struct Speeds {
    seconds_a_token: Median,
    seconds_a_byte: Median,
    stepped_at: Option<Instant>,
    read_at: Option<Instant>,
}

/// Unlike a mean, it ignores the odd stall, and the step that an idle time follows.
#[derive(Default)]
struct Median(VecDeque<f64>);

impl Speeds {
    /// Notes that `tokens` were computed since the last call. Only large steps are like a prefill.
    pub fn note_step(&mut self, now: Instant, tokens: usize, full_step: usize) {
        if let Some(before) = self.stepped_at.replace(now).filter(|_| 2 * tokens > full_step) {
            self.seconds_a_token.push((now - before).as_secs_f64() / tokens as f64);
        }
        if self.read_at.take_if(|then| now - *then > DISK_MEMORY).is_some() {
            self.seconds_a_byte = Median::default();
        }
    }

    /// Notes how long one of the readers took for an entry.
    pub fn note_read(&mut self, now: Instant, bytes: usize, time: Duration) {
        self.read_at = Some(now);
        self.seconds_a_byte.push(time.as_secs_f64() / (bytes * READERS) as f64);
    }

    /// While either speed is unknown, reading wins.
    pub fn favour_reading(&self, bytes: usize, tokens: usize) -> bool {
        self.seconds_a_byte
            .get()
            .is_none_or(|rate| self.beats_computing(rate * bytes as f64, tokens))
    }

    pub fn beats_computing(&self, seconds: f64, tokens: usize) -> bool {
        self.seconds_a_token.get().is_none_or(|rate| seconds <= rate * tokens as f64 + MARGIN)
    }
}

impl Median {
    fn push(&mut self, sample: f64) {
        self.0.truncate(SAMPLES - 1);
        self.0.push_front(sample);
    }

    fn get(&self) -> Option<f64> {
        let (mut samples, count) = (Vec::from(self.0.clone()), self.0.len());
        (count >= SAMPLES / 4).then(|| *samples.select_nth_unstable_by(count / 2, f64::total_cmp).1)
    }
}
