use anyhow::Result;
use mlx_rs::Array;
use slabserve_kernels::{Conv, ConvForm, ConvSpec, Stateful};

use super::Linear;
use crate::decoder::{ForwardContext, Layer};
use crate::weights::Weights;

/// LFM2's mixer: `out(c * conv(b * x))`, where `b`, `c` and `x` are projections of the input.
pub struct ShortConv {
    in_proj: Linear,
    conv: Conv,
    out_proj: Linear,
}

impl Layer for ShortConv {
    fn forward(&self, x: &Array, ctx: &mut ForwardContext) -> Result<Array> {
        let adapters = &ctx.batch.adapters;
        let projected = self.in_proj.apply(x, adapters)?;
        self.out_proj.apply(&self.conv.apply(&projected, ctx.batch, ctx.next_slab()?)?, adapters)
    }

    fn states(&self) -> Vec<&dyn Stateful> {
        vec![&self.conv]
    }
}

impl ShortConv {
    pub fn load(
        weights: &Weights,
        hidden: usize,
        taps: usize,
        biased: bool,
    ) -> Result<Box<dyn Layer>> {
        let channels: Vec<_> = (0..hidden).collect();
        Ok(Box::new(Self {
            in_proj: weights.linear("in_proj", [3 * hidden, hidden], biased)?,
            conv: load_conv(&weights.at("conv"), &channels, taps, biased, ConvForm::Gated)?,
            out_proj: weights.linear("out_proj", [hidden, hidden], biased)?,
        }))
    }
}

/// PyTorch keeps `[channels, 1, taps]`; MLX's converter writes `[channels, taps, 1]`.
pub fn is_raw_conv(conv: &Weights) -> bool {
    !matches!(conv.shape_of("weight"), Some([_, _, 1]))
}

/// `order` lists every channel of the checkpoint, in the order in which the input has them.
pub fn load_conv(
    conv: &Weights,
    order: &[usize],
    taps: usize,
    biased: bool,
    form: ConvForm,
) -> Result<Conv> {
    let channels = order.len();
    // Both layouts hold the same numbers in the same order.
    let stored = conv.values(
        "weight",
        &if is_raw_conv(conv) { [channels, 1, taps] } else { [channels, taps, 1] },
    )?;
    let bias = if biased { conv.values("bias", &[channels])? } else { vec![0.0; channels] };
    let indices = (0..taps).flat_map(|tap| order.iter().map(move |channel| channel * taps + tap));
    let weights = indices.map(|index| stored[index]).collect();
    let bias = order.iter().map(|&channel| bias[channel]).collect();
    conv.backend.conv(ConvSpec { channels, weights, bias, form })
}
