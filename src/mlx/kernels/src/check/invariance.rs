//! A token's result has the same bits whichever other tokens share its step.

use anyhow::Result;
use mlx_rs::Array;
use mlx_rs::ops::indexing::TryIndexOp;

use super::dense::weight;
use super::{CheckContext, values};
use crate::{Activation, Expert, Routing, Scheme};

pub fn check(context: &mut CheckContext) -> Result<()> {
    // Metal takes MLX's matmuls, which make no such promise.
    if context.tuned.metal.is_some() {
        return Ok(());
    }
    let fp8 = |group| Some(Scheme::Fp8 { group });
    let [four, six] = [Scheme::affine(4, 64)?, Scheme::affine(6, 32)?].map(Some);
    for scheme in [None, four, six, fp8(None), fp8(Some(128))] {
        let name = scheme.map_or("plain".into(), |scheme| format!("{scheme:?}"));
        let (inputs, tokens) = context.cases([(384, 41)], [(1152, 700)]).pop().unwrap_or_default();
        let [x, logits] = [inputs, 32].map(|width| context.matrix(tokens, width, 2.0));
        let (x, logits) = (x.on(&context.tuned)?, logits.on(&context.tuned)?);
        let mut tensor = |outputs, inputs| {
            scheme.iter().fold(weight(context, outputs, inputs), |it, &scheme| it.quantized(scheme))
        };
        let parts = [tensor(2 * inputs, inputs)];
        let experts = Vec::from_iter((0..32).map(|_| Expert {
            gate: Some(tensor(128, inputs)),
            up: tensor(128, inputs),
            down: tensor(inputs, 128),
            biases: None,
        }));

        let backend = &context.tuned;
        let (matrix, swiglu) = (backend.matrix(&parts, None)?, backend.swiglu(inputs)?);
        let experts = backend.experts(&experts, Routing::softmax(2, true), Activation::SWIGLU)?;
        let gated = differences(&swiglu.apply(&matrix.apply(&x)?)?, |first| {
            matrix.apply_activated(&x.try_index(first..)?, &*swiglu)
        })?;
        let mixed = differences(&experts.apply(&x, &logits)?, |first| {
            experts.apply(&x.try_index(first..)?, &logits.try_index(first..)?)
        })?;
        context.record(format!("{name} gated matmul in any batch"), gated, 0.0);
        context.record(format!("{name} experts in any batch"), mixed, 0.0);
    }
    Ok(())
}

/// Counts the values that differ from `whole` when only the tokens from some first one on are computed.
fn differences(whole: &Array, from: impl Fn(i32) -> Result<Array>) -> Result<f32> {
    let mut count = 0;
    for tokens in [1, 9, 20, 40, 130, 300].into_iter().filter(|&it| it < whole.dim(0)) {
        let first = whole.dim(0) - tokens;
        let (got, want) = (values(vec![from(first)?])?, values(vec![whole.try_index(first..)?])?);
        count += got.iter().zip(&want).filter(|(got, want)| got != want).count();
    }
    Ok(count as f32)
}
