//! Compares a device's kernels with code that shares nothing with them, on seeded, ragged cases.
//!
//! The reference is in f32: the CPU's kernels for a GPU, and the portable ones for the CPU. A tuned
//! kernel may differ from it by twice what the portable version does on the same device and in the
//! same type, or by one rounding of its result.

#[cfg(test)]
mod architectures;
pub(crate) mod attention;
mod dense;
mod encoders;
mod head_matrices;
mod invariance;
mod low_rank;
#[cfg(test)]
mod metal;
mod patches;
mod quantized;
pub(crate) mod recurrent;
mod sampler;

use std::sync::Arc;

use anyhow::{Result, bail};
use mlx_rs::{Array, Dtype, Stream};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use slabserve_core::{Input, Row, SeqId};

use crate::cpu::{Stored, with_stored};
use crate::metal::Policy;
use crate::tensor::dims;
use crate::{Backend, BackendConfig, Device, Float, Origin, Tensor};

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

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { case, error, tolerance } = self;
        write!(f, "error {error:.1e}, tolerance {tolerance:.1e}  {case}")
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

/// The names of the groups that [`Checker::run`] takes.
pub fn groups() -> [&'static str; CHECKS.len()] {
    CHECKS.map(|(group, _)| group)
}

pub struct Checker {
    tuned: Backend,
    /// The CPU's kernels, if the device is a GPU.
    host: Option<Backend>,
}

impl Checker {
    pub fn open(device: Device, threads: usize) -> Result<Self> {
        let config = BackendConfig { device, tuned: true, threads, float: Float::F32 };
        let tuned = Backend::open(config)?.with_policy(Policy::All);
        mlx_rs::memory::set_cache_limit(CACHE_BYTES)?;
        let host = (device == Device::Gpu).then(|| Backend::on_host(threads)).transpose()?;
        Ok(Self { tuned, host })
    }

    /// Names the kernels that are checked, and their reference.
    pub fn backend_names(&self) -> [String; 2] {
        let reference = self.host.clone().unwrap_or_else(|| self.tuned.portable());
        [self.tuned.to_string(), reference.to_string()]
    }

    /// Fails only if a case cannot run at all, as when a kernel does not compile.
    pub fn run(
        &self,
        group: &str,
        float: Float,
        seed: u64,
        report: &mut dyn FnMut(Finding),
    ) -> Result<()> {
        let Some((_, check)) = CHECKS.iter().find(|(name, _)| *name == group) else {
            bail!("there is no group of kernels named {group}")
        };
        let mut context = CheckContext::new(self.tuned.clone().with_float(float), seed, report);
        if let Some(host) = &self.host {
            self.tuned.release_memory()?;
            context.reference = host.clone();
            context.room_for_slabs = crate::free_gpu_memory()? / 4 * 3;
        }
        check(&mut context)
    }
}

/// Compares `backend` with the portable version on its own device, and fails at any mismatch.
pub(crate) fn self_check(
    backend: Backend,
    case: impl FnOnce(&mut CheckContext) -> Result<()>,
) -> Result<()> {
    let mut findings = Vec::new();
    case(&mut CheckContext::new(backend, 0, &mut |finding| findings.push(finding)))?;
    findings.iter().find(|it| !it.passes()).map_or(Ok(()), |finding| bail!("{finding}"))
}

pub(crate) struct CheckContext<'a> {
    tuned: Backend,
    portable: Backend,
    reference: Backend,
    /// The bytes of GPU memory that a case may take to reach offsets past 31 bits.
    room_for_slabs: usize,
    rng: SmallRng,
    report: &'a mut dyn FnMut(Finding),
}

/// An input, exact in the trial's type so that every backend gets the same one.
struct Matrix {
    values: Vec<f32>,
    width: usize,
}

impl<'a> CheckContext<'a> {
    fn new(tuned: Backend, seed: u64, report: &'a mut dyn FnMut(Finding)) -> Self {
        let (portable, rng) = (tuned.portable(), SmallRng::seed_from_u64(seed));
        let reference = portable.clone().with_float(Float::F32).with_draft_room(0);
        Self { tuned, portable, reference, room_for_slabs: 0, rng, report }
    }

