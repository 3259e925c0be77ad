//! Sampling parameters: the caller's options, and the values that they resolve to.

mod lists;
mod options;

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;

pub use lists::{Biases, Piece, Pieces};
pub use options::SamplingOptions;

use super::Failure;

/// Dividing by less than this would overflow, and sampling is almost greedy anyway.
const LOWEST_TEMPERATURE: f32 = 1e-5;

/// llama-server reports a seed of -1 as an unsigned 32-bit number, and clients send that back.
const RANDOM_SEEDS: [i64; 2] = [-1, u32::MAX as i64];

/// llama-server's window, for the options that have its names.
const RECENT_TOKENS: usize = 64;

const DEFAULT_BREAKERS: [&str; 4] = ["\n", ":", "\"", "*"];
const MAX_BREAKERS: usize = 256;
const MAX_BREAKER_BYTES: usize = 64;

const PROBABILITY: RangeInclusive<f32> = 0.0..=1.0;
/// This range is far above any real use, and low enough that no sum of penalties overflows.
const AMOUNT: RangeInclusive<f32> = -1e9..=1e9;
const POSITIVE_AMOUNT: RangeInclusive<f32> = 0.0..=1e9;

/// Resolved sampling parameters, in the order in which they apply. [`Self::resolve`] is the only
/// constructor.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    pub logit_bias: Arc<[(Piece, f32)]>,
    pub penalties: Penalties,
    pub dry: Dry,
    pub filters: Filters,
    /// A temperature of zero is greedy.
    pub temperature: f32,
    pub mirostat: Mirostat,
    pub min_tokens: usize,
    /// The number of replies for each prompt, at least one.
    pub choices: usize,
    /// The request's seed, or else a fresh random one.
    pub seed: u64,
    /// How many alternatives to report beside each token's own logprob.
    pub logprobs: Option<usize>,
}

