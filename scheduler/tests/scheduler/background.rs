//! Background work beside foreground work. Background sequences have small letters.

use slabserve_scheduler::{Refusal, SchedulerConfig, ServiceClass, Share, Submission, TenantId};

use crate::script::{Script, plain, request, roomy, text, with_blocks};

fn submission(name: char, prompt: usize, max_tokens: usize) -> Submission {
    let class =
        if name.is_lowercase() { ServiceClass::Background } else { ServiceClass::Foreground };
    Submission { class, ..request(name, &text(1, prompt), max_tokens) }
}

fn submit_all(script: &mut Script, names: &str, prompt: usize, max_tokens: usize) {
    names.chars().for_each(|name| script.send(submission(name, prompt, max_tokens)));
}

#[test]
fn background_steps_are_short_and_stop_while_foreground_work_runs() {
    let mut script = Script::new(roomy());
    submit_all(&mut script, "a", 70, 2);
    assert_eq!(script.steps(1), ["a 0..32"]);
    submit_all(&mut script, "A", 100, 2);
    assert_eq!(script.finish(), ["A 0..100?", "A 100?", "a 32..64", "a 64..70?", "a 70?"]);
}

#[test]
fn background_work_is_preempted_for_a_new_request_whichever_limit_it_meets() {
    let one_at_a_time = Share { max_running: 1, ..Share::default() };
    for (config, share) in [
        (SchedulerConfig { max_num_seqs: 1, ..roomy() }, Share::default()),
        (with_blocks(2), Share::default()),
        (roomy(), one_at_a_time),
    ] {
        let mut script = Script::new(config);
        script.send(Submission { share, ..submission('a', 20, 2) });
        script.steps(1);
        script.send(Submission { share, ..submission('A', 20, 1) });
        assert_eq!(script.finish(), ["A 0..20?", "a 0..21?"]);
    }
}

#[test]
fn background_work_is_preempted_first_even_if_it_is_the_oldest() {
    let mut script = Script::new(with_blocks(3));
    submit_all(&mut script, "aAB", 16, 2);
    assert_eq!(script.steps(2), ["A 0..16?, B 0..16?", "A 16?"]);
    script.finish();
    assert_eq!(script.ended(), "ABa");
}

#[test]
fn a_full_background_queue_refuses_no_foreground_request() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 1, max_waiting: 2, ..roomy() });
    submit_all(&mut script, "AabBC", 1, 1);
    assert_eq!(script.try_send(submission('c', 1, 1)), Err(Refusal::QueueFull { limit: 2 }));
    script.finish();
    assert_eq!(script.ended(), "ABCab");
}

#[test]
fn foreground_work_does_not_wait_for_background_work_with_the_same_prefix() {
    let mut script = Script::new(plain());
    submit_all(&mut script, "aA", 100, 1);
    assert_eq!(script.steps(1), ["A 0..100?"]);
}

#[test]
fn background_work_ends_beside_foreground_work_that_never_does() {
    let mut script = Script::new(roomy());
    submit_all(&mut script, "A", 1, 5000);
    submit_all(&mut script, "ab", 10, 20);
    let lines = script.steps(1200);
    assert_eq!(script.ended(), "ab");
    assert!(lines.iter().all(|line| line.contains('A')));
    assert_eq!(lines[256..259], ["A 256?, a 0..4", "A 257?, a 4..8", "A 258?, a 8..10?"]);
    assert_eq!(lines.iter().filter(|line| line.contains(['a', 'b'])).count(), 2 * 22);
}

#[test]
fn background_work_is_admitted_even_if_foreground_work_always_waits() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 1, ..roomy() });
    submit_all(&mut script, "ABCDEFGHa", 1, 100);
    script.steps(400);
    assert_eq!((&*script.ended(), script.reply('a').0.len()), ("ABC", 16));
}

#[test]
fn a_background_prompt_that_does_not_fit_holds_up_no_foreground_request() {
    let mut script = Script::new(with_blocks(200));
    submit_all(&mut script, "A", 1600, 1500);
    submit_all(&mut script, "a", 2000, 1);
    for name in 'B'..='Z' {
        script.send(submission(name, 2, 1));
        assert!(script.steps(50)[0].contains(name), "{name}");
    }
}

#[test]
fn a_long_background_prompt_gives_way_when_its_turn_is_over() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 2, ..roomy() });
    submit_all(&mut script, "A", 1, 5000);
    submit_all(&mut script, "a", 20_000, 1);
    script.steps(260);
    submit_all(&mut script, "B", 1, 1);
    assert_eq!(script.steps(100).iter().position(|line| line.contains('B')), Some(60));
}

#[test]
fn a_background_prompt_that_is_always_preempted_ends_all_the_same() {
    let mut script = Script::new(SchedulerConfig { max_num_seqs: 2, ..roomy() });
    submit_all(&mut script, "A", 1, 9000);
    submit_all(&mut script, "a", 1000, 1);
    for name in (0x4e00..0x4e00 + 100).filter_map(char::from_u32) {
        script.send(submission(name, 1, 40));
    }
    script.steps(2500);
    assert!(script.ended().contains('a') && script.scheduler.stats().waiting > 0);
}

#[test]
fn a_tenant_at_its_limit_denies_no_other_tenant_its_turn() {
    let mut script = Script::new(roomy());
    let share = Share { max_running: 1, ..Share::default() };
    script.send(Submission { share, ..submission('A', 1, 5000) });
    script.send(Submission { share, ..submission('a', 1, 1) });
    script.send(Submission { tenant: TenantId(1), ..submission('b', 1, 1) });
    script.steps(300);
    assert_eq!(script.ended(), "b");
}
