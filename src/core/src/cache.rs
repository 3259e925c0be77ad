//! What a model's layers keep for each sequence, and the pools that hold it.

/// Attention layers with the same window share a pool of blocks. All recurrent state shares one
/// pool of slots.
#[derive(Clone, Debug, Default)]
pub struct CacheLayout {
    /// The kind of each pool of blocks.
    pub kv_pools: Vec<StateKind>,
    /// The size of one block of every pool together. Zero if the model has no attention.
    pub block_bytes: usize,
    /// Zero if the model has no recurrent layer.
    pub slot_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolSizes {
    /// The blocks in each KV pool.
    pub blocks: usize,
    pub slots: usize,
}

impl CacheLayout {
    /// Adds a layer that keeps `bytes` in each block or slot.
    pub fn add(&mut self, kind: StateKind, bytes: usize) {
        if kind == StateKind::Recurrent {
            self.slot_bytes += bytes;
            return;
        }
        self.block_bytes += bytes;
        if !self.kv_pools.contains(&kind) {
            self.kv_pools.push(kind);
        }
    }

    pub fn is_recurrent(&self) -> bool {
        self.slot_bytes > 0
    }

    /// Whether the model keeps nothing between steps, as an encoder does.
    pub fn is_stateless(&self) -> bool {
        self.kv_pools.is_empty() && !self.is_recurrent()
    }

    /// Whether a sequence can resume only from a snapshot, which may end inside a block.
    pub fn needs_snapshots(&self) -> bool {
        self.is_recurrent() || self.kv_pools.iter().any(|&kind| kind != StateKind::PagedKv)
    }

    pub fn bytes(&self, sizes: PoolSizes) -> usize {
        let kv = sizes.blocks.saturating_mul(self.block_bytes);
        kv.saturating_add(sizes.slots.saturating_mul(self.slot_bytes))
    }
}

/// Declared by the model for each layer; never inferred from a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StateKind {
    /// Keys and values of every token.
    PagedKv,
    /// Keys and values of which a query sees itself and the `window - 1` before it.
    WindowedKv { window: usize },
    /// A sliding window, plus the sequence's first block as StreamingLLM's attention sink.
    SinkKv { window: usize },
    /// Tensors of a fixed size that cannot be cut back to an earlier position.
    Recurrent,
}

impl StateKind {
    pub fn window(self) -> Option<usize> {
        match self {
            Self::WindowedKv { window } | Self::SinkKv { window } => Some(window),
            Self::PagedKv | Self::Recurrent => None,
        }
    }

    pub fn keeps_sink(self) -> bool {
        matches!(self, Self::SinkKv { .. })
    }
}
