//! Quantised matmuls. The reference is the device's plain matmul in f32, with weights that the host
//! has dequantised. The CPU's own quantised kernels would round the activations.

use anyhow::{Context, Result};
use mlx_rs::Array;
use rand::RngExt;
use rand::seq::SliceRandom;

use super::dense::{every_expert, weight};
use super::{CheckContext, F32_TOLERANCE, Matrix, distance, values};
use crate::quantized::numbers::{FP8_MAX, from_fp8, to_fp8};
use crate::tensor::dims;
use crate::{
    Activation, Backend, Codes, Device, Expert, Factors, Float, Format, GgmlType, Quantized,
    Routing, Scheme, Tensor,
};

pub fn check(context: &mut CheckContext) -> Result<()> {
    let float = context.tuned.float();
    let usual_format = |scheme: Scheme| Some(scheme.in_model_of(float));
    let affine = |bits, group| Scheme::affine(bits, group).map(usual_format);
    let (usual, fp4) = (affine(4, 64)?, usual_format(Scheme::Mxfp4));
    let [fp8, fp8_blocks] = [None, Some(128)].map(|group| usual_format(Scheme::Fp8 { group }));
    let (nvfp4, mxfp8) = (usual_format(Scheme::Nvfp4), Scheme::Fp8 { group: Some(32) });
    let mxfp8 = Some(mxfp8.with(Factors::Exponents));
    let awq = Some(Scheme::affine(4, 128)?.with(Factors::ZeroPoints(Float::F16)));
    let [q4_k, q6_k, iq4] =
        [GgmlType::Q4_K, GgmlType::Q6_K, GgmlType::IQ4_NL].map(GgmlType::format);
    let small = [
        (192, [(usual, 37), (usual, 20)]),
        (96, [(fp4, 18), (affine(8, 32)?, 1)]),
        (256, [(affine(2, 128)?, 16), (affine(3, 64)?, 5)]),
        (288, [(affine(5, 32)?, 33), (affine(6, 32)?, 8)]),
        (128, [(None, 7), (affine(8, 128)?, 24)]),
        (288, [(fp8, 19), (fp8, 14)]),
        (384, [(fp8_blocks, 17), (awq, 20)]),
        (352, [(nvfp4, 91), (nvfp4, 4)]),
        (64, [(mxfp8, 9), (affine(8, 16)?, 18)]),
    ];
    let large = [
        (4096, [(usual, 4096), (usual, 2048)]),
        (576, [(usual, 20_001), (affine(8, 64)?, 9000)]),
        (2880, [(fp4, 130), (affine(3, 32)?, 260)]),
        (4608, [(affine(8, 64)?, 300), (None, 131)]),
    ];
    let ggml = GgmlType::ALL.into_iter().filter_map(GgmlType::format);
    let ggml = ggml.map(|format| (512, [(Some(format), 17), (Some(format), 4)]));
    for (inputs, parts) in context.cases(small, large).into_iter().chain(ggml) {
        matmul(context, inputs, parts)?;
    }
    let small = [
        (5, 64, [usual; 3]),
        (4, 96, [fp4; 3]),
        (3, 64, [affine(8, 32)?, usual, None]),
        (5, 256, [awq, awq, q6_k]),
        (4, 256, [fp8_blocks, fp8, q4_k]),
        (3, 64, [nvfp4, iq4, mxfp8]),
    ];
    let large = [
        (40, 192, [usual; 3]),
        (9, 200, [None; 3]),
        (4, 1088, [None, None, affine(6, 64)?]),
        (130, 32, [affine(8, 32)?; 3]),
    ];
    for (count, width, formats) in context.cases(small, large) {
        experts(context, count, width, formats)?;
    }
    Ok(())
}

fn matmul(
    context: &mut CheckContext,
    inputs: usize,
    parts: [(Option<Format>, usize); 2],
) -> Result<()> {
    let (names, rows) = (parts.map(|part| name(part.0)).join(" and "), parts[0].1 + parts[1].1);
    let is_uniform = parts[0].0 == parts[1].0;
    let parts = parts.map(|(format, rows)| quantized(context, format, rows, inputs));
    let bias = (rows % 2 == 1).then(|| context.vector(rows, 1.0));
    let counts = context.cases([1, 2, 3, 4, 7, 50], [13, 32, 100, 300, 1100]);
    let is_fp8 = rounds_to_fp8(context, &parts);
    let exact = if is_fp8 { fp8_tokens } else { whole_blocks };
    let xs: Vec<_> = counts.into_iter().map(|tokens| exact(context, tokens, inputs)).collect();
    let ragged = if is_fp8 { exact(context, 5, inputs) } else { context.matrix(5, inputs, 1.0) };
    let ids: Vec<_> = (0..20).map(|_| context.rng.random_range(0..rows as u32)).collect();

    let compute = |backend: &Backend| {
        let matrix = backend.matrix(&parts, bias.clone())?;
        let products = xs.iter().map(|x| matrix.apply(&x.on(backend)?));
        let products = products.chain([matrix.apply_finely(&ragged.on(backend)?)]);
        products.chain(is_uniform.then(|| matrix.rows(&backend.upload(&ids)?))).collect()
    };
    let case = format!("{names} matmul {inputs} to {rows}");
    let wide = context.portable.clone().with_float(Float::F32);
    let plain = [parts[0].to_f32()?, parts[1].to_f32()?].concat();
    let plain = Array::from_slice(&plain, &dims([rows, inputs]));
    let bias = Array::from_slice(&bias.clone().unwrap_or(vec![0.0; rows]), &dims([rows]));
    let product = |x: &Matrix| Ok(x.on(&wide)?.matmul(plain.transpose()?)?.add(&bias)?);
    let mut reference = xs.iter().chain([&ragged]).map(product).collect::<Result<Vec<_>>>()?;
    if is_uniform {
        reference.push(plain.take_axis(wide.upload(&ids)?, 0)?);
    }
    context.compare_with(case, values(reference)?, compute)
}

