//! The tuned CPU matmul on SmolLM2's feed-forward shapes, with more weights than the cache holds.
//! An argument limits it to the formats whose names contain it.

use std::time::Instant;

use anyhow::Result;
use mlx_rs::ops;
use slabserve_kernels::{Backend, BackendConfig, Device, Float, Origin, Scheme, Tensor};

const SHAPES: [[usize; 2]; 2] = [[1536, 576], [576, 1536]];
const MATRICES: usize = 150;

fn main() -> Result<()> {
    let wanted = std::env::args().skip(1).find(|it| !it.starts_with('-')).unwrap_or_default();
    let mut formats = Float::ALL.map(|float| (float, None)).to_vec();
    for bits in [8, 6, 5, 4, 3, 2] {
        formats.push((Float::Bf16, Some(Scheme::affine(bits, 64)?)));
    }
    formats.push((Float::Bf16, Some(Scheme::Mxfp4)));
    for (float, scheme) in formats {
        let name = scheme.map_or(format!("{float:?}"), |scheme| scheme.to_string());
        if name.contains(&wanted) {
            measure(&name, float, scheme)?;
        }
    }
    Ok(())
}

fn measure(name: &str, float: Float, scheme: Option<Scheme>) -> Result<()> {
    let threads = std::thread::available_parallelism()?.get();
    let backend =
        Backend::open(BackendConfig { device: Device::Cpu, tuned: true, threads, float })?;
    let origin = Origin::Random { seed: 1, mean: 0.0, spread: 0.056 };
    let tensor = |shape: &[usize; 2]| {
        let plain = Tensor { shape: shape.to_vec(), float, origin: origin.clone() };
        scheme.into_iter().fold(plain, Tensor::quantized)
    };
    let matrix = |shape| backend.matrix(&[tensor(shape)], None);
    let matrices = SHAPES.iter().cycle().take(MATRICES).map(matrix).collect::<Result<Vec<_>>>()?;
    let weights = MATRICES * SHAPES[0][0] * SHAPES[0][1];
    let bytes = MATRICES * backend.matrix_bytes(&tensor(&SHAPES[0]));

    for tokens in [1, 4, 16, 64, 256] {
        let x = ops::ones::<f32>(&[tokens, SHAPES[0][1] as i32])?;
        let mut seconds = Vec::new();
        for _ in 0..3 + 64 / tokens {
            let began = Instant::now();
            matrices.iter().try_fold(x.clone(), |x, matrix| matrix.apply(&x))?.eval()?;
            seconds.push(began.elapsed().as_secs_f64());
        }
        seconds.sort_by(f64::total_cmp);
        let rate = |count: usize| count as f64 / seconds[seconds.len() / 2] / 1e9;
        let (flops, bytes) = (2.0 * f64::from(tokens) * rate(weights), rate(bytes));
        println!("{name}, {tokens:3} tokens: {flops:5.1} GFLOP/s, {bytes:4.1} GB/s");
    }
    Ok(())
}
