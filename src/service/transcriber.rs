//! One reply's tokens to text: detokenise, then match stop strings.

use std::sync::Arc;

use crate::request::{Candidate, Logprobs, Output, Token, TokenId, TokenLogprobs, Usage};
use crate::text::{Detokenizer, ModelText, StopMatcher};

/// What OpenAI reports for an impossible token.
const LOWEST_LOGPROB: f32 = -9999.0;

pub struct Transcriber {
    model: Arc<ModelText>,
    detokenizer: Detokenizer,
    stops: StopMatcher,
    decoded_chars: usize,
    usage: Usage,
}

impl Transcriber {
    pub fn new(
        model: Arc<ModelText>,
        detokenizer: Detokenizer,
        stops: StopMatcher,
        prompt_tokens: usize,
    ) -> Self {
        let usage = Usage { prompt_tokens, ..Usage::default() };
        Self { model, detokenizer, stops, decoded_chars: 0, usage }
    }

    pub fn set_cached_tokens(&mut self, count: usize) {
        self.usage.cached_tokens = count;
    }

    pub fn push(&mut self, Token { id, logprobs }: Token) -> Output {
        let logprobs = Vec::from_iter(logprobs.map(|logprobs| self.spell_out(id, logprobs)));
        let vocabulary = self.model.tokenizer.vocabulary();
        let hidden = vocabulary.is_special(id) || self.model.eos_tokens.contains(&id);
        let decoded = self.detokenizer.push(if hidden { &[] } else { vocabulary.bytes(id) });
        self.decoded_chars += decoded.chars().count();
        self.usage.completion_tokens += 1;
        Output { text: self.stops.push(&decoded), token_ids: vec![id], logprobs }
    }

    /// The text that was still held back when the tokens ended.
    pub fn finish(&mut self) -> String {
        self.stops.push(&self.detokenizer.finish()) + &self.stops.finish()
    }

    pub fn met_stop_string(&self) -> bool {
        self.stops.stopped()
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }

    fn spell_out(&self, id: TokenId, logprobs: Logprobs) -> TokenLogprobs {
        let candidate = |(id, logprob): (TokenId, f32)| Candidate {
            id,
            bytes: self.model.tokenizer.vocabulary().bytes(id).to_vec(),
            logprob: logprob.max(LOWEST_LOGPROB),
        };
        TokenLogprobs {
            chosen: candidate((id, logprobs.chosen)),
            top: logprobs.top.into_iter().map(candidate).collect(),
            text_offset: self.decoded_chars,
        }
    }
}
