//! Shows downloads on stderr: one bar for each file on a terminal, and one log line anywhere else.

use std::fmt;

use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressStyle};
use tracing::info;

const TEMPLATE: &str =
    "{msg:34!} {wide_bar} {bytes:>10} / {total_bytes:<10} {bytes_per_sec:>12} {eta:>4}";

#[derive(Default)]
pub struct Progress {
    bars: MultiProgress,
}

impl Progress {
    pub fn start(&self, name: &str, resumed_at: u64, size: u64) -> ProgressBar {
        if self.bars.is_hidden() {
            match resumed_at {
                0 => info!("downloading {name} ({})", HumanBytes(size)),
                _ => info!("resuming {name} at {} of {}", HumanBytes(resumed_at), HumanBytes(size)),
            }
        }
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is well formed");
        self.bars.add(ProgressBar::new(size).with_style(style).with_message(name.to_owned()))
    }

    /// Logs a line without tearing the bars.
    pub fn note(&self, message: fmt::Arguments) {
        self.bars.suspend(|| info!("{message}"));
    }
}
