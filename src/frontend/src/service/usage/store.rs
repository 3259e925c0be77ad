//! Usage in SQLite.
//!
//! It keeps the default rollback journal, because a database with a write-ahead log cannot be read
//! on a full disk.

use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Error, Result, ensure};
use jiff::civil::Date;
use rusqlite::{Connection, ErrorCode, TransactionBehavior};

use super::{Rows, UsageCounts, UsageKey};

/// Kept in SQLite's `user_version`, where zero means that there is no table yet.
const VERSION: i32 = 1;

const SCHEMA: &str = "CREATE TABLE usage (
    date TEXT NOT NULL,
    tenant TEXT NOT NULL,
    model TEXT NOT NULL,
    requests INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    PRIMARY KEY (date, tenant, model)
) STRICT, WITHOUT ROWID";

const ADD: &str = "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO UPDATE SET
    requests = requests + ?4,
    prompt_tokens = prompt_tokens + ?5,
    completion_tokens = completion_tokens + ?6,
    cached_tokens = cached_tokens + ?7";

const READ: &str =
    "SELECT * FROM usage WHERE date BETWEEN ?1 AND ?2 AND (?3 IS NULL OR tenant = ?3)";

pub struct Store(Connection);

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self(Connection::open(path)?))
    }

    /// Adds all of `rows` to what is stored, or none.
    pub fn add(&mut self, rows: &Rows) -> Result<()> {
        let transaction = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        if !has_table(&transaction)? {
            transaction.execute_batch(SCHEMA)?;
            transaction.pragma_update(None, "user_version", VERSION)?;
        }
        for (UsageKey { date, tenant, model }, it) in rows {
            let counts = [it.requests, it.prompt_tokens, it.completion_tokens, it.cached_tokens];
            let [requests, prompt, completion, cached] = counts.map(u64::cast_signed);
            let row = (date.to_string(), &**tenant, &**model, requests, prompt, completion, cached);
            transaction.execute(ADD, row)?;
        }
        Ok(transaction.commit()?)
    }

    pub fn read(&self, dates: &RangeInclusive<Date>, tenant: Option<&str>) -> Result<Rows> {
        let mut rows = Rows::new();
        if !has_table(&self.0)? {
            return Ok(rows);
        }
        let mut statement = self.0.prepare(READ)?;
        let mut found =
            statement.query((dates.start().to_string(), dates.end().to_string(), tenant))?;
        while let Some(row) = found.next()? {
            let text = |name: &str| row.get::<_, String>(name);
            let count = |name: &str| row.get(name).map(i64::cast_unsigned);
            let (date, tenant, model) = (text("date")?.parse()?, text("tenant")?, text("model")?);
            let counts = UsageCounts {
                requests: count("requests")?,
                prompt_tokens: count("prompt_tokens")?,
                completion_tokens: count("completion_tokens")?,
                cached_tokens: count("cached_tokens")?,
            };
            rows.insert(UsageKey { date, tenant: tenant.into(), model: model.into() }, counts);
        }
        Ok(rows)
    }
}

/// Whether an error may go away by itself, as that of a full disk does.
pub fn is_passing(error: &Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    matches!(code, Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure | ErrorCode::DatabaseBusy))
}

fn has_table(connection: &Connection) -> Result<bool> {
    let version: i32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(
        (0..=VERSION).contains(&version),
        "its schema has version {version}, and this slabserve knows only {VERSION}"
    );
    Ok(version == VERSION)
}
