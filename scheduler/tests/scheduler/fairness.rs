//! How tenants share `max_num_seqs` and blocks. The first tenant's sequences have capital letters,
//! and the second's small ones.

use rand::{RngExt, SeedableRng};
use slabserve_scheduler::{Refusal, SchedulerConfig, Share, Submission, TenantId};

use crate::script::{Script, request, roomy, text, with_blocks};
use crate::workload::Rng;

fn submit_all(script: &mut Script, names: &str, prompt: usize, max_tokens: usize) {
    for name in names.chars() {
        script.submit_as(name.is_lowercase().into(), name, prompt, max_tokens).unwrap();
    }
}

fn of_tenant(share: Share, name: char, prompt: usize, max_tokens: usize) -> Submission {
    let tenant = TenantId(name.is_lowercase().into());
    Submission { tenant, share, ..request(name, &vec![0; prompt], max_tokens) }
}

fn weighing(weight: f64) -> Share {
    Share { weight, ..Share::default() }
}

/// A request named by number, for tests that run out of letters. Even ones are the first tenant's.
fn numbered(number: u32, share: Share, prompt: usize, max_tokens: usize) -> Submission {
    let name = char::from_u32(0x4e00 + number).unwrap();
    Submission { tenant: TenantId(number % 2), ..of_tenant(share, name, prompt, max_tokens) }
}

/// The tokens that each of the two tenants of [`numbered`] has sampled.
fn drawn(script: &Script) -> [f64; 2] {
    let tokens = || script.progress.iter().filter(|it| it.token.is_some());
    [0, 1].map(|tenant| tokens().filter(|it| it.seq.0 % 2 == tenant).count() as f64)
}

#[test]
fn a_flood_delays_another_tenant_by_one_request() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 1, ..roomy() });
    submit_all(&mut script, "ABCDEFa", 10, 5);
    script.finish();
    assert_eq!(script.ended(), "AaBCDEF");
}

#[test]
fn tenants_get_equal_tokens_not_equal_requests() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 1, ..roomy() });
    submit_all(&mut script, "ABC", 30, 6);
    submit_all(&mut script, "abcdefg", 10, 2);
    script.finish();
    assert_eq!(script.ended(), "AabcBdefCg");
}

#[test]
fn idle_time_earns_no_credit() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 1, ..roomy() });
    submit_all(&mut script, "ABCDEFGH", 10, 1);
    script.steps(5);
    submit_all(&mut script, "abcde", 10, 1);
    script.finish();
    assert_eq!(script.ended(), "ABCDEFaGbHcde");
}

#[test]
fn service_that_kept_nobody_waiting_is_not_held_against_a_tenant() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 1, ..roomy() });
    submit_all(&mut script, "a", 10, 500);
    script.finish();
    submit_all(&mut script, "ABCDEb", 10, 5);
    script.finish();
    assert_eq!(script.ended(), "aAbBCDE");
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
    let mut script = Script::new(SchedulerConfig { max_batch_tokens: 1, ..roomy() });
    submit_all(&mut script, "A", 30, 1);
    submit_all(&mut script, "a", 2, 1);
    assert_eq!(script.steps(5), ["A 0", "A 1", "a 0", "A 2", "a 1?"]);
}

#[test]
fn a_request_behind_200_of_another_tenants_waits_for_only_one_to_finish() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 4, max_waiting: 200, ..roomy() });
    (0..204).for_each(|at| script.send(numbered(2 * at, Share::default(), 10, 30)));
    script.steps(5);
    script.send(numbered(1, Share::default(), 10, 1));
    script.steps(30);
    assert_eq!(drawn(&script)[1], 1.0);
}

