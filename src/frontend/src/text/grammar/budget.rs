//! How long one call's grammars may take to compile.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio_util::sync::CancellationToken;

/// A grammar that is slow to compile has slow token masks too.
pub const MAX_COMPILE_TIME: Duration = Duration::from_secs(2);

/// Most grammars take a few milliseconds.
const BRIEF_COMPILE_TIME: Duration = Duration::from_millis(100);

pub struct CompileBudget {
    limit: Duration,
    abandoned: CancellationToken,
    is_spent: AtomicBool,
}

impl CompileBudget {
    pub fn full(abandoned: CancellationToken) -> Self {
        Self { limit: MAX_COMPILE_TIME, abandoned, is_spent: false.into() }
    }

    pub fn brief(abandoned: CancellationToken) -> Self {
        Self { limit: BRIEF_COMPILE_TIME, ..Self::full(abandoned) }
    }

    /// Whether a grammar has passed the limit. No other is compiled after that.
    pub fn is_spent(&self) -> bool {
        self.is_spent.load(Ordering::Relaxed)
    }

    /// Fails if a compile that started at `began` has to stop.
    pub(super) fn check(&self, began: Instant) -> Result<()> {
        self.is_spent.fetch_or(began.elapsed() > self.limit, Ordering::Relaxed);
        ensure!(!self.is_spent(), "too complex: it took over {:?} to compile", self.limit);
        ensure!(!self.abandoned.is_cancelled(), "the request was cancelled");
        Ok(())
    }
}

impl Default for CompileBudget {
    fn default() -> Self {
        Self::full(CancellationToken::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compile_stops_when_its_client_leaves_and_none_starts_after_one_ran_out_of_time() {
        let abandoned = CancellationToken::new();
        let budget = CompileBudget::full(abandoned.clone());
        abandoned.cancel();
        assert!(budget.check(Instant::now()).unwrap_err().to_string().contains("cancelled"));

        let budget = CompileBudget::default();
        assert!(budget.check(Instant::now() - 2 * MAX_COMPILE_TIME).is_err());
        assert!(budget.check(Instant::now()).is_err());
    }
}
