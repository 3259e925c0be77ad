//! The scales and biases of a panel on the CPU. They are kept as small as their format allows,
//! since a lone token is bound by the bytes that it reads, and are widened for each matmul.

use half::f16;
use pulp::Simd;

use crate::cpu::{Lanes, PANEL, Stored, from_fn, prefetch, widest, with_stored};
use crate::quantized::numbers::{exponent_of, from_fp8, power_of_two, to_fp8};
use crate::quantized::{Rows, SUPER_BLOCK};
use crate::{Factors, Format};

/// How far ahead of its reads a matmul prefetches. Factors and codes are one stream.
pub const PREFETCH_BYTES: usize = 2048;

/// A group's scales and biases.
pub type Widened = [Lanes; 2];

/// Sixteen bytes: a small number for each of a panel's outputs, or a part of wider ones.
type Line = [u8; PANEL];

#[derive(Clone, Copy)]
pub struct PanelFactors {
    format: Format,
    inputs: usize,
    /// With a scale of one and no stored bias, a weight is `level * step - offset`.
    step: f32,
    offset: f32,
}

impl PanelFactors {
    pub fn new(format: Format, inputs: usize, [step, offset]: [f32; 2]) -> Self {
        Self { format, inputs, step, offset }
    }

    pub fn groups(self) -> usize {
        self.inputs / self.format.scheme.group(self.inputs)
    }

    /// The size, in whole cache lines.
    pub fn bytes(self) -> usize {
        (PANEL * self.format.factor_bytes(self.inputs)).next_multiple_of(size_of::<Lanes>())
    }

    /// The groups that share a unit.
    fn span(self) -> usize {
        SUPER_BLOCK / self.format.scheme.group(self.inputs)
    }

    /// Stores the factors of up to sixteen rows, in the order in which `widen` reads them.
    pub fn pack(self, rows: &Rows, bytes: &mut [u8]) {
        let groups = self.groups();
        for output in 0..rows.scales.len() / groups {
            let mut column = Column { rest: &mut *bytes, output };
            for (group, at) in (output * groups..(output + 1) * groups).enumerate() {
                let (scale, bias) = (rows.scales[at], rows.biases.get(at).copied().unwrap_or(0.0));
                match self.format.factors {
                    Factors::Pairs(float) => with_stored!(float, |W| {
                        column.push_float::<W>(scale);
                        column.push_float::<W>(bias);
                    }),
                    Factors::Scales(float) => {
                        with_stored!(float, |W| column.push_float::<W>(scale))
                    }
                    Factors::ZeroPoints(float) => {
                        with_stored!(float, |W| column.push_float::<W>(scale));
                        column.push_byte((-bias / scale).round() as u8);
                    }
                    Factors::Exponents => column.push_byte(exponent_of(scale)),
                    Factors::Fp8 => {
                        let [unit, _] = rows.units[output];
                        if group == 0 {
                            column.push_float::<f32>(unit);
                        }
                        column.push_byte(to_fp8(scale / unit));
                    }
                    Factors::Nested { has_bias } => {
                        let units = &rows.units[at / self.span()][..1 + usize::from(has_bias)];
                        if group.is_multiple_of(self.span()) {
                            units.iter().for_each(|&unit| column.push_float::<f16>(unit));
                        }
                        for (factor, unit) in [scale, bias].into_iter().zip(units) {
                            column.push_byte(((factor / unit).round() as i8).cast_unsigned());
                        }
                    }
                }
            }
        }
    }

    /// Fills `wide` with the scale and the bias that turn each group's levels into values.
    pub fn widen(self, bytes: &[u8], wide: &mut [Widened]) {
        let mut lines = Lines(bytes.as_chunks().0);
        widest!(|simd| match self.format.factors {
            Factors::Pairs(float) => with_stored!(float, |W| for wide in wide {
                *wide = [lines.floats::<W>(simd), lines.floats::<W>(simd)];
            }),
            Factors::Scales(float) => with_stored!(float, |W| for wide in wide {
                *wide = self.centered(lines.floats::<W>(simd));
            }),
            Factors::ZeroPoints(float) => with_stored!(float, |W| for wide in wide {
                let scales = lines.floats::<W>(simd);
                *wide = [scales, lines.times(&scales, |zero| -f32::from(zero))];
            }),
            Factors::Exponents => {
                for wide in wide {
                    *wide = self.centered(lines.times(&Lanes([1.0; PANEL]), power_of_two));
                }
            }
            Factors::Fp8 => {
                let units = lines.floats::<f32>(simd);
                for wide in wide {
                    *wide = self.centered(lines.times(&units, from_fp8));
                }
            }
            Factors::Nested { has_bias: false } => {
                for wide in wide.chunks_mut(self.span()) {
                    let units = lines.floats::<f16>(simd);
                    for wide in wide {
                        *wide = self.centered(lines.times(&units, signed));
                    }
                }
            }
            Factors::Nested { has_bias: true } => {
                for wide in wide.chunks_mut(self.span()) {
                    let units = [lines.floats::<f16>(simd), lines.floats::<f16>(simd)];
                    for wide in wide {
                        *wide = [lines.times(&units[0], signed), lines.times(&units[1], signed)];
                    }
                }
            }
        })
    }

    /// The factors of a group that stores only its scales.
    #[inline(always)]
    fn centered(self, Lanes(scales): Lanes) -> Widened {
        [self.step, -self.offset].map(|factor| Lanes(from_fn(|lane| factor * scales[lane])))
    }
}

#[inline(always)]
fn signed(byte: u8) -> f32 {
    byte.cast_signed().into()
}

/// Writes one output's lane of each line in turn.
struct Column<'a> {
    rest: &'a mut [u8],
    output: usize,
}

impl Column<'_> {
    fn push(&mut self, lane: usize, bytes: &[u8]) {
        let (line, rest) = std::mem::take(&mut self.rest).split_at_mut(PANEL * bytes.len());
        line[lane * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        self.rest = rest;
    }

    fn push_byte(&mut self, byte: u8) {
        self.push(self.output, &[byte]);
    }

    fn push_float<W: Stored>(&mut self, value: f32) {
        self.push(W::place(self.output), bytemuck::bytes_of(&W::narrow(value)));
    }
}

/// Reads each line in turn.
struct Lines<'a>(&'a [Line]);

impl<'a> Lines<'a> {
    #[inline(always)]
    fn take(&mut self, count: usize) -> &'a [Line] {
        let (taken, rest) = self.0.split_at(count);
        prefetch(taken.as_ptr().wrapping_byte_add(PREFETCH_BYTES).cast());
        self.0 = rest;
        taken
    }

    #[inline(always)]
    fn floats<W: Stored>(&mut self, simd: impl Simd) -> Lanes {
        let stored = self.take(size_of::<W>()).as_flattened();
        W::widen_lanes(simd, &bytemuck::pod_read_unaligned(stored))
    }

    #[inline(always)]
    fn times(&mut self, Lanes(units): &Lanes, value: impl Fn(u8) -> f32) -> Lanes {
        let line = self.take(1)[0];
        let mut lanes = Lanes::default();
        for lane in 0..PANEL {
            lanes.0[lane] = value(line[lane]) * units[lane];
        }
        lanes
    }
}
