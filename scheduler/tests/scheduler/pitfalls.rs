//! Ways in which schedulers are known to go wrong.

use slabserve_scheduler::{End, Refusal, SchedulerConfig};

use crate::script::{Script, roomy, seq, with_blocks};

#[test]
fn cancelling_at_any_stage_frees_everything_at_once() {
    let mut script =
        Script::new(SchedulerConfig { max_num_seqs: 2, max_batch_tokens: 32, ..roomy() });
    let baseline = script.scheduler.stats();
    script.submit('D', 4, 9); // decoding
    script.submit('P', 400, 9); // in prefill
    script.submit('W', 4, 9); // waiting
    script.steps(2);
    let in_flight = script.plan();
    script.progress.clear();

    "WPDDX".chars().for_each(|name| script.scheduler.cancel(seq(name)));
    assert_eq!(script.scheduler.stats(), baseline);
    script.commit(in_flight);
    assert_eq!(script.progress, []);
    assert!(script.finish().is_empty());
}

#[test]
fn a_prompt_larger_than_the_pool_is_refused_at_once() {
    let mut script = Script::new(SchedulerConfig { max_sequence_tokens: 1024, ..with_blocks(16) });
    assert_eq!(script.scheduler.max_sequence_tokens(), 256);
    let refusal = Refusal::PromptTooLong { tokens: 300, limit: 256 };
    assert_eq!(script.submit_as(0, 'A', 300, 1), Err(refusal));
    assert!(script.finish().is_empty());
}

#[test]
fn a_sequence_that_outgrows_the_pool_ends_with_length() {
    let mut script = Script::new(SchedulerConfig { max_sequence_tokens: 1024, ..with_blocks(16) });
    script.submit('A', 200, 500);
    script.finish();
    assert_eq!(script.reply('A'), ((200..256).collect(), Some(End::Length)));
}

#[test]
fn prompts_that_do_not_fit_together_run_in_turn() {
    let mut script = Script::new(SchedulerConfig { max_batch_tokens: 64, ..with_blocks(10) });
    script.submit('A', 112, 2);
    script.submit('B', 112, 2);
    assert_eq!(
        script.finish(),
        ["A 0..64", "A 64..112?", "A 112?", "B 0..64", "B 64..112?", "B 112?"]
    );
    assert_eq!(script.scheduler.stats().preemptions, 0);
}

#[test]
fn a_large_batch_on_a_small_pool_does_not_thrash() {
    for tenants in [1, 3] {
        let mut script = Script::new(with_blocks(64));
        for (index, name) in (0..).zip('A'..='Z') {
            script.submit_as(index % tenants, name, 100, 100).unwrap();
        }
        script.finish();
        for name in 'A'..='Z' {
            assert_eq!(script.reply(name), ((100..200).collect(), Some(End::Length)));
        }
        let preemptions = script.scheduler.stats().preemptions;
        assert!((1..26).contains(&preemptions), "{preemptions} preemptions in 26 requests");
    }
}

#[test]
fn a_waiting_prompt_is_not_admitted_only_to_be_preempted() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 2, ..with_blocks(4) });
    script.submit('A', 15, 4);
    script.submit('B', 1, 1);
    // C would fit once B has gone, but A is about to need another block.
    script.submit('C', 40, 4);
    assert_eq!(script.steps(5), ["A 0..15?, B 0?", "A 15?", "A 16?", "A 17?", "C 0..40?"]);
}

#[test]
fn small_prompts_do_not_pass_a_large_one_that_waits_for_blocks() {
    let mut script = Script::new(with_blocks(10));
    script.submit('A', 20, 2);
    script.submit('L', 150, 1);
    script.submit('S', 2, 1);
    assert_eq!(script.finish(), ["A 0..20?", "A 20?", "L 0..150?", "S 0..2?"]);
}

#[test]
fn a_stream_decodes_in_every_step_of_a_long_prefill() {
    let mut script = Script::new(roomy());
    script.submit('A', 1, 100);
    script.steps(1);
    script.submit('L', 30_000, 1);
    assert_eq!(script.steps(2), ["A 1?, L 0..511", "A 2?, L 511..1022"]);
    assert!(script.finish().iter().all(|line| line.starts_with('A')));
}

#[test]
fn another_tenants_prompt_gets_an_equal_share() {
    let mut script = Script::new(roomy());
    script.submit('L', 30_000, 1);
    script.steps(1);
    script.submit_as(1, 's', 300, 1).unwrap();
    assert_eq!(script.steps(2), ["L 512..768, s 0..256", "L 768..1236, s 256..300?"]);
}

#[test]
fn a_short_prompt_passes_its_own_tenants_long_ones() {
    let mut script = Script::new(roomy());
    script.submit('L', 32_000, 1);
    script.submit('M', 32_000, 1);
    script.submit('S', 200, 1);
    assert_eq!(script.steps(3), ["L 0..384, S 0..128", "L 384..824, S 128..200?", "L 824..1336"]);
}

#[test]
fn a_stream_of_short_prompts_does_not_hold_up_a_long_one() {
    let mut script = Script::new(roomy());
    script.submit('L', 3_840, 1);
    ('a'..='z').for_each(|name| script.submit(name, 90, 1));
    script.steps(10);
    assert!(script.ended().contains('L'));
}
