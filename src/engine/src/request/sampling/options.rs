//! The sampling options as a caller gives them.

use super::lists::{Biases, Pieces, as_one_group};
use crate::request::optional_whole;

/// The one definition behind the flags, the HTTP fields and the gRPC message.
///
/// Layer several with [`or`](Self::or), then resolve them with [`super::Sampling::resolve`].
#[derive(
    Clone, Debug, Default, PartialEq, clap::Args, serde::Deserialize, schemars::JsonSchema,
)]
#[command(about = None, long_about = None)]
#[schemars(description = "")]
pub struct SamplingOptions {
    /// Added to these tokens' logits. As a flag: ID+BIAS, ID-BIAS or the field's JSON
    #[arg(short, long, value_name = "BIAS")]
    #[serde(default, deserialize_with = "as_one_group")]
    #[schemars(with = "Option<Biases>")]
    pub logit_bias: Option<Vec<Biases>>,

    /// Weakens the tokens among the last 64; 1 is off
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub repeat_penalty: Option<f32>,

    /// Weakens the tokens of the whole prompt and reply; 1 is off [default: the model's, else 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub repetition_penalty: Option<f32>,

    /// How many tokens the repetition, frequency and presence penalties look back; -1 is all
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[serde(default, deserialize_with = "optional_whole")]
    pub repeat_last_n: Option<i64>,

    /// Taken from a token's logit for each time that it is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub frequency_penalty: Option<f32>,

    /// Taken from a token's logit if it is in the reply
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub presence_penalty: Option<f32>,

    /// Use llama-server's frequency and presence penalties: they count the last 64 tokens, the
    /// prompt's included.
    #[arg(skip)]
    #[serde(skip)]
    pub penalties_count_prompt: bool,

    /// Strength of DRY, which weakens tokens that would extend a repeated run; 0 is off
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub dry_multiplier: Option<f32>,

    /// How much DRY's penalty grows with each further token of the run [default: 1.75]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub dry_base: Option<f32>,

    /// The longest run that DRY lets repeat [default: 2]
    #[arg(long, value_name = "N")]
    #[serde(default, deserialize_with = "optional_whole")]
    pub dry_allowed_length: Option<usize>,

    /// How many tokens DRY looks back; -1 is all [default: 64]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[serde(default, deserialize_with = "optional_whole")]
    pub dry_penalty_last_n: Option<i64>,

    /// Strings and token ids that end a run. As a flag: one string, "none" or the field's JSON
    /// [default: newline : " *]
    #[arg(long, visible_alias = "dry-sequence-breaker", value_name = "TEXT")]
    #[arg(allow_hyphen_values = true)]
    #[serde(default, deserialize_with = "as_one_group")]
    #[schemars(with = "Option<Pieces>")]
    pub dry_sequence_breakers: Option<Vec<Pieces>>,

    /// Keep the logits within N standard deviations of the highest; 0 or less is off
    #[arg(long, alias = "top-nsigma", value_name = "N", allow_negative_numbers = true)]
    pub top_n_sigma: Option<f32>,

    /// Keep the K likeliest tokens; 0 is off [default: the model's, else 0]
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    #[serde(default, deserialize_with = "optional_whole")]
    pub top_k: Option<i64>,

    /// Keep the tokens nearest the expected surprise until they add up to P; 1 is off
    #[arg(long, alias = "typical", value_name = "P", allow_negative_numbers = true)]
    pub typical_p: Option<f32>,

    /// Keep the fewest tokens whose probabilities add up to P; 1 is off [default: the model's, else 1]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub top_p: Option<f32>,

    /// Drop tokens less than P times as likely as the likeliest; 0 is off [default: the model's, else 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub min_p: Option<f32>,

    /// How often XTC drops all but the least likely of the tokens that reach its threshold
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub xtc_probability: Option<f32>,

    /// XTC's threshold; above 0.5 is off [default: 0.1]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub xtc_threshold: Option<f32>,

    /// Randomness of sampling; 0 always takes the likeliest token that is left [default: the
    /// model's, else 1]
    #[arg(long, visible_alias = "temp", value_name = "T", allow_negative_numbers = true)]
    pub temperature: Option<f32>,

    /// Steer the reply's surprise with mirostat 1 or 2; 0 is off
    #[arg(long, value_name = "VERSION")]
    #[serde(default, deserialize_with = "optional_whole")]
    pub mirostat: Option<usize>,

    /// Mirostat's target surprise, in bits [default: 5]
    #[arg(long, alias = "mirostat-ent", value_name = "X", allow_negative_numbers = true)]
    pub mirostat_tau: Option<f32>,

    /// Mirostat's learning rate [default: 0.1]
    #[arg(long, alias = "mirostat-lr", value_name = "X", allow_negative_numbers = true)]
    pub mirostat_eta: Option<f32>,

    /// No stop token or stop string ends a reply shorter than this
    #[arg(long, value_name = "N")]
    #[serde(default, deserialize_with = "optional_whole")]
    pub min_tokens: Option<usize>,

    /// How many replies to generate for each prompt [default: 1]
    // The flag has the field's other name, because `--n` looks like `-n`, the length of a reply.
    #[arg(long = "n-cmpl", alias = "n", value_name = "N")]
    #[serde(default, deserialize_with = "optional_whole")]
    pub n: Option<usize>,

    /// Makes sampling repeatable; -1 is a new random seed for each request
    #[arg(short, long, value_name = "N", allow_negative_numbers = true)]
    #[serde(default, deserialize_with = "optional_whole")]
    pub seed: Option<i64>,

    /// Report the logprob of each token, and of the N likeliest at its position
    #[arg(long, value_name = "N")]
    #[serde(default, deserialize_with = "optional_whole")]
    pub n_probs: Option<usize>,
}

impl SamplingOptions {
    /// Fills what is unset here from `fallback`.
    pub fn or(self, mut fallback: Self) -> Self {
        // These two fields set the same option, so neither is inherited if one is given.
        if self.repeat_penalty.or(self.repetition_penalty).is_some() {
            (fallback.repeat_penalty, fallback.repetition_penalty) = (None, None);
        }
        let penalties_count_prompt = self.penalties_count_prompt;
        macro_rules! layered {
            ($($field:ident),*) => {
                Self { $($field: self.$field.or(fallback.$field),)* penalties_count_prompt }
            };
        }
        layered! {
            logit_bias, repeat_penalty, repetition_penalty, repeat_last_n, frequency_penalty,
            presence_penalty, dry_multiplier, dry_base, dry_allowed_length, dry_penalty_last_n,
            dry_sequence_breakers, top_n_sigma, top_k, typical_p, top_p, min_p, xtc_probability,
            xtc_threshold, temperature, mirostat, mirostat_tau, mirostat_eta, min_tokens, n, seed,
            n_probs
        }
    }
}
