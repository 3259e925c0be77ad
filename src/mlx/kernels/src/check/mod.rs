//! Compares every tuned kernel with its portable version, on seeded, ragged cases.
//!
//! The reference is the portable version in f32. A tuned kernel may differ from it by twice what
//! the portable version does in the same 16-bit type, or by one rounding of its result.

#[cfg(test)]
mod architectures;
mod attention;
mod dense;
mod encoders;
mod head_matrices;
mod invariance;
mod low_rank;
mod patches;
mod quantized;
mod recurrent;
mod sampler;

use anyhow::Result;
use mlx_rs::{Array, Dtype};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use slabserve_core::{Input, Row, SeqId};

use crate::cpu::{Stored, with_stored};
use crate::tensor::dims;
use crate::{Backend, BackendConfig, Device, Float};

/// Long sums in f32, taken in different orders, differ by about this much.
const F32_TOLERANCE: f32 = 2e-5;

/// Without a limit, MLX would cache every case's slabs until the device is full.
const CACHE_BYTES: usize = 1 << 30;

#[derive(Debug)]
pub struct Finding {
    pub case: String,
    /// The largest difference over the largest reference value; for the sampler, the number of
    /// wrong rows; for invariance, the number of values that differ.
    pub error: f32,
    pub tolerance: f32,
}

impl Finding {
    /// Whether the error is within the tolerance. NaN never passes.
    pub fn passes(&self) -> bool {
        self.error <= self.tolerance
    }
}

type Check = fn(&mut CheckContext) -> Result<()>;

const CHECKS: [(&str, Check); 9] = [
    ("dense", dense::check),
    ("quantized", quantized::check),
    ("adapters", low_rank::check),
    ("attention", attention::check),
    ("patches", patches::check),
    ("encoders", encoders::check),
    ("recurrent", recurrent::check),
    ("sampler", sampler::check),
    ("invariance", invariance::check),
];

/// The names by which [`run`] may be limited to some of the kernels.
pub fn groups() -> [&'static str; CHECKS.len()] {
    CHECKS.map(|(group, _)| group)
}

pub fn run(
    device: Device,
    threads: usize,
    floats: &[Float],
    only: Option<&str>,
    seed: u64,
    report: &mut dyn FnMut(Finding),
) -> Result<()> {
    for &float in floats {
        let open = |tuned, float| Backend::open(BackendConfig { device, tuned, threads, float });
        let mut context = CheckContext {
            tuned: open(true, float)?,
            portable: open(false, float)?,
            reference: open(false, Float::F32)?,
            rng: SmallRng::seed_from_u64(seed),
            report,
        };
        mlx_rs::memory::set_cache_limit(CACHE_BYTES)?;
        for (_, check) in CHECKS.iter().filter(|(group, _)| only.is_none_or(|it| it == *group)) {
            check(&mut context)?;
        }
    }
    Ok(())
}

struct CheckContext<'a> {
    tuned: Backend,
    portable: Backend,
    reference: Backend,
    rng: SmallRng,
    report: &'a mut dyn FnMut(Finding),
}

/// An input, exact in the trial's type so that every backend gets the same one.
struct Matrix {
    values: Vec<f32>,
    width: usize,
}

