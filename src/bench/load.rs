//! Decides when each request is sent: in a closed loop or on a schedule.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use tokio::task::JoinSet;

use super::client::{Client, Reply};
use super::workload::Workload;

pub struct Run {
    /// One outcome per request, in completion order.
    pub outcomes: Vec<Result<Reply>>,
    pub wall: Duration,
}

/// Each request is a task of its own, so that reading replies spreads over all cores.
pub async fn apply(
    client: Client,
    workload: Workload,
    clients: usize,
    progress: &ProgressBar,
) -> Run {
    let client = Arc::new(client);
    let mut running = JoinSet::new();
    let mut ended = Vec::new();
    let start = Instant::now();

    for (index, &job) in workload.jobs.iter().enumerate() {
        let prompt = workload.prompt(job);
        let due = match &workload.arrivals {
            // Latency counts from the schedule, so a late send cannot flatter the server.
            Some(arrivals) => {
                let due = start + arrivals[index];
                tokio::time::sleep_until(due.into()).await;
                due
            }
            None => {
                if running.len() == clients {
                    ended.extend(running.join_next().await);
                }
                Instant::now()
            }
        };
        let (client, progress) = (client.clone(), progress.clone());
        running.spawn(async move {
            let outcome = client.complete(prompt, job.reply_tokens, due).await;
            progress.inc(1);
            outcome
        });
    }
    while let Some(task) = running.join_next().await {
        ended.push(task);
    }
    Run { wall: start.elapsed(), outcomes: ended.into_iter().map(|task| task?).collect() }
}
