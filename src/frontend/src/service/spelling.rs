//! Gives the engine's logprobs their tokens' bytes and offsets in the text.

use crate::request::{Candidate, Echo, Logprobs, TokenId, TokenLogprobs};
use crate::text::{Detokenizer, Start, Vocabulary};

/// What OpenAI reports for an impossible token.
const LOWEST_LOGPROB: f32 = -9999.0;

pub fn spell_out(
    vocabulary: &Vocabulary,
    id: TokenId,
    logprobs: Logprobs,
    text_offset: usize,
) -> TokenLogprobs {
    let candidate = |(id, logprob): (TokenId, f32)| Candidate {
        id,
        bytes: vocabulary.bytes(id).to_vec(),
        logprob: logprob.max(LOWEST_LOGPROB),
    };
    TokenLogprobs {
        chosen: candidate((id, logprobs.chosen)),
        top: logprobs.top.into_iter().map(candidate).collect(),
        text_offset,
    }
}

/// `prompt_logprobs` are those of all tokens but the first, or none.
pub fn echo(
    vocabulary: &Vocabulary,
    token_ids: Vec<TokenId>,
    prompt_logprobs: Vec<Logprobs>,
) -> Echo {
    let mut detokenizer = Detokenizer::new(vocabulary, Start::NewText);
    let mut prompt_logprobs = [None].into_iter().chain(prompt_logprobs.into_iter().map(Some));
    let (mut text, mut chars, mut logprobs) = (String::new(), 0, Vec::new());
    for (at, &id) in token_ids.iter().enumerate() {
        logprobs.extend(
            prompt_logprobs.next().flatten().map(|it| spell_out(vocabulary, id, it, chars)),
        );
        // A leading BOS is the tokenizer's, not the caller's.
        if at > 0 || !vocabulary.is_bos(id) {
            let decoded = detokenizer.push(vocabulary.bytes(id));
            chars += decoded.chars().count();
            text += &decoded;
        }
    }
    let first_token = vocabulary.bytes(token_ids[0]).to_vec();
    Echo { text: text + &detokenizer.finish(), token_ids, first_token, logprobs }
}
