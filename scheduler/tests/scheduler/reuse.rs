//! How much the prefix cache saves, for each kind of model.

use slabserve_scheduler::{CacheScope, End, PoolConfig, SchedulerConfig, Submission, TenantId};

use crate::script::{
    Script, every_model, hybrid, line, plain, recurrent, request, seq, text, windowed,
};

#[test]
fn a_second_turn_that_keeps_the_reply_recomputes_next_to_nothing() {
    for config in every_model() {
        let mut script = Script::new(config);
        script.ask('A', &text(1, 300), 100);
        let history = [text(1, 300), script.reply('A').0].concat();
        let cached = script.ask('B', &[history, text(2, 50)].concat(), 1);
        assert!(cached >= 400 - 16, "{cached}");
    }
}

#[test]
fn a_second_turn_that_rewrites_the_reply_recomputes_next_to_nothing() {
    for config in every_model() {
        let mut script = Script::new(config);
        script.ask('A', &text(1, 300), 100);
        let cached = script.ask('B', &[text(1, 300), text(2, 90)].concat(), 1);
        assert!(cached >= 300 - 16, "{cached}");
    }
}

/// Sends a request for each name, all with the same first 500 tokens. Counts the hits of
/// 480 or more.
fn hits_on_a_shared_prefix(script: &mut Script, names: impl Iterator<Item = char>) -> usize {
    let ask = |name| script.ask(name, &[text(1, 500), text(name as u32, 40)].concat(), 20);
    names.map(ask).filter(|&cached| cached >= 480).count()
}

#[test]
fn a_shared_prefix_is_found_without_a_branch_point() {
    for config in every_model() {
        let few_slots =
            SchedulerConfig { state_slots: config.state_slots.and(Some(8)), ..config.clone() };
        for config in [config, few_slots] {
            assert!(hits_on_a_shared_prefix(&mut Script::new(config), 'A'..='P') >= 14);
        }
    }
}

#[test]
fn a_repeated_prompt_recomputes_a_block_at_most() {
    for config in every_model() {
        let mut script = Script::new(config);
        script.ask('A', &text(1, 2_000), 9);
        assert!(script.ask('B', &text(1, 2_000), 9) >= 2_000 - 16);
    }
}

#[test]
fn a_unique_prompt_pays_for_one_snapshot_and_is_saved_at_intervals() {
    let mut script = Script::new(SchedulerConfig { max_batch_tokens: 1_500, ..hybrid() });
    script.send(request('A', &text(1, 4_000), 1));
    assert_eq!(script.finish(), ["A 0..1500", "A 1500..3000", "A 3000..3999", "A 3999?"]);
    assert_eq!(script.ask('B', &[text(1, 3_200), text(2, 9)].concat(), 1), 3_000);
    let stats = script.scheduler.stats();
    assert_eq!((stats.cache_hit_tokens, stats.unsnapshotted_tokens), (3_000, 200));
}

#[test]
fn unique_prompts_do_not_flush_a_snapshot_that_has_been_hit() {
    let small_window = vec![PoolConfig { window: Some(64), keeps_sink: false, blocks: 50 }];
    let few_slots = SchedulerConfig { state_slots: Some(4), ..hybrid() };
    for config in [few_slots, SchedulerConfig { pools: small_window, ..windowed() }] {
        let mut script = Script::new(SchedulerConfig { max_num_seqs: 2, ..config });
        hits_on_a_shared_prefix(&mut script, 'A'..='C');
        ('a'..='z').for_each(|name| script.send(request(name, &text(name as u32, 100), 9)));
        script.finish();
        assert_eq!(hits_on_a_shared_prefix(&mut script, 'D'..='D'), 1);
    }
}

#[test]
fn snapshots_that_were_hit_long_ago_do_not_keep_new_ones_out() {
    let mut script = Script::new(SchedulerConfig { state_slots: Some(8), ..recurrent() });
    for name in 'a'..='z' {
        script.ask(name, &text(name as u32 / 2, 50), 5);
    }
    assert!(hits_on_a_shared_prefix(&mut script, 'A'..='P') >= 14);
}

#[test]
fn the_least_recently_used_prompt_goes_first_and_from_its_end() {
    let pools = vec![PoolConfig { window: None, keeps_sink: false, blocks: 9 }];
    let mut script = Script::new(SchedulerConfig { pools, ..plain() });
    for (name, topic) in [('A', 1), ('B', 2), ('C', 1)] {
        script.ask(name, &text(topic, 65), 1);
    }
    script.ask('D', &text(3, 33), 1);
    assert_eq!(script.ask('E', &text(1, 65), 1), 64);
    assert_eq!(script.ask('F', &text(2, 65), 1), 32);
    assert_eq!(script.scheduler.stats().preemptions, 0);
}

#[test]
fn a_prompt_that_must_be_computed_whole_takes_nothing_from_the_cache() {
    for config in every_model() {
        let mut script = Script::new(config);
        script.ask('A', &text(1, 100), 1);
        script.send(Submission { computes_whole_prompt: true, ..request('B', &text(1, 100), 1) });
        assert!(script.finish()[0].starts_with("B 0.."));
        assert_eq!(script.scheduler.stats().cache_hit_tokens, 0);
    }
}

