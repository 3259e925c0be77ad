use anyhow::Result;
use mlx_rs::Array;
use slabserve_kernels::{ActivationOp, AdapterChoices, LowRank, Matrix};

/// One or more projections of the same input, and what adapters add to them.
pub struct Linear {
    pub matrix: Box<dyn Matrix>,
    pub updates: Option<LowRank>,
}

impl Linear {
    pub fn apply(&self, x: &Array, adapters: &AdapterChoices) -> Result<Array> {
        self.adapt(x, self.matrix.apply(x)?, adapters)
    }

    pub fn apply_activated(
        &self,
        x: &Array,
        activation: &dyn ActivationOp,
        adapters: &AdapterChoices,
    ) -> Result<Array> {
        match self.updates.as_ref().filter(|updates| updates.applies_to(adapters)) {
            Some(updates) => updates.add_activated(x, &self.matrix.apply(x)?, adapters, activation),
            None => self.matrix.apply_activated(x, activation),
        }
    }

    /// See [`Matrix::apply_finely`].
    pub fn apply_finely(&self, x: &Array, adapters: &AdapterChoices) -> Result<Array> {
        self.adapt(x, self.matrix.apply_finely(x)?, adapters)
    }

    fn adapt(&self, x: &Array, y: Array, adapters: &AdapterChoices) -> Result<Array> {
        self.updates.iter().try_fold(y, |y, updates| updates.add(x, y, adapters))
    }
}
