//! Checks both samplers against plain arithmetic in f64. They cannot simply be compared with each
//! other: a sample near the boundary between two tokens may rightly fall either way.

mod scalar;

use anyhow::Result;
use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, index};

use super::CheckContext;
use slabserve_core::{LogitAdjustment, SamplerParams, SamplingInput};

pub fn check(context: &mut CheckContext) -> Result<()> {
    for (vocabulary, rows) in context.cases([(3, 200), (1003, 200)], [(128_256, 60)]) {
        let mut logits = context.matrix(rows + 2, vocabulary, 12.0);
        let inputs: Vec<_> =
            (0..rows).map(|_| random_input(&mut context.rng, vocabulary)).collect();
        let mut special_rows = logits.values.chunks_mut(vocabulary);
        let mut next_row = || special_rows.next().expect("there are enough rows");
        for special in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            next_row()[1] = special;
        }
        next_row().fill(f32::NEG_INFINITY);
        next_row().fill(-1.0);

        for (version, backend) in
            [("tuned", context.tuned.clone()), ("portable", context.portable.clone())]
        {
            let sampler = backend.sampler(vocabulary)?;
            let sampled = sampler.launch(&logits.on(&backend)?, inputs.clone())?.read()?;
            let cases = logits.values.chunks(vocabulary).zip(&inputs).zip(&sampled);
            let right =
                cases.filter(|((row, input), it)| scalar::is_right(row, input, it.as_ref()));
            let wrong = rows - right.count();
            context.record(format!("sampler {vocabulary}, {version}"), wrong as f32, 0.0);
        }
    }
    Ok(())
}

fn random_input(rng: &mut SmallRng, vocabulary: usize) -> SamplingInput {
    let adjusted = one_of(rng, &[0, 0, 2, vocabulary / 2]);
    let adjustments =
        index::sample(rng, vocabulary, adjusted).into_iter().map(|token| LogitAdjustment {
            token: token as u32,
            bias: one_of(rng, &[0.0, 0.0, 2.5, -100.0, f32::NEG_INFINITY]),
            repeat: one_of(rng, &[1.0, 1.3, 0.8]),
            penalty: one_of(rng, &[0.0, 0.7, -0.4]),
        });
    let adjustments = adjustments.collect();
    let words = one_of(rng, &[0, 1, vocabulary.div_ceil(32), vocabulary.div_ceil(32)]);
    let allowed = rng.random_bool(0.25).then(|| (0..words).map(|_| rng.random()).collect());
    let (anywhere, any_token) = (rng.random(), rng.random_range(0..vocabulary as u32));
    let params = SamplerParams {
        top_n_sigma: one_of(rng, &[0.0, 0.0, 0.0, 0.3, 2.0]),
        top_k: one_of(rng, &[1, 2, 40, 40, u32::MAX, u32::MAX, u32::MAX, u32::MAX]),
        typical_p: one_of(rng, &[0.0, 0.3, 0.9, 1.0, 1.0, 1.0]),
        top_p: one_of(rng, &[0.0, 0.0005, 0.5, 0.95, 1.0, 1.0, 1.0, 1.0]),
        min_p: one_of(rng, &[0.0, 0.0, 0.0, 0.0, 0.05, 1.0]),
        xtc_threshold: one_of(rng, &[0.0, 0.01, 0.1, 1.0, 1.0, 1.0]),
        temperature: one_of(rng, &[0.0, 1e-5, 0.7, 1.0, 1.0, 5.0]),
        mirostat: one_of(rng, &[0, 0, 1, 2]),
        mirostat_mu: one_of(rng, &[-1.0, 3.1, 10.1]),
        uniform: one_of(rng, &[0.0, 1.0 - f32::EPSILON / 2.0, anywhere, anywhere, anywhere]),
        top_logprobs: one_of(rng, &[0, 1, 20]),
        forced_token: if rng.random_bool(0.05) { any_token } else { u32::MAX },
    };
    SamplingInput { adjustments, allowed, params }
}

