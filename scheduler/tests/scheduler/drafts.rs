//! Drafts, step by step. The right token for a position is the position itself.

use slabserve_scheduler::{End, Plan, SchedulerConfig};

use crate::script::{Script, every_model, hybrid, line, request, roomy, seq, text, with_blocks};

const WRONG: u32 = 9_999;

#[test]
fn a_draft_is_kept_up_to_its_first_wrong_token() {
    let mut script = Script::new(roomy());
    script.submit('A', 4, 7);
    script.steps(1);
    script.scheduler.propose(seq('A'), vec![5, 6, WRONG, 8]);
    assert_eq!(script.steps(1), ["A 4+4?"]);
    // The reply has room for only two of these, and the token after them.
    script.scheduler.propose(seq('A'), vec![8, 9, 10, 11]);
    assert_eq!(script.finish(), ["A 7+2?"]);
    assert_eq!(script.reply('A'), ((4..11).collect(), Some(End::Length)));
    let stats = script.scheduler.stats();
    assert_eq!((stats.drafted_tokens, stats.accepted_tokens), (6, 4));
}

#[test]
fn the_next_row_replays_the_accepted_tokens_even_if_it_has_no_draft() {
    let replayed = |plan: &Plan| (line(plan), plan.rows[0].state.unwrap().replayed);
    let mut script = Script::new(hybrid());
    script.submit('A', 4, 9);
    script.steps(2);
    script.scheduler.propose(seq('A'), vec![5, 6, WRONG, 8, 9]);
    for (row, count) in [("A 4+5?", 0), ("A 7?", 2), ("A 8?", 0)] {
        let plan = script.plan();
        assert_eq!(replayed(&plan), (row.into(), count));
        script.commit(plan);
    }
}

#[test]
fn a_reply_that_ends_in_a_draft_is_cached_up_to_its_end() {
    for config in every_model() {
        let (mut script, prompt) = (Script::new(config), text(1, 28));
        script.send(request('A', &prompt, 5));
        while script.reply('A').0.is_empty() {
            script.steps(1);
        }
        script.scheduler.propose(seq('A'), vec![29, 30, 31]);
        assert_eq!(script.finish(), ["A 28+3?"]);
        let sequel = [prompt, script.reply('A').0, text(2, 3)].concat();
        // Ask twice, since the first request must leave the snapshot as it was.
        assert_eq!(script.ask('B', &sequel, 2), 32);
        assert_eq!(script.ask('C', &sequel[..33], 2), 32);
    }
}

#[test]
fn a_draft_gets_only_the_budget_that_prefill_leaves() {
    let mut script = Script::new(SchedulerConfig { max_batch_tokens: 8, ..roomy() });
    script.submit('A', 4, 99);
    script.steps(1);
    script.submit('B', 12, 1);
    for (next, row) in [(5, "A 4?, B 0..7"), (6, "A 5+2?, B 7..12?")] {
        script.scheduler.propose(seq('A'), (next..next + 6).collect());
        assert_eq!(script.steps(1), [row]);
    }
}

#[test]
fn a_draft_preempts_nobody_and_returns_the_blocks_of_its_wrong_tokens() {
    let mut script = Script::new(with_blocks(3));
    "AB".chars().for_each(|name| script.submit(name, 12, 9));
    script.steps(1);
    "AB".chars().for_each(|name| script.scheduler.propose(seq(name), vec![WRONG; 6]));
    assert_eq!(script.steps(1), ["A 12+6?, B 12+3?"]);
    let stats = script.scheduler.stats();
    assert_eq!((stats.active_blocks, stats.preemptions), (2, 0));
}
