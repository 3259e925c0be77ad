//! Planning a step while the one before it is still on the device.

use slabserve_scheduler::{End, Outcome, Progress};

use crate::script::{Script, line, roomy, seq, with_blocks};

#[test]
fn a_token_in_flight_feeds_the_next_row_unless_it_is_the_last() {
    let mut script = Script::new(roomy());
    script.submit('A', 4, 2);
    let (first, second) = (script.plan(), script.plan());
    assert_eq!([line(&first), line(&second)], ["A 0..4?", "A ~4?"]);
    script.commit(first);
    assert!(script.scheduler.plan().is_none());
    script.commit(second);
    assert_eq!(script.reply('A'), (vec![4, 5], Some(End::Length)));
}

#[test]
fn the_row_after_a_stop_is_dropped() {
    let mut script = Script::new(roomy());
    script.submit('A', 16, 9);
    let (first, second) = (script.plan(), script.plan());
    assert_eq!(
        script.scheduler.commit(first, &[Outcome::Stop(7)]),
        [Progress { seq: seq('A'), token: Some(7), end: Some(End::Stop), cached_tokens: 0 }]
    );
    assert_eq!(script.scheduler.commit(second, &[Outcome::Token(8)]), []);
    assert!(script.finish().is_empty());
}

#[test]
fn a_sequence_preempted_in_flight_keeps_the_token_being_sampled() {
    let mut script = Script::new(with_blocks(2));
    script.submit('A', 16, 2);
    script.submit('B', 16, 2);
    let (first, second) = (script.plan(), script.plan());
    assert_eq!([line(&first), line(&second)], ["A 0..16?, B 0..16?", "A ~16?"]);
    script.commit(first);
    script.commit(second);
    assert_eq!(script.finish(), ["B 0..17?"]);
    assert_eq!(script.reply('B'), (vec![16, 17], Some(End::Length)));
}
