//! What a model's layers keep for each sequence.

/// Declared by the model for each layer; never inferred from a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateKind {
    /// Keys and values of every token.
    PagedKv,
    /// Keys and values of which a query sees itself and the `window - 1` before it.
    WindowedKv { window: usize },
    /// A window, and the sequence's first block too.
    AnchoredKv { window: usize },
    /// Tensors of a fixed size that cannot be cut back to an earlier position.
    Recurrent,
}

impl StateKind {
    pub fn window(self) -> Option<usize> {
        match self {
            Self::WindowedKv { window } | Self::AnchoredKv { window } => Some(window),
            Self::PagedKv | Self::Recurrent => None,
        }
    }

    pub fn is_anchored(self) -> bool {
        matches!(self, Self::AnchoredKv { .. })
    }
}
