//! Writes a tiny model in other tools' quantised formats, and beside it the weights that those
//! stand for.

use std::collections::BTreeMap;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use super::{Folder, Tensor, WEIGHTS};

const GROUP: usize = 32;

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Fp8 {
        block: Option<[usize; 2]>,
        scale: &'static str,
    },
    CompressedFp8,
    Mxfp8 {
        is_mlx: bool,
    },
    Awq,
    /// With a `zero` it is symmetric, and stores that for every group.
    Gptq {
        bits: usize,
        zero: Option<u8>,
        version: u8,
        act_order: bool,
    },
    Compressed {
        bits: usize,
        is_symmetric: bool,
    },
    CompressedInt8,
    ModelOptNvfp4,
    CompressedNvfp4,
    MlxNvfp4,
}

pub struct Written {
    pub layout: Layout,
    pub packed: Folder,
    pub dequantized: Folder,
}

/// A table of numbers, row by row.
type Table<T> = Vec<Vec<T>>;
type Stored = (Dtype, Vec<usize>, Vec<u8>);

impl Layout {
    pub fn write(self, model: impl Fn() -> Folder) -> Written {
        let mut stored = BTreeMap::new();
        let dequantized = model().with_tensors(|all| {
            for (index, (name, tensor)) in all.iter_mut().enumerate() {
                let is_layer = name.ends_with("_proj.weight") || name.contains(".experts.");
                let Some(module) = name.strip_suffix(".weight").filter(|_| is_layer) else {
                    stored.insert(
                        name.clone(),
                        (Dtype::F32, tensor.shape.clone(), floats(&tensor.values)),
                    );
                    continue;
                };
                let parts = self.quantize(tensor, index).into_iter();
                stored.extend(parts.map(|(part, it)| (format!("{module}.{part}"), it)));
            }
        });
        let views = stored.iter().map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        let bytes = safetensors::serialize(views, None).unwrap();
        let packed = model().with_bytes(WEIGHTS, |it| *it = bytes);
        let packed = packed.with_config(json!({"quantization_config": self.config()}));
        Written { layout: self, packed, dequantized }
    }

