//! How much the prefix cache saves, for whom, and how that is reported.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::harness::{
    Ask, Daemon, Folder, MAX_ROUNDS, assert_identical, cached, collect, events,
    every_kind_of_state, greedy, prompt,
};

#[tokio::test]
async fn requests_that_share_a_prefix_skip_it() {
    let member = |index| greedy([prompt(500, 0), prompt(40, index)].concat(), 4);
    let requests = Vec::from_iter((1..=16).map(member));
    for family in every_kind_of_state() {
        let model = Folder::tiny(family);
        let daemon = Daemon::serve(&model, "").await;
        let replies = daemon.one_by_one(&requests).await;
        let skipped = Vec::from_iter(replies.iter().map(cached));
        println!("{family} skips {skipped:?} of a shared 500");
        assert!(
            skipped.iter().filter(|&tokens| (480..=500).contains(tokens)).count() >= 14,
            "{family}"
        );

        let (metrics, total) = (daemon.metrics().await, skipped.iter().sum::<usize>());
        assert_eq!(metrics.hit_tokens(), total, "{family}");
        assert_eq!(metrics.computed_tokens(), 16 * (540 + 3) - total, "{family}");
        // Each request but the first hit 31 whole blocks.
        let lacking = skipped[1..].iter().map(|&tokens| 496_usize.saturating_sub(tokens));
        assert_eq!(metrics.unsnapshotted_tokens(), lacking.sum::<usize>(), "{family}");
        assert_identical(
            &replies[15],
            &daemon.generate(&requests[15].salted("cold")).await,
            family,
        );
    }
}

#[tokio::test]
async fn identical_prompts_in_flight_are_computed_once() {
    const PROMPT_TOKENS: usize = 500;
    const COPIES: usize = 6;
    'families: for family in ["llama", "mistral", "mamba2", "qwen3_5"] {
        let model = Folder::tiny(family);
        let daemon = Daemon::serve(&model, "--batch-size 2").await;
        for round in 0..MAX_ROUNDS {
            let request = greedy(prompt(PROMPT_TOKENS, 0), 4).salted(round);
            let before = daemon.metrics().await.computed_tokens();
            let computed = async || daemon.metrics().await.computed_tokens() - before;
            let streams = join_all([&request; COPIES].map(|it| daemon.stream(it))).await;
            let met_in_prefill = computed().await < PROMPT_TOKENS - 32;

            let replies = join_all(streams.into_iter().map(collect)).await;
            replies.iter().for_each(|reply| assert_identical(reply, &replies[0], family));
            let computed = computed().await;
            println!("{family} computes {computed} tokens for {COPIES} prompts of {PROMPT_TOKENS}");
            assert!(computed <= PROMPT_TOKENS + COPIES * (16 + 4));
            if met_in_prefill {
                continue 'families;
            }
        }
        panic!("{family}: the requests were never in flight together");
    }
}

#[tokio::test]
async fn only_requests_with_the_same_salt_share() {
    let unsalted = greedy(prompt(33, 0), 2);
    let requests = [unsalted.salted("a"), unsalted.salted("b"), unsalted.salted("ab"), unsalted];
    for family in ["llama", "mistral", "qwen3_5"] {
        let model = Folder::tiny(family);
        let daemon = Daemon::serve(&model, "").await;
        for expected in [0, 32] {
            let replies = daemon.all_at_once(&requests).await;
            assert_eq!(Vec::from_iter(replies.iter().map(cached)), [expected; 4], "{family}");
        }
    }
}

#[tokio::test]
async fn without_the_cache_nothing_is_kept_or_shared() {
    let requests = vec![greedy(prompt(100, 0), 2); 3];
    for family in ["llama", "mistral", "qwen3_5"] {
        let model = Folder::tiny(family);
        let daemon = Daemon::serve(&model, "--no-prefix-cache").await;
        let replies = [daemon.all_at_once(&requests).await, daemon.one_by_one(&requests).await];
        assert!(replies.iter().flatten().all(|reply| cached(reply) == 0), "{family}");
        let now = daemon.metrics().await;
        assert_eq!(now.computed_tokens(), 6 * 101, "{family}");
        let traces = [
            now.blocks("cached"),
            now.slots("cached"),
            now.hit_tokens(),
            now.unsnapshotted_tokens(),
        ];
        assert_eq!(traces, [0; 4], "{family}");
    }
}

#[tokio::test]
async fn every_api_reports_cached_tokens_and_shares_one_cache() {
    let model = Folder::tiny("qwen3_5");
    let daemon = Daemon::serve(&model, "-n 2").await;
    let reported =
        |usage: &Value| usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    let chat = json!({"messages": [{"role": "user", "content": "The ferry left at seven"}]});
    for (route, mut body) in
        [("/v1/completions", json!({"prompt": prompt(40, 0)})), ("/v1/chat/completions", chat)]
    {
        daemon.post_ok(route, &body).await;
        body["cache_salt"] = "secret".into();
        assert_eq!(reported(&daemon.post_ok(route, &body).await["usage"]), 0);
        let usage = daemon.post_ok(route, &body).await["usage"].take();
        assert_eq!(usage["prompt_tokens"], reported(&usage) + 1);

        (body["stream"], body["stream_options"]) = (true.into(), json!({"include_usage": true}));
        let events = events(daemon.post(route, &body).await).await;
        assert_eq!(reported(&events[events.len() - 2]["usage"]), reported(&usage));
    }
    let request = greedy(prompt(40, 0), 2).salted("secret");
    assert_eq!(cached(&daemon.generate(&request).await), 39);
    assert_eq!(cached(&collect(daemon.stream(&request).await).await), 39);
}
