//! Random models and requests for the simulation, and the reply that each request must get.

use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus;
use slabserve_scheduler::{
    CacheScope, End, Outcome, PoolConfig, SchedulerConfig, SeqId, ServiceClass, Share, Submission,
    TenantId, TokenId,
};

pub type Rng = Xoshiro256PlusPlus;

/// A plain, windowed, recurrent or hybrid model, with little room for anything.
pub fn random_config(rng: &mut Rng) -> SchedulerConfig {
    let mut window = || Some(pick(rng, &[1, 2, 7, 16, 17, 40]));
    let (windows, is_recurrent) = [
        (vec![None], false),
        (vec![None], false),
        (vec![window()], false),
        (vec![None, window(), window()], false),
        (vec![], true),
        (vec![None], true),
        (vec![None], true),
        (vec![window(), None], true),
    ][rng.random_range(0..8)]
    .clone();
    let pool = |window: Option<usize>| PoolConfig {
        window,
        keeps_sink: window.is_some() && rng.random_bool(0.5),
        blocks: rng.random_range(1..=14),
    };
    SchedulerConfig {
        pools: windows.into_iter().map(pool).collect(),
        state_slots: is_recurrent.then(|| pick(rng, &[1, 2, 3, 4, 6, 12])),
        prefix_cache: rng.random_bool(0.8),
        max_num_seqs: rng.random_range(1..=8),
        max_batch_tokens: pick(rng, &[1, 2, 3, 5, 8, 16, 33, 200]),
        max_overrun_tokens: 0,
        max_background_tokens: pick(rng, &[1, 9, 200]),
        max_waiting: rng.random_range(0..=8),
        max_sequence_tokens: rng.random_range(8..=120),
    }
}

/// Requests over a vocabulary of two tokens. Most repeat, continue or branch from an earlier one.
pub struct Workload {
    tenants: u32,
    max_sequence_tokens: usize,
    earlier: Vec<(Submission, Reply)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    pub tokens: Vec<TokenId>,
    pub end: Option<End>,
}

impl Workload {
    pub fn new(rng: &mut Rng, max_sequence_tokens: usize) -> Self {
        Self { tenants: rng.random_range(1..=4), max_sequence_tokens, earlier: Vec::new() }
    }

    /// The number of requests so far, which is also the next sequence's id.
    pub fn count(&self) -> u64 {
        self.earlier.len() as u64
    }

    pub fn next(&mut self, rng: &mut Rng) -> (Submission, Reply) {
        let mut request = Submission {
            seq: SeqId(self.count()),
            tenant: TenantId(rng.random_range(0..self.tenants)),
            share: Share {
                weight: pick(rng, &[1.0, 1.0, 0.1, 7.0]),
                max_running: pick(rng, &[usize::MAX, usize::MAX, usize::MAX, 1, 2]),
                max_waiting: pick(rng, &[usize::MAX, usize::MAX, usize::MAX, 0, 1]),
            },
            class: if rng.random_bool(0.2) {
                ServiceClass::Background
            } else {
                ServiceClass::Foreground
            },
            priority: rng.random_range(-1..=1),
            scope: CacheScope([rng.random_range(0..2); 32]),
            prompt: Vec::new(),
            max_tokens: rng.random_range(0..40),
            branch_points: (0..rng.random_range(0..3)).map(|_| rng.random_range(0..60)).collect(),
            computes_whole_prompt: rng.random_bool(0.1),
            pooling: None,
            media: Vec::new(),
            adapter: None,
        };
        if !self.earlier.is_empty() && rng.random_bool(0.7) {
            let (model, reply) = &self.earlier[rng.random_range(0..self.earlier.len())];
            let transcript = [model.prompt.as_slice(), &reply.tokens].concat();
            let cut = rng.random_range(0..=transcript.len());
            let kept = pick(rng, &[cut, model.prompt.len(), transcript.len()]);
            request.prompt = transcript[..kept].to_vec();
            if rng.random_bool(0.8) {
                (request.tenant, request.scope) = (model.tenant, model.scope);
            }
        }
        let room = (self.max_sequence_tokens + 2).saturating_sub(request.prompt.len());
        let longest = pick(rng, &[0, 3, 20, 20, room]);
        let added = rng.random_range(0..=longest);
        request.prompt.extend((0..added).map(|_| rng.random_range(0..2)));

        let next = (request.clone(), self.solo_reply(&request));
        self.earlier.push(next.clone());
        next
    }

    /// What a request gets with the device to itself, worked out with no scheduler.
    fn solo_reply(&self, request: &Submission) -> Reply {
        let (mut tokens, mut end) = (request.prompt.clone(), End::Length);
        let max_len = self.max_sequence_tokens.min(tokens.len() + request.max_tokens);
        while tokens.len() < max_len && end == End::Length {
            match sample(request.seq, &tokens) {
                Outcome::Token(token) => tokens.push(token),
                Outcome::Stop(token) => {
                    tokens.push(token);
                    end = End::Stop;
                }
                Outcome::Failed => end = End::Failed,
                Outcome::Paused(_) | Outcome::Discarded => unreachable!("these never pause"),
            }
        }
        Reply { tokens: tokens.split_off(request.prompt.len()), end: Some(end) }
    }
}

/// Sequences with the same tokens mostly sample the same token, but fail independently.
pub fn sample(seq: SeqId, tokens: &[TokenId]) -> Outcome {
    let mix =
        |hash: u64, word: u64| (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    let recent = tokens.iter().rev().take(8);
    let hash = recent.fold(tokens.len() as u64, |hash, &token| mix(hash, token.into()));
    let token = (hash >> 8) as TokenId % 2;
    match mix(hash, seq.0) % 199 {
        0 => Outcome::Failed,
        1..=5 => Outcome::Stop(token),
        6..=15 => Outcome::Token(1 - token),
        _ => Outcome::Token(token),
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}
