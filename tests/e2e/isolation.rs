//! A request whose activations turn to NaN fails alone.

use serde_json::json;
use slabserve_frontend::grpc::proto::GenerateRequest;
use tonic::Code;

use crate::harness::{
    Daemon, Folder, HYBRIDS, KERNELS, POISON, ROOM_FOR_ENDLESS, assert_identical, assert_mentions,
    cached, endless, events, every_kind_of_state, greedy, prompt, take,
};

async fn assert_fails(daemon: &Daemon, request: &GenerateRequest) {
    let status = daemon.try_generate(request).await.unwrap_err();
    assert_eq!(status.code(), Code::Internal);
    assert_mentions(status.message(), &["NaN"]);
}

#[tokio::test]
async fn nan_does_not_reach_other_rows_of_a_step() {
    let hybrids = HYBRIDS.map(|family| (family, "tuned"));
    for (family, kernels) in KERNELS.map(|kernels| ("mistral", kernels)).into_iter().chain(hybrids)
    {
        let (model, what) = (Folder::poisoned(family), format!("{family} with {kernels} kernels"));
        let flags = format!("{ROOM_FOR_ENDLESS} --kernels {kernels}");
        let (daemon, clean) =
            tokio::join!(Daemon::serve(&model, &flags), Daemon::serve(&model, &flags));
        let prompts = [prompt(3, 0), prompt(40, 1)];
        let mut neighbours = Vec::new();
        for prompt in &prompts {
            neighbours.push(daemon.stream(&endless(prompt.clone())).await);
        }
        for length in [0, 2, 39] {
            assert_fails(&daemon, &greedy([prompt(length, 2), vec![POISON]].concat(), 5)).await;
        }

        // This many tokens reach past the last poisoned step.
        let tokens = daemon.metrics().await.steps() + 20;
        let mut replies = Vec::new();
        for mut stream in neighbours {
            replies.push(take(&mut stream, tokens).await);
        }
        for (reply, prompt) in replies.iter().zip(prompts) {
            assert_identical(reply, &clean.generate(&greedy(prompt, tokens)).await, &what);
        }
    }
}

#[tokio::test]
async fn nan_does_not_reach_later_users_of_the_blocks() {
    let requests = [1, 3, 17, 40].map(|length| greedy(prompt(length, 0), 30));
    for family in ["llama", "mistral"] {
        let model = Folder::poisoned(family);
        for kernels in KERNELS {
            let daemon =
                Daemon::serve(&model, &format!("--kv-tokens 128 --kernels {kernels}")).await;
            for (request, clean) in requests.iter().zip(daemon.one_by_one(&requests).await) {
                assert_fails(&daemon, &greedy(vec![POISON; 127], 1)).await;
                let what = format!("{family} with {kernels} kernels");
                let reply = daemon.generate(request).await;
                assert_eq!(cached(&reply), 0, "{what}");
                assert_identical(&reply, &clean, &what);
            }
            let metrics = daemon.metrics().await;
            assert!(metrics.is_idle() && metrics.ended("failed") == requests.len());
        }
    }
}

#[tokio::test]
async fn a_slot_keeps_nothing_of_its_last_user() {
    let requests = [1, 17].map(|length| greedy(prompt(length, 0), 8));
    for family in HYBRIDS {
        let model = Folder::poisoned(family);
        for kernels in KERNELS {
            let what = format!("{family} with {kernels} kernels");
            let flags = format!("--kernels {kernels} --state-slots 1");
            for request in &requests {
                let daemon = Daemon::serve(&model, &flags).await;
                let in_new_slot = daemon.generate(request).await;
                daemon.generate(&greedy(prompt(40, 1), 3)).await;
                assert_identical(&daemon.generate(request).await, &in_new_slot, &what);
                assert_fails(&daemon, &greedy(vec![POISON; 20], 1)).await;
                assert_identical(&daemon.generate(request).await, &in_new_slot, &what);
            }
        }
    }
}

#[tokio::test]
async fn what_a_failed_request_computed_is_not_cached() {
    let tainted = greedy([prompt(20, 0), vec![POISON], prompt(40, 1)].concat(), 1);
    for family in every_kind_of_state() {
        let model = Folder::poisoned(family);
        let daemon = Daemon::serve(&model, "--batch-size 16").await;
        assert_fails(&daemon, &tainted).await;
        assert_fails(&daemon, &tainted).await;
        let metrics = daemon.metrics().await;
        assert!(metrics.is_idle(), "{family}");
        let kept = [metrics.hit_tokens(), metrics.blocks("cached"), metrics.slots("cached")];
        assert_eq!(kept, [0; 3], "{family}");
    }
}

#[tokio::test]
async fn a_failure_in_the_engine_never_looks_like_a_clean_end() {
    let model = Folder::poisoned("llama");
    let daemon = Daemon::serve(&model, "").await;
    let whole = daemon.post("/v1/completions", &json!({"prompt": [POISON]})).await;
    assert_eq!(whole.status(), 500);

    let body = json!({"prompt": [POISON], "stream": true});
    let events = events(daemon.post("/v1/completions", &body).await).await;
    assert_eq!(events.last().unwrap()["error"]["code"], 500, "{events:?}");
    assert_eq!(daemon.get("/health").await.status(), 200);
}
