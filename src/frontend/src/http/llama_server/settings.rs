//! The options of a reply after defaults are applied, as llama-server reports them. Clients send
//! these back, so each must mean the same as a request's field.

use schemars::JsonSchema;
use serde::Serialize;

use crate::http::fields::SAMPLER_ORDER;
use crate::request::{Failure, Piece, ReplyOptions, Sampling};
use crate::service::Service;

/// How llama-server prints a seed of -1.
const RANDOM_SEED: i64 = u32::MAX as i64;

#[derive(Clone, Serialize, JsonSchema)]
pub struct GenerationSettings {
    pub n_predict: i64,
    pub n_cmpl: usize,
    seed: i64,
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    top_n_sigma: f32,
    xtc_probability: f32,
    xtc_threshold: f32,
    typical_p: f32,
    repeat_last_n: i64,
    repeat_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    dry_multiplier: f32,
    dry_base: f32,
    dry_allowed_length: usize,
    dry_penalty_last_n: i64,
    dry_sequence_breakers: Vec<Piece>,
    mirostat: usize,
    mirostat_tau: f32,
    mirostat_eta: f32,
    stop: Vec<String>,
    ignore_eos: bool,
    n_probs: usize,
    samplers: Vec<&'static str>,
}

impl GenerationSettings {
    pub fn of(options: ReplyOptions, service: &Service) -> Result<Self, Failure> {
        let options = service.with_defaults(options);
        let Sampling { penalties, dry, filters, temperature, mirostat, choices, logprobs, .. } =
            Sampling::resolve(&options.sampling)?;
        Ok(Self {
            n_predict: or_endless(options.max_tokens.unwrap_or(usize::MAX)),
            n_cmpl: choices,
            seed: options.sampling.seed.filter(|&seed| seed != -1).unwrap_or(RANDOM_SEED),
            temperature,
            top_k: filters.top_k.unwrap_or(0),
            top_p: filters.top_p,
            min_p: filters.min_p,
            top_n_sigma: filters.top_n_sigma.unwrap_or(-1.0),
            xtc_probability: filters.xtc_probability,
            xtc_threshold: filters.xtc_threshold,
            typical_p: filters.typical_p,
            repeat_last_n: or_endless(penalties.repeat_window),
            repeat_penalty: penalties.repeat,
            presence_penalty: penalties.presence,
            frequency_penalty: penalties.frequency,
            dry_multiplier: dry.multiplier,
            dry_base: dry.base,
            dry_allowed_length: dry.allowed_length,
            dry_penalty_last_n: or_endless(dry.window),
            dry_sequence_breakers: dry.breakers,
            mirostat: mirostat.version,
            mirostat_tau: mirostat.tau,
            mirostat_eta: mirostat.eta,
            stop: options.stop,
            ignore_eos: options.ignore_eos,
            n_probs: logprobs.unwrap_or(0),
            samplers: SAMPLER_ORDER.map(|sampler| sampler.names[0]).into(),
        })
    }
}

fn or_endless(tokens: usize) -> i64 {
    tokens.try_into().unwrap_or(-1)
}
