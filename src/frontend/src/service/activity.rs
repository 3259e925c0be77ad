//! The replies that are open now, as counts only: nothing here reveals a prompt.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use dashmap::DashMap;

use super::KeyScope;
use crate::request::{Request, TenantId};

#[derive(Clone, Copy)]
pub struct Activity {
    /// An id that increases with each new reply.
    pub id: u64,
    scope: KeyScope,
    pub prompt_tokens: usize,
    pub max_tokens: usize,
    pub completion_tokens: usize,
}

#[derive(Default)]
pub struct ActiveRequests {
    open: Arc<DashMap<u64, Activity>>,
    next_id: AtomicU64,
}

/// Removes its reply from the active requests when dropped.
pub struct ActiveRequestGuard {
    open: Arc<DashMap<u64, Activity>>,
    id: u64,
}

impl ActiveRequests {
    pub fn list(&self, scope: KeyScope, request: &Request) -> ActiveRequestGuard {
        let (prompt_tokens, max_tokens) = (request.prompt.len(), request.max_tokens);
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        self.open
            .insert(id, Activity { id, scope, prompt_tokens, max_tokens, completion_tokens: 0 });
        ActiveRequestGuard { open: self.open.clone(), id }
    }

    /// The number of the tenant's open replies, and of everyone's.
    pub fn count(&self, tenant: TenantId) -> (usize, usize) {
        (self.open.iter().filter(|it| it.scope.tenant == tenant).count(), self.open.len())
    }

    pub fn oldest_first(&self, scope: KeyScope) -> Vec<Activity> {
        let mut all: Vec<_> =
            self.open.iter().map(|entry| *entry).filter(|it| it.scope == scope).collect();
        all.sort_unstable_by_key(|activity| activity.id);
        all
    }
}

impl ActiveRequestGuard {
    pub fn count_token(&self) {
        self.open.entry(self.id).and_modify(|activity| activity.completion_tokens += 1);
    }
}

impl Drop for ActiveRequestGuard {
    fn drop(&mut self) {
        self.open.remove(&self.id);
    }
}
