//! Draft models and requests whose draft tokens are often accepted and often rejected.

use serde_json::json;
use slabserve_frontend::grpc::proto::GenerateRequest;
use slabserve_frontend::grpc::proto::generate_request::Format;

use super::{Ask, Folder, VOCABULARY, greedy, prompt};

pub fn drafted_by(draft: &Folder) -> String {
    format!("--draft-model {}", draft.as_ref().display())
}

impl Folder {
    /// The family's tiny model, but with wrong logits for some tokens.
    pub fn nearly(family: &str) -> Self {
        Self::tiny(family).with_own_head(|_, head| {
            (0..VOCABULARY).step_by(12).for_each(|token| head.row(token).fill(0.0));
        })
    }
}

/// One request for each kind of sampler. A bias or a format keeps replies to a few tokens, so they
/// repeat.
pub fn repetitive(tokens: usize) -> Vec<GenerateRequest> {
    let samplers = [
        json!({"temperature": 0}),
        json!({"temperature": 1, "top_p": 0.95}),
        json!({"temperature": 0, "repetition_penalty": 1.02, "repeat_last_n": 5}),
        json!({"temperature": 1, "frequency_penalty": 0.1, "presence_penalty": 0.3}),
        json!({"temperature": 0, "dry_multiplier": 1, "dry_allowed_length": 3}),
        json!({"temperature": 1, "xtc_probability": 0.2, "xtc_threshold": 0.1}),
        json!({"temperature": 2, "mirostat": 2, "mirostat_tau": 1, "mirostat_eta": 0.5}),
        json!({"temperature": 1, "mirostat": 1}),
        json!({"temperature": 1}),
    ];
    let request = |(index, mut sampler): (usize, serde_json::Value)| {
        let format = (index == 8).then(|| Format::Regex("(ABC[DE]FG)+!{200}".into()));
        sampler["seed"] = index.into();
        sampler["logit_bias"] = json!([[36, 30], [50 + index, 30], [70 + index, 30]]);
        let prompt = [prompt(20, 0), prompt(1 + 3 * index, index)].concat();
        GenerateRequest { format, ..greedy(prompt, tokens + index).sampled(sampler) }
    };
    samplers.into_iter().enumerate().map(request).collect()
}
