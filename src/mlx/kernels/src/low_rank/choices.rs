//! Which adapter each token of a flat array has.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use mlx_rs::Array;
use slabserve_core::AdapterId;

/// The LoRA adapter of each token. By default no token has one.
#[derive(Default)]
pub struct AdapterChoices {
    groups: Arc<[Group]>,
    /// The kernel's indices: built for the first layer that asks, and shared by all.
    tables: OnceCell<Vec<Array>>,
}

/// All the tokens that have one adapter, or none.
pub(super) struct Group {
    pub adapter: Option<usize>,
    pub tokens: Vec<u32>,
}

impl FromIterator<Option<AdapterId>> for AdapterChoices {
    fn from_iter<Tokens: IntoIterator<Item = Option<AdapterId>>>(of_tokens: Tokens) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (token, adapter) in of_tokens.into_iter().enumerate() {
            groups.entry(adapter.map(|id| id.0)).or_default().push(token as u32);
        }
        let groups = groups.into_iter().map(|(adapter, tokens)| Group { adapter, tokens });
        Self { groups: groups.collect(), tables: OnceCell::new() }
    }
}

impl AdapterChoices {
    pub(super) fn tokens(&self) -> usize {
        self.groups.iter().map(|group| group.tokens.len()).sum()
    }

    pub(super) fn adapters(&self) -> impl Iterator<Item = usize> {
        self.groups.iter().filter_map(|group| group.adapter)
    }

    pub(super) fn groups(&self) -> &Arc<[Group]> {
        &self.groups
    }

    pub(super) fn tables(&self, build: impl FnOnce() -> Result<Vec<Array>>) -> Result<&[Array]> {
        if let Some(tables) = self.tables.get() {
            return Ok(tables);
        }
        let tables = build()?;
        Ok(self.tables.get_or_init(|| tables))
    }
}

/// Cuts the groups into runs of at most `size` tokens, each with its adapter.
pub(super) fn tiles(
    groups: &[Group],
    size: usize,
) -> impl Iterator<Item = (Option<usize>, &[u32])> {
    groups.iter().flat_map(move |it| it.tokens.chunks(size).map(|tokens| (it.adapter, tokens)))
}
