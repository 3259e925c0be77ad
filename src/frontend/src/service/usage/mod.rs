//! What each tenant has used of each model, by UTC day.
//!
//! Requests only add to rows in memory. A thread of its own moves those to the store, if there is one.

mod store;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::ops::{AddAssign, RangeInclusive};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, Weak, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use schemars::JsonSchema;
use serde::Serialize;
use store::Store;

use super::tenants::Tenant;

const FILE: &str = "usage.db";

/// The changes of this long are written together.
const WRITE_DELAY: Duration = Duration::from_millis(250);

/// The default has no store, so its rows stay in memory.
#[derive(Default)]
pub struct UsageLog {
    state: Mutex<State>,
    /// It is locked before `state`, and while rows are on their way from there.
    store: Option<Mutex<Store>>,
    /// Wakes the thread that writes.
    changed: Option<mpsc::Sender<()>>,
}

#[derive(Default)]
struct State {
    /// What is not yet in the store.
    rows: Rows,
    /// Each tenant's prompt and reply tokens on the latest day that it had any.
    spent: HashMap<Arc<str>, (Date, u64)>,
}

type Rows = BTreeMap<UsageKey, UsageCounts>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UsageKey {
    pub date: Date,
    pub tenant: Arc<str>,
    /// The name that the replies gave: a model's or an adapter's.
    pub model: Arc<str>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
pub struct UsageCounts {
    /// Calls that the engine accepted, however many prompts and choices each had
    pub requests: u64,
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
    /// Those of the prompt tokens that came from the cache
    pub cached_tokens: u64,
}

/// Charges one call's tokens to its tenant's limits and usage.
#[derive(Clone)]
pub struct Account {
    tenant: Arc<Tenant>,
    model: Arc<str>,
}

impl UsageLog {
    /// Keeps usage in `dir`, and takes up today's budgets where they were left.
    pub fn open(dir: &Path) -> Result<Arc<Self>> {
        let (path, today) = (dir.join(FILE), utc_date(Timestamp::now()));
        let context = || format!("cannot keep usage in {} (--state-dir)", path.display());
        std::fs::create_dir_all(dir).with_context(context)?;
        let (mut store, mut state) = (Store::open(&path).with_context(context)?, State::default());
        let read = store.read(&(today..=today), None);
        let read = read.map(|rows| rows.iter().for_each(|(key, &counts)| state.spend(key, counts)));
        match read.and_then(|()| store.add(&Rows::new())) {
            Err(error) if store::is_passing(&error) => {
                tracing::warn!("{} for now: {error}", context())
            }
            tried => tried.with_context(context)?,
        }
        let (changed, changes) = mpsc::channel();
        let log = Arc::new(Self {
            state: state.into(),
            store: Some(store.into()),
            changed: Some(changed),
        });
        let weak = Arc::downgrade(&log);
        thread::Builder::new().name("usage".into()).spawn(move || write_on(&changes, &weak))?;
        Ok(log)
    }

    /// Moves the rows in memory to the store. If that fails, they stay in memory.
    pub fn flush(&self) -> Result<()> {
        let Some(mut store) = self.store() else { return Ok(()) };
        let rows = std::mem::take(&mut self.state().rows);
        store.add(&rows).inspect_err(|_| {
            let mut state = self.state();
            rows.iter()
                .for_each(|(key, &counts)| *state.rows.entry(key.clone()).or_default() += counts);
        })
    }

    fn add(&self, key: UsageKey, counts: UsageCounts) {
        let mut state = self.state();
        if let Some(changed) = self.changed.as_ref().filter(|_| state.rows.is_empty()) {
            _ = changed.send(());
        }
        state.spend(&key, counts);
        *state.rows.entry(key).or_default() += counts;
    }

    /// The tenant's prompt and reply tokens on `date`, which must be today.
    pub(super) fn spent(&self, tenant: &str, date: Date) -> u64 {
        self.state().spent.get(tenant).filter(|spent| spent.0 == date).map_or(0, |spent| spent.1)
    }

    /// The rows of one tenant or of all, by date, tenant and model.
    pub fn rows(&self, dates: &RangeInclusive<Date>, tenant: Option<&str>) -> Result<Rows> {
        let is_wanted = |key: &UsageKey| {
            dates.contains(&key.date) && tenant.is_none_or(|it| *it == *key.tenant)
        };
        let store = self.store();
        let stored = store.as_ref().map(|store| store.read(dates, tenant));
        let mut rows = stored.transpose()?.unwrap_or_default();
        for (key, &counts) in self.state().rows.iter().filter(|(key, _)| is_wanted(key)) {
            *rows.entry(key.clone()).or_default() += counts;
        }
        Ok(rows)
    }

    fn store(&self) -> Option<MutexGuard<'_, Store>> {
        self.store.as_ref().map(|store| store.lock().expect("nothing panics under this lock"))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}

/// Returns once the log has been dropped.
fn write_on(changes: &mpsc::Receiver<()>, log: &Weak<UsageLog>) -> Option<()> {
    let mut is_failing = false;
    loop {
        if !is_failing {
            changes.recv().ok()?;
        }
        thread::sleep(WRITE_DELAY);
        changes.try_iter().for_each(drop);
        let written = log.upgrade()?.flush();
        match &written {
            Err(error) if !is_failing => {
                tracing::error!("cannot write usage, so it waits in memory: {error}")
            }
            Ok(()) if is_failing => tracing::info!("usage is being written again"),
            _ => {}
        }
        is_failing = written.is_err();
    }
}

impl State {
    fn spend(&mut self, key: &UsageKey, counts: UsageCounts) {
        let (date, tokens) = self.spent.entry(key.tenant.clone()).or_insert((key.date, 0));
        if key.date != *date {
            (*date, *tokens) = (key.date, 0);
        }
        *tokens += counts.tokens();
    }
}

impl Account {
    /// Counts the call itself.
    pub fn open(tenant: Arc<Tenant>, model: &str) -> Self {
        let account = Self { tenant, model: model.into() };
        account.add(UsageCounts { requests: 1, ..UsageCounts::default() });
        account
    }

    pub fn add_prompt(&self, tokens: usize) {
        self.add(UsageCounts { prompt_tokens: tokens as u64, ..UsageCounts::default() });
    }

    pub fn add_cached(&self, tokens: usize) {
        self.add(UsageCounts { cached_tokens: tokens as u64, ..UsageCounts::default() });
    }

    pub fn add_completion(&self, tokens: usize) {
        self.add(UsageCounts { completion_tokens: tokens as u64, ..UsageCounts::default() });
    }

    fn add(&self, counts: UsageCounts) {
        let Tenant { name, rates, usage, .. } = &*self.tenant;
        rates.charge(counts.tokens());
        let date = utc_date(Timestamp::now());
        usage.add(UsageKey { date, tenant: name.clone(), model: self.model.clone() }, counts);
    }
}

impl UsageCounts {
    fn tokens(self) -> u64 {
        self.prompt_tokens + self.completion_tokens
    }
}

impl AddAssign for UsageCounts {
    fn add_assign(&mut self, more: Self) {
        self.requests += more.requests;
        self.prompt_tokens += more.prompt_tokens;
        self.completion_tokens += more.completion_tokens;
        self.cached_tokens += more.cached_tokens;
    }
}

pub fn utc_date(time: Timestamp) -> Date {
    Offset::UTC.to_datetime(time).date()
}
