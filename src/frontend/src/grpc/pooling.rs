//! Converts the messages of `Embed` and `Rerank`.

use super::proto;
use super::replies::count;
use crate::request::{
    EmbedRequest, EmbeddingInput, Failure, Pooled, PoolingOptions, Ranked, RerankRequest,
    service_class,
};

impl TryFrom<proto::EmbedRequest> for EmbedRequest {
    type Error = Failure;

    fn try_from(wire: proto::EmbedRequest) -> Result<Self, Failure> {
        if !wire.input.is_empty() && !wire.input_ids.is_empty() {
            return Err(Failure::invalid("input_ids", "must not be set together with input"));
        }
        let ids = wire.input_ids.into_iter().map(|ids| EmbeddingInput::Tokens(ids.values));
        Ok(Self {
            inputs: wire.input.into_iter().map(EmbeddingInput::Text).chain(ids).collect(),
            dimensions: wire.dimensions.map(|size| size as usize),
            prompt_name: wire.prompt_name,
            options: wire.options.unwrap_or_default().into(),
        })
    }
}

impl From<proto::RerankRequest> for RerankRequest {
    fn from(wire: proto::RerankRequest) -> Self {
        Self {
            query: wire.query,
            documents: wire.documents,
            top_n: above_zero(wire.top_n),
            instruction: wire.instruction,
            options: wire.options.unwrap_or_default().into(),
        }
    }
}

impl From<proto::PoolingOptions> for PoolingOptions {
    fn from(wire: proto::PoolingOptions) -> Self {
        Self {
            truncate_to: above_zero(wire.truncate_prompt_tokens)
                .or(wire.truncate.then_some(usize::MAX)),
            cache_salt: wire.cache_salt,
            priority: wire.priority,
            class: service_class(wire.service_tier.as_deref()),
        }
    }
}

impl From<Pooled<Vec<f32>>> for proto::EmbedResponse {
    fn from(Pooled { items, usage }: Pooled<Vec<f32>>) -> Self {
        let embeddings = items.into_iter().map(|values| proto::Embedding { values }).collect();
        Self { embeddings, usage: Some(usage.into()) }
    }
}

impl From<Pooled<Ranked>> for proto::RerankResponse {
    fn from(Pooled { items, usage }: Pooled<Ranked>) -> Self {
        let result = |Ranked { index, score }| proto::RankedDocument {
            index: count(index),
            relevance_score: score,
        };
        Self { results: items.into_iter().map(result).collect(), usage: Some(usage.into()) }
    }
}

fn above_zero(count: u32) -> Option<usize> {
    (count > 0).then_some(count as usize)
}