    /// Picks the cases to run. A CPU gets only the small ones, as its portable kernels are slow.
    fn cases<Case>(
        &self,
        small: impl IntoIterator<Item = Case>,
        large: impl IntoIterator<Item = Case>,
    ) -> Vec<Case> {
        let on_gpu = self.portable.device() == Device::Gpu;
        small.into_iter().chain(large.into_iter().filter(|_| on_gpu)).collect()
    }

    fn vector(&mut self, count: usize, spread: f32) -> Vec<f32> {
        let values = (0..count).map(|_| self.rng.random_range(-spread..spread));
        with_stored!(self.tuned.float(), |W| values.map(|value| W::narrow(value).widen()).collect())
    }

    fn matrix(&mut self, rows: usize, width: usize, spread: f32) -> Matrix {
        Matrix { values: self.vector(rows * width, spread), width }
    }

    /// A weight in the host's memory. A GPU would generate a random one in its own way.
    fn tensor(&mut self, rows: usize, width: usize, spread: f32) -> Tensor {
        let (values, float) = (self.vector(rows * width, spread), self.tuned.float());
        let bytes = with_stored!(float, |W| {
            bytemuck::cast_slice(&Vec::from_iter(values.into_iter().map(W::narrow))).to_vec()
        });
        let origin = Origin::Memory { bytes: Arc::new(bytes), offset: 0 };
        Tensor { shape: vec![rows, width], float, origin }
    }

    /// The values that `compute` gives on the reference, which may be on another device.
    fn expected(&self, compute: impl FnOnce(&Backend) -> Result<Vec<Array>>) -> Result<Vec<f32>> {
        if self.reference.device() == self.portable.device() {
            return values(compute(&self.reference)?);
        }
        let expected = mlx_rs::with_stream(&Stream::cpu(), || values(compute(&self.reference)?))?;
        // On CUDA, the GPU would otherwise be given the host's buffers, which are slow for it.
        mlx_rs::memory::clear_cache()?;
        Ok(expected)
    }

    /// `compute` gives a backend's results as `[rows, width]` arrays.
    fn compare(
        &mut self,
        case: String,
        compute: impl Fn(&Backend) -> Result<Vec<Array>>,
    ) -> Result<()> {
        self.compare_with(case, self.expected(&compute)?, compute)
    }

    fn compare_with(
        &mut self,
        case: String,
        reference: Vec<f32>,
        compute: impl Fn(&Backend) -> Result<Vec<Array>>,
    ) -> Result<()> {
        #[cfg(test)]
        if crate::cuda::recording::card().is_some() {
            return compute(&self.tuned).map(drop);
        }
        let portable = distance(&values(compute(&self.portable)?)?, &reference);
        let bound = if self.tuned.float() == Float::F32 { 2e-3 } else { 0.05 };
        let tolerance = self.rounding().max(2.0 * self.check_portable(&case, portable, bound));
        let error = distance(&values(compute(&self.tuned)?)?, &reference);
        self.record(case, error, tolerance);
        Ok(())
    }

    /// Reports a portable version that is past its bound. Returns as much of its error as may
    /// excuse a tuned one.
    fn check_portable(&mut self, case: &str, error: f32, bound: f32) -> f32 {
        if error > bound || error.is_nan() {
            self.record(format!("portable {case}"), error, bound);
        }
        error.min(bound)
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

/// Only the GPU's kernels under test get a case's unused units, which take gigabytes.
fn skipped_on(backend: &Backend, units: usize) -> usize {
    if backend.is_tuned() && backend.device() == Device::Gpu { units } else { 0 }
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
            let (checker, mut findings) = (Checker::open(Device::best(), threads).unwrap(), vec![]);
            for (float, group) in
                Float::ALL.iter().flat_map(|&it| groups().map(|group| (it, group)))
            {
                checker.run(group, float, seed, &mut |finding| findings.push(finding)).unwrap();
            }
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
