//! What `serve` is to run: the config file, with the command line laid over its `[server]`.
//!
//! A model's flags are those of its table, laid over both. With no table, the flags describe one model.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::time::Duration;

use anyhow::{Error, Result, ensure};

use super::Options;
use super::model_table::{DEVICE_FLAGS, MODEL_KEYS, ModelTable};
use super::table::{self, Entry, entries};
use crate::cli::flags::{self, Flag};
use crate::cli::model::ModelOptions;
use slabserve_frontend::service::{Settings, TenantOptions};
use slabserve_frontend::toml_file::TomlFile;

const COMMAND_LINE_FLAGS: [&str; 3] = ["config", "check-config", "estimate-memory"];

#[derive(Clone)]
pub struct Config {
    pub options: Options,
    pub models: Vec<ModelConfig>,
    /// The flags that a reload cannot change.
    fixed: Vec<Flag>,
}

#[derive(Clone)]
pub struct ModelConfig {
    pub options: ModelOptions,
    pub settings: Settings,
    pub aliases: Vec<String>,
    /// Set if the model loads on demand.
    pub idle_timeout: Option<Duration>,
    /// Says where its table is, if it has one.
    pub place: Option<String>,
}

impl Config {
    pub fn read(command_line: &Options) -> Result<Self> {
        match &command_line.config {
            Some(file) => Self::of_file(file, command_line, None),
            None => {
                let models = vec![ModelConfig::lone(command_line)?];
                Ok(Self { options: command_line.clone(), models, fixed: Vec::new() })
            }
        }
    }

    /// Reads the file as it is now, for a server that started with this config.
    pub fn read_again(&self, command_line: &Options) -> Result<Self> {
        let Some(TomlFile { path, .. }) = &command_line.config else { return Ok(self.clone()) };
        let config = Self::of_file(&TomlFile::read(path)?, command_line, Some(&self.fixed))?;
        // An editor may have written only the start of the file so far.
        ensure!(
            config.has_model_tables() || !self.has_model_tables(),
            "{}: it has no [models.NAME]",
            path.display()
        );
        Ok(config)
    }

    pub fn has_model_tables(&self) -> bool {
        self.models.iter().any(|model| model.place.is_some())
    }

    fn of_file(file: &TomlFile, command_line: &Options, running: Option<&[Flag]>) -> Result<Self> {
        let (document, command) = (file.parse()?, flags::command::<Options>());
        let (mut in_file, mut tables, mut tenants) = (Vec::new(), Vec::new(), Vec::new());
        let mut server_offset = 0;
        let has_model = command_line.given.iter().any(|flag| flag.name == "model");
        ensure!(
            has_model || !document.is_empty(),
            "{}: it has no [models.NAME]",
            file.path.display()
        );
        for section in entries(file, &document) {
            match section.key {
                "server" => (server_offset, in_file) = (section.offset, server_flags(section)?),
                "models" => tables = section.table("tables, such as [models.NAME]")?,
                "tenants" => tenants = section.table("tables, such as [tenants.NAME]")?,
                _ if flags::find(&command, &section.name()).is_some()
                    && !section.value.is_table() =>
                {
                    return Err(section
                        .error(format!("{} belongs in a table, such as [server]", section.key)));
                }
                _ => return Err(section.unknown(&["version", "server", "models", "tenants"])),
            }
        }
        let tables = tables.into_iter().map(|header| ModelTable::read(header, &mut in_file));
        let tables = tables.collect::<Result<Vec<_>>>()?;

        let given =
            Vec::from_iter(command_line.given.iter().filter(|it| it.name != "config").cloned());
        let all = flags::overlay(&command, &in_file, &given);
        // A mistake is reported even in a setting that a flag overrides or a reload leaves alone.
        table::parse::<Options>(file, server_offset, &in_file)?;
        let (mut fixed, reloaded): (Vec<_>, Vec<_>) = all.into_iter().partition(is_fixed);
        if let Some(running) = running {
            warn_of_changes(running, &fixed);
            fixed = running.into();
        }
        let server = [&fixed[..], &reloaded].concat();
        let mut options: Options = table::parse(file, server_offset, &server)?;
        options.tenants.config_file = Some(file.clone());

        let models = match tables.first() {
            None => vec![ModelConfig::lone(&options).map_err(|error| {
                table::blame(file, server_offset, &server, &format!("{error:#}"))
            })?],
            Some(first) => {
                if let Some(flag) = server.iter().find(|it| ["model", "alias"].contains(&&*it.name))
                {
                    let name = if flag.name == "model" { "a MODEL argument" } else { "--alias" };
                    let problem = format!("{name} cannot be used beside [models.*]");
                    return Err(file.error(flag.offset.unwrap_or(first.header.offset), problem));
                }
                let mut names = HashSet::new();
                tables.iter().map(|it| it.resolve(&server, &mut names)).collect::<Result<_>>()?
            }
        };
        let of_tenants_file = || check_access_in(options.tenants.tenants.as_deref(), &models);
        match check_access(&tenants, &models).and_then(|()| of_tenants_file()) {
            // Taking a model away should not wait for every tenant to be edited.
            Err(error) if running.is_some() => tracing::warn!("{error}. A restart would fail"),
            checked => checked?,
        }
        Ok(Self { options, models, fixed })
    }
}

