//! From the models' configs to what the registry serves: finds their files, describes them, and divides
//! the memory among them.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Error, Result};
use futures_util::future::BoxFuture;

use super::config::ModelConfig;
use crate::cli::model::LocatedModel;
use crate::startup::{EngineArgs, SharedDevice};
use slabserve_engine::{
    DeviceMemory, EngineBuilder, EngineThread, MemoryDivision, MemoryNeeds, MemoryShare,
};
use slabserve_frontend::request::Failure;
use slabserve_frontend::service::{ModelLoader, ModelRegistry, ModelSpec, Service};
use slabserve_frontend::telemetry;

/// The kinds of file that a model or an adapter is read from.
const EXTENSIONS: [&str; 4] = ["safetensors", "gguf", "json", "jinja"];

pub struct Models {
    device: SharedDevice,
    /// The models that the registry was last given.
    current: Vec<Arc<Described>>,
}

/// A model that has passed a dry run.
pub struct Described {
    pub config: ModelConfig,
    pub builder: EngineBuilder,
    pub needs: MemoryNeeds,
    located: LocatedModel,
    memory: DeviceMemory,
    version: String,
}

pub struct DividedModels {
    pub models: Vec<Arc<Described>>,
    pub division: MemoryDivision,
}

struct Loader {
    device: SharedDevice,
    model: Arc<Described>,
    max_pool_bytes: Option<usize>,
}

impl Models {
    pub async fn new(args: &EngineArgs) -> Result<Self> {
        Ok(Self { device: SharedDevice::start(args).await?, current: Vec::new() })
    }

    pub fn thread(&self) -> EngineThread {
        self.device.thread.clone()
    }

    /// Needs only each model's config, and downloads nothing else.
    pub async fn check(&self, configs: &[ModelConfig]) -> Result<DividedModels> {
        DividedModels::new(self.describe_all(configs, true).await?)
    }

    pub async fn open(
        &mut self,
        configs: &[ModelConfig],
        registry: &Arc<ModelRegistry>,
    ) -> Result<()> {
        let (specs, budget) = self.adopt(self.describe_all(configs, false).await?)?;
        registry.open(specs, budget).await
    }

    /// A model that has a fault stays as it was, or absent. Returns the faults.
    pub async fn reload(
        &mut self,
        configs: &[ModelConfig],
        registry: &Arc<ModelRegistry>,
    ) -> Vec<Error> {
        let (mut models, mut errors) = (Vec::new(), Vec::new());
        for config in configs {
            match self.describe(config, false).await {
                Ok(model) => models.push(model),
                Err(error) => {
                    models.extend(self.current_of(config));
                    errors.push(error);
                }
            }
        }
        let models = self.that_fit(models, &mut errors);
        if models.is_empty() {
            return errors;
        }
        match self.adopt(models) {
            Ok((specs, budget)) => errors.extend(registry.reload(specs, budget).await),
            Err(error) => errors.push(error),
        }
        errors
    }

    fn current_of(&self, config: &ModelConfig) -> Option<Arc<Described>> {
        let name = &config.settings.model_name;
        self.current.iter().find(|it| it.config.settings.model_name == *name).cloned()
    }

    /// If `wanted` do not fit together, takes each in place of its old version where that fits.
    fn that_fit(
        &self,
        wanted: Vec<Arc<Described>>,
        errors: &mut Vec<Error>,
    ) -> Vec<Arc<Described>> {
        if wanted.is_empty() || DividedModels::new(wanted.clone()).is_ok() {
            return wanted;
        }
        let mut chosen = Vec::from_iter(wanted.iter().map(|it| self.current_of(&it.config)));
        for (at, model) in wanted.iter().enumerate() {
            let old = chosen[at].replace(model.clone());
            if let Err(error) = DividedModels::new(chosen.iter().flatten().cloned().collect()) {
                errors.push(model.config.locate_error(error));
                chosen[at] = old;
            }
        }
        chosen.into_iter().flatten().collect()
    }

