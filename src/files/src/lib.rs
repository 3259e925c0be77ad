//! Finds, downloads and reads the files of a model: its JSON configs or GGUF metadata, its list of
//! shards, and the name, type, shape and byte range of each tensor.
//!
//! This crate may not know MLX, model families or quantisation schemes.

#![forbid(unsafe_code)]

pub mod gguf;
#[cfg(feature = "hub")]
pub mod hub;
mod json;
pub mod sentence_transformers;
mod shards;
mod sources;
mod tensors;

pub use json::read_json;
pub use safetensors::Dtype;
pub use shards::Shards;
pub use sources::source_files;
pub use tensors::{StoredTensor, read_headers};
