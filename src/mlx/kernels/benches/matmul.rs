//! The tuned CPU matmul on SmolLM2's feed-forward shapes, with more weights than the cache holds.

use std::time::Instant;

use anyhow::Result;
use mlx_rs::ops;
use slabserve_kernels::{Backend, Device, Float, Origin, Settings, Tensor};

const SHAPES: [[usize; 2]; 2] = [[1536, 576], [576, 1536]];
const MATRICES: usize = 100;

fn main() -> Result<()> {
    let threads = std::thread::available_parallelism()?.get();
    for float in Float::ALL {
        let backend = Backend::open(Settings { device: Device::Cpu, tuned: true, threads, float })?;
        let origin = Origin::Random { seed: 1, mean: 0.0, spread: 0.056 };
        let matrix = |shape: &[usize; 2]| {
            backend.matrix(&[Tensor { shape: shape.to_vec(), float, origin: origin.clone() }], None)
        };
        let matrices =
            SHAPES.iter().cycle().take(MATRICES).map(matrix).collect::<Result<Vec<_>>>()?;
        let weights = (MATRICES * SHAPES[0][0] * SHAPES[0][1]) as f64;

        for tokens in [1, 4, 16, 64, 256] {
            let x = ops::ones::<f32>(&[tokens, SHAPES[0][1] as i32])?;
            let mut seconds = Vec::new();
            for _ in 0..5 + 64 / tokens {
                let began = Instant::now();
                matrices.iter().try_fold(x.clone(), |x, matrix| matrix.apply(&x))?.eval()?;
                seconds.push(began.elapsed().as_secs_f64());
            }
            seconds.sort_by(f64::total_cmp);
            let rate = weights / seconds[seconds.len() / 2] / 1e9;
            let (flops, bytes) = (2.0 * f64::from(tokens) * rate, float.bytes() as f64 * rate);
            println!("{float:?}, {tokens:3} tokens: {flops:5.1} GFLOP/s, {bytes:4.1} GB/s");
        }
    }
    Ok(())
}
