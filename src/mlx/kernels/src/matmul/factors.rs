//! The scales and biases of a panel on the CPU. They are kept as small as their format allows,
//! since a lone token is bound by the bytes that it reads, and are widened for each matmul.

use std::ops::Range;

use half::f16;
use pulp::Simd;

use crate::cpu::{Lanes, PANEL, Stored, from_fn, widest, with_stored};
use crate::quantized::numbers::{exponent_of, from_fp8, power_of_two, to_fp8};
use crate::quantized::{Rows, SUPER_BLOCK};
use crate::{Factors, Format};

/// A group's scales and biases.
pub type Widened = [Lanes; 2];

/// Sixteen bytes: a small number for each of a panel's outputs, or a part of wider ones.
type Line = [u8; PANEL];

#[derive(Clone, Copy)]
pub struct PanelFactors {
    format: Format,
    /// The groups in a row.
    pub groups: usize,
    /// The groups that share a unit.
    span: usize,
    /// With a scale of one and no stored bias, a weight is `level * step - offset`.
    step: f32,
    offset: f32,
}

impl PanelFactors {
    pub fn new(format: Format, inputs: usize, [step, offset]: [f32; 2]) -> Self {
        let group = format.scheme.group(inputs);
        Self { format, groups: inputs / group, span: SUPER_BLOCK / group, step, offset }
    }

    /// The size for so many inputs. It keeps the codes that follow aligned for AVX2.
    pub fn bytes(format: Format, inputs: usize) -> usize {
        (PANEL * format.factor_bytes(inputs)).next_multiple_of(32)
    }

    /// Stores some groups' factors of up to sixteen rows, in the order in which `widen` reads them.
    pub fn pack(self, rows: &Rows, groups: Range<usize>, bytes: &mut [u8]) {
        for output in 0..rows.scales.len() / self.groups {
            let mut column = Column { rest: &mut *bytes, output };
            for (group, at) in groups.clone().map(|it| output * self.groups + it).enumerate() {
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
                        let units = &rows.units[at / self.span][..1 + usize::from(has_bias)];
                        if group.is_multiple_of(self.span) {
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

    /// Takes the stored factors of each panel, and fills in the scale and the bias that turn each
    /// group's levels into values.
    #[inline(always)]
    pub fn widen<'a>(&self, panels: impl Iterator<Item = (&'a [u8], &'a mut [Widened])>) {
        widest!(|simd| for (bytes, wide) in panels {
            self.widen_panel(simd, Lines(bytes.as_chunks().0), wide);
        })
    }

    #[inline(always)]
    fn widen_panel(self, simd: impl Simd, mut lines: Lines, wide: &mut [Widened]) {
        match self.format.factors {
            Factors::Pairs(float) => with_stored!(float, |W| for wide in wide {
                *wide = [lines.floats::<W>(simd), lines.floats::<W>(simd)];
            }),
            Factors::Scales(float) => with_stored!(float, |W| for wide in wide {
                *wide = self.centered(simd, lines.floats::<W>(simd));
            }),
            Factors::ZeroPoints(float) => with_stored!(float, |W| for wide in wide {
                let scales = lines.floats::<W>(simd);
                *wide = [scales, lines.times(simd, &scales, |zero| -f32::from(zero))];
            }),
            Factors::Exponents => {
                for wide in wide {
                    *wide =
                        self.centered(simd, lines.times(simd, &Lanes([1.0; PANEL]), power_of_two));
                }
            }
            Factors::Fp8 => {
                let units = lines.floats::<f32>(simd);
                for wide in wide {
                    *wide = self.centered(simd, lines.times(simd, &units, from_fp8));
                }
            }
            Factors::Nested { has_bias: false } => {
                for wide in wide.chunks_mut(self.span) {
                    let units = lines.floats::<f16>(simd);
                    for wide in wide {
                        *wide = self.centered(simd, lines.times(simd, &units, signed));
                    }
                }
            }
            Factors::Nested { has_bias: true } => {
                for wide in wide.chunks_mut(self.span) {
                    let units = [lines.floats::<f16>(simd), lines.floats::<f16>(simd)];
                    for wide in wide {
                        *wide = [
                            lines.times(simd, &units[0], signed),
                            lines.times(simd, &units[1], signed),
                        ];
                    }
                }
            }
        }
    }

    /// The factors of a group that stores only its scales.
    #[inline(always)]
    fn centered(self, simd: impl Simd, scales: Lanes) -> Widened {
        [scales.scaled(simd, self.step), scales.scaled(simd, -self.offset)]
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
        self.0 = rest;
        taken
    }

    #[inline(always)]
    fn floats<W: Stored>(&mut self, simd: impl Simd) -> Lanes {
        let stored = self.take(size_of::<W>()).as_flattened();
        W::widen_lanes(simd, &bytemuck::pod_read_unaligned(stored))
    }

    #[inline(always)]
    fn times(&mut self, simd: impl Simd, units: &Lanes, value: impl Fn(u8) -> f32) -> Lanes {
        let line = &self.take(1)[0];
        Lanes(from_fn(|lane| value(line[lane]))).times(simd, units)
    }
}
