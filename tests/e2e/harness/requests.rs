//! Requests and replies, in gRPC's types because those carry token ids and exact floats.

use futures_util::{StreamExt, TryStreamExt};
use slabserve_frontend::grpc::proto::{GenerateRequest, GenerateResponse, Sampling};
use tonic::Streaming;

use super::KNOWN_IDS;
use super::sampling::sampling;

pub type Reply = GenerateResponse;

/// Arbitrary ids that are neither special nor unknown, and differ with `variant`.
pub fn prompt(length: usize, variant: usize) -> Vec<u32> {
    let id = |at: usize| (at * at + 31 * at + 101 * variant) % (KNOWN_IDS as usize - 3) + 3;
    (0..length).map(|at| id(at) as u32).collect()
}

/// Exactly `tokens` tokens, with as many logprobs as a request may have.
pub fn greedy(prompt_ids: Vec<u32>, tokens: usize) -> GenerateRequest {
    let sampling = Sampling { temperature: Some(0.0), n_probs: Some(20), ..Sampling::default() };
    GenerateRequest {
        prompt_ids,
        max_tokens: Some(tokens as u32),
        ignore_eos: true,
        sampling: Some(sampling),
        ..GenerateRequest::default()
    }
}

/// Runs until its client leaves, on a daemon with [`super::ROOM_FOR_ENDLESS`].
pub fn endless(prompt_ids: Vec<u32>) -> GenerateRequest {
    GenerateRequest { max_tokens: None, ..greedy(prompt_ids, 0) }
}

pub trait Ask {
    /// Replaces the sampling, but keeps the logprobs. `options` has HTTP's names.
    fn sampled(self, options: serde_json::Value) -> Self;

    /// With a salt that is new, nothing comes from the cache.
    fn salted(&self, salt: impl ToString) -> Self;
}

impl Ask for GenerateRequest {
    fn sampled(self, options: serde_json::Value) -> Self {
        let mut sampling = sampling(serde_json::from_value(options).unwrap());
        sampling.n_probs = sampling.n_probs.or(self.sampling.as_ref().and_then(|old| old.n_probs));
        Self { sampling: Some(sampling), ..self }
    }

    fn salted(&self, salt: impl ToString) -> Self {
        Self { cache_salt: Some(salt.to_string()), ..self.clone() }
    }
}

/// The prompt tokens that came from the cache.
pub fn cached(reply: &Reply) -> usize {
    reply.usage.unwrap().cached_tokens as usize
}

/// The next `count` messages, or all that are left, joined.
pub async fn take(stream: &mut Streaming<Reply>, count: usize) -> Reply {
    let join = async |mut whole: Reply, next: Reply| {
        whole.text += &next.text;
        whole.reasoning += &next.reasoning;
        whole.echo = whole.echo.or(next.echo);
        whole.token_ids.extend(next.token_ids);
        whole.logprobs.extend(next.logprobs);
        let Reply { finish_reason, stop_string, usage, .. } = next;
        Ok(Reply { finish_reason, stop_string, usage, ..whole })
    };
    stream.take(count).try_fold(Reply::default(), join).await.unwrap()
}

pub async fn collect(mut stream: Streaming<Reply>) -> Reply {
    take(&mut stream, usize::MAX).await
}

/// Asserts that the tokens are equal and every logprob is bit-identical.
#[track_caller]
pub fn assert_identical(actual: &Reply, expected: &Reply, what: &str) {
    assert_eq!(actual.token_ids, expected.token_ids, "{what}");
    assert_eq!(actual.logprobs.len(), expected.token_ids.len(), "{what}");
    for (at, pair) in actual.logprobs.iter().zip(&expected.logprobs).enumerate() {
        let [actual, expected] = [pair.0, pair.1].map(|token| {
            let candidates = token.chosen.iter().chain(&token.top);
            candidates.map(|each| (each.token_id, each.logprob.to_bits())).collect::<Vec<_>>()
        });
        assert_eq!(actual, expected, "{what}: the logprobs of token {at}");
    }
}
