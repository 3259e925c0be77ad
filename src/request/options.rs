//! What a caller may ask for, before any check or default.

use super::optional_whole;

/// The one definition behind the flags, the HTTP fields and the gRPC message.
///
/// Layer several with [`or`](Self::or), then settle them with [`super::Sampling::resolve`].
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::Args, serde::Deserialize)]
#[command(about = None, long_about = None)]
pub struct SamplingOptions {
    /// Randomness of each draw; 0 always takes the likeliest token
    #[arg(long, visible_alias = "temp", value_name = "T", allow_negative_numbers = true)]
    pub temperature: Option<f32>,

    /// Draw from the K likeliest tokens; 0 is off
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    #[serde(default, deserialize_with = "optional_whole")]
    pub top_k: Option<i64>,

    /// Draw from the fewest tokens whose probabilities add up to P; 1 is off
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub top_p: Option<f32>,

    /// Drop tokens less than P times as likely as the likeliest; 0 is off
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub min_p: Option<f32>,

    /// Makes the draws repeatable; -1 is a new random seed for each request
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[serde(default, deserialize_with = "optional_whole")]
    pub seed: Option<i64>,

    /// Report the logprob of each token, and of the N likeliest at its position
    #[arg(long, value_name = "N")]
    #[serde(default, deserialize_with = "optional_whole")]
    pub n_probs: Option<usize>,
}

impl SamplingOptions {
    /// Fills what is unset here from `fallback`.
    pub fn or(self, fallback: Self) -> Self {
        Self {
            temperature: self.temperature.or(fallback.temperature),
            top_k: self.top_k.or(fallback.top_k),
            top_p: self.top_p.or(fallback.top_p),
            min_p: self.min_p.or(fallback.min_p),
            seed: self.seed.or(fallback.seed),
            n_probs: self.n_probs.or(fallback.n_probs),
        }
    }
}

/// How to draw a reply and when to end it.
#[derive(Clone, Debug, Default)]
pub struct ReplyOptions {
    pub sampling: SamplingOptions,
    /// Reports none even if the server does by default.
    pub without_logprobs: bool,
    /// Unset, the reply may run to the server's cap or the end of the context.
    pub max_tokens: Option<usize>,
    /// The reply ends just before the first of these.
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// Requests share cached prompts only if this is equal.
    pub cache_salt: Option<String>,
}
