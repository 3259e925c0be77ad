//! How tenants share seats and blocks. The first tenant has capitals, the second small letters.

use slabserve_scheduler::Config;

use crate::script::{Script, roomy, with_blocks};

fn submit_all(script: &mut Script, names: &str, prompt: usize, max_tokens: usize) {
    for name in names.chars() {
        script.submit_as(name.is_lowercase().into(), name, prompt, max_tokens).unwrap();
    }
}

#[test]
fn a_flood_delays_another_tenant_by_one_request() {
    let mut script = Script::new(Config { max_running: 1, ..roomy() });
    submit_all(&mut script, "ABCDEFa", 10, 5);
    script.finish();
    assert_eq!(script.ended(), "AaBCDEF");
}

#[test]
fn tenants_get_equal_tokens_not_equal_requests() {
    let mut script = Script::new(Config { max_running: 1, ..roomy() });
    submit_all(&mut script, "ABC", 30, 6);
    submit_all(&mut script, "abcdefg", 10, 2);
    script.finish();
    assert_eq!(script.ended(), "AabcBdefCg");
}

#[test]
fn idle_time_earns_no_credit() {
    let mut script = Script::new(Config { max_running: 1, ..roomy() });
    submit_all(&mut script, "ABCDEFGH", 10, 1);
    script.steps(5);
    submit_all(&mut script, "abcde", 10, 1);
    script.finish();
    assert_eq!(script.ended(), "ABCDEFaGbHcde");
}

#[test]
fn the_most_served_tenant_loses_its_newest_sequence() {
    let mut script = Script::new(with_blocks(5));
    submit_all(&mut script, "A", 16, 9);
    submit_all(&mut script, "BC", 8, 9);
    submit_all(&mut script, "ab", 1, 9);
    script.steps(1);
    assert_eq!(script.steps(1), ["A 16?, B 8?, a 1?, b 1?"]);
}

#[test]
fn the_oldest_sequence_is_spared_whoever_owns_it() {
    let mut script = Script::new(with_blocks(4));
    submit_all(&mut script, "A", 48, 9);
    submit_all(&mut script, "a", 1, 9);
    assert_eq!(script.steps(2), ["A 0..48?, a 0?", "A 48?"]);
}

#[test]
fn tenants_take_turns_when_they_outnumber_the_budget() {
    let mut script = Script::new(Config { step_tokens: 1, ..roomy() });
    submit_all(&mut script, "A", 30, 1);
    submit_all(&mut script, "a", 2, 1);
    assert_eq!(script.steps(5), ["A 0", "A 1", "a 0", "A 2", "a 1?"]);
}
