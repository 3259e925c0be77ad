//! Ways in which caches are known to go wrong. The device checks every key and state that is read.

use slabserve_scheduler::{Outcome, PoolConfig, SchedulerConfig, StateMove, Submission};

use crate::script::{Script, every_model, hybrid, line, plain, request, seq, text, windowed};

#[test]
fn a_state_is_never_rewound() {
    let mut script = Script::new(hybrid());
    script.send(Submission { branch_points: vec![20], ..request('A', &text(1, 100), 1) });
    script.finish();
    // Four blocks of keys match, but the last state before them is at 20.
    assert_eq!(script.ask('B', &[text(1, 70), text(2, 9)].concat(), 1), 20);
    assert_eq!(script.scheduler.stats().unsnapshotted_tokens, 64 - 20);
    assert_eq!(script.ask('C', &[text(1, 19), text(2, 9)].concat(), 1), 0);
}

#[test]
fn a_turn_rendered_without_its_reasoning_resumes_before_the_generation_header() {
    for (config, history) in [(hybrid(), 200), (hybrid(), 5), (windowed(), 200)] {
        let mut script = Script::new(config);
        let first = request('A', &[text(1, history), text(2, 4)].concat(), 50);
        script.send(Submission { branch_points: vec![usize::MAX, history, 0], ..first });
        script.finish();
        assert_eq!(script.ask('B', &[text(1, history), text(3, 40)].concat(), 1), history);
    }
}

#[test]
fn a_one_token_prompt_starts_from_zeros_in_a_used_slot() {
    let mut script = Script::new(SchedulerConfig { state_slots: Some(1), ..hybrid() });
    script.ask('A', &text(1, 30), 5);
    script.send(request('B', &text(1, 1), 2));
    let (first, second) = (script.plan(), script.plan());
    let to = first.rows[0].state.unwrap().to;
    assert_eq!(first.rows[0].state, Some(StateMove { from: None, to, replayed: 0 }));
    assert_eq!(second.rows[0].state, Some(StateMove { from: Some(to), to, replayed: 0 }));
}

#[test]
fn keys_that_have_left_the_window_are_computed_again() {
    let pools = vec![PoolConfig { window: Some(16), keeps_sink: false, blocks: 100 }];
    let mut script = Script::new(SchedulerConfig { pools, ..windowed() });
    script.ask('A', &text(1, 50), 1);
    assert_eq!(script.ask('B', &[text(1, 30), text(2, 9)].concat(), 1), 0);
    assert_eq!(script.ask('C', &[text(1, 30), text(3, 9)].concat(), 1), 30);
}

#[test]
fn a_block_is_kept_while_a_query_sees_its_last_key() {
    let pools = vec![PoolConfig { window: Some(16), keeps_sink: false, blocks: 100 }];
    let mut script = Script::new(SchedulerConfig { pools, prefix_cache: false, ..windowed() });
    script.submit('A', 30, 3);
    script.steps(1);
    let tables = [script.plan(), script.plan()].map(|plan| plan.rows[0].tables[0].first);
    assert_eq!(tables, [0, 1], "the query at 30 sees keys 15 to 30");
}

#[test]
fn a_full_hit_leaves_a_token_to_compute() {
    for (config, row) in [(plain(), "B 48..64?"), (windowed(), "B 63?"), (hybrid(), "B 63?")] {
        let mut script = Script::new(config);
        script.ask('A', &text(1, 64), 5);
        script.send(request('B', &text(1, 64), 1));
        assert_eq!(script.finish(), [row]);
    }
}

#[test]
fn the_last_token_of_a_reply_was_never_fed() {
    for (config, cached) in [(plain(), 16), (hybrid(), 31)] {
        let mut script = Script::new(config);
        script.ask('A', &text(1, 30), 2);
        assert_eq!(script.ask('B', &[text(1, 30), vec![30, 31, 0]].concat(), 1), cached);
    }
}

#[test]
fn the_state_of_a_row_that_ran_past_its_stop_includes_the_stop() {
    let mut script = Script::new(hybrid());
    script.send(request('A', &text(1, 30), 9));
    script.steps(1);
    let (stopping, too_far) = (script.plan(), script.plan());
    assert_eq!([line(&stopping), line(&too_far)], ["A 29?", "A ~30?"]);
    script.scheduler.commit(stopping, &[Outcome::Stop(30)]);
    script.commit(too_far);
    assert_eq!(script.ask('B', &[text(1, 30), vec![30, 0]].concat(), 1), 31);
    assert_eq!(script.ask('C', &[text(1, 30), vec![7, 0]].concat(), 1), 29);
}

#[test]
fn nothing_stays_cached_after_a_failure_even_of_a_cancelled_sequence() {
    for (config, is_cancelled) in every_model().into_iter().zip([false, true, false, true]) {
        let mut script = Script::new(config);
        script.ask('K', &text(2, 100), 1);
        script.send(request('A', &text(1, 100), 9));
        script.send(request('B', &text(1, 100), 9));
        script.steps(3);
        let failing = script.plan();
        if is_cancelled {
            script.scheduler.cancel(seq('A'));
        }
        script.scheduler.commit(failing, &[Outcome::Failed, Outcome::Token(0)]);
        // B has built on A's work, and must not put it back.
        script.scheduler.cancel(seq('B'));
        assert_eq!(script.ask('C', &text(1, 100), 1), 0);
        assert!(script.ask('L', &text(2, 100), 1) >= 96);
    }
}
