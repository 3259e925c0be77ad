//! Converts 8-bit RGB to activations. MLX's own operations are quick enough on every device.

use anyhow::Result;
use mlx_rs::{Array, Dtype};

use crate::Backend;
use crate::tensor::dims;

impl Backend {
    /// `bytes` is `[patches, pixels, 3]`. Gives `[patches, 3 * pixels]` of `(byte / 255 - mean) /
    /// deviation`, with each patch's channels one after another if `planar`.
    pub fn pixels(
        &self,
        bytes: &[u8],
        pixels: usize,
        [mean, deviation]: [[f32; 3]; 2],
        planar: bool,
    ) -> Result<Array> {
        let patches = bytes.len() / (3 * pixels);
        let mut colours = Array::from_slice(bytes, &dims([patches, pixels, 3]));
        if planar {
            colours = colours.transpose_axes(&[0, 2, 1])?;
        }
        let spread = |of_channel: [f32; 3]| {
            let channel = |index| if planar { index / pixels } else { index % 3 };
            let values =
                Vec::from_iter((0..3 * pixels).map(|index| 255.0 * of_channel[channel(index)]));
            anyhow::Ok(self.upload(bytemuck::cast_slice(&values))?.view_dtype(Dtype::Float32)?)
        };
        let colours = colours.reshape(&dims([patches, 3 * pixels]))?.as_dtype(Dtype::Float32)?;
        Ok(colours
            .subtract(spread(mean)?)?
            .divide(spread(deviation)?)?
            .as_dtype(self.activations())?)
    }
}