    pub fn config(self) -> Value {
        let compressed = |format: &str, weights: Value| json!({"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": {"weights": weights}}});
        match self {
            Self::Fp8 { block, .. } => json!({"quant_method": "fp8", "weight_block_size": block}),
            Self::CompressedFp8 => {
                compressed("float-quantized", json!({"type": "float", "strategy": "channel"}))
            }
            Self::Mxfp8 { is_mlx: true } => json!({"mode": "mxfp8"}),
            Self::Mxfp8 { .. } => {
                compressed("mxfp8-quantized", json!({"type": "float", "group_size": 32}))
            }
            Self::Awq => json!({"quant_method": "awq", "version": "GEMM", "q_group_size": GROUP}),
            Self::Gptq { bits, zero, version, act_order } => json!({
                "quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": zero.is_some(),
                "desc_act": act_order, "checkpoint_format": if version == 1 { "gptq" } else { "gptq_v2" },
            }),
            Self::Compressed { bits, is_symmetric } => compressed(
                "pack-quantized",
                json!({"num_bits": bits, "group_size": GROUP, "symmetric": is_symmetric}),
            ),
            Self::CompressedInt8 => compressed("int-quantized", json!({"strategy": "channel"})),
            Self::ModelOptNvfp4 => json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}),
            Self::CompressedNvfp4 => compressed(
                "nvfp4-pack-quantized",
                json!({"type": "float", "num_bits": 4, "group_size": 16}),
            ),
            Self::MlxNvfp4 => json!({"mode": "nvfp4"}),
        }
    }

    /// Rounds `weight` in place, and returns its module's tensors. `index` varies what may differ
    /// between the parts of a fused matrix.
    fn quantize(self, weight: &mut Tensor, index: usize) -> Vec<(&'static str, Stored)> {
        let (whole, width) = ([weight.shape[0], weight.shape[1]], weight.shape[1]);
        let by_run = Vec::from_iter((0..width).map(|input| input / GROUP));
        match self {
            Self::Fp8 { block, scale } => {
                let (codes, scales) = round(weight, block.unwrap_or(whole), &fp8(), |it| it);
                let mut scales = of_floats(&scales);
                scales.1.retain(|_| block.is_some());
                vec![("weight", packed(&codes, 8, Dtype::F8_E4M3)), (scale, scales)]
            }
            Self::CompressedFp8 => {
                let (codes, scales) = round(weight, [1, width], &fp8(), |it| it);
                vec![
                    ("weight", packed(&codes, 8, Dtype::F8_E4M3)),
                    ("weight_scale", of_floats(&scales)),
                ]
            }
            Self::Mxfp8 { is_mlx } => {
                let (codes, scales) = round(weight, [1, 32], &fp8(), |it| it.log2().ceil().exp2());
                let scales =
                    packed(&map(&scales, |it| (it.log2().round() + 127.0) as u8), 8, Dtype::U8);
                let (dtype, name) =
                    if is_mlx { (Dtype::U32, "scales") } else { (Dtype::F8_E4M3, "weight_scale") };
                vec![("weight", packed(&codes, 8, dtype)), (name, scales)]
            }
            Self::CompressedInt8 => {
                let levels = Vec::from_iter((0..=u8::MAX).map(|it| f32::from(it.cast_signed())));
                let (codes, scales) = round(weight, [1, width], &levels, |it| it);
                vec![("weight", packed(&codes, 8, Dtype::I8)), ("weight_scale", of_floats(&scales))]
            }
            Self::Awq => {
                let (codes, scales, zeros) = round_around_zeros(weight, 4, &by_run, false);
                let words = |table: &Table<u8>| {
                    let mut inputs = transposed(table);
                    for word in inputs.iter_mut().flat_map(|it| it.as_chunks_mut::<8>().0) {
                        *word = [0, 2, 4, 6, 1, 3, 5, 7].map(|output| word[output]);
                    }
                    packed(&inputs, 4, Dtype::I32)
                };
                vec![
                    ("qweight", words(&codes)),
                    ("qzeros", words(&zeros)),
                    ("scales", of_floats(&transposed(&scales))),
                ]
            }
            Self::Gptq { bits, zero, version, act_order } => {
                let step = if act_order { 2 * (index % 3) + 3 } else { 1 };
                let groups = Vec::from_iter((0..width).map(|input| by_run[input * step % width]));
                let (codes, scales, zeros) =
                    round_around_zeros(weight, bits, &groups, zero.is_some());
                let zeros = map(&transposed(&zeros), |it| zero.unwrap_or(it - (2 - version)));
                let groups = groups.iter().flat_map(|&it| (it as u32).to_le_bytes());
                vec![
                    ("qweight", words_transposed(packed(&codes, bits, Dtype::I32))),
                    ("qzeros", packed(&zeros, bits, Dtype::I32)),
                    ("scales", of_floats(&transposed(&scales))),
                    ("g_idx", (Dtype::I32, vec![width], groups.collect())),
                ]
            }
            Self::Compressed { bits, is_symmetric } => {
                let (codes, scales, zeros) =
                    round_around_zeros(weight, bits, &by_run, is_symmetric);
                let zeros = words_transposed(packed(&transposed(&zeros), bits, Dtype::I32));
                let mut parts = vec![
                    ("weight_packed", packed(&codes, bits, Dtype::I32)),
                    ("weight_scale", of_floats(&scales)),
                ];
                parts.extend((!is_symmetric).then_some(("weight_zero_point", zeros)));
                parts
            }
            Self::ModelOptNvfp4 | Self::CompressedNvfp4 | Self::MlxNvfp4 => {
                let (global, fp8) = (0.001 * (1 + index % 5) as f32, fp8());
                let sizes = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
                let levels = [sizes, sizes.map(|it: f32| -it)].concat();
                let code = |scale: f32| nearest(&fp8, scale / global);
                let (codes, scales) =
                    round(weight, [1, 16], &levels, |it| fp8[usize::from(code(it))] * global);
                let (names, dtypes, global) = match self {
                    Self::ModelOptNvfp4 => (
                        ["weight", "weight_scale", "weight_scale_2"],
                        [Dtype::U8, Dtype::F8_E4M3],
                        global,
                    ),
                    Self::CompressedNvfp4 => (
                        ["weight_packed", "weight_scale", "weight_global_scale"],
                        [Dtype::U8, Dtype::F8_E4M3],
                        global.recip(),
                    ),
                    _ => (
                        ["weight", "scales", "global_scale"],
                        [Dtype::U32, Dtype::U8],
                        global * 6.0 * 448.0,
                    ),
                };
                let parts = [
                    packed(&codes, 4, dtypes[0]),
                    packed(&map(&scales, code), 8, dtypes[1]),
                    (Dtype::F32, vec![], floats(&[global])),
                ];
                names.into_iter().zip(parts).collect()
            }
        }
    }
}

/// The value of each E4M3 code, with zero in place of NaN.
fn fp8() -> Vec<f32> {
    let size = |code: u8| match code {
        0x7f => 0.0,
        0..8 => f32::from(code) / 512.0,
        _ => f32::from(8 + code % 8) * 2f32.powi(i32::from(code / 8) - 10),
    };
    (0..0x80).map(size).chain((0..0x80).map(|code| -size(code))).collect()
}