fn experts(
    context: &mut CheckContext,
    count: usize,
    width: usize,
    formats: [Option<Format>; 3],
) -> Result<()> {
    let (hidden, routing, activation) = (128, Routing::softmax(2, true), Activation::SWIGLU);
    let expert = |_| Expert {
        gate: Some(quantized(context, formats[0], width, hidden)),
        up: quantized(context, formats[1], width, hidden),
        down: quantized(context, formats[2], hidden, width),
        biases: (count < 5).then(|| [2 * width, hidden].map(|size| context.vector(size, 1.0))),
    };
    let mut experts: Vec<_> = (0..count).map(expert).collect();
    for expert in experts.iter_mut().step_by(2).filter(|_| count == 5) {
        expert.down = sorted(context, &expert.down)?;
    }
    let inputs = context.cases([1, 5, 40], [12, 90, 700]).into_iter();
    let inputs = Vec::from_iter(
        inputs.map(|it| (context.matrix(it, hidden, 2.0), context.matrix(it, count, 3.0))),
    );
    let one_by_one = |backend: &Backend| -> Result<Vec<_>> {
        let every =
            |(x, logits): &_| every_expert(backend, &experts, &routing, activation, x, logits);
        inputs.iter().map(every).collect()
    };
    let grouped = |backend: &Backend| -> Result<Vec<_>> {
        let mixture = backend.experts(&experts, routing.clone(), activation)?;
        inputs
            .iter()
            .map(|(x, logits)| mixture.apply(&x.on(backend)?, &logits.on(backend)?))
            .collect()
    };
    let case = format!("{count} experts in {}", formats.map(name).join(", "));
    if rounds_to_fp8(context, &Vec::from_iter(experts[0].matrices().cloned())) {
        let (got, want) = (values(grouped(&context.tuned)?)?, values(one_by_one(&context.tuned)?)?);
        // One by one, the shares and the products are rounded too.
        context.record(case, distance(&got, &want), 4.0 * context.rounding());
        return Ok(());
    }
    if context.tuned.device() == Device::Gpu {
        let wide = context.portable.clone().with_float(Float::F32);
        return context.compare_with(case, values(one_by_one(&wide)?)?, grouped);
    }
    // The CPU rounds the activations between the matmuls, so each backend is its own reference.
    let error =
        |backend| anyhow::Ok(distance(&values(grouped(backend)?)?, &values(one_by_one(backend)?)?));
    let (tuned, portable) = (error(&context.tuned)?, error(&context.portable)?);
    context.record(case.clone(), tuned, F32_TOLERANCE);
    context.record(format!("portable {case}"), portable, F32_TOLERANCE);
    Ok(())
}

fn quantized(
    context: &mut CheckContext,
    format: Option<Format>,
    outputs: usize,
    inputs: usize,
) -> Tensor {
    // A GPU makes its own random codes for a large matrix, so there the host rounds floats.
    let has_random_codes = format.is_some() && outputs <= 1000;
    let tensor = if has_random_codes {
        weight(context, outputs, inputs)
    } else {
        context.tensor(outputs, inputs, 0.2)
    };
    format.into_iter().fold(tensor, Tensor::quantized_as)
}

/// Makes activations whose blocks are integers that reach 127, times a power of two. The CPU
/// quantises these without loss, so its quantised matmuls must be as exact as plain ones.
fn whole_blocks(context: &mut CheckContext, tokens: usize, width: usize) -> Matrix {
    let mut values = Vec::new();
    for _ in 0..tokens * width / 32 {
        let mut block: [i8; 32] = std::array::from_fn(|_| context.rng.random_range(-127..=127));
        block[context.rng.random_range(0..32)] = if context.rng.random() { 127 } else { -127 };
        let scale = 0.5f32.powi(context.rng.random_range(6..9));
        values.extend(block.map(|whole| f32::from(whole) * scale));
    }
    Matrix { values, width }
}

/// Random codes of the same format, whose columns are in a random order, as with GPTQ's act-order.
fn sorted(context: &mut CheckContext, like: &Tensor) -> Result<Tensor> {
    let mut order = Vec::from_iter(0..like.width() as u32);
    order.shuffle(&mut context.rng);
    let format = like.format().context("only quantised columns are sorted")?;
    let codes = Codes::Random { seed: context.rng.random(), spread: 0.2 };
    Tensor::from_codes(
        &like.shape,
        like.float,
        Quantized { format, codes, order: Some(order.into()) },
    )
}

/// Whether a GPU may round the activations of these matrices to FP8.
fn rounds_to_fp8(context: &CheckContext, parts: &[Tensor]) -> bool {
    let is_fp8 = |part: &Tensor| matches!(part.scheme(), Some(Scheme::Fp8 { .. }));
    context.tuned.device() == Device::Gpu && parts.iter().any(is_fp8)
}

/// Makes tokens of FP8 floats that reach the largest, times a power of two, which lose nothing.
fn fp8_tokens(context: &mut CheckContext, tokens: usize, width: usize) -> Matrix {
    let mut x = context.matrix(tokens, width, FP8_MAX);
    for token in x.values.chunks_mut(width) {
        token[context.rng.random_range(0..width)] = FP8_MAX;
        let scale = 0.5f32.powi(context.rng.random_range(8..11));
        token.iter_mut().for_each(|value| *value = from_fp8(to_fp8(*value)) * scale);
    }
    x
}

fn name(format: Option<Format>) -> String {
    format.map_or("plain".into(), |format| format.scheme.to_string())
}