#[test]
fn backlogged_tenants_are_served_by_weight_whichever_resource_is_short() {
    let short_of_slots = SchedulerConfig { state_slots: Some(3), ..roomy() };
    let short_of_budget = SchedulerConfig { max_batch_tokens: 6, ..roomy() };
    for config in [roomy(), with_blocks(20), short_of_slots, short_of_budget] {
        let (mut script, mut rng) = (Script::new(config.clone()), Rng::seed_from_u64(3));
        for at in 0..1000 {
            let share = weighing([3.0, 1.0][at as usize % 2]);
            script.send(numbered(at, share, rng.random_range(20..60), rng.random_range(10..30)));
        }
        while drawn(&script)[0] < 8000.0 {
            script.steps(20);
        }
        let [heavy, light] = drawn(&script);
        assert!((2.7..3.3).contains(&(heavy / light)), "{heavy} to {light} with {config:?}");
    }
}

#[test]
fn a_token_costs_more_if_its_sequence_holds_more_than_its_share_of_memory() {
    let mut script =
        Script::new(SchedulerConfig { max_num_seqs: 2, prefix_cache: true, ..with_blocks(40) });
    // The first tenant's long prompt is cached, so only its memory use sets it apart.
    (0..200)
        .for_each(|at| script.send(numbered(at, Share::default(), [590, 2][at as usize % 2], 15)));
    script.steps(1000);
    let [long, short] = drawn(&script);
    assert!(short > 1.8 * long, "{long} to {short}");
}

#[test]
fn the_prefill_budget_is_shared_by_weight() {
    let mut script = Script::new(SchedulerConfig { max_batch_tokens: 100, ..roomy() });
    script.send(of_tenant(weighing(3.0), 'A', 500, 1));
    script.send(of_tenant(weighing(1.0), 'a', 500, 1));
    assert_eq!(script.steps(1), ["A 0..75, a 0..25"]);
}

#[test]
fn priority_orders_a_tenants_own_requests_and_no_others() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 1, ..roomy() });
    for (name, priority) in [('A', 0), ('B', 0), ('C', -5), ('D', -9), ('a', 7), ('b', 7)] {
        script.send(Submission { priority, ..of_tenant(Share::default(), name, 10, 5) });
    }
    script.finish();
    assert_eq!(script.ended(), "AaDbCB");
}

#[test]
fn a_tenant_at_its_limits_holds_nobody_else_up() {
    let share = Share { max_running: 2, max_waiting: 1, ..Share::default() };
    let mut script = Script::new(SchedulerConfig { max_waiting: 1, ..roomy() });
    "ABC".chars().for_each(|name| script.send(of_tenant(share, name, 1, 1)));
    let refusal = script.try_send(of_tenant(share, 'D', 1, 1));
    assert_eq!(refusal, Err(Refusal::TenantQueueFull { limit: 1 }));
    submit_all(&mut script, "abc", 1, 1);
    assert_eq!(script.finish(), ["A 0?, B 0?, a 0?, b 0?, c 0?", "C 0?"]);
}

#[test]
fn a_full_queue_still_has_an_equal_part_for_another_tenant() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 1, max_waiting: 4, ..roomy() });
    submit_all(&mut script, "ABCDEab", 1, 1);
    for (tenant, name) in [(0, 'F'), (1, 'c')] {
        assert_eq!(script.submit_as(tenant, name, 1, 1), Err(Refusal::QueueFull { limit: 4 }));
    }
}

#[test]
fn a_tenant_that_holds_every_sequence_gives_a_newcomer_one_at_once() {
    let short_of_slots = SchedulerConfig { state_slots: Some(4), ..roomy() };
    for config in [SchedulerConfig { max_num_seqs: 4, max_waiting: 2, ..roomy() }, short_of_slots] {
        let mut script = Script::new(config);
        submit_all(&mut script, "ABCDEF", 1, 500);
        script.steps(3);
        submit_all(&mut script, "a", 1, 2);
        assert_eq!(
            script.steps(3),
            ["A 3?, B 3?, C 3?, a 0?", "A 4?, B 4?, C 4?, a 1?", "A 5?, B 5?, C 5?, D 0..4?"]
        );
        assert_eq!(script.scheduler.stats().preemptions, 1);
    }
}

