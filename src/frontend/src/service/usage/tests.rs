use jiff::civil::date;

use super::*;

fn key(day: i8, tenant: &str, model: &str) -> UsageKey {
    UsageKey { date: date(2030, 1, day), tenant: tenant.into(), model: model.into() }
}

fn tokens(prompt_tokens: u64) -> UsageCounts {
    UsageCounts { requests: 1, prompt_tokens, completion_tokens: 1, cached_tokens: 1 }
}

#[test]
fn a_days_budget_counts_every_model_and_starts_again_at_midnight() {
    let log = UsageLog::default();
    for key in [key(1, "a", "chat"), key(1, "a", "embed"), key(1, "b", "chat")] {
        log.add(key, tokens(9));
    }
    assert_eq!([1, 2].map(|day| log.spent("a", date(2030, 1, day))), [20, 0]);
    log.add(key(2, "a", "chat"), tokens(4));
    assert_eq!(log.spent("a", date(2030, 1, 2)), 5);
}

fn all(log: &UsageLog, tenant: Option<&str>) -> Vec<(UsageKey, u64)> {
    let rows = log.rows(&(date(2030, 1, 2)..=date(2030, 1, 3)), tenant).unwrap();
    rows.into_iter().map(|(key, counts)| (key, counts.prompt_tokens)).collect()
}

#[test]
fn stored_and_unwritten_rows_add_up_and_names_stay_text() {
    let (dir, odd) = (tempfile::tempdir().unwrap(), "'; DROP TABLE usage; --");
    let log = UsageLog::open(dir.path()).unwrap();
    for round in 0..3 {
        (1..=4).for_each(|day| log.add(key(day, "a", "chat"), tokens(10)));
        log.add(key(2, odd, "語"), tokens(1));
        if round < 2 {
            log.flush().unwrap();
        }
    }
    let expected = [(key(2, odd, "語"), 3), (key(2, "a", "chat"), 30), (key(3, "a", "chat"), 30)];
    assert_eq!(
        (all(&log, None), all(&log, Some(odd))),
        (expected.to_vec(), expected[..1].to_vec())
    );
    log.flush().unwrap();
    assert_eq!(all(&UsageLog::open(dir.path()).unwrap(), None), expected);
}

#[test]
fn a_database_of_the_first_schema_is_read_and_one_of_a_later_schema_is_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    let database = rusqlite::Connection::open(dir.path().join("usage.db")).unwrap();
    let first =
        "CREATE TABLE usage (date, tenant, model, requests, prompt_tokens, completion_tokens,
                     cached_tokens, PRIMARY KEY (date, tenant, model));
                 INSERT INTO usage VALUES ('2030-01-02', 'a', 'chat', 1, 7, 1, 1);
                 PRAGMA user_version = 1";
    database.execute_batch(first).unwrap();
    assert_eq!(all(&UsageLog::open(dir.path()).unwrap(), None), [(key(2, "a", "chat"), 7)]);

    let error = || format!("{:#}", UsageLog::open(dir.path()).err().unwrap());
    database.execute_batch("PRAGMA user_version = 2").unwrap();
    assert!(error().contains("--state-dir): its schema has version 2"), "{}", error());
    std::fs::write(dir.path().join("usage.db"), "not SQLite ".repeat(100)).unwrap();
    assert!(error().contains("not a database"), "{}", error());
}
