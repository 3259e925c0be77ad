//! The answers that transformers gave in float32.

use std::path::Path;

use serde::Deserialize;
use slabserve_frontend::grpc::proto::{GenerateRequest, TokenLogprobs};

use super::folder::{family_folder, fixtures};
use super::{Reply, greedy};

/// The logprob tolerance for the tiny f32 checkpoints. One skipped norm weight moves a logprob by
/// about 2.
pub const TOLERANCE: f32 = 2e-3;

/// How many of the likeliest tokens are compared at each position.
pub const TOP: usize = 5;

#[derive(Deserialize)]
pub struct Case {
    pub prompt: Vec<u32>,
    pub tokens: Vec<u32>,
    pub top_logprobs: Vec<Vec<(u32, f32)>>,
    /// One of these is what `prompt` was made from, for the real model.
    pub text: Option<String>,
    pub messages: Option<serde_json::Value>,
    /// For a vision model, each turn's role and then its parts.
    pub turns: Option<Vec<Vec<String>>>,
}

pub fn tiny(family: &str) -> Vec<Case> {
    read(&family_folder(family).join("reference.json"))
}

pub fn smollm2() -> Vec<Case> {
    read(&fixtures().join("smollm2.json"))
}

pub fn read(file: &Path) -> Vec<Case> {
    #[derive(Deserialize)]
    struct File {
        cases: Vec<Case>,
    }
    let json = std::fs::read(file).unwrap();
    serde_json::from_slice::<File>(&json).unwrap().cases
}

pub fn requests(cases: &[Case]) -> Vec<GenerateRequest> {
    cases.iter().map(|case| greedy(case.prompt.clone(), case.tokens.len())).collect()
}

/// The largest error in a logprob. The tokens must be the reference's.
pub fn worst_error(cases: &[Case], replies: &[Reply]) -> f32 {
    let mut worst = 0f32;
    for (case, reply) in cases.iter().zip(replies) {
        assert_eq!(reply.token_ids, case.tokens, "after {} prompt tokens", case.prompt.len());
        for (at, expected) in case.top_logprobs.iter().enumerate() {
            worst = worst.max(error_at(&reply.logprobs[at], expected.iter().copied()));
        }
    }
    worst
}

/// Like [`worst_error`], but for the reference's own tokens, up to the first that rounding has
/// changed.
pub fn worst_error_in_chosen(cases: &[Case], replies: &[Reply]) -> f32 {
    let errors = cases.iter().zip(replies).flat_map(|(case, reply)| {
        let agreed = case.tokens.iter().zip(&reply.token_ids).take_while(|(a, b)| a == b).count();
        let places = reply.logprobs.iter().zip(&case.top_logprobs).take(agreed + 1);
        places.map(|(actual, expected)| error_at(actual, expected.iter().copied().take(1)))
    });
    errors.max_by(f32::total_cmp).unwrap()
}

/// Matches by id, because tokens that nearly tie may change places.
pub fn error_at(actual: &TokenLogprobs, expected: impl Iterator<Item = (u32, f32)>) -> f32 {
    let error = |(id, logprob): (u32, f32)| {
        let found = actual.top.iter().find(|candidate| candidate.token_id == id);
        found.map_or(f32::INFINITY, |candidate| (candidate.logprob - logprob).abs())
    };
    expected.take(TOP).map(error).max_by(f32::total_cmp).unwrap()
}
