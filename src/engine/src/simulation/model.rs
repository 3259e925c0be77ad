//! A model made of hashes. Every bit of its logits depends on every key and state that it reads.

use slabserve_core::{
    BLOCK_TOKENS, Image, SampledToken, SamplingInput, StateKind, TokenId, Variant,
};

pub const VOCAB_SIZE: usize = 8;

/// About one position in this many has NaN logits.
const NAN_ODDS: u64 = 600;

pub fn mix(one: u64, other: u64) -> u64 {
    let product = (one.rotate_left(23) ^ other).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 31
}

/// What the model reads at one position: a token, or one token's share of an image.
#[derive(Clone, Copy)]
pub enum Embedding {
    Token(TokenId),
    Image(u64),
}

pub fn image_embedding(image: &Image, offset: usize) -> Embedding {
    Embedding::Image(mix(image.frames[0][0].into(), offset as u64))
}

/// The model's output at one position. The hash is also that position's key and recurrent state.
#[derive(Clone, Copy)]
pub struct Hidden {
    pub hash: u64,
    token: TokenId,
}

/// `key` reads an earlier position's key from a pool, and `state` is the recurrent state so far.
pub fn forward(
    pools: &[StateKind],
    variant: Variant,
    (position, embedding): (usize, Embedding),
    state: Option<u64>,
    key: impl Fn(usize, usize) -> u64,
) -> Hidden {
    let (token, input) = match embedding {
        Embedding::Token(token) => (token, token.into()),
        Embedding::Image(hash) => (0, hash),
    };
    let adapter = variant.adapter.map_or(0, |adapter| adapter.0 as u64 + 1);
    let parts = [position as u64, adapter, variant.is_long.into(), state.unwrap_or(0)];
    let mut hash = parts.into_iter().fold(input, mix);
    for (pool, kind) in pools.iter().enumerate() {
        let first = kind.window().map_or(0, |window| (position + 1).saturating_sub(window));
        let sink = 0..if kind.keeps_sink() { first.min(BLOCK_TOKENS) } else { 0 };
        hash = sink.chain(first..position).map(|earlier| key(pool, earlier)).fold(hash, mix);
    }
    Hidden { hash, token }
}

/// Returns `None` for NaN logits. A token mostly follows from the last one, so drafts are often right.
pub fn sample(hidden: Hidden, input: &SamplingInput) -> Option<SampledToken> {
    if hidden.hash.is_multiple_of(NAN_ODDS) {
        return None;
    }
    let noise = |salt: u64| (mix(hidden.hash, salt) >> 44) as f32 / (1 << 20) as f32;
    let likeliest = (hidden.token + 1) % 5;
    let raw: [f32; VOCAB_SIZE] =
        std::array::from_fn(|id| noise(id as u64) + if id as u32 == likeliest { 0.8 } else { 0.0 });

    let SamplingInput { adjustments, allowed, params } = input;
    let mut logits = raw;
    for adjustment in adjustments {
        logits[adjustment.token as usize] = adjustment.apply(logits[adjustment.token as usize]);
    }
    // The request's randomness, and mirostat's running state, each favour one token.
    let favoured = (params.uniform * VOCAB_SIZE as f32) as usize;
    logits[favoured] += params.temperature;
    if params.mirostat != 0 {
        logits[params.mirostat_mu.to_bits() as usize % VOCAB_SIZE] += 0.5;
    }
    let is_allowed = |&id: &usize| allowed.as_ref().is_none_or(|mask| mask[0] >> id & 1 == 1);
    let candidates = (0..VOCAB_SIZE).filter(is_allowed).filter(|&id| logits[id].is_finite());
    let best = candidates.max_by(|&one, &other| logits[one].total_cmp(&logits[other]));
    let token = Some(params.forced_token as usize).filter(|&id| id < VOCAB_SIZE).or(best);
    Some(SampledToken {
        token: token.unwrap_or(0) as TokenId,
        logprob: raw[token.unwrap_or(0)],
        surprise: token.map(|token| 8.0 * raw[token]),
        top_logprobs: (0..params.top_logprobs).map(|id| (id, raw[id as usize])).collect(),
    })
}
