//! A text encoder's attention and pooling, over texts that lie end to end.

use std::ops::Range;

use anyhow::Result;
use mlx_rs::Array;

use super::{CheckContext, values};
use crate::{AttentionBias, Backend, EncoderSpec, Reduction, Run, row_range};

const TEXTS: [Range<usize>; 4] = [0..1, 1..8, 8..78, 78..380];
const TOKENS: usize = 380;
const HEADS: usize = 2;

pub fn check(context: &mut CheckContext) -> Result<()> {
    let relative =
        AttentionBias::Relative { max_distance: 20, values: context.vector(HEADS * 41, 2.0) };
    for (name, head_dim, bias) in [
        ("no bias", 32, AttentionBias::None),
        ("a relative bias", 64, relative),
        ("a narrow window", 16, AttentionBias::Window(3)),
        ("a wide window", 64, AttentionBias::Window(130)),
    ] {
        let spec = EncoderSpec { heads: HEADS, head_dim, frequencies: 0 };
        let qkv = context.matrix(TOKENS, 3 * HEADS * head_dim, 2.0);
        let attend = |backend: &Backend, qkv: &Array, texts: &[Range<usize>]| {
            let attention = backend.encoder_attention(spec, bias.clone())?;
            let run = |text: &Range<usize>| Run { queries: text.clone(), keys: text.clone() };
            attention.attend(&attention.prepare(qkv, None)?, &Vec::from_iter(texts.iter().map(run)))
        };
        context.compare(format!("text attention with {name}"), |backend| {
            Ok(vec![attend(backend, &qkv.on(backend)?, &TEXTS)?])
        })?;

        let (backend, qkv) = (&context.tuned, qkv.on(&context.tuned)?);
        let alone = |text: Range<usize>| {
            let whole = 0..text.len();
            attend(backend, &row_range(&qkv, text)?.contiguous()?, &[whole])
        };
        let alone = values(TEXTS.into_iter().map(alone).collect::<Result<_>>()?)?;
        let together = values(vec![attend(backend, &qkv, &TEXTS)?])?;
        let differences = alone.iter().zip(&together).filter(|(one, other)| one != other).count();
        // Metal takes the portable version, as CUDA does in f32, and it promises no bits.
        let is_on_cuda_kernel = backend.launches_at_once() && backend.float() != crate::Float::F32;
        if backend.device() == crate::Device::Cpu || is_on_cuda_kernel {
            context.record(
                format!("text attention with {name} in any batch"),
                differences as f32,
                0.0,
            );
        }
    }
    for reduction in [Reduction::Mean, Reduction::Max] {
        let x = context.matrix(TOKENS, 200, 2.0);
        context.compare(format!("pooling by {reduction:?}"), |backend| {
            Ok(vec![backend.pooling(reduction)?.apply(&x.on(backend)?, &TEXTS)?])
        })?;
    }
    Ok(())
}
