//! Looks up the tokens that the sampling options name.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::prompt::Preprocessor;
use crate::request::{Breakers, Failure, LogitsProcessors, Piece, Sampling, TokenId};
use crate::text::ModelText;

/// Each biased token costs a little in every step.
const MAX_BIASED_TOKENS: usize = 1 << 15;
/// The limit on the total size of the strings in one `logit_bias`.
const MAX_BIASED_TEXT_BYTES: usize = 64 << 10;

/// The grammar is left for the caller to add.
pub fn logits_processors(
    preprocessor: &Preprocessor,
    sampling: &Sampling,
) -> Result<LogitsProcessors, Failure> {
    let uses_dry = sampling.dry.multiplier != 0.0;
    let breakers = uses_dry.then(|| SpeltBreakers::new(preprocessor, &sampling.dry.breakers));
    Ok(LogitsProcessors {
        biases: biases(preprocessor, &sampling.logit_bias)?,
        breakers: breakers.transpose()?.map(|breakers| Arc::new(breakers) as _),
        grammar: None,
    })
}

fn biases(
    preprocessor: &Preprocessor,
    pairs: &[(Piece, f32)],
) -> Result<Arc<[(TokenId, f32)]>, Failure> {
    const FIELD: &str = "logit_bias";
    let (mut biases, mut text_bytes) = (BTreeMap::new(), 0);
    for (piece, bias) in pairs {
        let ids = match piece {
            Piece::Token(id) => vec![*id],
            Piece::Text(text) => {
                text_bytes += text.len();
                if text_bytes > MAX_BIASED_TEXT_BYTES {
                    let problem = format!("its strings pass {MAX_BIASED_TEXT_BYTES} bytes");
                    return Err(Failure::invalid(FIELD, problem));
                }
                preprocessor.tokenize(text, false).map_err(|it| it.rename_field("text", FIELD))?
            }
        };
        preprocessor.check_ids(&ids).map_err(|problem| Failure::invalid(FIELD, problem))?;
        ids.into_iter().for_each(|id| *biases.entry(id).or_default() += bias);
    }
    if biases.len() > MAX_BIASED_TOKENS {
        let problem = format!("{} tokens, but the limit is {MAX_BIASED_TOKENS}", biases.len());
        return Err(Failure::invalid(FIELD, problem));
    }
    for word in &preprocessor.text.bad_words {
        if let [id] = word[..]
            && preprocessor.check_ids(word).is_ok()
        {
            biases.insert(id, f32::NEG_INFINITY);
        }
    }
    Ok(biases.into_iter().collect())
}

/// DRY's sequence breakers. Matches strings on the tokens' bytes, so it does not matter how they
/// were tokenised.
struct SpeltBreakers {
    model: Arc<ModelText>,
    ids: Vec<TokenId>,
    strings: Vec<String>,
    longest: usize,
}

impl SpeltBreakers {
    fn new(preprocessor: &Preprocessor, breakers: &[Piece]) -> Result<Self, Failure> {
        let (mut ids, mut strings) = (Vec::new(), Vec::new());
        for breaker in breakers {
            match breaker {
                Piece::Token(id) => ids.push(*id),
                Piece::Text(text) => strings.extend((!text.is_empty()).then(|| text.clone())),
            }
        }
        preprocessor.check_ids(&ids).map_err(|it| Failure::invalid("dry_sequence_breakers", it))?;
        let longest = strings.iter().map(String::len).max().unwrap_or(0);
        Ok(Self { model: preprocessor.text.clone(), ids, strings, longest })
    }
}

impl Breakers for SpeltBreakers {
    fn end(&self, tokens: &[TokenId]) -> bool {
        let Some(last) = tokens.last() else { return false };
        let vocabulary = self.model.tokenizer.vocabulary();
        let reach = vocabulary.bytes(*last).len();
        let backwards = tokens.iter().rev().flat_map(|&id| vocabulary.bytes(id).iter().rev());
        let backwards: Vec<u8> = backwards.take(reach + self.longest).copied().collect();
        let ends_at = |skipped: usize, string: &String| {
            backwards[skipped..].iter().copied().take(string.len()).eq(string.bytes().rev())
        };
        self.ids.contains(last)
            || (0..reach).any(|skipped| self.strings.iter().any(|it| ends_at(skipped, it)))
    }
}
