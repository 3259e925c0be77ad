//! Converts the `Sampling` message to the options that every API shares.

use super::proto::{self, piece::Kind};
use crate::request::{Biases, Failure, Piece, Pieces, SamplingOptions};

impl TryFrom<proto::Sampling> for SamplingOptions {
    type Error = Failure;

    /// Names every field on both sides, so that one added to either alone does not compile.
    fn try_from(sampling: proto::Sampling) -> Result<Self, Failure> {
        macro_rules! convert {
            (alike: $($alike:ident),*; counts: $($count:ident),*; by_function: $($other:ident),*) => {{
                let proto::Sampling { $($alike,)* $($count,)* $($other,)* } = sampling;
                Self {
                    $($alike,)*
                    $($count: $count.map(|count| count as usize),)*
                    $($other: self::$other($other)?,)*
                    penalties_count_prompt: false,
                }
            }};
        }
        Ok(convert! {
            alike: repeat_penalty, repetition_penalty, repeat_last_n, frequency_penalty,
                presence_penalty, dry_multiplier, dry_base, dry_penalty_last_n, top_n_sigma, top_k,
                typical_p, top_p, min_p, xtc_probability, xtc_threshold, temperature, mirostat_tau,
                mirostat_eta, seed;
            counts: dry_allowed_length, mirostat, min_tokens, n, n_probs;
            by_function: logit_bias, dry_sequence_breakers
        })
    }
}

fn logit_bias(biases: Vec<proto::LogitBias>) -> Result<Option<Vec<Biases>>, Failure> {
    let pair = |it: proto::LogitBias| Ok((piece("logit_bias", it.token)?, it.bias));
    let pairs = biases.into_iter().map(pair).collect::<Result<Vec<_>, Failure>>()?;
    Ok((!pairs.is_empty()).then(|| vec![Biases(pairs)]))
}

fn dry_sequence_breakers(breakers: Option<proto::Pieces>) -> Result<Option<Vec<Pieces>>, Failure> {
    let Some(breakers) = breakers else { return Ok(None) };
    let pieces = breakers.values.into_iter().map(|it| piece("dry_sequence_breakers", Some(it)));
    Ok(Some(vec![Pieces(pieces.collect::<Result<_, _>>()?)]))
}

fn piece(field: &str, piece: Option<proto::Piece>) -> Result<Piece, Failure> {
    match piece.and_then(|piece| piece.kind) {
        Some(Kind::TokenId(id)) => Ok(Piece::Token(id)),
        Some(Kind::Text(text)) => Ok(Piece::Text(text)),
        None => Err(Failure::invalid(field, "each item needs a token_id or a text")),
    }
}