fn server_flags(section: Entry) -> Result<Vec<Flag>> {
    let (command, mut flags) = (flags::command::<Options>(), Vec::new());
    for entry in section.table("a table: [server]")? {
        if COMMAND_LINE_FLAGS.contains(&&*entry.name()) {
            return Err(entry.error(format!("{} is only for the command line", entry.key)));
        }
        if MODEL_KEYS.contains(&&*entry.name()) {
            return Err(entry.error(format!("{} belongs in a [models.NAME]", entry.key)));
        }
        entry.add_flag(&command, &[], &mut flags)?;
    }
    Ok(flags)
}

/// Where a flag of `serve` may stand in the file, in the words of docs/flags.md.
pub fn table_of(flag: &str) -> &'static str {
    if COMMAND_LINE_FLAGS.contains(&flag) {
        "none"
    } else if DEVICE_FLAGS.contains(&flag) {
        "device"
    } else if flags::find(&flags::command::<ModelOptions>(), flag).is_some() {
        "model"
    } else {
        "server"
    }
}

fn is_fixed(flag: &Flag) -> bool {
    let is_in = |command| flags::find(&command, &flag.name).is_some();
    let is_reloaded = flag.name == "alias"
        || is_in(flags::command::<ModelOptions>())
        || is_in(flags::command::<TenantOptions>());
    !is_reloaded || DEVICE_FLAGS.contains(&&*flag.name)
}

fn warn_of_changes(running: &[Flag], wanted: &[Flag]) {
    let is_in = |flags: &[Flag], flag: &Flag| {
        flags.iter().any(|it| it.name == flag.name && it.values == flag.values)
    };
    let changed =
        running.iter().chain(wanted).filter(|it| !is_in(running, it) || !is_in(wanted, it));
    let changed = BTreeSet::from_iter(changed.map(Flag::key));
    if !changed.is_empty() {
        tracing::warn!("only a restart changes {}", Vec::from_iter(changed).join(", "));
    }
}

/// Fails if a tenant's `models` has a name that nothing answers to.
fn check_access(tenants: &[Entry], models: &[ModelConfig]) -> Result<()> {
    let names =
        HashSet::<_>::from_iter(models.iter().flat_map(ModelConfig::names).map(String::as_str));
    let fields = tenants.iter().flat_map(|tenant| tenant.table("").unwrap_or_default());
    for item in fields.filter(|field| field.key == "models").flat_map(|field| field.items()) {
        if let Some(name) = item.value.as_str().filter(|name| !names.contains(name)) {
            return Err(item.error(format!("there is no model or adapter named {name:?}")));
        }
    }
    Ok(())
}

/// Loading the tenants file reports its other mistakes.
fn check_access_in(tenants_file: Option<&Path>, models: &[ModelConfig]) -> Result<()> {
    // A pipe could be read only once.
    let file = tenants_file.filter(|path| path.is_file()).map(TomlFile::read).transpose()?;
    let Some(file) = &file else { return Ok(()) };
    let document = file.parse()?;
    let sections = entries(file, &document).into_iter().filter(|it| it.key == "tenants");
    check_access(&Vec::from_iter(sections.flat_map(|it| it.table("").unwrap_or_default())), models)
}

impl ModelConfig {
    /// MODEL is always a name too, but if there is an alias, an adapter may take that name.
    fn lone(Options { model, alias, .. }: &Options) -> Result<Self> {
        let aliases = alias.iter().flat_map(|all| all.split(',')).map(str::trim);
        let mut names = Vec::from_iter(aliases.filter(|it| !it.is_empty()).map(String::from));
        let reserved = names.len().max(1);
        names.push(model.name().into());
        let mut config = Self::new(model.clone(), &names[..reserved])?;
        config.aliases = names.split_off(1);
        Ok(config)
    }

    pub(super) fn new(options: ModelOptions, names: &[String]) -> Result<Self> {
        let adapters = &options.engine.adapters;
        let (default_adapter, base_adapter) = (adapters.default(true)?, adapters.base()?);
        let settings = Settings { default_adapter, base_adapter, ..options.settings(names)? };
        Ok(Self { options, settings, aliases: names[1..].into(), idle_timeout: None, place: None })
    }

    /// Finds a mistyped MODEL before the ports open.
    pub(super) fn check_name(&self) -> Result<()> {
        self.options.check_name().map_err(|error| self.locate_error(error))
    }

    /// Adds the place of the model's table, if it has one.
    pub(super) fn locate_error(&self, error: Error) -> Error {
        self.place.iter().cloned().fold(error, Error::context)
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        [&self.settings.model_name].into_iter().chain(&self.aliases).chain(&self.settings.adapters)
    }
}
