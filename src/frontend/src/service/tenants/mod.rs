//! Who may call, and how much. The scheduler enforces each tenant's share of the engine.

mod file;
mod key_file;
mod near_miss;
mod rates;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashSet};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::{Arc, RwLock};

use anyhow::{Context, Result, ensure};
use dashmap::DashMap;
use file::Entry;
pub use near_miss::near_miss;
pub use rates::Allowance;
use rates::Rates;
use sha2::{Digest, Sha256};
use subtle::{ConditionallySelectable, ConstantTimeEq};

use super::admission::Admission;
use super::offload::WorkQueues;
use super::usage::UsageLog;
use crate::request::{ServiceClass, Share, TenantId};
use crate::telemetry::{self, DEFAULT_TENANT, Origin};
use crate::toml_file::{TomlFile, read_text};

type KeyDigest = [u8; 32];

#[derive(Clone, Default, clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Tenants")]
pub struct TenantOptions {
    /// Require this key in requests. Commas separate several, which are one tenant but share no cache
    #[arg(long, value_name = "KEY", env = "SLABSERVE_API_KEY", hide_env_values = true)]
    pub api_key: Vec<String>,

    /// Require one of the keys in this file, which has one on each line
    #[arg(long, value_name = "FILE")]
    pub api_key_file: Option<PathBuf>,

    /// Keys, weights and limits for each tenant, in TOML; SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    pub tenants: Option<PathBuf>,

    /// The config file, which may have tenants too.
    #[arg(skip)]
    pub config_file: Option<TomlFile>,
}

/// The tenant that a request belongs to, and how the request is identified in logs and traces.
#[derive(Clone, Default)]
pub struct Caller {
    pub tenant: Arc<Tenant>,
    /// Requests from the command line have no origin.
    pub origin: Option<Origin>,
    pub admission: Admission,
    /// Set if the caller's key shares no cached prompt with its tenant's other keys.
    pub(super) isolated_key: Option<KeyDigest>,
}

pub struct Tenant {
    pub id: TenantId,
    pub name: Arc<str>,
    /// Whether the caller may see every tenant's metrics and usage.
    pub is_admin: bool,
    pub share: Share,
    pub class: ServiceClass,
    pub rates: Arc<Rates>,
    pub tokens_per_day: Option<NonZeroU64>,
    /// The names of the models and adapters that it may use, if not all.
    pub models: Option<BTreeSet<String>>,
    pub usage: Arc<UsageLog>,
    pub(super) work_queues: Arc<WorkQueues>,
}

pub struct Tenants {
    usage: Arc<UsageLog>,
    /// Every tenant seen since startup. An id is never reused, because the cache is keyed by it.
    by_name: DashMap<Arc<str>, Arc<Tenant>>,
    /// Empty if no key is needed.
    keys: RwLock<Vec<(KeyDigest, Caller)>>,
}

impl Tenants {
    pub fn load(options: &TenantOptions, usage: Arc<UsageLog>) -> Result<Self> {
        let by_name = [(DEFAULT_TENANT.into(), Arc::default())].into_iter().collect();
        let tenants = Self { usage, by_name, keys: RwLock::default() };
        tenants.reload(options)?;
        Ok(tenants)
    }

    /// Reloads the tenants and keys, and changes nothing on failure. Open requests go on, even if
    /// their key is gone.
    pub fn reload(&self, options: &TenantOptions) -> Result<()> {
        let (mut keys, flag_keys) = (Vec::new(), options.default_tenants_keys()?);
        let entries = options.entries(&flag_keys)?;
        ensure!(
            !self.need_keys() || entries.iter().any(|entry| !entry.keys.is_empty()),
            "no key would be left, so anyone would be served: that takes a restart"
        );
        for entry in entries {
            let tenant = self.renew(&entry);
            for key in entry.keys {
                // Only the tenants file says that keys belong together.
                let isolated_key = flag_keys.contains(&key).then_some(key);
                keys.push((key, Caller { isolated_key, ..Caller::new(tenant.clone()) }));
            }
        }
        *self.keys.write().expect("nothing panics under this lock") = keys;
        Ok(())
    }

    pub fn need_keys(&self) -> bool {
        !self.keys.read().expect("nothing panics under this lock").is_empty()
    }