/// A window is a count of the latest tokens. `usize::MAX` is all of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    /// A value of 1 disables the penalty.
    pub repeat: f32,
    pub repeat_window: usize,
    pub frequency: f32,
    pub presence: f32,
    /// The window for `frequency` and `presence`.
    pub count_window: usize,
    pub counts_prompt: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Dry {
    /// Zero disables DRY.
    pub multiplier: f32,
    pub base: f32,
    pub allowed_length: usize,
    pub window: usize,
    pub breakers: Vec<Piece>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Filters {
    /// Above zero if set.
    pub top_n_sigma: Option<f32>,
    /// At least one. May exceed the vocabulary.
    pub top_k: Option<usize>,
    pub typical_p: f32,
    pub top_p: f32,
    pub min_p: f32,
    pub xtc_probability: f32,
    pub xtc_threshold: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mirostat {
    /// 1 or 2; zero is off.
    pub version: usize,
    pub tau: f32,
    pub eta: f32,
}

impl Sampling {
    /// The most alternatives that a request may ask for at each position.
    pub const MAX_LOGPROBS: usize = 20;
    pub const MAX_CHOICES: usize = 128;

    /// Checks the options and gives the unset ones their neutral values.
    pub fn resolve(options: &SamplingOptions) -> Result<Self, Failure> {
        let temperature = within("temperature", options.temperature, 1.0, AMOUNT)?;
        within("n_probs", options.n_probs, 0, 0..=Self::MAX_LOGPROBS)?;
        Ok(Self {
            logit_bias: logit_bias(options)?,
            penalties: Penalties::resolve(options)?,
            dry: Dry::resolve(options)?,
            filters: Filters::resolve(options)?,
            temperature: if temperature < LOWEST_TEMPERATURE { 0.0 } else { temperature },
            mirostat: Mirostat {
                version: within("mirostat", options.mirostat, 0, 0..=2)?,
                tau: within("mirostat_tau", options.mirostat_tau, 5.0, POSITIVE_AMOUNT)?,
                eta: within("mirostat_eta", options.mirostat_eta, 0.1, POSITIVE_AMOUNT)?,
            },
            min_tokens: options.min_tokens.unwrap_or(0),
            choices: within("n", options.n, 1, 1..=Self::MAX_CHOICES)?,
            seed: (options.seed.filter(|seed| !RANDOM_SEEDS.contains(seed)))
                .map_or_else(rand::random, i64::cast_unsigned),
            logprobs: options.n_probs,
        })
    }
}

fn logit_bias(options: &SamplingOptions) -> Result<Arc<[(Piece, f32)]>, Failure> {
    let pairs = options.logit_bias.iter().flatten().flat_map(|Biases(pairs)| pairs);
    let settle = |&(ref piece, bias): &(Piece, f32)| match bias {
        _ if bias < *AMOUNT.start() => Ok((piece.clone(), f32::NEG_INFINITY)),
        _ => Ok((piece.clone(), within("logit_bias", Some(bias), 0.0, AMOUNT)?)),
    };
    pairs.map(settle).collect()
}

impl Penalties {
    fn resolve(options: &SamplingOptions) -> Result<Self, Failure> {
        let (field, repeat, repeat_window) = match options.repetition_penalty {
            Some(penalty) if options.repeat_penalty.is_none_or(|other| other == 1.0) => {
                ("repetition_penalty", Some(penalty), usize::MAX)
            }
            _ => ("repeat_penalty", options.repeat_penalty, RECENT_TOKENS),
        };
        let counts_prompt = options.penalties_count_prompt;
        let window = window("repeat_last_n", options.repeat_last_n)?;
        Ok(Self {
            repeat: within(field, repeat, 1.0, 1e-6..=1e6)?,
            repeat_window: window.unwrap_or(repeat_window),
            frequency: within("frequency_penalty", options.frequency_penalty, 0.0, AMOUNT)?,
            presence: within("presence_penalty", options.presence_penalty, 0.0, AMOUNT)?,
            count_window: window.unwrap_or(if counts_prompt { RECENT_TOKENS } else { usize::MAX }),
            counts_prompt,
        })
    }
}

impl Dry {
    fn resolve(options: &SamplingOptions) -> Result<Self, Failure> {
        let multiplier = within("dry_multiplier", options.dry_multiplier, 0.0, POSITIVE_AMOUNT)?;
        // Some clients turn DRY off by setting all of its fields to zero.
        let least_base = if multiplier == 0.0 { 0.0 } else { 1.0 };
        let window = window("dry_penalty_last_n", options.dry_penalty_last_n)?;
        Ok(Self {
            multiplier,
            base: within("dry_base", options.dry_base, 1.75, least_base..=*AMOUNT.end())?,
            allowed_length: options.dry_allowed_length.unwrap_or(2),
            window: window.unwrap_or(RECENT_TOKENS),
            breakers: match &options.dry_sequence_breakers {
                None => DEFAULT_BREAKERS.map(|text| Piece::Text(text.into())).into(),
                Some(groups) => breakers(groups)?,
            },
        })
    }
}

fn breakers(groups: &[Pieces]) -> Result<Vec<Piece>, Failure> {
    let breakers: Vec<_> = groups.iter().flat_map(|Pieces(group)| group).cloned().collect();
    let is_long = |piece: &_| matches!(piece, Piece::Text(it) if it.len() > MAX_BREAKER_BYTES);
    if breakers.len() > MAX_BREAKERS || breakers.iter().any(is_long) {
        let problem = format!("the limit is {MAX_BREAKERS}, of {MAX_BREAKER_BYTES} bytes each");
        return Err(Failure::invalid("dry_sequence_breakers", problem));
    }
    Ok(breakers)
}

impl Filters {
    fn resolve(options: &SamplingOptions) -> Result<Self, Failure> {
        let sigmas = within("top_n_sigma", options.top_n_sigma, 0.0, AMOUNT)?;
        Ok(Self {
            top_n_sigma: (sigmas > 0.0).then_some(sigmas),
            top_k: options.top_k.and_then(|k| usize::try_from(k).ok()).filter(|&k| k > 0),
            typical_p: within("typical_p", options.typical_p, 1.0, PROBABILITY)?,
            top_p: within("top_p", options.top_p, 1.0, PROBABILITY)?,
            min_p: within("min_p", options.min_p, 0.0, PROBABILITY)?,
            xtc_probability: within("xtc_probability", options.xtc_probability, 0.0, PROBABILITY)?,
            xtc_threshold: within("xtc_threshold", options.xtc_threshold, 0.1, PROBABILITY)?,
        })
    }
}

fn within<T: PartialOrd + Display>(
    field: &str,
    value: Option<T>,
    unset: T,
    range: RangeInclusive<T>,
) -> Result<T, Failure> {
    let value = value.unwrap_or(unset);
    if range.contains(&value) {
        return Ok(value);
    }
    let (least, most) = range.into_inner();
    Err(Failure::invalid(field, format!("must be between {least} and {most}, not {value}")))
}

fn window(field: &str, tokens: Option<i64>) -> Result<Option<usize>, Failure> {
    let settle = |tokens| match tokens {
        -1 => Ok(usize::MAX),
        _ => usize::try_from(tokens).map_err(|_| {
            Failure::invalid(field, format!("must be 0 or more, or -1 for all, not {tokens}"))
        }),
    };
    tokens.map(settle).transpose()
}