    async fn describe_all(
        &self,
        configs: &[ModelConfig],
        config_only: bool,
    ) -> Result<Vec<Arc<Described>>> {
        let mut models = Vec::new();
        for config in configs {
            models.push(self.describe(config, config_only).await?);
        }
        Ok(models)
    }

    async fn describe(&self, config: &ModelConfig, config_only: bool) -> Result<Arc<Described>> {
        let describe = async {
            let located = config.options.clone().locate(config_only).await?;
            let (dir, args) = (located.dir.clone(), located.options.engine.clone());
            let (builder, memory) = self.device.describe(dir, args, config_only).await?;
            let (needs, version) =
                (builder.needs(config.idle_timeout.is_some())?, version(&located));
            Ok(Arc::new(Described {
                config: config.clone(),
                builder,
                needs,
                located,
                memory,
                version,
            }))
        };
        describe.await.map_err(|error| config.locate_error(error))
    }

    /// Makes these the current models, and returns their specs and their budget.
    fn adopt(&mut self, models: Vec<Arc<Described>>) -> Result<(Vec<ModelSpec>, usize)> {
        let DividedModels { models, division } = DividedModels::new(models)?;
        let spec = |(model, &share)| self.spec(model, share, models.len() == 1);
        let specs = models.iter().zip(&division.shares).map(spec).collect::<Result<_>>()?;
        self.current = models;
        Ok((specs, division.budget))
    }

    fn spec(
        &self,
        model: &Arc<Described>,
        memory: MemoryShare,
        is_alone: bool,
    ) -> Result<ModelSpec> {
        let ModelConfig { settings, aliases, idle_timeout, .. } = &model.config;
        telemetry::register_model(&settings.label());
        // A lone model sizes its pools by the peak of its warm-up.
        let max_pool_bytes = (!is_alone).then_some(memory.pools);
        Ok(ModelSpec {
            name: settings.model_name.clone(),
            aliases: aliases.clone(),
            adapters: settings.adapters.clone(),
            answers_to_any_name: !settings.is_in_config && settings.adapters.is_empty(),
            limits: model.builder.limits_within(memory.pools)?.1,
            idle_timeout: *idle_timeout,
            version: model.version.clone(),
            memory,
            loader: Arc::new(Loader {
                device: self.device.clone(),
                model: model.clone(),
                max_pool_bytes,
            }),
        })
    }
}

impl DividedModels {
    fn new(models: Vec<Arc<Described>>) -> Result<Self> {
        let needs = Vec::from_iter(models.iter().map(|model| model.needs));
        let (policy, memory) = (models[0].builder.memory_policy(), models[0].memory);
        Ok(Self { division: MemoryDivision::new(&needs, policy, memory)?, models })
    }
}

impl ModelLoader for Loader {
    fn load(&self) -> BoxFuture<'_, Result<Service>> {
        let Described { located, config, .. } = &*self.model;
        Box::pin(located.load(&self.device, config.settings.clone(), self.max_pool_bytes))
    }

    fn health(&self) -> Result<(), Failure> {
        self.device.thread.health()
    }
}

/// Changes with any flag, and when a file is replaced, as an adapter's is by further training.
fn version(model: &LocatedModel) -> String {
    let engine = &model.options.engine;
    let places = [&*model.dir].into_iter().chain(engine.drafts.draft_model.as_deref());
    let mut version = format!("{model:?}");
    for place in places.chain(engine.adapters.dirs()) {
        let modules = entries(place).filter(|it| is_module(it)).flat_map(|it| entries(&it));
        let inside = entries(place).chain(modules);
        let mut files = Vec::from_iter(inside.chain([place.into()]).filter(|path| is_read(path)));
        files.sort();
        for file in files {
            let stamp = file.metadata().ok().map(|it| (it.len(), it.modified().ok()));
            _ = write!(version, " {file:?} {stamp:?}");
        }
    }
    version
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// sentence-transformers keeps its modules in folders such as `1_Pooling`.
fn is_module(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes()[0].is_ascii_digit())
}

fn is_read(file: &Path) -> bool {
    file.extension().is_some_and(|it| EXTENSIONS.iter().any(|known| it.eq_ignore_ascii_case(known)))
}
