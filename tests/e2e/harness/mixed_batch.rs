//! Many requests at once, each of which must get a reply that is bit-identical to the one it gets
//! alone.

use std::path::Path;

use futures_util::future::join_all;
use serde_json::json;
use slabserve_frontend::grpc::proto::GenerateRequest;

use super::{
    Ask, Daemon, Folder, MAX_ROUNDS, Reply, assert_identical, collect, greedy, prompt, take,
};

const MEMBERS: usize = 16;

/// Requests that differ in prompt, length and sampler, and the reply that each gets alone.
pub struct MixedBatch {
    requests: Vec<GenerateRequest>,
    alone: Vec<Reply>,
    steps_alone: usize,
}

impl MixedBatch {
    pub async fn new(model: &Path, prompt_lengths: &[usize], shortest_reply: usize) -> Self {
        let member = |index: usize| {
            let samplers = [
                json!({"temperature": 0}),
                json!({"seed": index}),
                json!({"seed": index, "temperature": 1.5, "top_k": 4}),
                json!({"seed": index, "temperature": 0.7, "top_p": 0.8}),
                json!({"seed": index, "min_p": 0.1}),
                json!({"seed": index, "mirostat": 2, "repetition_penalty": 1.4}),
                json!({"seed": index, "xtc_probability": 0.5, "frequency_penalty": 0.4}),
                json!({"temperature": 0, "dry_multiplier": 3, "dry_allowed_length": 1}),
            ];
            let prompt = prompt(prompt_lengths[index % prompt_lengths.len()], index);
            let tokens = shortest_reply + shortest_reply * (index * 7 % MEMBERS) / MEMBERS;
            greedy(prompt, tokens).sampled(samplers[index % samplers.len()].clone())
        };
        Self::of(model, "", (0..MEMBERS).map(member).collect()).await
    }

    /// `flags` are those that shape the model.
    pub async fn of(model: &Path, flags: &str, requests: Vec<GenerateRequest>) -> Self {
        let flags = format!("--batch-size 1024 --no-prefix-cache {flags}");
        let daemon = Daemon::serve(model, &flags).await;
        let alone = daemon.one_by_one(&requests).await;
        Self { requests, alone, steps_alone: daemon.metrics().await.steps() }
    }

    pub async fn of_tiny(model: &Folder) -> Self {
        Self::new(model.as_ref(), &[3, 40, 700], 60).await
    }

    /// Each request is sent when the one before it has had up to three tokens. Some leave early.
    pub async fn check(&self, daemon: &Daemon, what: &str) {
        // A fresh salt, so that no round reuses what an earlier one computed.
        let salt = daemon.metrics().await.steps();
        let mut readers = Vec::new();
        for (index, request) in self.requests.iter().enumerate() {
            let mut stream = daemon.stream(&request.salted(salt)).await;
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

    pub async fn check_one_by_one(&self, daemon: &Daemon, what: &str) {
        for (index, reply) in daemon.one_by_one(&self.requests).await.iter().enumerate() {
            assert_identical(reply, &self.alone[index], &format!("member {index} alone, {what}"));
        }
    }

    pub async fn check_in_shared_steps(&self, daemon: &Daemon, what: &str) {
        for round in 1..=MAX_ROUNDS {
            self.check(daemon, what).await;
            if daemon.metrics().await.steps() < round * self.steps_alone * 3 / 4 {
                return;
            }
        }
        panic!("{what}: the requests hardly shared a step");
    }

    pub async fn check_under_preemption(&self, daemon: &Daemon, what: &str) {
        for _ in 0..MAX_ROUNDS {
            self.check(daemon, what).await;
            if daemon.await_metrics(|now| now.is_idle()).await.preemptions() > 0 {
                return;
            }
        }
        panic!("{what}: nobody was preempted");
    }
}
