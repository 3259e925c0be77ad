//! Tensor operations. Each folder holds one: its interface in `mod.rs`, a portable version in plain
//! MLX that is the reference, and tuned versions beside it. Start with `backend.rs`.
//!
//! Only this crate knows which device runs. It knows nothing of models or requests.

mod attention;
mod backend;
mod batch;
pub mod check;
mod cpu;
mod cuda;
mod device;
mod gate;
mod gather;
mod matmul;
mod norm;
mod rope;
mod sampler;
mod tensor;

pub use attention::{Attention, AttentionSpec, HeadNorms, Slab};
pub use backend::{Backend, Settings};
pub use batch::{Batch, Row};
pub use device::{Device, exit_at_once, free_gpu_memory};
pub use gate::Gate;
pub use gather::Gather;
pub use matmul::Matrix;
pub use norm::Norm;
pub use rope::Rope;
pub use sampler::{Draw, Drawn, Sampled, Sampler};
pub use tensor::{Float, Origin, Tensor};
