//! The `tenant` and `model` labels. Both come from the operator, never from a request.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};

use metrics::Label;

use super::DEFAULT_TENANT;
use crate::request::TenantId;

/// The engine knows tenants only by their ids.
static TENANT_NAMES: RwLock<BTreeMap<TenantId, Arc<str>>> = RwLock::new(BTreeMap::new());

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModelLabel {
    pub name: Arc<str>,
    /// Set for the models of a config file. A lone MODEL argument labels only latencies.
    pub is_on_all_series: bool,
}

impl ModelLabel {
    pub(super) fn of_latency(&self, tenant: &Arc<str>) -> Vec<Label> {
        vec![Label::new("tenant", tenant.clone()), Label::new("model", self.name.clone())]
    }
}

/// The labels of any series but a latency: its own, and then the model's.
pub fn with_model(own: &[(&'static str, Arc<str>)], model: Option<&ModelLabel>) -> Vec<Label> {
    let model = model.filter(|it| it.is_on_all_series).map(|it| ("model", it.name.clone()));
    own.iter().cloned().chain(model).map(|(key, value)| Label::new(key, value)).collect()
}

pub fn name_tenant(id: TenantId, name: Arc<str>) {
    TENANT_NAMES.write().expect("nothing panics under this lock").insert(id, name);
}

pub fn tenant_name(id: TenantId) -> Arc<str> {
    let names = TENANT_NAMES.read().expect("nothing panics under this lock");
    names.get(&id).cloned().unwrap_or_else(|| DEFAULT_TENANT.into())
}
