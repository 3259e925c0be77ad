//! On the CPU, a request gets the very same bits whatever else the engine is doing.

use std::path::Path;

use futures_util::future::join_all;
use serde_json::json;
use slabserve::grpc::proto::GenerateRequest;

use crate::harness::{
    Ask, Daemon, Folder, Reply, assert_identical, collect, greedy, prompt, smollm2_folder, take,
};

const MEMBERS: usize = 16;

/// Who meets whom depends on timing, so a crowd may have to gather again until it has shown
/// what a test is about. Every round is checked, and one is nearly always enough.
const MAX_ROUNDS: usize = 20;

/// Requests that differ in prompt, length and sampler, and the reply that each gets alone.
struct Crowd {
    requests: Vec<GenerateRequest>,
    alone: Vec<Reply>,
    steps_alone: usize,
}

impl Crowd {
    async fn new(model: &Path, prompt_lengths: &[usize], shortest_reply: usize) -> Self {
        let member = |index: usize| {
            let samplers = [
                json!({"temperature": 0}),
                json!({"seed": index}),
                json!({"seed": index, "temperature": 1.5, "top_k": 4}),
                json!({"seed": index, "temperature": 0.7, "top_p": 0.8}),
                json!({"seed": index, "min_p": 0.1}),
            ];
            let prompt = prompt(prompt_lengths[index % prompt_lengths.len()], index);
            let tokens = shortest_reply + shortest_reply * (index * 7 % MEMBERS) / MEMBERS;
            greedy(prompt, tokens).sampled(samplers[index % samplers.len()].clone())
        };
        let requests: Vec<_> = (0..MEMBERS).map(member).collect();
        let daemon = Daemon::serve(model, "--batch-size 1024").await;
        let alone = daemon.one_by_one(&requests).await;
        Self { requests, alone, steps_alone: daemon.metrics().await.steps() }
    }

    async fn of_tiny(model: &Folder) -> Self {
        Self::new(model.as_ref(), &[3, 40, 700], 60).await
    }

    /// Each member joins when the one before it has had up to three tokens. Some leave early.
    async fn check(&self, daemon: &Daemon, what: &str) {
        let mut readers = Vec::new();
        for (index, request) in self.requests.iter().enumerate() {
            let mut stream = daemon.stream(request).await;
            let mut reply = take(&mut stream, index % 4).await;
            readers.push(tokio::spawn(async move {
                let leaves = index % 6 == 4;
                let rest = if leaves { take(&mut stream, 9).await } else { collect(stream).await };
                reply.token_ids.extend(rest.token_ids);
                reply.logprobs.extend(rest.logprobs);
                (reply, leaves)
            }));
        }
        for (index, read) in join_all(readers).await.into_iter().enumerate() {
            let ((reply, left), mut alone) = (read.unwrap(), self.alone[index].clone());
            if left {
                alone.token_ids.truncate(reply.token_ids.len());
            }
            assert_identical(&reply, &alone, &format!("member {index}, {what}"));
        }
    }

    async fn check_under_preemption(&self, daemon: &Daemon) {
        for _ in 0..MAX_ROUNDS {
            self.check(daemon, "in a small pool").await;
            if daemon.await_metrics(|now| now.is_idle()).await.preemptions() > 0 {
                return;
            }
        }
        panic!("nobody was preempted");
    }
}

#[tokio::test]
async fn b1_b2_b3_company_changes_no_bit() {
    for family in ["llama", "llama-biased", "mistral", "qwen2"] {
        let model = Folder::tiny(family);
        let crowd = Crowd::of_tiny(&model).await;
        let daemon = Daemon::serve(&model, "").await;
        for round in 1.. {
            crowd.check(&daemon, family).await;
            if daemon.metrics().await.steps() < round * crowd.steps_alone * 3 / 4 {
                break;
            }
            assert!(round < MAX_ROUNDS, "the requests hardly shared a step");
        }
    }
}

#[tokio::test]
async fn b1_batch_size_and_threads_change_no_bit() {
    // The second has one layer with a window and one without.
    for family in ["qwen3", "qwen2"] {
        let model = Folder::tiny(family);
        let crowd = Crowd::of_tiny(&model).await;
        for flags in [
            "--batch-size 1",
            "--batch-size 5 --parallel 16",
            "--batch-size 37 --threads 2",
            "--batch-size 100 --parallel 3 --threads 5",
        ] {
            crowd.check(&Daemon::serve(&model, flags).await, &format!("{family} {flags}")).await;
        }
    }
}

#[tokio::test]
async fn b1_c3_preemption_changes_no_bit() {
    for family in ["llama", "mistral"] {
        let model = Folder::tiny(family);
        let daemon = Daemon::serve(&model, "--kv-tokens 896 --batch-size 50").await;
        Crowd::of_tiny(&model).await.check_under_preemption(&daemon).await;
    }
}

#[tokio::test]
async fn b1_the_real_model_gives_the_same_bits_in_a_crowd_and_after_preemption() {
    let model = smollm2_folder().await;
    // One long prompt is all that a quick test can afford.
    let mut prompt_lengths = [3, 40].repeat(MEMBERS / 2);
    prompt_lengths[0] = 700;
    let crowd = Crowd::new(model, &prompt_lengths, 14).await;
    let daemon = Daemon::serve(model, "--kv-tokens 816 --batch-size 100 --threads 2").await;
    crowd.check_under_preemption(&daemon).await;
}
