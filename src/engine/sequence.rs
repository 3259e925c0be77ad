//! What the engine keeps for a request. The scheduler has its tokens and blocks.

use std::time::Instant;

use slabserve_kernels::{Draw, Drawn};
use slabserve_scheduler::{End, Outcome};
use tokio::sync::mpsc::UnboundedSender;

use crate::request::{Failure, FinishReason, Logprobs, Sampling, Token, TokenEvent, TokenId};
use crate::telemetry;

/// For a row whose token nobody will read.
pub const UNWATCHED: Draw = Draw {
    temperature: 0.0,
    top_k: u32::MAX,
    top_p: 1.0,
    min_p: 0.0,
    uniform: 0.0,
    alternatives: 0,
};

pub struct Sequence {
    pub sampling: Sampling,
    pub stop_tokens: Vec<TokenId>,
    /// Never full, so a slow reader delays nobody. `max_tokens` bounds what it can hold.
    pub events: UnboundedSender<TokenEvent>,
    /// Until its first step.
    pub queued_at: Option<Instant>,
    pub started: bool,
}

impl Sequence {
    pub fn note_scheduled(&mut self) {
        if let Some(queued_at) = self.queued_at.take() {
            telemetry::record_queue_time(queued_at.elapsed());
        }
    }

    /// For the token at `position`. It depends on nothing but this request.
    pub fn draw(&self, position: usize) -> Draw {
        let sampling = &self.sampling;
        Draw {
            temperature: sampling.temperature,
            top_k: sampling.filters.top_k.and_then(|k| k.try_into().ok()).unwrap_or(u32::MAX),
            top_p: sampling.filters.top_p,
            min_p: sampling.filters.min_p,
            uniform: uniform(sampling.seed, position),
            alternatives: sampling.logprobs.unwrap_or(0) as u32,
        }
    }

    pub fn outcome(&self, drawn: &Drawn) -> Outcome {
        let token = drawn.token;
        if self.stop_tokens.contains(&token) { Outcome::Stop(token) } else { Outcome::Token(token) }
    }

    /// Only the first call sends.
    pub fn send_start(&mut self, cached_tokens: usize) {
        if !std::mem::replace(&mut self.started, true) {
            self.send(TokenEvent::Started { cached_tokens, scores: Vec::new() });
        }
    }

    pub fn send_token(&self, drawn: Drawn) {
        let Drawn { token: id, logprob: chosen, alternatives: top } = drawn;
        let logprobs = self.sampling.logprobs.map(|_| Logprobs { chosen, top });
        self.send(TokenEvent::Token(Token { id, logprobs }));
    }

    pub fn send_end(self, end: End) {
        self.send(match end {
            End::Stop => TokenEvent::Finished(FinishReason::Stop),
            End::Length => TokenEvent::Finished(FinishReason::Length),
            End::Failed => TokenEvent::Failed(Failure::Internal(
                "the model gave NaN or infinite logits".into(),
            )),
        });
    }

    /// If the reader has gone, its cancellation is on the way.
    fn send(&self, event: TokenEvent) {
        _ = self.events.send(event);
    }
}

/// Output `position` of SplitMix64, written out so that no upgrade can change a seeded reply.
fn uniform(seed: u64, position: usize) -> f32 {
    let mix = |mut z: u64| {
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    };
    let state = mix(seed).wrapping_add((position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    (mix(state) >> (u64::BITS - f32::MANTISSA_DIGITS)) as f32 / (1 << f32::MANTISSA_DIGITS) as f32
}

#[cfg(test)]
mod tests {
    use super::uniform;

    #[test]
    fn b3_draws_are_uniform_along_positions_and_across_seeds() {
        for draw in [|n| uniform(0, n), |n| uniform(n as u64, 7)] as [fn(usize) -> f32; 2] {
            let mut bins = [0; 10];
            (0..100_000).for_each(|n| bins[(draw(n) * 10.0) as usize] += 1);
            assert!(bins.iter().all(|count| (9_600..10_400).contains(count)), "{bins:?}");
        }
    }
}
