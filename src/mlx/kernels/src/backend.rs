//! The device, and which version of each operation runs on it.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use mlx_rs::ops::indexing::TryIndexOp;
use mlx_rs::{Array, Dtype, Stream, memory, ops, transforms};

use crate::cpu::{Stored, Workers, node, with_stored};
use crate::cuda::{self, Kernel, PendingDownload, Source, Staging};
use crate::device::{self, is_cuda_library, synchronize};
use crate::metal::{Metal, Policy};
use crate::tensor::dims;
use crate::{Device, Float, KvSettings};

/// Creates every operation: see the `impl Backend` in each operation's folder. The backend and all
/// arrays stay on the thread that opened it.
#[derive(Clone)]
pub struct Backend {
    device: Device,
    float: Float,
    kv: KvSettings,
    /// On a CPU 16 bits would be no faster, and five times less exact.
    has_f32_activations: bool,
    pub(crate) kernels: Kernels,
    /// If set, Metal kernels stand in for parts of the portable ones.
    pub(crate) metal: Option<Rc<Metal>>,
    /// How many draft tokens a slot of recurrent state can record.
    pub(crate) draft_room: usize,
}

#[derive(Clone)]
pub(crate) enum Kernels {
    Portable,
    Cpu(Arc<Workers>),
    Cuda(Rc<Staging>),
}

#[derive(Clone, Copy, Debug)]
pub struct BackendConfig {
    pub device: Device,
    /// Whether to prefer tuned kernels.
    pub tuned: bool,
    pub threads: usize,
    /// The checkpoint's type, in which weights, keys and values are kept.
    pub float: Float,
}

/// A copy of u32 words from the device to the host, still in progress.
pub(crate) enum Download {
    InPlace(Array),
    Staged(PendingDownload),
}

impl Backend {
    pub fn open(settings: BackendConfig) -> Result<Self> {
        let BackendConfig { device, tuned, threads, float } = settings;
        device.activate()?;
        let on_cuda = device == Device::Gpu && is_cuda_library();
        if on_cuda {
            cuda::keep_freed_memory()?;
        }
        let kernels = match device {
            Device::Gpu if tuned && on_cuda => Kernels::Cuda(Rc::new(Staging::new()?)),
            Device::Cpu if tuned => Kernels::Cpu(Arc::new(Workers::new(threads)?)),
            _ => Kernels::Portable,
        };
        let backend = Self::new(device, float, kernels);
        let on_metal = device == Device::Gpu && !on_cuda;
        Ok(if tuned && on_metal { backend.with_metal(Rc::default()) } else { backend })
    }

    fn new(device: Device, float: Float, kernels: Kernels) -> Self {
        let (kv, has_f32_activations) = (KvSettings::default(), device == Device::Cpu);
        Self { device, float, kv, has_f32_activations, kernels, metal: None, draft_room: 0 }
    }

    /// The CPU's kernels in f32, beside the process's own device. They need MLX's CPU stream.
    pub(crate) fn on_host(threads: usize) -> Result<Self> {
        Ok(Self::new(Device::Cpu, Float::F32, Kernels::Cpu(Arc::new(Workers::new(threads)?))))
    }

    /// Returns a backend on which a model can be built but not run. It leaves the process's device
    /// as it is. The CUDA build of MLX makes no array without a card, and then there is none.
    pub fn for_dry_run(float: Float) -> Result<Option<Self>> {
        Ok(device::prepare_library()?.then(|| Self::new(Device::Cpu, float, Kernels::Portable)))
    }

    /// Takes the CUDA kernels whatever the device is, so that their launches can be recorded.
    #[cfg(test)]
    pub(crate) fn with_cuda_kernels(self) -> Result<Self> {
        Ok(Self::new(Device::Gpu, self.float, Kernels::Cuda(Rc::new(Staging::new()?))))
    }

    pub(crate) fn with_metal(self, metal: Rc<Metal>) -> Self {
        Self { metal: Some(metal), has_f32_activations: false, ..self }
    }

    /// Changes which Metal kernels run, if the backend has any.
    pub(crate) fn with_policy(self, policy: Policy) -> Self {
        Self { metal: self.metal.as_ref().map(|metal| Rc::new(metal.with_policy(policy))), ..self }
    }

    /// The portable kernels, on the same device and with the same types.
    pub(crate) fn portable(&self) -> Self {
        Self { kernels: Kernels::Portable, metal: None, ..self.clone() }
    }

    /// How many Metal kernels have failed their check at start, since the last call.
    pub fn take_kernel_fallbacks(&self) -> usize {
        self.metal.as_ref().map_or(0, |metal| metal.take_fallbacks())
    }

    /// Reserves room in each state slot for drafts of up to `tokens`.
    pub fn with_draft_room(self, tokens: usize) -> Self {
        Self { draft_room: tokens, ..self }
    }

    /// Changes the float type, for a second model on the same threads or stream.
    pub fn with_float(self, float: Float) -> Self {
        Self { float, ..self }
    }

    /// Sets the KV settings of the attention layers that are created from now on.
    pub fn with_kv(self, kv: KvSettings) -> Self {
        Self { kv, ..self }
    }

