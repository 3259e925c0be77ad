//! A hub that answers 429.

use std::time::SystemTime;

use futures_util::future::join_all;
use reqwest::header::HeaderMap;

use super::mock_hub::RateLimit;
use super::*;
use crate::hub::rate_limit::requested_wait;

/// Parts of the paths of the commit look-up, the listing and a file.
const CALLS: [&str; 3] = ["/revision/", "/tree/", "/model.safetensors"];

async fn limited(
    path: &'static str,
    header: (&'static str, &'static str),
    seconds: u64,
) -> Fixture {
    let fixture = Fixture::single_file().await;
    let lasts = Duration::from_secs(seconds);
    fixture.hub.state().rate_limit = Some(RateLimit { path, header, lasts, began: None });
    fixture
}

/// The fixture's own pause is zero, so only a wait that the hub names can outlast the limit.
#[tokio::test]
async fn every_call_waits_as_long_as_either_header_says() {
    let headers = [("ratelimit", "\"api\";r=0;t=2"), ("retry-after", "2")];
    let cases = CALLS.into_iter().flat_map(|path| headers.map(|header| (path, header)));
    join_all(cases.map(async |(path, header)| {
        let fixture = limited(path, header, 2).await;
        fixture.expect_intact(&["model.safetensors"]).await;
        assert!(fixture.hub.state().rate_limit.as_ref().unwrap().began.is_some(), "{path}");
    }))
    .await;
}

#[tokio::test]
async fn a_wait_past_the_limit_is_an_error_that_says_when_to_come_back() {
    for path in CALLS {
        let fixture = limited(path, ("ratelimit", "\"api\";r=0;t=3600"), 3600).await;
        assert_mentions(&fixture.error().await, &["limiting the rate", "in 3600 s", "HF_TOKEN"]);
    }
}

#[tokio::test]
async fn a_limit_that_names_no_wait_is_retried_only_a_few_times() {
    for path in CALLS {
        let fixture = limited(path, ("retry-after", "soon"), 3600).await;
        assert_mentions(&fixture.error().await, &["limiting the rate"]);
    }
}

#[test]
fn the_wait_is_that_of_the_exhausted_policy_or_until_the_date() {
    let seconds = |name: &'static str, value: &str| {
        let mut headers = HeaderMap::new();
        headers.insert(name, value.parse().unwrap());
        requested_wait(&headers).map(|wait| wait.as_secs())
    };
    assert_eq!(seconds("ratelimit", "\"day\";r=9;t=80000, \"api\"; r=0; t=55"), Some(55));
    assert_eq!(seconds("ratelimit", "\"api\";r=0;t=-1"), None);
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3600));
    assert!(matches!(seconds("retry-after", &date), Some(3500..=3600)));
}
