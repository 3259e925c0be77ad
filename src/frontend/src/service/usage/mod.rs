//! What each tenant has used of each model, by UTC day.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::ops::{AddAssign, RangeInclusive};
use std::sync::{Arc, Mutex, MutexGuard};

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use schemars::JsonSchema;
use serde::Serialize;

use super::tenants::Tenant;

#[derive(Default)]
pub struct UsageLog {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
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
    fn add(&self, key: UsageKey, counts: UsageCounts) {
        let mut state = self.state();
        state.spend(&key, counts);
        *state.rows.entry(key).or_default() += counts;
    }

    /// The tenant's prompt and reply tokens on `date`, which must be today.
    pub(super) fn spent(&self, tenant: &str, date: Date) -> u64 {
        self.state().spent.get(tenant).filter(|spent| spent.0 == date).map_or(0, |spent| spent.1)
    }

    /// The rows of one tenant or of all, by date, tenant and model.
    pub fn rows(&self, dates: &RangeInclusive<Date>, tenant: Option<&str>) -> anyhow::Result<Rows> {
        let is_wanted = |key: &UsageKey| {
            dates.contains(&key.date) && tenant.is_none_or(|it| *it == *key.tenant)
        };
        let mut rows = Rows::new();
        for (key, &counts) in self.state().rows.iter().filter(|(key, _)| is_wanted(key)) {
            *rows.entry(key.clone()).or_default() += counts;
        }
        Ok(rows)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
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
