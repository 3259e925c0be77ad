//! The one form in which any format reaches a kernel.

use super::Scheme;
use super::numbers::from_fp8;

/// Some rows of a quantised matrix, in memory.
#[derive(Default)]
pub(crate) struct Rows {
    /// The codes, row by row, packed from the lowest bit up.
    pub packed: Vec<u8>,
    /// One for each row and group.
    pub scales: Vec<f32>,
    /// Like `scales`, but empty unless the scheme is affine.
    pub biases: Vec<f32>,
    /// The units of the scales and of the biases, already multiplied into both: one pair for each
    /// super-block of `Factors::Nested` or each row of `Factors::Fp8`, and otherwise none.
    pub units: Vec<[f32; 2]>,
}

impl Rows {
    pub fn values(&self, scheme: Scheme) -> Vec<f32> {
        let (codes, levels) = (self.codes(scheme.bits()), scheme.levels());
        let mut values = Vec::with_capacity(codes.len());
        let group = codes.len().checked_div(self.scales.len()).unwrap_or(1);
        for (index, (codes, scale)) in codes.chunks(group).zip(&self.scales).enumerate() {
            let codes = codes.iter().copied();
            match (levels, self.biases.get(index)) {
                (_, Some(bias)) => values.extend(codes.map(|it| f32::from(it) * scale + bias)),
                (Some(levels), _) => values.extend(codes.map(|it| levels[usize::from(it)] * scale)),
                (None, None) => values.extend(codes.map(|it| from_fp8(it) * scale)),
            }
        }
        values
    }

    /// Unpacks the codes into one byte each.
    pub fn codes(&self, bits: usize) -> Vec<u8> {
        match bits {
            2 => unpack::<2>(&self.packed),
            3 => unpack::<3>(&self.packed),
            4 => unpack::<4>(&self.packed),
            5 => unpack::<5>(&self.packed),
            6 => unpack::<6>(&self.packed),
            _ => self.packed.clone(),
        }
    }

    /// Packs and appends codes of one byte each. Unless they have 8 bits, they come in eights.
    pub fn push_codes(&mut self, codes: &[u8], bits: usize) {
        match bits {
            2 => pack::<2>(codes, &mut self.packed),
            3 => pack::<3>(codes, &mut self.packed),
            4 => pack::<4>(codes, &mut self.packed),
            5 => pack::<5>(codes, &mut self.packed),
            6 => pack::<6>(codes, &mut self.packed),
            _ => self.packed.extend(codes),
        }
    }

    /// Gives each scale that has no bias yet the one that makes the middle code zero.
    pub fn center(&mut self, scheme: Scheme) {
        if scheme.is_affine() {
            let scales = &self.scales[self.biases.len()..];
            self.biases.extend(scales.iter().map(|scale| -scheme.middle() * scale));
        }
    }

    pub fn append(&mut self, other: Self) {
        self.packed.extend(other.packed);
        self.scales.extend(other.scales);
        self.biases.extend(other.biases);
        self.units.extend(other.units);
    }
}

/// A word with a one at the start of each lane, for lanes of one, two and four pairs of bytes.
const LANES: [(usize, u64); 3] = [(1, 0x0001_0001_0001_0001), (2, 0x0000_0001_0000_0001), (4, 1)];

/// Each pass closes the gap between the two halves of every lane.
fn pack<const BITS: usize>(codes: &[u8], packed: &mut Vec<u8>) {
    let start = packed.len();
    packed.resize(start + codes.len() / 8 * BITS, 0);
    for (bytes, eight) in
        packed[start..].as_chunks_mut::<BITS>().0.iter_mut().zip(codes.as_chunks().0)
    {
        let mut word = u64::from_le_bytes(*eight);
        for (count, ones) in LANES {
            let low = ones * ((1 << (count * BITS)) - 1);
            word = word & low | (word >> (count * 8) & low) << (count * BITS);
        }
        bytes.copy_from_slice(&word.to_le_bytes()[..BITS]);
    }
}

fn unpack<const BITS: usize>(packed: &[u8]) -> Vec<u8> {
    let eight = |bytes: &[u8; BITS]| {
        let mut padded = [0; 8];
        padded[..BITS].copy_from_slice(bytes);
        let mut word = u64::from_le_bytes(padded);
        for (count, ones) in LANES.into_iter().rev() {
            let low = ones * ((1 << (count * BITS)) - 1);
            word = word & low | (word >> (count * BITS) & low) << (count * 8);
        }
        word.to_le_bytes()
    };
    packed.as_chunks().0.iter().map(eight).collect::<Vec<_>>().into_flattened()
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn codes_are_packed_from_the_lowest_bit_up() {
        let mut rng = SmallRng::seed_from_u64(1);
        for bits in [2, 3, 4, 5, 6, 8] {
            let codes: Vec<u8> = (0..64).map(|_| rng.random::<u8>() >> (8 - bits)).collect();
            let mut rows = Rows::default();
            rows.push_codes(&codes, bits);
            for bit in 0..64 * bits {
                assert_eq!(
                    rows.packed[bit / 8] >> (bit % 8) & 1,
                    codes[bit / bits] >> (bit % bits) & 1
                );
            }
            assert_eq!(rows.codes(bits), codes);
        }
    }
}
