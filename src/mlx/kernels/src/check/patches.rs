//! A vision encoder's attention, over whole images and over windows.

use anyhow::Result;
use rand::RngExt;

use super::CheckContext;
use crate::{AttentionBias, EncoderSpec, Run};

pub fn check(context: &mut CheckContext) -> Result<()> {
    for (heads, head_dim, frequencies, patches) in
        context.cases([(2, 8, 4, 12), (3, 72, 36, 300), (1, 64, 1, 100)], [(16, 80, 40, 1500)])
    {
        let spec = EncoderSpec { heads, head_dim, frequencies };
        let qkv = context.matrix(patches, 3 * heads * head_dim, 2.0);
        let turns = context.vector(frequencies, 1.0);
        let places: Vec<_> = (0..patches as u32).map(|patch| [0, patch / 10, patch % 10]).collect();

        let cut = context.rng.random_range(1..patches);
        let halves = [0..cut, cut..patches].map(|queries| vec![Run { queries, keys: 0..patches }]);
        let window = |start| start..patches.min(start + 36);
        let windows = (0..patches)
            .step_by(36)
            .map(window)
            .map(|keys| Run { queries: keys.start + usize::from(keys.start == 0)..keys.end, keys });
        let calls = Vec::from_iter(halves.into_iter().chain([windows.collect()]));
        context.compare(
            format!("patch attention, {heads} heads of {head_dim}, {patches} patches"),
            |backend| {
                let axes = (0..frequencies).map(|index| 1 + index % 2).collect();
                let rotations =
                    backend.axial_rope(axes, turns.clone(), 1.0)?.rotations_at(&places)?;
                let attention = backend.encoder_attention(spec, AttentionBias::None)?;
                let prepared = attention.prepare(&qkv.on(backend)?, Some(&rotations))?;
                calls.iter().map(|runs| attention.attend(&prepared, runs)).collect()
            },
        )?;
    }
    Ok(())
}
