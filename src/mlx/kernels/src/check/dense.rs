//! The kernels that treat each token alone.

use anyhow::Result;
use mlx_rs::Array;
use rand::RngExt;

use super::{CheckContext, Matrix};
use crate::{
    Activation, ActivationFn, Backend, Expert, GatedNormSpec, Origin, Routing, Scoring, Tensor,
};

pub fn check(context: &mut CheckContext) -> Result<()> {
    for (inputs, parts) in
        context.cases([(64, [16, 48]), (37, [5, 30]), (700, [150, 21])], [(14336, [100, 28])])
    {
        matmul(context, inputs, parts)?;
    }
    for width in context.cases([42, 576], [14336]) {
        norm(context, width)?;
        gate(context, width)?;
    }
    for (width, biased) in context.cases([(42, false), (576, true)], [(8192, true)]) {
        layer_norm(context, width, biased)?;
    }
    let clamped = |interleaved| Activation::Clamped { steepness: 1.702, limit: 2.0, interleaved };
    for (kind, width) in [
        (Activation::Plain(ActivationFn::Gelu), 576),
        (Activation::Plain(ActivationFn::GeluTanh), 42),
        (Activation::Gated(ActivationFn::GeluTanh), 576),
        (Activation::Plain(ActivationFn::SquaredRelu), 576),
        (Activation::Capped(3.0), 576),
        (clamped(false), 42),
        (clamped(true), 576),
    ] {
        activation(context, kind, width)?;
    }
    shuffle(context, 700)?;
    concat(context, [2304, 16, 5])?;
    gated_norm(context, 12, false)?;
    gated_norm(context, 300, true)?;
    experts(context, 7, Routing::softmax(3, true), Activation::SWIGLU)?;
    experts(context, 7, Routing::softmax(2, false), clamped(true))?;
    for (count, groups, renormalises) in [(12, 4, true), (6, 6, false)] {
        let sigmoid = Scoring::Sigmoid { correction: context.vector(count, 0.3) };
        for scoring in [sigmoid, Scoring::Softmax] {
            let (plain, scales) =
                (Routing::new(scoring, 2, renormalises), context.vector(count, 2.5));
            let routing = Routing { groups, chosen_groups: 2, scales: Some(scales), ..plain };
            experts(context, count, routing, Activation::SWIGLU)?;
        }
    }
    let sigmoid = Scoring::Sigmoid { correction: context.vector(5, 0.3) };
    let routing = Routing { eps: 0.5, ..Routing::new(sigmoid, 2, true) };
    experts(context, 5, routing, Activation::Plain(ActivationFn::SquaredRelu))?;
    Ok(())
}

fn matmul(context: &mut CheckContext, inputs: usize, outputs: [usize; 2]) -> Result<()> {
    let parts = outputs.map(|rows| context.tensor(rows, inputs, 0.2));
    let rows = outputs[0] + outputs[1];
    let bias = (inputs % 2 == 1).then(|| context.vector(rows, 1.0));
    let xs = [1, 2, 3, 4, 5, 6, 7, 16, 131].map(|tokens| context.matrix(tokens, inputs, 1.0));
    let ids: Vec<_> = (0..20).map(|_| context.rng.random_range(0..rows as u32)).collect();
    context.compare(format!("matmul {inputs} to {rows}"), |backend| {
        let matrix = backend.matrix(&parts, bias.clone())?;
        let products = xs.iter().map(|x| matrix.apply(&x.on(backend)?));
        products.chain([matrix.rows(&backend.upload(&ids)?)]).collect()
    })
}

fn norm(context: &mut CheckContext, width: usize) -> Result<()> {
    let (weight, tokens) = (context.vector(width, 2.0), context.rng.random_range(1..40));
    let [x, delta] = [0.01, 3.0].map(|spread| context.matrix(tokens, width, spread));
    context.compare(format!("norm {width}"), |backend| {
        let (norm, x) = (backend.rms_norm(weight.clone(), 1e-5)?, x.on(backend)?);
        let [sum, normed] = norm.add_and_apply(&x, &delta.on(backend)?)?;
        Ok(vec![norm.apply(&x)?, sum, normed])
    })
}

fn layer_norm(context: &mut CheckContext, width: usize, biased: bool) -> Result<()> {
    let (weight, bias) = (context.vector(width, 2.0), biased.then(|| context.vector(width, 1.0)));
    let tokens = context.rng.random_range(1..40);
    let [x, mut delta] = [1.0, 3.0].map(|spread| context.matrix(tokens, width, spread));
    // Move the mean far from zero.
    delta.values.iter_mut().for_each(|value| *value = value.abs());
    context.compare(format!("layer norm {width}"), |backend| {
        let (norm, x) = (backend.layer_norm(weight.clone(), bias.clone(), 1e-5)?, x.on(backend)?);
        let [sum, normed] = norm.add_and_apply(&x, &delta.on(backend)?)?;
        Ok(vec![norm.apply(&x)?, sum, normed])
    })
}

fn activation(context: &mut CheckContext, kind: Activation, width: usize) -> Result<()> {
    let tokens = context.rng.random_range(1..40);
    let mut x = context.matrix(tokens, kind.inputs(width), 4.0);
    x.values[0] = -200.0;
    context.compare(format!("{kind:?} {width}"), |backend| {
        Ok(vec![backend.activation(kind, width)?.apply(&x.on(backend)?)?])
    })
}