#[test]
fn nothing_is_shared_across_tenants_or_scopes_or_with_the_cache_off() {
    for config in every_model() {
        let mut script = Script::new(config.clone());
        let same = |name| request(name, &text(1, 100), 1);
        script.send(same('A'));
        script.send(Submission { tenant: TenantId(1), ..same('B') });
        script.send(Submission { scope: CacheScope([1; 32]), ..same('C') });
        script.finish();
        assert_eq!(script.scheduler.stats().cache_hit_tokens, 0);

        let mut script = Script::new(SchedulerConfig { prefix_cache: false, ..config });
        let baseline = script.scheduler.stats();
        "AB".chars().for_each(|name| script.send(same(name)));
        assert_eq!(script.finish(), ["A 0..100?, B 0..100?"]);
        assert_eq!(script.scheduler.stats(), baseline);
    }
}

#[test]
fn a_prefix_in_flight_is_computed_once_and_holds_nobody_else_up() {
    let run = |config| {
        let mut script =
            Script::new(SchedulerConfig { max_batch_tokens: 64, max_waiting: 0, ..config });
        script.send(request('S', &text(9, 1), 4));
        for name in "ABC".chars() {
            script.send(request(name, &[text(1, 100), text(name as u32, 5)].concat(), 1));
        }
        script.finish()
    };
    assert_eq!(
        run(plain())[..3],
        ["S 0?, A 0..63", "S 1?, A 63..105?", "S 2?, B 96..105?, C 96..105?"]
    );
    assert_eq!(
        run(hybrid())[1..],
        [
            "S 1?, A 63..100",
            "S 2?, A 100..104, B 100..104, C 100..104",
            "S 3?, A 104?, B 104?, C 104?"
        ]
    );
}

#[test]
fn a_follower_takes_over_where_a_cancelled_leader_left_off() {
    for config in every_model() {
        let mut script = Script::new(SchedulerConfig { max_batch_tokens: 64, ..config });
        "ABC".chars().for_each(|name| script.send(request(name, &text(1, 200), 1)));
        assert_eq!(script.steps(1), ["A 0..64"]);
        script.scheduler.cancel(seq('A'));
        assert_eq!(script.finish()[0], "B 64..128");
        assert!(script.cached_tokens('C') >= 192);
    }
}

#[test]
fn a_preempted_sequence_resumes_from_the_cache() {
    let pools = vec![PoolConfig { window: None, keeps_sink: false, blocks: 6 }];
    let mut script = Script::new(SchedulerConfig { pools, ..plain() });
    script.send(request('A', &text(1, 32), 3));
    script.send(request('B', &text(2, 64), 3));
    assert_eq!(script.finish(), ["A 0..32?, B 0..64?", "A 32?", "A 33?", "B 48..65?", "B 65?"]);
    assert_eq!(script.cached_tokens('B'), 0);
}

#[test]
fn one_slot_serves_requests_in_turn_and_keeps_the_last_reply() {
    let mut script = Script::new(SchedulerConfig { state_slots: Some(1), ..recurrent() });
    script.send(request('A', &text(1, 20), 2));
    script.send(request('B', &text(2, 20), 2));
    assert_eq!(script.finish(), ["A 0..20?", "A 20?", "B 0..20?", "B 20?"]);
    assert_eq!(script.ask('C', &[text(2, 20), script.reply('B').0].concat(), 1), 21);
}

#[test]
fn a_partly_filled_block_is_copied_unless_the_pool_has_no_other() {
    for (blocks, copies) in [(3, 1), (2, 0)] {
        let pools = vec![PoolConfig { window: None, keeps_sink: false, blocks }];
        let mut script = Script::new(SchedulerConfig { pools, ..hybrid() });
        script.ask('A', &text(1, 21), 1);
        script.send(request('B', &text(1, 21), 1));
        let plan = script.plan();
        assert_eq!((line(&plan).as_str(), plan.copies.len()), ("B 20?", copies));
    }
}

#[test]
fn a_sequence_can_be_far_longer_than_its_windowed_pool() {
    let blocks = SchedulerConfig::window_blocks(64, 32);
    let config = |blocks| {
        let pools = vec![PoolConfig { window: Some(64), keeps_sink: false, blocks }];
        SchedulerConfig { pools, max_batch_tokens: 32, ..windowed() }
    };
    assert_eq!(Script::new(config(blocks - 1)).scheduler.max_sequence_tokens(), 96);

    let mut script = Script::new(config(2 * blocks));
    "AB".chars().for_each(|name| script.send(request(name, &text(name as u32, 1_000), 200)));
    assert!(script.finish().iter().any(|line| line.contains('A') && line.contains('B')));
    assert_eq!(script.reply('B'), ((1_000..1_200).collect(), Some(End::Length)));
    assert_eq!(script.scheduler.stats().preemptions, 0);
}

#[test]
fn a_tenant_is_not_charged_for_cached_tokens() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 1, ..plain() });
    "ABCD".chars().for_each(|name| script.send(request(name, &text(1, 97), 1)));
    for name in "abc".chars() {
        let unique = request(name, &text(name as u32, 60), 1);
        script.send(Submission { tenant: TenantId(1), ..unique });
    }
    script.finish();
    assert_eq!(script.ended(), "AabBCDc");
}
