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