/// Of levels that tie, this picks the first.
fn nearest(levels: &[f32], value: f32) -> u8 {
    let distance = |&code: &usize| (levels[code] - value).abs().to_bits();
    (0..levels.len()).min_by_key(distance).unwrap() as u8
}

/// Gives each block the scale with which its largest weight is the top level, as `stored` rounds it.
fn round(
    weight: &mut Tensor,
    block: [usize; 2],
    levels: &[f32],
    stored: impl Fn(f32) -> f32,
) -> (Table<u8>, Table<f32>) {
    let (width, top) = (weight.shape[1], levels.iter().copied().fold(0.0, f32::max));
    let mut peaks = vec![vec![0f32; width.div_ceil(block[1])]; weight.shape[0].div_ceil(block[0])];
    for (at, value) in weight.values.iter().enumerate() {
        let peak = &mut peaks[at / width / block[0]][at % width / block[1]];
        *peak = peak.max(value.abs());
    }
    let (scales, mut codes) =
        (map(&peaks, |peak| stored(peak / top)), vec![Vec::new(); weight.shape[0]]);
    let mut sorted = Vec::from_iter((0..levels.len()).filter(|&it| it == 0 || levels[it] != 0.0));
    sorted.sort_by(|&a, &b| levels[a].total_cmp(&levels[b]));
    for (at, value) in weight.values.iter_mut().enumerate() {
        let scale = scales[at / width / block[0]][at % width / block[1]];
        let below = sorted.partition_point(|&code| levels[code] * scale < *value);
        let code = sorted[below.min(sorted.len() - 1)];
        *value = levels[code] * scale;
        codes[at / width].push(code as u8);
    }
    (codes, scales)
}

/// Returns codes, scales and zeros. `groups` has the group of each input.
fn round_around_zeros(
    weight: &mut Tensor,
    bits: usize,
    groups: &[usize],
    is_symmetric: bool,
) -> (Table<u8>, Table<f32>, Table<u8>) {
    let (middle, count) = (1u8 << (bits - 1), groups.len() / GROUP);
    let (mut codes, mut scales, mut zeros) = (Vec::new(), Vec::new(), Vec::new());
    for (output, row) in weight.values.chunks_mut(groups.len()).enumerate() {
        let mut own = vec![0f32; count];
        row.iter()
            .zip(groups)
            .for_each(|(it, &group)| own[group] = own[group].max(it.abs() / f32::from(middle)));
        let shift = |group: usize| if is_symmetric { 1 } else { (output + group) as u8 % 3 };
        let own_zeros = Vec::from_iter((0..count).map(|group| middle - 1 + shift(group)));
        let code = |(value, &group): (&mut f32, &usize)| {
            let zero = f32::from(own_zeros[group]);
            let code =
                (*value / own[group] + zero).round().clamp(0.0, 2.0 * f32::from(middle) - 1.0);
            *value = (code - zero) * own[group];
            code as u8
        };
        codes.push(row.iter_mut().zip(groups).map(code).collect());
        scales.push(own);
        zeros.push(own_zeros);
    }
    (codes, scales, zeros)
}

fn map<T: Copy, U>(table: &Table<T>, change: impl Fn(T) -> U) -> Table<U> {
    table.iter().map(|row| row.iter().copied().map(&change).collect()).collect()
}

fn transposed<T: Copy>(table: &Table<T>) -> Table<T> {
    (0..table[0].len()).map(|column| table.iter().map(|row| row[column]).collect()).collect()
}

fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|it| it.to_le_bytes()).collect()
}

fn of_floats(table: &Table<f32>) -> Stored {
    (Dtype::F32, vec![table.len(), table[0].len()], floats(&table.concat()))
}

/// Packs each row from the lowest bit up.
fn packed(table: &Table<u8>, bits: usize, dtype: Dtype) -> Stored {
    let numbers = table.concat();
    let mut bytes = vec![0; numbers.len() * bits / 8];
    for bit in 0..numbers.len() * bits {
        bytes[bit / 8] |= (numbers[bit / bits] >> (bit % bits) & 1) << (bit % 8);
    }
    (dtype, vec![table.len(), table[0].len() * bits / dtype.bitsize()], bytes)
}

fn words_transposed((dtype, shape, bytes): Stored) -> Stored {
    let words = Vec::from_iter(bytes.as_chunks::<4>().0.chunks(shape[1]).map(<[_]>::to_vec));
    (dtype, vec![shape[1], shape[0]], transposed(&words).concat().into_flattened())
}
