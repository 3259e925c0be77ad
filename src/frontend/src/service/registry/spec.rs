//! What the registry knows of a model, whether it is loaded or not.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use slabserve_engine::MemoryShare;

use crate::request::{Failure, Limits, Task};
use crate::service::{Caller, Service};

#[derive(Clone)]
pub struct ModelSpec {
    /// The name that replies and `/v1/models` report.
    pub name: String,
    pub aliases: Vec<String>,
    pub adapters: Vec<String>,
    /// For a lone MODEL argument, beside which no other model could have been meant.
    pub answers_to_any_name: bool,
    /// An estimate until the model is loaded.
    pub limits: Limits,
    /// If set, the model is loaded on demand, and unloaded after this long without a request.
    pub idle_timeout: Option<Duration>,
    /// Stands for the model's settings and files. A reload leaves a model alone if this is the same.
    pub version: String,
    pub memory: MemoryShare,
    pub loader: Arc<dyn ModelLoader>,
}

pub trait ModelLoader: Send + Sync {
    fn load(&self) -> BoxFuture<'_, anyhow::Result<Service>>;

    /// The health of the device that the model runs on, or would run on.
    fn health(&self) -> Result<(), Failure>;
}

impl ModelSpec {
    /// Whether `name` is one of the model's or an adapter's.
    pub fn has_name(&self, name: &str) -> bool {
        self.own_names().chain(&self.adapters).any(|it| it == name)
    }

    /// What the model does, as the APIs name it.
    pub fn task_name(&self) -> &'static str {
        match self.limits.tasks {
            [Task::Embed] => "embed",
            [Task::Score] => "rerank",
            _ => "generate",
        }
    }

    /// The model's name and its adapters', as far as `caller` may use them.
    pub fn names_for<'a>(&'a self, caller: &'a Caller) -> impl Iterator<Item = &'a String> {
        let names = [&self.name].into_iter().chain(&self.adapters);
        names.filter(move |name| self.allows(caller, Some(name.as_str())))
    }

    /// A tenant that may use a model may use all its adapters. It may also be given single ones.
    pub(super) fn allows(&self, caller: &Caller, name: Option<&str>) -> bool {
        let adapter = self.adapters.iter().filter(|it| Some(it.as_str()) == name);
        let mut names = self.own_names().chain(adapter);
        caller.tenant.models.as_ref().is_none_or(|allowed| names.any(|it| allowed.contains(it)))
    }

    fn own_names(&self) -> impl Iterator<Item = &String> {
        [&self.name].into_iter().chain(&self.aliases)
    }
}
