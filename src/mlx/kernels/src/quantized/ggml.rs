//! The types of tensors in GGUF files. A quantised one is a run of blocks, each with its codes and
//! its factors.

use std::ops::Range;

use anyhow::{Result, bail};
use half::f16;

use super::numbers::power_of_two;
use super::{Bytes, Codes, Factors, Format, Quantized, Rows, SUPER_BLOCK, Scheme};
use crate::cpu::vectorized;
use crate::{Float, Origin, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types, reason = "these are the names that people know")]
pub enum GgmlType {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    BF16 = 30,
    MXFP4 = 39,
}

use GgmlType::*;

const UNSUPPORTED: [(u32, &str); 18] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
];

impl GgmlType {
    pub const ALL: [Self; 16] = [
        F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS,
        MXFP4,
    ];

    pub fn from_id(id: u32) -> Result<Self> {
        if let Some(kind) = Self::ALL.into_iter().find(|&kind| kind as u32 == id) {
            return Ok(kind);
        }
        let name = UNSUPPORTED.iter().find(|it| it.0 == id);
        let name = name.map_or(format!("number {id}"), |it| it.1.into());
        let supported = Self::ALL.map(|kind| format!("{kind:?}")).join(", ");
        bail!("the type {name} is not supported; use a file that has only {supported}")
    }

    /// The size of so many elements, unless they are not whole blocks or it overflows.
    pub fn bytes(self, elements: u64) -> Option<u64> {
        let [weights, bytes] = self.block().map(|it| it as u64);
        (elements / weights).checked_mul(bytes).filter(|_| elements.is_multiple_of(weights))
    }

    /// The weights and the bytes of a block.
    pub fn block(self) -> [usize; 2] {
        match self {
            F32 => [1, 4],
            F16 | BF16 => [1, 2],
            MXFP4 => [32, 17],
            Q4_0 | IQ4_NL => [32, 18],
            Q4_1 => [32, 20],
            Q5_0 => [32, 22],
            Q5_1 => [32, 24],
            Q8_0 => [32, 34],
            Q2_K => [SUPER_BLOCK, 84],
            Q3_K => [SUPER_BLOCK, 110],
            IQ4_XS => [SUPER_BLOCK, 136],
            Q4_K => [SUPER_BLOCK, 144],
            Q5_K => [SUPER_BLOCK, 176],
            Q6_K => [SUPER_BLOCK, 210],
        }
    }

    /// `None` for floats.
    pub fn format(self) -> Option<Format> {
        let affine = |bits, group| Scheme::Affine { bits, group };
        let (scales, pairs) = (Factors::Scales(Float::F16), Factors::Pairs(Float::F16));
        let nested = |has_bias| Factors::Nested { has_bias };
        Some(match self {
            F32 | F16 | BF16 => return None,
            Q4_0 => affine(4, 32).with(scales),
            Q4_1 => affine(4, 32).with(pairs),
            Q5_0 => affine(5, 32).with(scales),
            Q5_1 => affine(5, 32).with(pairs),
            Q8_0 => affine(8, 32).with(scales),
            Q2_K => affine(2, 16).with(nested(true)),
            Q3_K => affine(3, 16).with(nested(false)),
            Q4_K => affine(4, 32).with(nested(true)),
            Q5_K => affine(5, 32).with(nested(true)),
            Q6_K => affine(6, 16).with(nested(false)),
            IQ4_NL => Scheme::Iq4Nl.with(scales),
            IQ4_XS => Scheme::Iq4Nl.with(nested(false)),
            MXFP4 => Scheme::Mxfp4.with(Factors::Exponents),
        })
    }

    /// Appends a run of whole blocks.
    pub(super) fn read(self, file: &Bytes, elements: Range<usize>, into: &mut Rows) -> Result<()> {
        let Some(Format { scheme, .. }) = self.format() else { bail!("{self:?} has no codes") };
        let [weights, bytes] = self.block();
        let blocks = file.read(elements.start / weights * bytes..elements.end / weights * bytes)?;
        let mut codes = vec![0; elements.len()];
        vectorized!(|_simd| for (block, codes) in
            blocks.chunks_exact(bytes).zip(codes.chunks_exact_mut(weights))
        {
            self.codes_of(block, codes);
            self.factors_of(block, into);
        });
        into.push_codes(&codes, scheme.bits());
        Ok(())
    }

    /// Fills `codes`, which start as zeros.
    #[inline(always)]
    fn codes_of(self, block: &[u8], codes: &mut [u8]) {
        match self {
            F32 | F16 | BF16 => {}
            Q4_0 | Q4_1 | IQ4_NL | MXFP4 => {
                add_plane::<4, 16>(&block[block.len() - 16..], 0, codes)
            }
            Q5_0 | Q5_1 => {
                add_plane::<1, 1>(&block[block.len() - 20..][..4], 4, codes);
                add_plane::<4, 16>(&block[block.len() - 16..], 0, codes);
            }
            Q8_0 => codes.iter_mut().zip(&block[2..]).for_each(|(code, it)| *code = it ^ 0x80),
            Q2_K => add_plane::<2, 32>(&block[16..80], 0, codes),
            Q3_K => {
                add_plane::<1, 32>(&block[..32], 2, codes);
                add_plane::<2, 32>(&block[32..96], 0, codes);
            }
            Q4_K => add_plane::<4, 32>(&block[16..], 0, codes),
            Q5_K => {
                add_plane::<1, 32>(&block[16..48], 4, codes);
                add_plane::<4, 32>(&block[48..], 0, codes);
            }
            Q6_K => {
                add_plane::<4, 64>(&block[..128], 0, codes);
                add_plane::<2, 32>(&block[128..192], 4, codes);
            }
            IQ4_XS => add_plane::<4, 16>(&block[8..], 0, codes),
        }
    }

