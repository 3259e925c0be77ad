//! Model families, built from shared layers. Start with `families/llama.rs`.
//!
//! Weights are immutable and state is an argument. Nothing here knows of requests or devices.

mod checkpoint;
mod config;
mod families;
mod layers;
mod weights;

use std::path::Path;

use anyhow::Result;
use mlx_rs::Array;
use slabserve_kernels::{Attention, Backend, Batch, Float, Slab};
use slabserve_scheduler::StateKind;

use crate::checkpoint::Checkpoint;
use crate::config::Config;
pub use crate::config::read_json;
use crate::weights::{Source, Weights};

pub trait Model {
    /// What each layer keeps, in the order in which `forward` wants its slabs.
    fn states(&self) -> Vec<LayerState<'_>>;

    /// `[tokens]` of ids to `[tokens, hidden]`, extending the slabs by the batch's tokens.
    fn forward(&self, tokens: &Array, batch: &Batch, slabs: &mut [Slab]) -> Result<Array>;

    /// Some rows of `forward`'s result to `[rows, vocabulary]`.
    fn logits(&self, hidden: &Array) -> Result<Array>;
}

pub struct LayerState<'a> {
    pub kind: StateKind,
    /// Sizes and allocates the layer's slab.
    pub attention: &'a dyn Attention,
}

/// What a family knows from `config.json` alone.
trait Architecture {
    fn sizes(&self) -> Sizes;

    fn load(&self, weights: &Weights) -> Result<Box<dyn Model>>;
}

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub vocabulary: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    /// Those in matrices; norms and biases are too few to count.
    pub parameters: usize,
}

/// A model folder whose config and file headers have been checked, with no weight read yet.
pub struct Blueprint {
    architecture: Box<dyn Architecture>,
    source: Source,
}

impl Blueprint {
    pub fn open(dir: &Path) -> Result<Self> {
        let architecture = families::recognise(&Config::read(dir)?)?;
        Ok(Self { architecture, source: Source::Stored(Checkpoint::open(dir)?) })
    }

    /// Needs no file but `config.json`.
    pub fn with_random_weights(dir: &Path) -> Result<Self> {
        let config = Config::read(dir)?;
        Ok(Self {
            architecture: families::recognise(&config)?,
            source: Source::Random(config.float()),
        })
    }

    pub fn sizes(&self) -> Sizes {
        self.architecture.sizes()
    }

    pub fn float(&self) -> Float {
        self.source.float()
    }

    pub fn weight_bytes(&self) -> usize {
        self.sizes().parameters.saturating_mul(self.float().bytes())
    }

    pub fn load(&self, backend: &Backend) -> Result<Box<dyn Model>> {
        self.architecture.load(&Weights::new(&self.source, backend))
    }
}