    /// Returns the owner of the first valid key in `offered`. The time taken reveals nothing about
    /// other keys.
    pub fn identify<'a>(&self, offered: impl IntoIterator<Item = &'a [u8]>) -> Option<Caller> {
        let keys = self.keys.read().expect("nothing panics under this lock");
        if keys.is_empty() {
            let tenant = self.by_name.get(DEFAULT_TENANT)?.clone();
            return Some(Caller::new(tenant));
        }
        offered.into_iter().map(digest).find_map(|offered| {
            let mut found = u64::MAX;
            for (index, (known, _)) in (0..).zip(keys.iter()) {
                found.conditional_assign(&index, known.ct_eq(&offered));
            }
            keys.get(found as usize)
                .map(|(_, caller)| Caller { admission: Admission::default(), ..caller.clone() })
        })
    }

    /// A tenant keeps its id, its work queues, and its usage under rate limits that have not changed.
    fn renew(&self, entry: &Entry) -> Arc<Tenant> {
        let name: Arc<str> = entry.name.as_str().into();
        let old = self.by_name.get(&name).map(|tenant| tenant.clone());
        let id = old.as_ref().map_or(TenantId(self.by_name.len() as u32), |old| old.id);
        let work_queues = old.as_ref().map(|old| old.work_queues.clone()).unwrap_or_default();
        let rates = old.map(|old| old.rates.clone()).filter(|rates| rates.limits == entry.rates);
        let rates = rates.unwrap_or_else(|| Rates::new(entry.rates).into());
        let tenant = Arc::new(Tenant {
            id,
            name: name.clone(),
            is_admin: entry.is_admin,
            share: entry.share,
            class: entry.class,
            rates,
            tokens_per_day: entry.tokens_per_day,
            models: entry.models.clone(),
            usage: self.usage.clone(),
            work_queues,
        });
        telemetry::register_tenant(id, &name);
        self.by_name.insert(name, tenant.clone());
        tenant
    }
}

impl TenantOptions {
    fn entries(&self, flag_keys: &HashSet<KeyDigest>) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        if let Some(config) = &self.config_file {
            file::read_tables(config, &config.parse()?, &mut entries)?;
        }
        if let Some(path) = &self.tenants {
            file::read_tenants_file(&TomlFile::read(path)?, &mut entries)?;
        }
        let mut others = entries.iter().filter(|entry| entry.name != DEFAULT_TENANT);
        let owner = others.find(|entry| entry.keys.iter().any(|key| flag_keys.contains(key)));
        ensure!(owner.is_none(), "a key of --api-key is in the tenants file too");
        let keys = Vec::from_iter(flag_keys.iter().copied());
        match entries.iter_mut().find(|entry| entry.name == DEFAULT_TENANT) {
            Some(entry) => entry.keys.extend(keys),
            None => entries.push(Entry { name: DEFAULT_TENANT.into(), keys, ..Entry::default() }),
        }
        Ok(entries)
    }

    fn default_tenants_keys(&self) -> Result<HashSet<KeyDigest>> {
        let Self { api_key, api_key_file, .. } = self;
        let file = api_key_file.as_deref().map(read_text).transpose()?;
        let lines =
            key_file::parse(file.as_deref().unwrap_or_default()).context("--api-key-file")?;
        let keys = api_key.iter().flat_map(|list| list.split(',')).chain(lines).map(str::trim);
        let keys: HashSet<_> =
            keys.filter(|key| !key.is_empty()).map(|it| digest(it.as_bytes())).collect();
        // An unset variable in a script must not leave the server open.
        let were_asked_for = !api_key.is_empty() || file.is_some();
        ensure!(!keys.is_empty() || !were_asked_for, "--api-key or --api-key-file gives no key");
        Ok(keys)
    }
}

impl Caller {
    fn new(tenant: Arc<Tenant>) -> Self {
        Self { tenant, origin: None, admission: Admission::default(), isolated_key: None }
    }
}

impl Default for Tenant {
    fn default() -> Self {
        let (id, share, rates) = Default::default();
        Self {
            id,
            name: DEFAULT_TENANT.into(),
            is_admin: false,
            share,
            class: ServiceClass::Foreground,
            rates: Rates::new(rates).into(),
            tokens_per_day: None,
            models: None,
            usage: Arc::default(),
            work_queues: Arc::default(),
        }
    }
}

fn digest(key: &[u8]) -> KeyDigest {
    Sha256::digest(key).into()
}