    #[inline(always)]
    fn factors_of(self, block: &[u8], into: &mut Rows) {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        let mut small = [[0; 16]; 2];
        let [scales, biases] = &mut small;
        // The units, the numbers of scales and of biases, and what the scales were raised by.
        let (units, counts, raised) = match self {
            F32 | F16 | BF16 => return,
            MXFP4 => return into.scales.push(power_of_two(block[0])),
            Q4_0 | Q5_0 | Q8_0 | IQ4_NL => return into.scales.push(half(0)),
            Q4_1 | Q5_1 => {
                into.scales.push(half(0));
                return into.biases.push(half(2));
            }
            Q2_K => {
                add_plane::<4, 16>(&block[..16], 0, small.as_flattened_mut());
                ([half(80), -half(82)], [16, 16], 0)
            }
            Q3_K => {
                add_plane::<4, 8>(&block[96..104], 0, scales);
                add_plane::<2, 4>(&block[104..108], 4, scales);
                ([half(108), 0.0], [16, 0], 32)
            }
            Q4_K | Q5_K => {
                // The last four of each kind keep their top bits above the first four.
                for at in 0..4 {
                    let [scale, bias, lows] = [4, 8, 12].map(|start| block[start + at]);
                    [scales[at], scales[at + 4]] = [scale & 63, lows & 15 | scale >> 6 << 4];
                    [biases[at], biases[at + 4]] = [bias & 63, lows >> 4 | bias >> 6 << 4];
                }
                ([half(0), -half(2)], [8, 8], 0)
            }
            Q6_K => {
                scales.copy_from_slice(&block[192..208]);
                ([half(208), 0.0], [16, 0], 0)
            }
            IQ4_XS => {
                add_plane::<2, 1>(&block[2..4], 4, scales);
                add_plane::<4, 1>(&block[4..8], 0, scales);
                ([half(0), 0.0], [8, 0], 32)
            }
        };
        let whole = |byte: &u8| f32::from(byte.cast_signed() - raised);
        into.scales.extend(small[0][..counts[0]].iter().map(|it| units[0] * whole(it)));
        into.biases.extend(small[1][..counts[1]].iter().map(|it| units[1] * whole(it)));
        into.units.push(units);
    }
}

/// Sets `WIDTH` bits of each code, from bit `shift` up. Each `RUN` bytes of the plane hold a run of
/// codes in their lowest bits, the next run in the bits above, and so on.
#[inline(always)]
fn add_plane<const WIDTH: usize, const RUN: usize>(plane: &[u8], shift: usize, codes: &mut [u8]) {
    let runs = codes.as_chunks_mut::<RUN>().0.chunks_exact_mut(8 / WIDTH);
    for (bytes, runs) in plane.as_chunks::<RUN>().0.iter().zip(runs) {
        for (index, run) in runs.iter_mut().enumerate() {
            for (code, byte) in run.iter_mut().zip(bytes) {
                *code |= (byte >> (index * WIDTH) & ((1 << WIDTH) - 1)) << shift;
            }
        }
    }
}

impl Tensor {
    /// A tensor of a GGUF file. `shape` has the outermost dimension first. `float` is the type that
    /// a quantised tensor has wherever it is expanded.
    pub fn from_ggml(shape: &[usize], float: Float, kind: GgmlType, bytes: Bytes) -> Result<Self> {
        if let Some(format) = kind.format() {
            let whole = Quantized { format, codes: Codes::Ggml(kind, bytes), order: None };
            return Self::from_codes(shape, float, whole);
        }
        let float = match kind {
            F16 => Float::F16,
            BF16 => Float::Bf16,
            _ => Float::F32,
        };
        let Bytes { file, offset } = bytes;
        Ok(Self { shape: shape.to_vec(), float, origin: Origin::File { file, offset } })
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::sync::Arc;

    use super::*;

    /// For each type in turn, the fixture has random blocks and then the f32 values that the `gguf`
    /// package decodes them to.
    #[test]
    fn each_type_decodes_as_the_gguf_package_does() -> Result<()> {
        const SHAPE: [usize; 2] = [2, 512];
        let path = "../../../tests/fixtures/quantized/ggml-blocks.bin";
        let file =
            Arc::new(File::open(std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path))?);
        let mut offset = 0;
        let mut next = |kind: GgmlType| {
            let bytes = Bytes { file: file.clone(), offset };
            offset += kind.bytes(1024).unwrap();
            Tensor::from_ggml(&SHAPE, Float::F16, kind, bytes)
        };
        for kind in GgmlType::ALL {
            let (tensor, expected) = (next(kind)?, next(F32)?.to_f32()?);
            assert_eq!(tensor.to_f32()?, expected, "{kind:?}");
            assert_eq!(tensor.rows(1..2).to_f32()?, expected[512..], "{kind:?}");
        }
        assert_eq!(offset, file.metadata()?.len());
        Ok(())
    }

    #[test]
    fn a_rarer_type_is_refused_by_name_and_so_are_part_blocks() {
        let refusal = |id| GgmlType::from_id(id).unwrap_err().to_string();
        assert!(refusal(16).contains("IQ2_XXS") && refusal(16).contains("Q4_K"));
        assert!(refusal(900).contains("number 900"));
        assert_eq!(GgmlType::from_id(14).unwrap(), Q6_K);
        assert_eq!(
            [Q4_K.bytes(512), Q4_K.bytes(576), F32.bytes(u64::MAX)],
            [Some(288), None, None]
        );
    }
}
