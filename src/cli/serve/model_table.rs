//! One `[models.NAME]` of the config file.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;

use super::Options;
use super::config::ModelConfig;
use super::table::{self, Entry};
use crate::cli::flags::{self, Flag};
use crate::cli::model::ModelOptions;

/// These are the same for all models, whichever table sets them.
pub const DEVICE_FLAGS: [&str; 10] = [
    "device",
    "threads",
    "kernels",
    "gpu-memory-utilization",
    "mlx-cache-limit",
    "wire-memory",
    "stall-seconds",
    "host-cache",
    "cache-dir",
    "cache-size",
];
/// The keys of a model's table that are no flags.
pub const MODEL_KEYS: [&str; 4] = ["aliases", "adapters", "load", "idle-seconds"];

/// As in Ollama.
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_mins(5);
const MAX_IDLE_SECONDS: f64 = (1 << 24) as f64;
const MAX_NAME_BYTES: usize = 256;

/// A table with its keys sorted into flags and others.
pub struct ModelTable<'a> {
    pub header: Entry<'a>,
    flags: Vec<Flag>,
    others: Vec<Entry<'a>>,
}

impl<'a> ModelTable<'a> {
    /// Moves the flags that are the whole device's to `server`.
    pub fn read(header: Entry<'a>, server: &mut Vec<Flag>) -> Result<Self> {
        let (of_model, of_server) = (flags::command::<ModelOptions>(), flags::command::<Options>());
        let (mut flags, mut others) = (Vec::new(), Vec::new());
        for entry in header.table("a table: [models.NAME]")? {
            let is_in = |command| flags::find(command, &entry.name()).is_some();
            if MODEL_KEYS.contains(&&*entry.name()) {
                others.push(entry);
            } else if entry.name() != "alias" && is_in(&of_server) && !is_in(&of_model) {
                return Err(entry.error(format!("{} belongs in [server]", entry.key)));
            } else {
                entry.add_flag(&of_model, &MODEL_KEYS, &mut flags)?;
            }
        }
        for flag in flags.extract_if(.., |flag| DEVICE_FLAGS.contains(&&*flag.name)) {
            match server.iter().find(|it| it.name == flag.name) {
                Some(other) if other.values != flag.values => {
                    let problem = format!(
                        "all models share one {}, which is set differently elsewhere",
                        flag.key()
                    );
                    return Err(header.file.error(flag.offset.unwrap_or_default(), problem));
                }
                Some(_) => {}
                None => server.push(flag),
            }
        }
        if !flags.iter().any(|flag| flag.name == "model") {
            return Err(header.error("a model needs model = \"...\", with a hub id or a path"));
        }
        Ok(Self { header, flags, others })
    }

    /// `taken` has the names of the models before this one.
    pub fn resolve(&self, server: &[Flag], taken: &mut HashSet<String>) -> Result<ModelConfig> {
        let Entry { file, offset, key: name, .. } = self.header;
        let flags = flags::overlay(&flags::command::<Options>(), server, &self.flags);
        let mut options: ModelOptions = table::parse(file, offset, &flags)?;
        let mut claim = |entry: &Entry, name: &str| {
            if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
                let problem = format!(
                    "a name must be 1 to {MAX_NAME_BYTES} bytes, with no control character"
                );
                return Err(entry.error(problem));
            }
            let is_new = taken.insert(name.into());
            is_new
                .then(|| name.to_owned())
                .ok_or_else(|| entry.error(format!("the name {name:?} is used twice")))
        };
        let mut names = vec![claim(&self.header, name)?];
        let blame = |error| table::blame(file, offset, &flags, &format!("{error:#}"));
        for name in options.engine.adapters.names(&[]).map_err(blame)? {
            claim(&self.header, &name)?;
        }
        for item in self.other("aliases").iter().flat_map(Entry::items) {
            names.push(claim(
                &item,
                item.value.as_str().ok_or_else(|| item.must_be("a list of names"))?,
            )?);
        }
        let adapters =
            self.other("adapters").map(|it| it.table("a table, such as { NAME = \"DIR\" }"));
        for adapter in adapters.transpose()?.unwrap_or_default() {
            let (dir, scale) = folder_and_scale(adapter)?;
            options.engine.adapters.add(claim(&adapter, adapter.key)?, adapter.path(dir), scale);
        }

        let mut config = ModelConfig::new(options, &names).map_err(blame)?;
        config.settings.is_in_config = true;
        config.idle_timeout = self.idle_timeout()?;
        config.place = Some(self.header.error(format!("[models.{name}]")).to_string());
        Ok(config)
    }

    fn idle_timeout(&self) -> Result<Option<Duration>> {
        let load = self.other("load");
        let word =
            load.map(|it| it.value.as_str().unwrap_or_default().to_lowercase().replace('_', "-"));
        match (word.as_deref().unwrap_or("start"), self.other("idle-seconds")) {
            ("start", None) => Ok(None),
            ("start", Some(idle)) => Err(idle.error("idle_seconds needs load = \"on-demand\"")),
            ("on-demand", None) => Ok(Some(DEFAULT_IDLE_TIMEOUT)),
            ("on-demand", Some(idle)) => {
                let seconds = idle.number().filter(|it| (0.0..=MAX_IDLE_SECONDS).contains(it));
                let wanted = format!("a number from 0 to {MAX_IDLE_SECONDS}");
                Ok(Some(Duration::from_secs_f64(seconds.ok_or_else(|| idle.must_be(&wanted))?)))
            }
            _ => Err(load.unwrap_or(self.header).must_be("\"start\" or \"on-demand\"")),
        }
    }

    fn other(&self, name: &str) -> Option<Entry<'a>> {
        self.others.iter().copied().find(|entry| entry.name() == name)
    }
}

fn folder_and_scale(adapter: Entry<'_>) -> Result<(&str, f32)> {
    const WANTED: &str = "a folder, or { path = \"DIR\", scale = 0.5 }";
    if let Some(dir) = adapter.value.as_str() {
        return Ok((dir, 1.0));
    }
    let (mut dir, mut scale) = (None, Some(1.0));
    for field in adapter.table(WANTED)? {
        match field.key {
            "path" => dir = field.value.as_str(),
            "scale" => scale = field.number().map(|it| it as f32).filter(|it| it.is_finite()),
            _ => return Err(field.unknown(&["path", "scale"])),
        }
    }
    dir.zip(scale).ok_or_else(|| adapter.must_be(WANTED))
}
