//! The limits within which the scheduler works.

use crate::StateKind;

#[derive(Clone, Debug)]
pub struct Config {
    /// Blocks in the KV pool.
    pub blocks: usize,
    /// Seats: the most sequences that hold blocks at once.
    pub max_running: usize,
    /// The token budget of one step. May be below `max_running`.
    pub step_tokens: usize,
    /// A submission that cannot start is refused when this many sequences wait. May be zero.
    pub max_waiting: usize,
    /// The most tokens in a prompt and its reply together.
    pub max_sequence_tokens: usize,
    /// What each layer of the model keeps. A windowed layer holds as many blocks as a paged one.
    pub states: Vec<StateKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("`{field}` must be at least 1")]
    Zero { field: &'static str },
    #[error("the KV pool has {blocks} blocks, but the limit is {}", u32::MAX)]
    TooManyBlocks { blocks: usize },
    #[error("the model has recurrent layers, but there is no pool of state slots for them")]
    RecurrentState,
}

impl Config {
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let sizes = [
            ("blocks", self.blocks),
            ("max_running", self.max_running),
            ("step_tokens", self.step_tokens),
            ("max_sequence_tokens", self.max_sequence_tokens),
        ];
        if let Some((field, _)) = sizes.into_iter().find(|&(_, size)| size == 0) {
            return Err(ConfigError::Zero { field });
        }
        if u32::try_from(self.blocks).is_err() {
            return Err(ConfigError::TooManyBlocks { blocks: self.blocks });
        }
        self.states.iter().try_for_each(|state| match state {
            StateKind::WindowedKv { window: 0 } => Err(ConfigError::Zero { field: "window" }),
            StateKind::PagedKv | StateKind::WindowedKv { .. } => Ok(()),
            StateKind::Recurrent => Err(ConfigError::RecurrentState),
        })
    }
}
