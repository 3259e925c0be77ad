//! The report of a run whose times are made up.

use std::time::Duration;

use serde_json::json;

use super::options;
use crate::bench::client::Reply;
use crate::bench::load::Run;
use crate::bench::report::Report;

/// A hundred replies of one token each, between two failures.
fn report() -> Report {
    let reply = |n| Reply {
        prompt_tokens: 10,
        output_tokens: 1,
        first_token: Duration::from_millis(n),
        gaps: Vec::new(),
        total: Duration::from_millis(10 * n),
    };
    let mut outcomes = vec![Err(anyhow::anyhow!("earlier"))];
    outcomes.extend((1..=100).rev().map(|n| Ok(reply(n))));
    outcomes.push(Err(anyhow::anyhow!("later")));
    Report::new(&options(""), &Run { outcomes, wall: Duration::from_secs(8) })
}

#[test]
fn the_json_has_every_figure() {
    let expected = json!({
        "clients": 16, "rate": null, "requests": 102, "failed": 2, "first_failure": "earlier",
        "wall_s": 8.0, "prompt_tokens": 1000, "output_tokens": 100,
        "requests_per_s": 12.5, "prompt_tok_s": 125.0, "output_tok_s": 12.5,
        "first_token_ms": { "p50": 50.0, "p90": 90.0, "p99": 99.0, "max": 100.0 },
        "inter_token_ms": null,
        "total_ms": { "p50": 500.0, "p90": 900.0, "p99": 990.0, "max": 1000.0 },
    });
    assert_eq!(serde_json::to_value(report()).unwrap(), expected);
}

#[test]
fn the_table_lines_up() {
    let expected = "\
Clients        16
Requests       102 in 8.0 s
Failed         2

Throughput        in all    a second
output tokens        100       12.50
prompt tokens       1000      125.00
requests             100       12.50

Latency (ms)         p50         p90         p99         max
first token         50.0        90.0        99.0       100.0
inter-token            -
total              500.0       900.0       990.0      1000.0";
    assert_eq!(report().to_string(), expected);
}