impl CheckContext<'_> {
    /// Picks the cases to run. A CPU gets only the small ones, as its portable kernels are slow.
    fn cases<Case>(
        &self,
        small: impl IntoIterator<Item = Case>,
        large: impl IntoIterator<Item = Case>,
    ) -> Vec<Case> {
        let on_gpu = self.reference.device() == Device::Gpu;
        small.into_iter().chain(large.into_iter().filter(|_| on_gpu)).collect()
    }

    fn vector(&mut self, count: usize, spread: f32) -> Vec<f32> {
        let values = (0..count).map(|_| self.rng.random_range(-spread..spread));
        with_stored!(self.tuned.float(), |W| values.map(|value| W::narrow(value).widen()).collect())
    }

    fn matrix(&mut self, rows: usize, width: usize, spread: f32) -> Matrix {
        Matrix { values: self.vector(rows * width, spread), width }
    }

    /// `compute` gives a backend's results as `[rows, width]` arrays.
    fn compare(
        &mut self,
        case: String,
        compute: impl Fn(&Backend) -> Result<Vec<Array>>,
    ) -> Result<()> {
        self.compare_with(case, compute(&self.reference)?, compute)
    }

    fn compare_with(
        &mut self,
        case: String,
        reference: Vec<Array>,
        compute: impl Fn(&Backend) -> Result<Vec<Array>>,
    ) -> Result<()> {
        #[cfg(test)]
        if crate::cuda::recording::card().is_some() {
            return compute(&self.tuned).map(drop);
        }
        let reference = values(reference)?;
        let portable = distance(&values(compute(&self.portable)?)?, &reference);
        // A portable version that is wrong must not excuse a tuned one.
        let tolerance =
            if portable < 0.05 { self.rounding().max(2.0 * portable) } else { f32::NAN };
        let error = distance(&values(compute(&self.tuned)?)?, &reference);
        self.record(case, error, tolerance);
        Ok(())
    }

    /// The error of one rounding of the tuned kernels' results.
    fn rounding(&self) -> f32 {
        match self.tuned.activations() {
            Dtype::Bfloat16 => half::bf16::EPSILON.to_f32() / 2.0,
            Dtype::Float16 => half::f16::EPSILON.to_f32() / 2.0,
            _ => F32_TOLERANCE,
        }
    }

    fn record(&mut self, case: String, error: f32, tolerance: f32) {
        (self.report)(Finding {
            case: format!("{:?} {case}", self.tuned.float()),
            error,
            tolerance,
        });
    }
}

impl Matrix {
    fn on(&self, backend: &Backend) -> Result<Array> {
        let shape = dims([self.values.len() / self.width, self.width]);
        Ok(Array::from_slice(&self.values, &shape).as_dtype(backend.activations())?)
    }
}

/// A row at these positions, with no block tables or state slot yet.
fn row(positions: std::ops::Range<usize>) -> Row {
    let input = Input::Tokens(vec![0; positions.len()]);
    Row {
        seq: SeqId(0),
        start: positions.start,
        input,
        samples: false,
        pooling: None,
        tables: vec![],
        state: None,
        media: Default::default(),
        variant: Default::default(),
    }
}

fn values(arrays: Vec<Array>) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    for array in arrays {
        values.extend(array.as_dtype(Dtype::Float32)?.contiguous()?.try_as_slice::<f32>()?);
    }
    Ok(values)
}

fn distance(got: &[f32], want: &[f32]) -> f32 {
    let differences = got.iter().zip(want).map(|(got, want)| (got - want).abs());
    if got.len() != want.len() || differences.clone().any(f32::is_nan) {
        return f32::NAN;
    }
    differences.fold(0.0, f32::max) / want.iter().fold(0.0, |most, want| want.abs().max(most))
}

/// Runs tests that use MLX one at a time. Otherwise one could be handed another's error.
#[cfg(test)]
pub(crate) fn mlx_alone() -> std::sync::MutexGuard<'static, ()> {
    static MLX: std::sync::Mutex<()> = std::sync::Mutex::new(());
    MLX.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cases include KV blocks full of NaN and tiny temperatures.
    #[test]
    fn tuned_kernels_agree_with_portable_ones() {
        let _alone = mlx_alone();
        for (seed, threads) in [(1, 1), (2, 3)] {
            let mut findings = Vec::new();
            run(Device::best(), threads, &Float::ALL, None, seed, &mut |finding| {
                findings.push(finding)
            })
            .unwrap();
            assert!(findings.len() >= 69);
            findings.retain(|finding| !finding.passes());
            assert!(findings.is_empty(), "seed {seed}: {findings:#?}");
        }
    }

    #[test]
    fn errors_in_mlx_and_panics_in_kernels_are_returned() {
        let _alone = mlx_alone();
        let settings =
            BackendConfig { device: Device::Cpu, tuned: true, threads: 2, float: Float::F32 };
        let backend = Backend::open(settings).unwrap();
        let ids = backend.upload(&[1, 2, 3]).unwrap();
        assert!(ids.reshape(&[2, 2]).is_err());
        let broken = |input| {
            crate::cpu::node([input], [(&[1], Dtype::Float32)], |_, _| panic!("on purpose"))
        };
        let lazy = ids.add(&ids).unwrap();
        assert!(broken(&ids).is_err());
        let [waiting] = broken(&lazy).unwrap();
        assert!(waiting.eval().is_err() | crate::synchronize().is_err());
    }
}
