//! Randomness as a function of the seed, the choice and the position.

/// SplitMix64, written out so that no upgrade can change a seeded reply.
pub struct Random {
    seed: u64,
    choice: u64,
}

/// Each use of randomness has its own stream, so that turning one on does not move the other's
/// numbers.
#[derive(Clone, Copy)]
pub enum Purpose {
    Token,
    Xtc,
}

impl Random {
    pub fn new(seed: u64, choice: usize) -> Self {
        Self { seed, choice: choice as u64 }
    }

    /// Returns a number in `0..1`.
    pub fn uniform(&self, purpose: Purpose, position: usize) -> f32 {
        let stream = mix(mix(self.seed) ^ (self.choice << 1 | purpose as u64));
        let state = stream.wrapping_add((position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        (mix(state) >> (u64::BITS - f32::MANTISSA_DIGITS)) as f32
            / (1 << f32::MANTISSA_DIGITS) as f32
    }
}

fn mix(mut z: u64) -> u64 {
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}
