//! The products on either side of latent attention.

use anyhow::Result;
use rand::RngExt;

use super::Trial;
use crate::tensor::dims;
use crate::{HeadWeights, Origin, Tensor};

pub fn check(trial: &mut Trial) -> Result<()> {
    for (heads, shape, transposed) in
        trial.cases([(3, [12, 37], true), (2, [20, 48], false)], [(16, [128, 512], true)])
    {
        let tensor = |_| {
            let origin = Origin::Random { seed: trial.rng.random(), mean: 0.0, spread: 0.5 };
            Tensor { shape: shape.into(), float: trial.tuned.float(), origin }
        };
        let weights = HeadWeights { tensors: (0..heads).map(tensor).collect(), transposed };
        let [_, outputs, inputs] = weights.shape();
        let batches = [1, 5, 20].map(|tokens| trial.matrix(tokens * heads, inputs, 1.0));
        trial.compare(format!("{heads} heads from {inputs} to {outputs}"), |backend| {
            let (matrices, [heads, inputs]) =
                (backend.head_matrices(&weights)?, dims([heads, inputs]));
            batches
                .iter()
                .map(|x| matrices.apply(&x.on(backend)?.reshape(&[-1, heads, inputs])?))
                .collect()
        })?;
    }
    Ok(())
}
