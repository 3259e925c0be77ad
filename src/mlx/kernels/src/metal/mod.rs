//! Our Metal kernels, which MLX compiles on the user's Mac. Each stands in for a part of a portable
//! operation and uses its slab. So one that fails its check at start can fall back alone.

mod kernel;
#[cfg(test)]
pub mod shim;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
pub use kernel::{Kernel, Source, float_table, table};

use crate::device::gpu_name;

/// The threads of a SIMD group.
pub const LANES: usize = 32;

/// Decides which kernels a backend uses.
#[derive(Default)]
pub struct Metal {
    policy: Policy,
    /// Whether each variant of a kernel has passed. Most layers of a model share one.
    verdicts: RefCell<HashMap<String, bool>>,
    fallbacks: Cell<usize>,
    #[cfg(test)]
    shim: Option<shim::Shim>,
}

#[derive(Clone, Copy, Default)]
pub enum Policy {
    /// Each kernel that passes its check.
    #[default]
    Checked,
    /// All kernels, or one alone, so that they can be checked.
    All,
    Only(&'static str),
}

impl Metal {
    pub fn with_policy(&self, policy: Policy) -> Self {
        Self {
            policy,
            #[cfg(test)]
            shim: self.shim,
            ..Self::default()
        }
    }

    /// The number of kernels that have fallen back since the last call.
    pub fn take_fallbacks(&self) -> usize {
        self.fallbacks.take()
    }

    /// The variants whose portable versions run in their place, and give other bits.
    pub fn failed_variants(&self) -> BTreeSet<String> {
        let verdicts = self.verdicts.borrow();
        verdicts.iter().filter(|(_, passed)| !**passed).map(|(name, _)| name.clone()).collect()
    }

    fn allows(&self, name: &str, variant: &str, check: impl FnOnce() -> Result<()>) -> bool {
        match self.policy {
            Policy::All => return true,
            Policy::Only(only) => return name == only,
            Policy::Checked => {}
        }
        *self.verdicts.borrow_mut().entry(format!("{name} {variant}")).or_insert_with(|| {
            let Err(error) = check() else { return true };
            // The stream may still hold the error, and would give it to the model's next step.
            _ = crate::synchronize();
            self.fallbacks.set(self.fallbacks.get() + 1);
            tracing::warn!(
                variant,
                gpu = gpu_name().ok(),
                reason = ?format!("{error:#}"),
                "the Metal kernel `{name}` failed its check, so the slower portable version runs; \
                 please report this, with the output of `slabserve check`"
            );
            false
        })
    }
}
