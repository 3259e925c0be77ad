//! The kernels' part of the key of a cached entry.

use anyhow::Result;

use crate::Backend;
use crate::cpu::{Vectors, wide_vectors};
use crate::cuda::{Card, nvrtc_version};
use crate::device::{is_cuda_library, mlx_version};

impl Backend {
    /// Describes what decides the bits and the layout of a slab, besides the program and the model.
    pub fn fingerprint(&self) -> Result<String> {
        let hardware = if self.device().has_own_memory() {
            format!("{:?} {:?}", Card::get()?, nvrtc_version()?)
        } else {
            format!("{:?}", [Vectors::try_new().is_some(), wide_vectors().is_some()])
        };
        let settings = (self.device(), self.is_tuned(), self.float(), self.kv(), self.draft_room);
        let fallbacks = self.metal.as_ref().map(|metal| metal.failed_variants());
        let library = (mlx_version(), is_cuda_library());
        Ok(format!("{settings:?} {library:?} {hardware} {fallbacks:?}"))
    }
}
