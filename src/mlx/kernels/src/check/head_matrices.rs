//! The per-head matmuls before and after latent attention.

use anyhow::Result;

use super::CheckContext;
use crate::HeadWeights;
use crate::tensor::dims;

pub fn check(context: &mut CheckContext) -> Result<()> {
    for (heads, shape, transposed) in
        context.cases([(3, [12, 37], true), (2, [20, 48], false)], [(16, [128, 512], true)])
    {
        let tensor = |_| context.tensor(shape[0], shape[1], 0.5);
        let weights = HeadWeights { tensors: (0..heads).map(tensor).collect(), transposed };
        let [_, outputs, inputs] = weights.shape();
        let batches = [1, 5, 20].map(|tokens| context.matrix(tokens * heads, inputs, 1.0));
        context.compare(format!("{heads} heads from {inputs} to {outputs}"), |backend| {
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