    pub fn kv(&self) -> KvSettings {
        self.kv
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn float(&self) -> Float {
        self.float
    }

    pub fn is_tuned(&self) -> bool {
        !matches!(self.kernels, Kernels::Portable) || self.metal.is_some()
    }

    /// Whether kernels are queued on the device as they are called, and not when MLX evaluates them.
    pub fn launches_at_once(&self) -> bool {
        matches!(self.kernels, Kernels::Cuda(_))
    }

    /// The kernel, for an operation that takes MLX's own on any other backend.
    pub(crate) fn kernel_if_cuda<const IN: usize, const OUT: usize>(
        &self,
        source: Source,
    ) -> Result<Option<Kernel<IN, OUT>>> {
        matches!(self.kernels, Kernels::Cuda(_)).then(|| Kernel::new(source)).transpose()
    }

    /// The type of activations.
    pub fn activations(&self) -> Dtype {
        if self.has_f32_activations { Dtype::Float32 } else { self.float.dtype() }
    }

    pub fn activation_bytes(&self) -> usize {
        if self.has_f32_activations { size_of::<f32>() } else { self.float.bytes() }
    }

    /// Uploads a step's ids or indices, as `[words]` of u32.
    pub fn upload(&self, words: &[u32]) -> Result<Array> {
        match &self.kernels {
            Kernels::Cuda(staging) => staging.upload(words),
            _ => Ok(Array::from_slice(words, &dims([words.len()]))),
        }
    }

    /// Uploads indices that large operations read. On CUDA, MLX keeps an array of up to two words
    /// in the host's memory, and each block of threads would fetch it from there.
    pub(crate) fn upload_indices(&self, indices: &[u32]) -> Result<Array> {
        Ok(self.upload(&[indices, &[0; 2]].concat())?.try_index(..indices.len() as i32)?)
    }

    /// Starts evaluating `words`, which must be contiguous u32.
    pub(crate) fn download(&self, words: &Array) -> Result<Download> {
        if let Kernels::Cuda(staging) = &self.kernels {
            return staging.download(words).map(Download::Staged);
        }
        transforms::async_eval([words])?;
        Ok(Download::InPlace(words.clone()))
    }

    /// Returns freed buffers to the system.
    pub fn release_cache(&self) -> Result<()> {
        // SAFETY: it takes nothing, and touches only this thread's idle buffers.
        unsafe { mlx_sys::slab_cuda_free_buffers() };
        synchronize()?;
        Ok(memory::clear_cache()?)
    }

    /// Also returns what the allocators below MLX have kept. It is slow, so it is for unloading.
    pub fn release_memory(&self) -> Result<()> {
        self.release_cache()?;
        #[cfg(target_env = "gnu")]
        {
            unsafe extern "C" {
                safe fn malloc_trim(keep: usize) -> std::ffi::c_int;
            }
            malloc_trim(0);
        }
        if self.device == Device::Gpu && is_cuda_library() {
            cuda::release_freed_memory()?;
        }
        device::shrink_wired_memory()
    }

    /// Uploads a small weight vector, and evaluates it.
    pub(crate) fn vector(&self, values: &[f32], dtype: Dtype) -> Result<Array> {
        let vector = self
            .upload(bytemuck::cast_slice(values))?
            .view_dtype(Dtype::Float32)?
            .as_dtype(dtype)?;
        vector.eval()?;
        Ok(vector)
    }

    /// Uploads a norm's weight for the portable kernels. It stays in f32 if the activations' type
    /// would round it, as when a family stores its weights less one.
    pub(crate) fn norm_weight(&self, values: &[f32]) -> Result<Array> {
        let fits =
            with_stored!(self.float, |W| values.iter().all(|&it| W::narrow(it).widen() == it));
        self.vector(values, if fits { self.activations() } else { Dtype::Float32 })
    }

    /// The weight of a norm in f32 that has none. On CUDA, MLX's own is in the host's memory, and
    /// reading it doubles the norm's time.
    pub(crate) fn unit_weight(&self, size: usize) -> Result<Array> {
        self.vector(&vec![1.0; size], Dtype::Float32)
    }

    /// An array with arbitrary contents. In the host's memory, which Metal shares, it takes room
    /// only where it is later written.
    pub(crate) fn allocate(&self, shape: &[i32], dtype: Dtype) -> Result<Array> {
        if self.device == Device::Gpu && is_cuda_library() {
            return Ok(ops::zeros_dtype(shape, dtype)?);
        }
        let [untouched] =
            mlx_rs::with_stream(&Stream::cpu(), || node([], [(shape, dtype)], |[], [_]| ()))?;
        Ok(untouched)
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match (&self.kernels, self.device) {
            (Kernels::Cpu(workers), _) => {
                write!(f, "CPU (tuned kernels, {} threads)", workers.count())
            }
            (Kernels::Cuda(_), _) => write!(f, "GPU (tuned kernels)"),
            (Kernels::Portable, _) if self.metal.is_some() => write!(f, "GPU (Metal kernels)"),
            (Kernels::Portable, device) => write!(f, "{device} (portable kernels)"),
        }
    }
}

impl Download {
    pub fn wait(self) -> Result<Vec<u32>> {
        match self {
            Self::Staged(download) => download.wait(),
            Self::InPlace(words) => {
                words.eval()?;
                Ok(words.try_as_slice()?.to_vec())
            }
        }
    }
}
