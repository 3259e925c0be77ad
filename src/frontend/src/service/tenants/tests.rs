use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::NamedTempFile;

use super::rates::RateLimits;
use super::*;
use crate::request::Failure;

const FULL: &str = "[tenants.search]\nkeys = [\"sk-secret\", \"sk-other\"]\nweight = 2\nmax_concurrent = 8\n\
                    max_queued = 0\nrequests_per_minute = 1\ntokens_per_minute = 200_000\n";

fn load(text: &str) -> (NamedTempFile, Tenants) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let tenants = Tenants::load(&options(&file), Arc::default()).unwrap();
    (file, tenants)
}

fn options(file: &NamedTempFile) -> TenantOptions {
    TenantOptions { tenants: Some(file.path().into()), ..TenantOptions::default() }
}

/// An error comes without the file's name.
fn parse(text: &str) -> Result<Vec<Entry>, String> {
    let (file, mut entries) = (TomlFile { path: "f".into(), text: text.into() }, Vec::new());
    let read = file::read_tenants_file(&file, &mut entries);
    read.map(|()| entries).map_err(|error| error.to_string().strip_prefix("f: ").unwrap().into())
}

fn owner(tenants: &Tenants, key: &str) -> Option<Arc<Tenant>> {
    tenants.identify([key.as_bytes()]).map(|caller| caller.tenant)
}

#[test]
fn every_field_is_read_however_the_file_was_saved() {
    let untidy = format!("\u{feff}version = 1\n{FULL}team = \"a\"\n").replace('\n', "\r\n");
    for text in [FULL, &untidy] {
        let (_file, tenants) = load(text);
        let tenant = owner(&tenants, "sk-other").unwrap();
        assert_eq!(
            (&*tenant.name, tenant.share),
            ("search", Share { weight: 2.0, max_running: 8, max_waiting: 0 })
        );
        assert_eq!(tenant.rates.limits.tokens.unwrap().get(), 200_000);
        assert!(["", "sk-othe", "sk-other "].into_iter().all(|key| owner(&tenants, key).is_none()));
    }
}

#[test]
fn a_key_may_be_given_as_its_digest() {
    let hex = "BA7816BF8F01CFEA414140DE5DAE2223B00361A396177A9CB410FF61F20015AD";
    let (_file, tenants) = load(&format!("tenants.a.key_sha256 = \"{hex}\""));
    assert!(owner(&tenants, "abc").is_some() && owner(&tenants, hex).is_none());
}

#[test]
fn an_error_names_its_line_and_quotes_no_key() {
    let cases = [
        ("weight = 2", "weight = 0", "line 3: weight must be"),
        ("weight = 2", "weight = \"sk-secret\"", "line 3: weight must be"),
        ("max_concurrent = 8", "max_concurrent = 0", "line 4: max_concurrent must be"),
        ("max_queued = 0", "max_queued = -1", "line 5: max_queued must be"),
        ("\"sk-secret\"", "sk-secret", "line 2: "),
        ("\"sk-other\"", "\"\"", "line 2: keys must be"),
        ("keys", "key_sha256", "line 2: key_sha256 must be"),
        ("keys", "owners", "line 1: a tenant needs keys"),
        ("weight = 2", "admin = \"sk-secret\"", "line 3: admin must be true or false"),
        ("[tenants", "max_queued = 1\n[tenants", "line 1: max_queued is in the wrong table"),
        ("000\n", "000\n[tenants.z]\nkeys = \"sk-secret\"", "line 9: a key is given twice"),
        ("weight = 2", "tokens_per_day = 0.5", "line 3: tokens_per_day must be"),
        ("weight = 2", "models = [1]", "line 3: models must be a list of names"),
        ("[tenants", "version = 2\n[tenants", "line 1: this slabserve reads only version 1"),
        ("tenants.", "teams.", "it has no tenant"),
        ("tenants.", "tenant.", "line 1: unknown field \"tenant\": did you mean tenants?"),
    ];
    for (old, new, start) in cases {
        let error = parse(&FULL.replacen(old, new, 1)).err().expect(new);
        assert!(error.starts_with(start) && !error.contains("secret"), "{error}");
    }
}

#[test]
fn a_near_miss_of_a_field_is_an_error_and_an_unrelated_field_loads() {
    for (typo, meant) in [
        ("max_concurent", "max_concurrent"),
        ("maxConcurrent", "max_concurrent"),
        ("max_concurrent_requests", "max_concurrent"),
        ("max-queue", "max_queued"),
        ("request_per_min", "requests_per_minute"),
        ("requests_per_second", "requests_per_minute"),
        ("token_per_minute", "tokens_per_minute"),
        ("tokensPerDay", "tokens_per_day"),
        ("model", "models"),
        ("wieght", "weight"),
        ("key", "keys"),
        ("keys_sha256", "key_sha256"),
        ("Admin", "admin"),
    ] {
        let error = parse(&format!("{FULL}{typo} = 1")).err().expect(typo);
        assert_eq!(error, format!("line 8: unknown field \"{typo}\": did you mean {meant}?"));
    }
    for field in ["owner", "tenant", "email", "notes", "domain", "admin_email", "key_rotated"] {
        assert!(parse(&format!("{FULL}{field} = 1")).is_ok(), "{field}");
    }
}