fn shuffle(context: &mut CheckContext, width: u32) -> Result<()> {
    let sources: Vec<_> = (0..width).map(|_| context.rng.random_range(0..width)).collect();
    let x = context.matrix(9, width as usize, 1.0);
    context.compare(format!("shuffle {width}"), |backend| {
        Ok(vec![backend.shuffle(&sources)?.apply(&x.on(backend)?)?])
    })
}

fn concat(context: &mut CheckContext, widths: [usize; 3]) -> Result<()> {
    let parts = widths.map(|width| context.matrix(9, width, 1.0));
    context.compare(format!("concat {widths:?}"), |backend| {
        let parts = parts.iter().map(|part| part.on(backend)).collect::<Result<Vec<_>>>()?;
        Ok(vec![backend.concat()?.columns(&parts)?])
    })
}

fn gate(context: &mut CheckContext, width: usize) -> Result<()> {
    let tokens = context.rng.random_range(1..40);
    let mut both = context.matrix(tokens, 2 * width, 6.0);
    both.values[0] = -200.0;
    let narrow = context.matrix(tokens, 1, 6.0);
    context.compare(format!("gate {width}"), |backend| {
        let both = both.on(backend)?;
        let (gated, one_each) = (backend.swiglu(width)?.apply(&both)?, narrow.on(backend)?);
        Ok(vec![
            gated,
            backend.sigmoid_gate()?.apply(&both, &both)?,
            backend.sigmoid_gate()?.apply(&both, &one_each)?,
        ])
    })
}

fn gated_norm(context: &mut CheckContext, group: usize, gates_first: bool) -> Result<()> {
    let (width, tokens) = (9 * group, context.rng.random_range(1..40));
    let spec = GatedNormSpec {
        weight: context.vector(width, 2.0),
        group,
        eps: 1e-6,
        first_gate_column: 5,
        gates_first,
    };
    let [x, projected] = [width, width + 7].map(|width| context.matrix(tokens, width, 3.0));
    context.compare(format!("gated norm, groups of {group}"), |backend| {
        Ok(vec![backend.gated_norm(spec.clone())?.apply(&x.on(backend)?, &projected.on(backend)?)?])
    })
}

fn experts(
    context: &mut CheckContext,
    count: usize,
    routing: Routing,
    activation: Activation,
) -> Result<()> {
    let is_gated = !matches!(activation, Activation::Plain(_));
    // CUDA groups tokens by expert only if the width is a multiple of 8.
    let (hidden, width) = (40, if is_gated { 42 } else { 48 });
    let biased = matches!(activation, Activation::Clamped { .. });
    let expert = |_| Expert {
        gate: is_gated.then(|| context.tensor(width, hidden, 0.2)),
        up: context.tensor(width, hidden, 0.2),
        down: context.tensor(hidden, width, 0.2),
        biases: biased.then(|| [2 * width, hidden].map(|size| context.vector(size, 1.0))),
    };
    let experts: Vec<_> = (0..count).map(expert).collect();
    let inputs = [1, 5, 50]
        .map(|tokens| (context.matrix(tokens, hidden, 2.0), context.matrix(tokens, count, 3.0)));
    let reference = context.expected(|backend| {
        let every =
            |(x, logits): &_| every_expert(backend, &experts, &routing, activation, x, logits);
        inputs.iter().map(every).collect()
    })?;
    context.compare_with(format!("experts, {} of {count}", routing.chosen), reference, |backend| {
        let mixture = backend.experts(&experts, routing.clone(), activation)?;
        inputs
            .iter()
            .map(|(x, logits)| mixture.apply(&x.on(backend)?, &logits.on(backend)?))
            .collect()
    })
}

/// Runs all tokens through all experts, with a share of zero for those not chosen.
pub fn every_expert(
    backend: &Backend,
    experts: &[Expert],
    routing: &Routing,
    activation: Activation,
    x: &Matrix,
    logits: &Matrix,
) -> Result<Array> {
    let share = |logits: &[f32], id: usize| {
        routing.choose(logits).into_iter().find(|chosen| chosen.0 == id).map_or(0.0, |it| it.1)
    };
    let mut sum = Array::from_f32(0.0);
    for (id, expert) in experts.iter().enumerate() {
        let Expert { down, biases, .. } = expert.clone();
        let activation = backend.activation(activation, down.shape[1])?;
        let [first, second] = biases.map_or([None, None], |both| both.map(Some));
        let both = backend.matrix(&expert.gate_and_up(), first)?.apply(&x.on(backend)?)?;
        let output = backend.matrix(&[down], second)?.apply(&activation.apply(&both)?)?;
        let values = logits.values.chunks(logits.width).map(|logits| share(logits, id)).collect();
        sum = sum.add(output.multiply(Matrix { values, width: 1 }.on(backend)?)?)?;
    }
    Ok(sum)
}

pub fn weight(context: &mut CheckContext, outputs: usize, inputs: usize) -> Tensor {
    let origin = Origin::Random { seed: context.rng.random(), mean: 0.0, spread: 0.2 };
    Tensor { shape: vec![outputs, inputs], float: context.tuned.float(), origin }
}
