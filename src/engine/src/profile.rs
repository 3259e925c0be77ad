//! The one table of each kind of device's defaults. docs/performance.md has the measurements.

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

/// Plain data, so that an estimate can plan for a device that is not there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceProfile {
    pub max_num_seqs: usize,
    pub max_batch_tokens: usize,
    /// Keeps a background step short, since a new request waits for it, but bound by arithmetic.
    pub max_background_tokens: usize,
    /// Replaces `max_batch_tokens` for a text encoder, which is small and has no reply to hold up.
    pub max_encoder_tokens: usize,
    pub overlap: bool,
    pub pad_batches: bool,
    /// The vision encoder's work in one step.
    pub vision_gflop: f64,
    /// The most patches that go through a block of the vision encoder together.
    pub vision_batch_patches: usize,
    pub step_cost: StepCost,
    pub memory: MemoryPolicy,
}

/// What a step costs, counted in tokens of arithmetic. Speculation is planned by it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepCost {
    /// The cost of reading the weights, which every step pays once.
    pub weights: f32,
    /// A step of this many tokens is bound by arithmetic, so drafts gain nothing.
    pub compute_bound_tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MemoryPolicy {
    /// The device's name in messages.
    pub device: &'static str,
    /// How much of the free memory may be used at all.
    pub usable_percent: usize,
    /// How much of what the model leaves goes to pools whose size is not given.
    pub pool_percent: usize,
    /// The most that such pools take in all.
    pub max_pool_bytes: usize,
    /// Pages cost nothing until they are used, so pools that do not fit are only a warning.
    pub overcommit: bool,
    /// The most freed memory that MLX keeps for reuse.
    pub mlx_cache_bytes: usize,
    /// Activations are f32, and not the checkpoint's type.
    pub f32_activations: bool,
    /// How many arrays as large as the widest layer's output are alive at once.
    pub live_activations: usize,
    /// The program's own memory on the device, and its share for each token of the vocabulary.
    pub program_bytes: usize,
    pub tokenizer_bytes_per_token: usize,
}

impl DeviceProfile {
    /// A CPU, with either version of the kernels.
    pub const CPU: Self = Self {
        max_num_seqs: 32,
        max_batch_tokens: 128,
        max_background_tokens: 32,
        max_encoder_tokens: 128,
        // The host and the device share the cores, and no size of step is slow the first time.
        overlap: false,
        pad_batches: false,
        vision_gflop: 40.0,
        vision_batch_patches: 512,
        step_cost: StepCost { weights: 8.0, compute_bound_tokens: 16 },
        memory: MemoryPolicy {
            device: "CPU",
            usable_percent: 100,
            // The host has other programs.
            pool_percent: 50,
            max_pool_bytes: usize::MAX,
            overcommit: true,
            // MLX's CPU cache forgets a buffer's true size when it reuses it for a smaller array,
            // so its memory creeps past any limit. malloc reuses freed memory without that.
            mlx_cache_bytes: 0,
            f32_activations: true,
            live_activations: 2,
            program_bytes: 30 * MIB,
            tokenizer_bytes_per_token: 500,
        },
    };

    /// A CPU where MLX is built for Metal or CUDA. Arrays then come from the GPU's allocator, which
    /// is slow without the cache.
    pub const CPU_IN_GPU_BUILD: Self = Self {
        memory: MemoryPolicy { mlx_cache_bytes: 32 * MIB, ..Self::CPU.memory },
        ..Self::CPU
    };

    /// An NVIDIA card with the tuned kernels, as measured on an H100.
    pub const CUDA: Self = Self {
        max_num_seqs: 256,
        max_batch_tokens: 1024,
        max_background_tokens: 512,
        max_encoder_tokens: 8192,
        overlap: true,
        pad_batches: true,
        vision_gflop: 10_000.0,
        vision_batch_patches: 8192,
        step_cost: StepCost { weights: 192.0, compute_bound_tokens: 256 },
        memory: MemoryPolicy {
            device: "GPU",
            // The rest is for the driver, its libraries and fragmentation.
            usable_percent: 92,
            pool_percent: 100,
            max_pool_bytes: usize::MAX,
            overcommit: false,
            mlx_cache_bytes: 2048 * MIB,
            f32_activations: false,
            // Mostly the sampler's scratch, and the buffers that are kept for smaller steps.
            live_activations: 18,
            // The driver's context and cuBLAS.
            program_bytes: 800 * MIB,
            tokenizer_bytes_per_token: 0,
        },
    };

    /// An NVIDIA card with the portable kernels.
    pub const PORTABLE_GPU: Self = Self {
        max_batch_tokens: 512,
        max_encoder_tokens: 512,
        // Portable attention copies what it reads. MLX queues hundreds of operations, and each has
        // its output from the start.
        memory: MemoryPolicy { pool_percent: 50, live_activations: 160, ..Self::CUDA.memory },
        ..Self::CUDA
    };

    /// The GPU of a Mac with this much memory in all. These are reasoned, and not measured.
    pub fn mac(bytes: usize) -> Self {
        let gib = bytes / GIB;
        let max_batch_tokens = 1 << (16 * gib).clamp(128, 512).ilog2();
        Self {
            // The sampler's scratch grows with the rows of a step.
            max_num_seqs: gib.clamp(8, 32),
            max_batch_tokens,
            max_background_tokens: max_batch_tokens / 4,
            // A new size of step costs Metal nothing, and a padded one can take a slower matmul.
            pad_batches: false,
            vision_gflop: 1000.0,
            vision_batch_patches: 2048,
            // Its arithmetic is to its bandwidth more as a CPU's is than as an H100's.
            step_cost: Self::CPU.step_cost,
            memory: MemoryPolicy {
                device: "Mac's GPU",
                // Metal's working set already leaves a quarter or a third to the system.
                usable_percent: 100,
                // The rest is for attention's scores and copies, which grow with the sequences.
                pool_percent: 75,
                // Other programs share this memory, and the prefix cache fills any pool in time.
                max_pool_bytes: bytes / 8,
                overcommit: false,
                mlx_cache_bytes: (bytes / 64).min(2 * GIB),
                f32_activations: false,
                // MLX keeps ten command buffers in flight, of about a layer each.
                live_activations: 64,
                ..Self::CPU.memory
            },
            ..Self::PORTABLE_GPU
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_macs_defaults_follow_its_memory() {
        // The sequences and tokens of a step, then the MiB of the pools and of MLX's cache.
        for (gb, step, mib) in [
            (8, (8, 128), [1024, 128]),
            (16, (16, 256), [2048, 256]),
            (36, (32, 512), [4608, 576]),
            (128, (32, 512), [16_384, 2048]),
            (512, (32, 512), [65_536, 2048]),
        ] {
            let DeviceProfile { max_num_seqs, max_batch_tokens, memory, .. } =
                DeviceProfile::mac(gb * GIB);
            assert_eq!((max_num_seqs, max_batch_tokens), step, "{gb} GB");
            assert_eq!([memory.max_pool_bytes / MIB, memory.mlx_cache_bytes / MIB], mib, "{gb} GB");
        }
    }
}