#[test]
fn no_damage_to_the_file_panics_or_shows_a_key() {
    let mut rng = StdRng::seed_from_u64(4);
    for _ in 0..2000 {
        let (mut text, at) = (FULL.to_owned(), rng.random_range(0..FULL.len()));
        let scraps = ["", "\"", "\n", "[", "]", "=", ".", "é", "#", "-", "1e400", "nan"];
        let end = FULL.len().min(at + rng.random_range(0..4));
        text.replace_range(at..end, scraps[rng.random_range(0..scraps.len())]);
        match parse(&text) {
            Ok(entries) => assert!(entries.iter().all(|it| it.share.weight > 0.0), "{text}"),
            Err(error) => assert!(!error.contains("secret"), "{error}"),
        }
    }
}

#[test]
fn a_reload_keeps_ids_and_spent_rates_and_a_bad_file_changes_nothing() {
    let (file, tenants) = load(FULL);
    let before = owner(&tenants, "sk-secret").unwrap();
    before.rates.admit().unwrap();

    std::fs::write(&file, "[tenants.search]\nkeys = [").unwrap();
    assert!(format!("{:#}", tenants.reload(&options(&file)).unwrap_err()).contains("line 2"));
    assert!(owner(&tenants, "sk-secret").is_some());

    std::fs::write(
        &file,
        format!("[tenants.a]\nkeys = \"sk-a\"\n{}", FULL.replace("sk-secret", "sk-new")),
    )
    .unwrap();
    tenants.reload(&options(&file)).unwrap();
    let after = owner(&tenants, "sk-new").unwrap();
    assert!(owner(&tenants, "sk-secret").is_none() && after.rates.admit().is_err());
    assert!(after.id == before.id && owner(&tenants, "sk-a").unwrap().id != before.id);
}

#[test]
fn keys_from_flags_are_the_default_tenants_and_cannot_be_empty() {
    let with = |key: &str| {
        Tenants::load(
            &TenantOptions { api_key: vec![key.into()], ..TenantOptions::default() },
            Arc::default(),
        )
    };
    assert_eq!(&*owner(&with("a, b").unwrap(), "b").unwrap().name, DEFAULT_TENANT);
    assert!(with("").is_err());
    let open = Tenants::load(&TenantOptions::default(), Arc::default()).unwrap();
    assert!(!open.need_keys() && open.identify([]).is_some());
}

#[tokio::test(start_paused = true)]
async fn tokens_past_the_limit_are_owed_until_they_are_earned() {
    let rates = Rates::new(RateLimits { requests: None, tokens: 60.try_into().ok() });
    rates.charge(59);
    assert_eq!(rates.admit(), Ok(()));
    rates.charge(31);
    let Err(Failure::RateLimited { retry_after, .. }) = rates.admit() else { panic!("admitted") };
    assert_eq!(retry_after.as_secs_f64().round(), 30.0);
    tokio::time::advance(Duration::from_secs(31)).await;
    assert_eq!(rates.admit(), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_minutes_requests_may_come_at_once_and_then_come_back_one_by_one() {
    let (_file, tenants) = load("tenants.a = { keys = 'a', requests_per_minute = 7 }");
    let tenant = owner(&tenants, "a").unwrap();
    for remaining in (0..7).rev() {
        tenant.admit().unwrap();
        assert_eq!(tenant.request_allowance().unwrap().remaining, remaining);
    }
    assert_eq!(tenant.admit().unwrap_err().retry_after(), Some(9));
    tokio::time::advance(Duration::from_secs(9)).await;
    assert!(tenant.admit().is_ok() && tenant.admit().is_err());
}

#[test]
fn a_daily_budget_may_pass_32_bits_and_ends_at_midnight_in_utc() {
    let (_file, tenants) = load("tenants.a = { keys = 'a', tokens_per_day = 10_000_000_000 }");
    let late = "2030-01-02T00:59:00+01:00".parse().unwrap();
    let Allowance { remaining, reset, .. } =
        owner(&tenants, "a").unwrap().daily_tokens(late).unwrap();
    assert_eq!((remaining, reset.as_secs_f64().ceil()), (10_000_000_000, 60.0));
}

#[test]
fn tenants_come_from_both_files_and_a_reload_never_removes_the_last_key() {
    let (file, tenants) = load(FULL);
    let with = |text: &str| Some(TomlFile { path: "config".into(), text: text.into() });
    let both = |text| tenants.reload(&TenantOptions { config_file: with(text), ..options(&file) });
    both("[server]\n[tenants.a]\nkeys = 'a'").unwrap();
    assert!(owner(&tenants, "a").is_some() && owner(&tenants, "sk-other").is_some());
    for (text, problem) in [
        ("tenants.search.keys = 'a'", "line 1: this tenant is in the config file too"),
        ("tenants.a.keys = 'sk-other'", "line 2: a key is given twice"),
    ] {
        assert!(both(text).unwrap_err().to_string().ends_with(problem), "{text}");
    }
    let open = TenantOptions { config_file: with("[server]"), ..TenantOptions::default() };
    assert!(tenants.reload(&open).is_err() && tenants.identify([]).is_none());
}