#[test]
fn a_tenant_that_holds_all_the_memory_gives_a_newcomer_enough_at_once() {
    let mut script = Script::new(with_blocks(20));
    submit_all(&mut script, "ABCD", 65, 15);
    script.steps(2);
    submit_all(&mut script, "a", 90, 1);
    assert_eq!(script.steps(1), ["A 66?, B 66?, a 0..90?"]);
}

#[test]
fn nobody_is_preempted_for_a_prompt_that_would_still_not_fit_its_share() {
    let mut script = Script::new(with_blocks(20));
    submit_all(&mut script, "ABCD", 65, 15);
    script.steps(2);
    submit_all(&mut script, "a", 250, 1);
    script.finish();
    assert_eq!((&*script.ended(), script.scheduler.stats().preemptions), ("ABCDa", 0));
}

#[test]
fn two_backlogged_tenants_settle_on_their_shares_without_thrashing() {
    for max_num_seqs in [4, 5] {
        let mut script = Script::new(SchedulerConfig { max_num_seqs, ..roomy() });
        submit_all(&mut script, "ABCDEFGH", 1, 2000);
        script.steps(3);
        submit_all(&mut script, "abcdefgh", 1, 2000);
        let last = script.steps(1000).pop().unwrap();
        assert_eq!(last.matches(char::is_lowercase).count(), 2, "{last}");
        assert_eq!(script.scheduler.stats().preemptions, 2);
    }
}

#[test]
fn tenants_take_long_turns_when_they_outnumber_the_sequences() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 1, ..roomy() });
    submit_all(&mut script, "A", 1, 2000);
    script.steps(40);
    submit_all(&mut script, "a", 1, 2000);
    assert_eq!(script.steps(1), ["a 0?"]);
    script.steps(1000);
    assert_eq!(script.scheduler.stats().preemptions, 4);
}

/// Returns how much of its prompt the first tenant finds cached after a flood of one-off prompts.
fn cached_after_a_flood(uses: usize, prompt_tokens: usize, flooder: u32, share: Share) -> usize {
    let mut script = Script::new(SchedulerConfig { prefix_cache: true, ..with_blocks(100) });
    let prompt = text(1, prompt_tokens + 1);
    "ABC".chars().take(uses).for_each(|name| _ = script.ask(name, &prompt, 1));
    for (name, topic) in ('a'..='l').zip(2..) {
        let tenant = TenantId(flooder);
        script.send(Submission { tenant, share, ..request(name, &text(topic, 320), 1) });
        script.finish();
    }
    script.ask('Z', &prompt, 1)
}

#[test]
fn a_flood_evicts_only_what_another_tenant_has_beyond_its_share() {
    let [equal, heavy] = [weighing(1.0), weighing(3.0)];
    assert_eq!(cached_after_a_flood(1, 40 * 16, 1, equal), 40 * 16);
    assert_eq!(cached_after_a_flood(1, 64 * 16, 1, equal), 50 * 16);
    assert_eq!(cached_after_a_flood(1, 40 * 16, 1, heavy), 25 * 16);
}

#[test]
fn a_prompt_that_was_reused_outlasts_a_flood_of_one_off_prompts() {
    assert_eq!(cached_after_a_flood(3, 64 * 16, 1, Share::default()), 64 * 16);
    assert_eq!(cached_after_a_flood(3, 40 * 16, 0, Share::default()), 40 * 16);
    assert_eq!(cached_after_a_flood(1, 40 * 16, 0, Share::default()), 0);
}

#[test]
fn a_tenant_that_cannot_be_preempted_does_not_shield_one_that_can() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 4, ..with_blocks(100) });
    script.submit_as(2, 'L', 1400, 100).unwrap();
    submit_all(&mut script, "ABC", 1, 500);
    script.steps(5);
    submit_all(&mut script, "a", 1, 1);
    let line = script.steps(1).remove(0);
    assert!(line.contains('L') && line.contains('a') && !line.contains('C'), "{line}");
}
