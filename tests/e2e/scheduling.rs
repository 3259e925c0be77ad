//! Every request that is accepted ends, and none starves another.

use serde_json::json;

use crate::harness::{
    Ask, Daemon, Folder, ROOM_FOR_ENDLESS, assert_identical, assert_mentions, collect, endless,
    greedy, prompt, take,
};

#[tokio::test]
async fn what_can_never_fit_is_refused_and_what_outgrows_the_pool_ends() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "--kv-tokens 256 --ctx-size 1024").await;
    let refusal = daemon.post("/v1/completions", &json!({"prompt": prompt(300, 0)})).await;
    assert_eq!(refusal.status(), 400);
    assert_mentions(&refusal.text().await.unwrap(), &["prompt", "300", "256"]);

    for length in [10, 255] {
        let reply = daemon.generate(&endless(prompt(length, 0))).await;
        assert_eq!((&*reply.finish_reason, reply.token_ids.len()), ("length", 256 - length));
    }
}

#[tokio::test]
async fn requests_that_each_need_most_of_the_pool_run_in_turn() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "--kv-tokens 256 --batch-size 16 --no-prefix-cache").await;
    // Long prompts cannot start together. Long replies can, and then collide.
    for (prompt_tokens, reply_tokens) in [(180, 20), (10, 190)] {
        let requests = [0, 1, 2].map(|index| greedy(prompt(prompt_tokens, index), reply_tokens));
        let together = daemon.all_at_once(&requests).await;
        for (together, alone) in together.iter().zip(daemon.one_by_one(&requests).await) {
            assert_eq!(together.token_ids.len(), reply_tokens);
            assert_identical(together, &alone, "in turn");
        }
    }
    assert!(daemon.metrics().await.is_idle());
}

#[tokio::test]
async fn a_huge_prompt_stalls_neither_a_live_stream_nor_a_newcomer() {
    const BATCH_SIZE: usize = 8;
    let model = Folder::tiny("llama");
    let flags = format!("{ROOM_FOR_ENDLESS} --batch-size {BATCH_SIZE}");
    let daemon = Daemon::serve(&model, &flags).await;
    let mut live = daemon.stream(&endless(prompt(3, 0))).await;
    let _huge = daemon.stream(&greedy(prompt(300_000, 1), 1)).await;

    // A step gives a stream one token at most, so the last hundred of these are new.
    let before = daemon.await_metrics(|now| now.running() == 2).await;
    take(&mut live, before.steps() + 100).await;
    assert_eq!(daemon.generate(&greedy(prompt(40, 2), 10)).await.token_ids.len(), 10);

    let after = daemon.metrics().await;
    assert_eq!((after.running(), after.ended("completed")), (2, 1), "the prefill must go on");
    let [steps, tokens] =
        ["step_tokens_count", "step_tokens_sum"].map(|it| after.count(it) - before.count(it));
    assert!((steps * BATCH_SIZE / 2..=steps * BATCH_SIZE).contains(&tokens), "{tokens} in {steps}");
}

#[tokio::test]
async fn a_client_that_never_reads_holds_up_nobody() {
    let model = Folder::tiny("mistral");
    let daemon = Daemon::serve(&model, ROOM_FOR_ENDLESS).await;
    let request = greedy(prompt(40, 0), 50);
    let alone = daemon.generate(&request).await;

    // Large chunks fill the socket soon.
    let chat = json!({
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": true, "ignore_eos": true, "logprobs": true, "top_logprobs": 20,
    });
    let unread = daemon.post("/v1/chat/completions", &chat).await;
    assert_eq!(unread.status(), 200);
    // Tokens are counted as the connection takes them, so it is full once only steps go on.
    let (mut delivered, mut at_step) = (0, 0);
    daemon
        .await_metrics(|now| {
            if now.generated() != delivered {
                (delivered, at_step) = (now.generated(), now.steps());
            }
            now.steps() > at_step + 1000
        })
        .await;
    assert_identical(
        &daemon.generate(&request.salted("anew")).await,
        &alone,
        "beside a full connection",
    );
}

#[tokio::test]
async fn a_client_that_reads_late_loses_no_token() {
    let model = Folder::tiny("mistral");
    let daemon = Daemon::serve(&model, "").await;
    let request = greedy(prompt(3, 0), 2000);
    let late = daemon.stream(&request).await;
    daemon.await_metrics(|now| now.steps() > 0 && now.is_idle()).await;
    assert_identical(
        &collect(late).await,
        &daemon.generate(&request.salted("anew")).await,
        "read late",
    );
}
