//! `slabserve bench`: a load generator for any server with OpenAI's streamed `/v1/completions`.
//!
//! It knows nothing of the engine, so it measures slabserve and its peers alike.

mod client;
mod load;
mod options;
mod report;
mod sse;
#[cfg(test)]
mod tests;
mod workload;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressStyle};

use client::Client;
pub use options::BenchOptions;
pub(crate) use options::base_url;
use report::Report;
pub(crate) use sse::event_data;
use workload::Workload;

const PROGRESS_TEMPLATE: &str = "{wide_bar} {pos}/{len} requests, {elapsed} ({eta} left)";

/// Prints the report on stdout, and then fails if any request did.
pub async fn run(options: BenchOptions) -> Result<()> {
    let style = ProgressStyle::with_template(PROGRESS_TEMPLATE)?;
    let progress = ProgressBar::new(options.request_count() as u64).with_style(style);
    let report = measure(&options, &progress).await;
    progress.finish_and_clear();

    let report = report?;
    let text = if options.json { serde_json::to_string(&report)? } else { report.to_string() };
    println!("{text}");
    match &report.first_failure {
        Some(cause) => {
            bail!("{} of {} requests failed. The first: {cause}", report.failed, report.requests)
        }
        None => Ok(()),
    }
}

async fn measure(options: &BenchOptions, progress: &ProgressBar) -> Result<Report> {
    let client = Client::connect(options).await?;
    let workload = Workload::new(options);
    progress.reset();
    let run = load::apply(client, workload, options.clients.get(), progress).await;
    Ok(Report::new(options, &run))
}