fn one_of<T: Copy>(rng: &mut SmallRng, values: &[T]) -> T {
    *values.choose(rng).expect("there is a choice")
}

#[cfg(test)]
mod tests {
    use mlx_rs::Array;

    use slabserve_core::{SamplerParams, SamplingInput};

    use crate::{Backend, BackendConfig, Device, Float};

    const SAMPLES: usize = 200;

    /// Checks how often each token is sampled from these probabilities, over evenly spaced
    /// uniforms. The rows of all cases share one batch.
    fn assert_shares(cases: &[([f32; 4], SamplerParams, [f32; 4])]) {
        let (mut logits, mut inputs) = (Vec::new(), Vec::new());
        for step in 0..SAMPLES {
            for (probabilities, params, _) in cases {
                logits.extend(probabilities.map(f32::ln));
                let uniform = (step as f32 + 0.5) / SAMPLES as f32;
                inputs.push(SamplingInput {
                    params: SamplerParams { uniform, ..*params },
                    ..SamplingInput::default()
                });
            }
        }
        for tuned in [true, false] {
            let settings =
                BackendConfig { device: Device::Cpu, tuned, threads: 1, float: Float::F32 };
            let sampler = Backend::open(settings).unwrap().sampler(4).unwrap();
            let logits = Array::from_slice(&logits, &[inputs.len() as i32, 4]);
            let sampled = sampler.launch(&logits, inputs.clone()).unwrap().read().unwrap();
            for (index, (_, params, expected)) in cases.iter().enumerate() {
                let mut shares = [0.0; 4];
                for sampled in sampled.iter().skip(index).step_by(cases.len()) {
                    shares[sampled.as_ref().unwrap().token as usize] += 1.0 / SAMPLES as f32;
                }
                let is_near = |(got, want): (&f32, &f32)| (got - want).abs() < 0.006;
                assert!(shares.iter().zip(expected).all(is_near), "{shares:?} under {params:?}");
            }
        }
    }

    #[test]
    fn each_filter_keeps_what_it_should_in_a_mixed_batch() {
        let _alone = crate::check::mlx_alone();
        let warm = SamplerParams { temperature: 1.0, ..SamplerParams::default() };
        let (falling, xtc) =
            ([0.45, 0.30, 0.15, 0.10], SamplerParams { xtc_threshold: 0.12, ..warm });
        assert_shares(&[
            (falling, warm, falling),
            (falling, xtc, [0.0, 0.0, 0.6, 0.4]),
            ([0.85, 0.08, 0.07, 0.0], xtc, [0.85, 0.08, 0.07, 0.0]),
            (falling, SamplerParams { temperature: 0.0, ..xtc }, [0.0, 0.0, 1.0, 0.0]),
            (
                [0.45, 0.35, 0.20, 0.0],
                SamplerParams { top_p: 0.5, ..warm },
                [0.5625, 0.4375, 0.0, 0.0],
            ),
            (falling, SamplerParams { top_p: 0.0005, ..warm }, [1.0, 0.0, 0.0, 0.0]),
            // The entropy is 1.235, and the surprises are 0.80, 1.20, 1.90 and 2.30.
            (falling, SamplerParams { typical_p: 0.2, ..warm }, [0.0, 1.0, 0.0, 0.0]),
            (
                falling,
                SamplerParams { typical_p: 0.2, temperature: 0.0, ..warm },
                [0.0, 1.0, 0.0, 0.0],
            ),
            (falling, SamplerParams { typical_p: 0.5, ..warm }, [0.6, 0.4, 0.0, 0.0]),
            // The logits' standard deviation is 0.586.
            (falling, SamplerParams { top_n_sigma: 2.0, ..warm }, [0.5, 0.3333, 0.1667, 0.0]),
            (
                falling,
                SamplerParams { mirostat: 2, mirostat_mu: 2.0, ..warm },
                [0.6, 0.4, 0.0, 0.0],
            ),
            (
                falling,
                SamplerParams { top_k: 2, temperature: 0.5, ..warm },
                [0.6923, 0.3077, 0.0, 0.0],
            ),
        ]);
    }
}
