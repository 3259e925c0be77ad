//! A client that disconnects frees all of its request's resources.

use serde_json::json;
use tokio::task::JoinHandle;

use crate::harness::{Daemon, Folder, ROOM_FOR_ENDLESS, endless, greedy, prompt};

#[derive(Clone, Copy, Debug)]
enum Call {
    Http { streamed: bool },
    Grpc { streamed: bool },
}

const CALLS: [Call; 4] = [
    Call::Http { streamed: true },
    Call::Http { streamed: false },
    Call::Grpc { streamed: true },
    Call::Grpc { streamed: false },
];

impl Call {
    /// Reads an endless reply, until the task is aborted.
    fn start(self, daemon: &Daemon, prompt: Vec<u32>) -> JoinHandle<()> {
        let (http, mut grpc) = (daemon.posting("/v1/completions"), daemon.grpc());
        tokio::spawn(async move {
            match self {
                Self::Http { streamed } => {
                    let body = json!({"prompt": prompt, "ignore_eos": true, "stream": streamed});
                    _ = http.json(&body).send().await.unwrap().bytes().await;
                }
                Self::Grpc { streamed: true } => {
                    let mut stream = grpc.generate_stream(endless(prompt)).await.unwrap();
                    while let Ok(Some(_)) = stream.get_mut().message().await {}
                }
                Self::Grpc { streamed: false } => _ = grpc.generate(endless(prompt)).await,
            }
        })
    }
}

async fn leave(client: JoinHandle<()>) {
    client.abort();
    assert!(client.await.unwrap_err().is_cancelled());
}

#[tokio::test]
async fn leaving_while_decoding_frees_everything() {
    for family in ["llama", "qwen3_5"] {
        let model = Folder::tiny(family);
        let daemon = Daemon::serve(&model, ROOM_FOR_ENDLESS).await;
        for (index, call) in CALLS.into_iter().enumerate() {
            let before = daemon.metrics().await;
            let client = call.start(&daemon, prompt(40, 0));
            daemon.await_metrics(|now| now.generated() > before.generated() + 20).await;
            leave(client).await;
            daemon.await_metrics(|now| now.is_idle() && now.ended("cancelled") == index + 1).await;
            daemon.await_metrics(|now| now.spare() == before.spare()).await;
        }
    }
}

#[tokio::test]
async fn leaving_in_prefill_stops_the_prefill() {
    const PROMPT_TOKENS: usize = 100_000;
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, &format!("{ROOM_FOR_ENDLESS} --batch-size 1")).await;
    for (index, call) in CALLS.into_iter().enumerate() {
        let before = daemon.metrics().await.steps();
        let client = call.start(&daemon, prompt(PROMPT_TOKENS, index));
        daemon.await_metrics(|now| now.running() == 1 && now.steps() > before).await;
        leave(client).await;
        let after =
            daemon.await_metrics(|now| now.is_idle() && now.ended("cancelled") == index + 1).await;
        assert!(after.steps() - before < PROMPT_TOKENS, "{call:?}");
    }
}

#[tokio::test]
async fn leaving_the_queue_frees_the_place() {
    let model = Folder::tiny("llama");
    let flags = format!("{ROOM_FOR_ENDLESS} --parallel 1 --max-queue 1");
    let daemon = Daemon::serve(&model, &flags).await;
    let running = daemon.stream(&endless(prompt(3, 0))).await;
    for (index, call) in CALLS.into_iter().enumerate() {
        let client = call.start(&daemon, prompt(3, 1));
        daemon.await_metrics(|now| now.waiting() == 1).await;
        leave(client).await;
        daemon.await_metrics(|now| now.waiting() == 0 && now.ended("cancelled") == index + 1).await;
    }
    drop(running);
    assert_eq!(daemon.generate(&greedy(prompt(3, 2), 4)).await.token_ids.len(), 4);
    // Only the running request and the last one ever ran.
    assert_eq!(daemon.metrics().await.total("queue_seconds_count"), 2);
}
