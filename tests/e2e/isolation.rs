//! A request whose activations turn to NaN fails alone.

use serde_json::json;
use slabserve::grpc::proto::GenerateRequest;
use tonic::Code;

use crate::harness::{
    Daemon, Folder, KERNELS, ROOM_FOR_ENDLESS, VOCABULARY, assert_identical, assert_mentions,
    endless, events, greedy, prompt, take,
};

/// In no ordinary prompt.
const POISON: u32 = VOCABULARY - 1;

/// The family's head must not be tied to its embedding.
fn poisoned(family: &str) -> Folder {
    Folder::tiny(family).with_tensors(|tensors| {
        tensors.get_mut("model.embed_tokens.weight").unwrap().row(POISON).fill(f32::NAN);
        // With a logit of zero it is never the greedy choice.
        tensors.get_mut("lm_head.weight").unwrap().row(POISON).fill(0.0);
    })
}

async fn assert_fails(daemon: &Daemon, request: &GenerateRequest) {
    let status = daemon.try_generate(request).await.unwrap_err();
    assert_eq!(status.code(), Code::Internal);
    assert_mentions(status.message(), &["NaN"]);
}

#[tokio::test]
async fn c8_nan_does_not_reach_other_rows_of_a_step() {
    let model = poisoned("mistral");
    for kernels in KERNELS {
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
            assert_identical(reply, &clean.generate(&greedy(prompt, tokens)).await, kernels);
        }
    }
}

#[tokio::test]
async fn c8_nan_does_not_reach_later_users_of_the_blocks() {
    let requests = [1, 3, 17, 40].map(|length| greedy(prompt(length, 0), 30));
    for family in ["llama", "mistral"] {
        let model = poisoned(family);
        for kernels in KERNELS {
            let daemon =
                Daemon::serve(&model, &format!("--kv-tokens 128 --kernels {kernels}")).await;
            for (request, clean) in requests.iter().zip(daemon.one_by_one(&requests).await) {
                assert_fails(&daemon, &greedy(vec![POISON; 127], 1)).await;
                let what = format!("{family} with {kernels} kernels");
                assert_identical(&daemon.generate(request).await, &clean, &what);
            }
            let metrics = daemon.metrics().await;
            assert!(metrics.is_idle() && metrics.ended("failed") == requests.len());
        }
    }
}

#[tokio::test]
async fn s8_a_failure_in_the_engine_never_looks_like_a_clean_end() {
    let model = poisoned("llama");
    let daemon = Daemon::serve(&model, "").await;
    let whole = daemon.post("/v1/completions", &json!({"prompt": [POISON]})).await;
    assert_eq!(whole.status(), 500);

    let body = json!({"prompt": [POISON], "stream": true});
    let events = events(daemon.post("/v1/completions", &body).await).await;
    assert_eq!(events.last().unwrap()["error"]["code"], 500, "{events:?}");
    assert_eq!(daemon.get("/health").await.status(), 200);
}
