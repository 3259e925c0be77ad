//! The everyday behaviour, step by step. `script.rs` explains the notation.

use slabserve_scheduler::{ConfigError, End, PoolConfig, Refusal, Scheduler, SchedulerConfig};

use crate::script::{Script, roomy, with_blocks};

#[test]
fn decode_rows_come_first_and_prefill_fills_the_budget() {
    let mut script = Script::new(SchedulerConfig { max_batch_tokens: 16, ..roomy() });
    script.submit('A', 12, 4);
    script.submit('B', 30, 2);
    assert_eq!(
        script.finish(),
        ["A 0..12?, B 0..4", "A 12?, B 4..19", "A 13?, B 19..30?", "A 14?, B 30?"]
    );
    assert_eq!(script.reply('A'), (vec![12, 13, 14, 15], Some(End::Length)));
}

#[test]
fn sequences_take_turns_when_they_outnumber_the_token_budget() {
    let mut script = Script::new(SchedulerConfig { max_batch_tokens: 4, ..roomy() });
    "ABCDE".chars().for_each(|name| script.submit(name, 1, 9));
    script.submit('F', 9, 1);
    assert_eq!(
        script.steps(4),
        [
            "A 0?, B 0?, C 0?, D 0?",
            "A 1?, B 1?, C 1?, E 0?",
            "D 1?, A 2?, B 2?, F 0",
            "C 2?, E 1?, A 3?, F 1",
        ]
    );
}

#[test]
fn a_budget_of_one_token_serves_both_decode_and_prefill() {
    let mut script = Script::new(SchedulerConfig { max_batch_tokens: 1, ..roomy() });
    script.submit('A', 1, 99);
    script.submit('B', 2, 1);
    assert_eq!(script.steps(8), ["A 0?", "A 1?", "A 2?", "B 0", "A 3?", "A 4?", "A 5?", "B 1?"]);
}

#[test]
fn a_preempted_sequence_resumes_ahead_of_those_that_never_ran() {
    let mut script = Script::new(SchedulerConfig { max_waiting: 1, ..with_blocks(2) });
    script.submit('A', 15, 3);
    script.submit('B', 15, 3);
    script.submit('C', 1, 1);
    assert_eq!(
        script.finish(),
        ["A 0..15?, B 0..15?", "A 15?, B 15?", "A 16?", "B 0..17?", "C 0?"]
    );
    assert_eq!(script.reply('B'), (vec![15, 16, 17], Some(End::Length)));
    assert_eq!(script.scheduler.stats().preemptions, 1);
}

#[test]
fn no_room_for_a_reply_computes_the_prompt_and_samples_nothing() {
    let mut script = Script::new(SchedulerConfig { max_sequence_tokens: 20, ..roomy() });
    script.submit('A', 5, 0);
    script.submit('B', 20, usize::MAX);
    assert_eq!(script.finish(), ["A 0..5, B 0..20"]);
    assert_eq!(script.reply('A'), (vec![], Some(End::Length)));
    assert_eq!(script.reply('B'), (vec![], Some(End::Length)));
}

#[test]
fn a_burst_that_fits_needs_no_queue() {
    let mut script =
        Script::new(SchedulerConfig { max_num_seqs: 3, max_waiting: 0, ..with_blocks(3) });
    "ABC".chars().for_each(|name| script.submit(name, 16, 1));
    assert_eq!(script.submit_as(0, 'D', 1, 1), Err(Refusal::QueueFull { limit: 0 }));
    assert_eq!(script.finish(), ["A 0..16?, B 0..16?, C 0..16?"]);
}

#[test]
fn a_sequence_that_ended_since_the_last_plan_makes_room_in_the_queue() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 1, max_waiting: 1, ..roomy() });
    script.submit('A', 1, 1);
    script.submit('B', 1, 1);
    assert_eq!(script.submit_as(0, 'C', 1, 1), Err(Refusal::QueueFull { limit: 1 }));
    script.steps(1);
    script.submit('D', 1, 1);
    assert_eq!(script.finish(), ["B 0?", "D 0?"]);
}

#[test]
fn used_blocks_are_handed_out_before_untouched_ones() {
    let mut script = Script::new(with_blocks(u32::MAX as usize));
    script.submit('A', 32, 1);
    script.submit('B', 8, 9);
    script.steps(1);
    script.submit('C', 48, 1);
    let table: Vec<_> =
        script.plan().rows[1].tables[0].blocks.iter().map(|block| block.0).collect();
    assert_eq!(table, [0, 1, 3]);
}

#[test]
fn an_unusable_config_is_an_error() {
    let zero = |field| ConfigError::Zero { field };
    let cases = [
        (with_blocks(0), zero("blocks")),
        (SchedulerConfig { max_num_seqs: 0, ..roomy() }, zero("max_num_seqs")),
        (SchedulerConfig { max_batch_tokens: 0, ..roomy() }, zero("max_batch_tokens")),
        (SchedulerConfig { max_sequence_tokens: 0, ..roomy() }, zero("max_sequence_tokens")),
        (
            SchedulerConfig {
                pools: vec![PoolConfig { window: Some(0), keeps_sink: false, blocks: 1 }],
                ..roomy()
            },
            zero("window"),
        ),
        (SchedulerConfig { state_slots: Some(0), ..roomy() }, zero("state_slots")),
        (
            SchedulerConfig { state_slots: Some(1 << 32), ..roomy() },
            ConfigError::TooManySlots { slots: 1 << 32 },
        ),
        (with_blocks(1 << 32), ConfigError::TooManyBlocks { blocks: 1 << 32 }),
    ];
    for (config, error) in cases {
        assert_eq!(Scheduler::new(config).unwrap_err(), error);
    }
}

#[test]
fn an_empty_prompt_is_refused() {
    assert_eq!(Script::new(roomy()).submit_as(0, 'A', 0, 1), Err(Refusal::EmptyPrompt));
}
