//! The reply that a request gets alone, worked out token by token with no loop, scheduler or cache.

use slabserve_core::{ModelInfo, SampledToken, SamplerParams, SamplingInput, TokenId, Variant};

use super::model::{self, Embedding, Hidden};
use super::workload::PAST_THE_LOGITS;
use crate::request::{Failure, FinishReason, Logprobs, Request, Token, TokenEvent};
use crate::sampling_state::SamplingState;

#[derive(Debug, Default, PartialEq)]
pub struct Reply {
    pub prompt_logprobs: Vec<Logprobs>,
    pub tokens: Vec<Token>,
    pub end: Option<Result<FinishReason, Failure>>,
}

impl Reply {
    pub fn push(&mut self, event: TokenEvent) {
        assert!(self.end.is_none(), "{event:?} follows the end");
        match event {
            TokenEvent::Started { prompt_logprobs, .. } => {
                assert!(self.tokens.is_empty() && self.prompt_logprobs.is_empty());
                self.prompt_logprobs = prompt_logprobs;
            }
            TokenEvent::Token(token) => self.tokens.push(token),
            TokenEvent::Pooled(_) => panic!("the model generates"),
            TokenEvent::Finished(reason) => self.end = Some(Ok(reason)),
            TokenEvent::Failed(failure) => self.end = Some(Err(failure)),
        }
    }
}

pub fn reply(model: &ModelInfo, request: &Request, max_sequence_tokens: usize) -> Reply {
    let mut reply = Reply::default();
    let max_len = max_sequence_tokens.min(request.prompt.len() + request.max_tokens);
    reply.end = Some(generate(model, request, max_len, &mut reply));
    reply
}

fn generate(
    model: &ModelInfo,
    request: &Request,
    max_len: usize,
    reply: &mut Reply,
) -> Result<FinishReason, Failure> {
    let not_finite = || Failure::Internal("the model gave NaN or infinite logits".into());
    let mut hidden = Vec::new();
    extend(model, request, &request.prompt, &mut hidden);
    if request.prompt_logprobs {
        let score = |(&hidden, &forced_token)| {
            let params = SamplerParams { forced_token, top_logprobs: 1, ..Default::default() };
            model::sample(hidden, &SamplingInput { params, ..Default::default() }).map(logprobs)
        };
        let prompt_logprobs: Option<_> =
            hidden.iter().zip(&request.prompt[1..]).map(score).collect();
        reply.prompt_logprobs = prompt_logprobs.ok_or_else(not_finite)?;
    }
    let stop_tokens =
        request.stop_tokens.iter().copied().filter(|&id| id != PAST_THE_LOGITS).collect();
    let mut sampling = SamplingState::new(Request { stop_tokens, ..request.clone() });
    while sampling.history().len() < max_len {
        extend(model, request, sampling.history(), &mut hidden);
        let sampled = model::sample(hidden[hidden.len() - 1], &sampling.next_input());
        let sampled = sampled.ok_or_else(not_finite)?;
        let stops = sampling.accept(&sampled)?;
        reply.tokens.push(Token { id: sampled.token, logprobs: Some(logprobs(sampled)) });
        if stops {
            return Ok(FinishReason::Stop);
        }
    }
    Ok(FinishReason::Length)
}

/// Computes the positions of `tokens` that `hidden` lacks, or all anew past the short context.
fn extend(model: &ModelInfo, request: &Request, tokens: &[TokenId], hidden: &mut Vec<Hidden>) {
    let is_long = |length| model.short_context.is_some_and(|short| length > short);
    if is_long(tokens.len()) != is_long(hidden.len()) {
        hidden.clear();
    }
    let variant = Variant { adapter: request.adapter, is_long: is_long(tokens.len()) };
    for (position, &token) in tokens.iter().enumerate().skip(hidden.len()) {
        let image = request.images.iter().find(|image| image.tokens.contains(&position));
        let embedding = image.map_or(Embedding::Token(token), |image| {
            model::image_embedding(&image.image, position - image.tokens.start)
        });
        let state = hidden.last().map(|last| last.hash).filter(|_| model.cache.is_recurrent());
        let (pools, key) = (&model.cache.kv_pools, |_, earlier: usize| hidden[earlier].hash);
        let output = model::forward(pools, variant, (position, embedding), state, key);
        hidden.push(output);
    }
}

fn logprobs(sampled: SampledToken) -> Logprobs {
    Logprobs { chosen: sampled.logprob, top: sampled.top_logprobs }
}
