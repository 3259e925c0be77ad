//! The tensor operations that models are built from, on MLX. Each folder holds one: its
//! interface in `mod.rs`, a portable version in plain MLX that is the reference, and
//! tuned versions beside it.
//!
//! Only this crate knows how an operation runs on each device. It may not know models, requests or
//! the scheduler.
//!
//! Read `backend.rs` first.

mod activation;
mod attention;
mod backend;
mod batch;
pub mod check;
mod concat;
mod conv;
mod cpu;
mod cuda;
mod device;
mod encoder_attention;
mod experts;
mod fingerprint;
mod fused;
mod gated_norm;
mod gather;
mod head_matrices;
mod low_rank;
mod matmul;
mod metal;
mod mm_embeddings;
mod norm;
mod pixels;
mod pooling;
mod quantized;
mod recurrence;
mod rope;
mod sampler;
mod selection;
mod shuffle;
mod sigmoid_gate;
mod slab;
mod slots;
mod tensor;
mod transfer;

pub use activation::{Activation, ActivationFn, ActivationOp, QueryScale, Scale};
pub use attention::{Attention, AttentionSpec, HeadNorms, KvFormat, KvSettings};
pub use backend::{Backend, BackendConfig};
pub use batch::Batch;
pub use concat::Concat;
pub use conv::{Conv, ConvForm, ConvSpec, MAX_TAPS};
pub use device::{
    Device, exit_at_once, free_gpu_memory, gpu_name, mlx_version, synchronize, wire_memory,
};
pub use encoder_attention::{AttentionBias, EncoderAttention, EncoderSpec, Prepared, Run};
pub use experts::{Expert, Experts, Routing, Scoring};
pub use gated_norm::{GatedNorm, GatedNormSpec};
pub use gather::Gather;
pub use head_matrices::{HeadMatrices, HeadWeights};
pub use low_rank::{AdapterChoices, LowRank, Update};
pub use matmul::Matrix;
pub use mm_embeddings::{MultimodalEmbeddings, row_range};
pub use norm::Norm;
pub use pooling::{PendingRows, Pooling, Reduction};
pub use quantized::{
    Bytes, Codes, Factors, Format, GgmlType, Grid, Integers, Number, Offsets, Packing, Quantized,
    Scheme, Tables,
};
pub use recurrence::{Head, MAX_KEY_DIM, Recurrence, RecurrenceSpec, Rule};
pub use rope::{ByLength, Rope};
pub use sampler::{PendingTokens, Sampler};
pub use shuffle::Shuffle;
pub use sigmoid_gate::SigmoidGate;
pub use slab::{Slab, Stateful};
pub use tensor::{Float, Origin, Tensor};
pub use transfer::{SlabCopier, TransferMemory};
