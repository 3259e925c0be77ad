//! The registry: one line for each `model_type`.

mod bert;
mod cohere2;
mod decoder_config;
mod deepseek_v2;
mod deepseek_v3;
mod encoder_config;
mod gemma;
mod gemma1;
mod gemma4;
mod glm4;
mod glm4_moe;
mod glm4_moe_lite;
mod gpt_oss;
mod granite;
mod idefics3;
mod lfm2;
mod lfm2_moe;
mod llama;
mod mamba2;
mod ministral3;
mod mistral;
mod mistral3;
mod mixtral;
mod modernbert;
mod nemotron_h;
mod olmo2;
mod olmo3;
mod phi3;
mod qwen;
mod qwen3_5;
mod qwen3_moe;
mod qwen_vl;
mod smollm3;
mod starcoder2;

use anyhow::{Context, Result, ensure};
use bert::Variant;
pub use decoder_config::MAX_LAYERS;
use slabserve_files::sentence_transformers::Modules;

use crate::config::ModelConfig;
use crate::encoder::Encoder;
use crate::weights::Weights;
use crate::{Decoder, Model, Pooler};

type LoadFn = fn(&ModelConfig, &Weights) -> Result<Decoder>;

/// Also gives the encoder's classifier, if the config says that it has one.
type LoadEncoderFn = fn(&ModelConfig, &Weights) -> Result<(Encoder, Option<Pooler>)>;

#[derive(Clone, Copy)]
pub enum Family {
    Decoder(LoadFn),
    Encoder(LoadEncoderFn),
}

const DECODERS: &[(&str, LoadFn)] = &[
    ("cohere2", cohere2::load),
    ("deepseek_v2", deepseek_v2::load),
    ("deepseek_v3", deepseek_v3::load),
    ("gemma", gemma1::load),
    ("gemma2", gemma::load_gemma2),
    ("gemma3", gemma::load_gemma3),
    ("gemma3_text", gemma::load_gemma3),
    ("gemma4", gemma4::load),
    ("gemma4_text", gemma4::load),
    ("glm", glm4::load),
    ("glm4", glm4::load),
    ("glm4_moe", glm4_moe::load),
    ("glm4_moe_lite", glm4_moe_lite::load),
    ("gpt_oss", gpt_oss::load),
    ("granite", granite::load_dense),
    ("granitemoehybrid", granite::load),
    ("idefics3", idefics3::load),
    ("lfm2", lfm2::load),
    ("lfm2_moe", lfm2_moe::load),
    ("llama", llama::load),
    ("mamba2", mamba2::load),
    ("ministral3", ministral3::load),
    ("mistral", mistral::load),
    ("mistral3", mistral3::load),
    ("mixtral", mixtral::load),
    ("nemotron_h", nemotron_h::load),
    ("olmo2", olmo2::load),
    ("olmo3", olmo3::load),
    ("phi3", phi3::load),
    ("qwen2", qwen::load_qwen2),
    ("qwen2_5_vl", qwen_vl::load_qwen2_5_vl),
    ("qwen3", qwen::load_qwen3),
    ("qwen3_5", qwen3_5::load),
    ("qwen3_5_moe", qwen3_5::load),
    ("qwen3_5_moe_text", qwen3_5::load),
    ("qwen3_5_text", qwen3_5::load),
    ("qwen3_moe", qwen3_moe::load),
    ("qwen3_next", qwen3_5::load),
    ("qwen3_vl", qwen_vl::load_qwen3_vl),
    ("qwen3_vl_moe", qwen_vl::load_qwen3_vl_moe),
    ("smollm3", smollm3::load),
    ("starcoder2", starcoder2::load),
];

const ENCODERS: &[(&str, LoadEncoderFn)] = &[
    ("bert", |config, weights| bert::load(Variant::Bert, config, weights)),
    ("modernbert", modernbert::load),
    ("mpnet", |config, weights| bert::load(Variant::Mpnet, config, weights)),
    ("roberta", |config, weights| bert::load(Variant::Roberta, config, weights)),
    ("xlm-roberta", |config, weights| bert::load(Variant::Roberta, config, weights)),
];

impl Family {
    pub fn find(config: &ModelConfig) -> Result<Self> {
        let model_type =
            config.0["model_type"].as_str().context("config.json has no model_type")?;
        let decoders = DECODERS.iter().map(|&(name, load)| (name, Self::Decoder(load)));
        let all = decoders.chain(ENCODERS.iter().map(|&(name, load)| (name, Self::Encoder(load))));
        let (_, family) = all.clone().find(|&(name, _)| name == model_type).with_context(|| {
            let known = Vec::from_iter(all.map(|(name, _)| name)).join(", ");
            format!("the architecture {model_type:?} is not supported; these are: {known}")
        })?;
        Ok(family)
    }

    /// Whether the model embeds or scores, in place of generating.
    pub fn pools(self, config: &ModelConfig, modules: &Modules) -> Result<bool> {
        let has_pooler = modules.pooling.is_some() || modules.logit_score.is_some();
        Ok(matches!(self, Self::Encoder(_)) || has_pooler || config.is_classifier()?)
    }

    pub fn load(self, config: &ModelConfig, modules: &Modules, weights: &Weights) -> Result<Model> {
        match self {
            Self::Encoder(load) => {
                let (encoder, classifier) = load(config, weights)?;
                let embedder = || Pooler::of_modules(modules, weights, encoder.hidden);
                let pooler = classifier.map_or_else(embedder, Ok)?;
                Ok(Model::of_encoder(encoder, pooler))
            }
            Self::Decoder(_) if self.pools(config, modules)? => {
                // The embedding models of other families are mostly not causal.
                ensure!(
                    config.0["model_type"] == "qwen3" && config.0["is_causal"] != false,
                    "the only decoder that can embed or rerank is a causal qwen3"
                );
                let decoder = qwen::load_headless_qwen3(config, weights)?;
                let shape = [decoder.vocabulary.size, decoder.vocabulary.hidden];
                let pooler = Pooler::of_decoder(config, modules, weights, shape)?;
                Ok(Model::of_decoder(decoder, Some(pooler)))
            }
            Self::Decoder(load) => Ok(Model::of_decoder(load(config, weights)?, None)),
        }
    }
}

/// Whether the family's activations can pass 65,504, the largest f16.
pub fn overflows_f16(config: &ModelConfig) -> bool {
    let model_type = config.0["model_type"].as_str().unwrap_or_default();
    matches!(model_type, "gemma2" | "gemma3" | "gemma3_text" | "glm4" | "modernbert")
}
