//! Sums up a run, as a table or as JSON. Failed requests are counted, and are in no other figure.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::BenchOptions;
use super::load::Run;

#[derive(Serialize)]
pub struct Report {
    pub clients: Option<usize>,
    pub rate: Option<f64>,
    pub requests: usize,
    pub failed: usize,
    pub first_failure: Option<String>,
    pub wall_s: f64,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
    pub requests_per_s: f64,
    pub prompt_tok_s: f64,
    pub output_tok_s: f64,
    pub first_token_ms: Option<Percentiles>,
    pub inter_token_ms: Option<Percentiles>,
    pub total_ms: Option<Percentiles>,
}

impl Report {
    pub fn new(options: &BenchOptions, run: &Run) -> Self {
        let replies = || run.outcomes.iter().flatten();
        let failures = || run.outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        let prompt_tokens = replies().map(|reply| reply.prompt_tokens).sum();
        let output_tokens = replies().map(|reply| reply.output_tokens).sum();
        let per_second = |count: u64| rounded(count as f64 / run.wall.as_secs_f64());
        Self {
            clients: options.rate.is_none().then_some(options.clients.get()),
            rate: options.rate,
            requests: run.outcomes.len(),
            failed: failures().count(),
            first_failure: failures().next().map(|cause| format!("{cause:#}")),
            wall_s: rounded(run.wall.as_secs_f64()),
            prompt_tokens,
            output_tokens,
            requests_per_s: per_second(replies().count() as u64),
            prompt_tok_s: per_second(prompt_tokens),
            output_tok_s: per_second(output_tokens),
            first_token_ms: Percentiles::of(replies().map(|reply| reply.first_token)),
            inter_token_ms: Percentiles::of(replies().flat_map(|reply| &reply.gaps).copied()),
            total_ms: Percentiles::of(replies().map(|reply| reply.total)),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(clients) = self.clients {
            writeln!(f, "Clients        {clients}")?;
        }
        if let Some(rate) = self.rate {
            writeln!(f, "Arrivals       {rate} a second (Poisson)")?;
        }
        writeln!(f, "Requests       {} in {:.1} s", self.requests, self.wall_s)?;
        writeln!(f, "Failed         {}", self.failed)?;

        writeln!(f, "\n{:<14}{:>10}{:>12}", "Throughput", "in all", "a second")?;
        for (name, count, rate) in [
            ("output tokens", self.output_tokens, self.output_tok_s),
            ("prompt tokens", self.prompt_tokens, self.prompt_tok_s),
            ("requests", (self.requests - self.failed) as u64, self.requests_per_s),
        ] {
            writeln!(f, "{name:<14}{count:>10}{rate:>12.2}")?;
        }

        write!(f, "\n{:<14}{:>10}{:>12}{:>12}{:>12}", "Latency (ms)", "p50", "p90", "p99", "max")?;
        for (name, latency) in [
            ("first token", &self.first_token_ms),
            ("inter-token", &self.inter_token_ms),
            ("total", &self.total_ms),
        ] {
            match latency {
                Some(Percentiles { p50, p90, p99, max }) => {
                    write!(f, "\n{name:<14}{p50:>10.1}{p90:>12.1}{p99:>12.1}{max:>12.1}")?;
                }
                None => write!(f, "\n{name:<14}{:>10}", "-")?,
            }
        }
        Ok(())
    }
}

/// Nearest-rank percentiles in milliseconds, so each is a measured value.
#[derive(Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Percentiles {
    fn of(samples: impl Iterator<Item = Duration>) -> Option<Self> {
        let mut sorted: Vec<Duration> = samples.collect();
        sorted.sort_unstable();
        let at = |percent: usize| {
            let rank = (sorted.len() * percent).div_ceil(100);
            Some(rounded(sorted.get(rank.checked_sub(1)?)?.as_secs_f64() * 1e3))
        };
        Some(Self { p50: at(50)?, p90: at(90)?, p99: at(99)?, max: at(100)? })
    }
}

fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}
