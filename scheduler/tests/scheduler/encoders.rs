//! An encoder's rows, which are never cut, and the rows that are pooled.

use slabserve_scheduler::{
    PoolingParams, SchedulerConfig, ServiceClass, Share, Submission, TenantId,
};

use crate::script::{Script, plain, request, text};

fn encoder() -> Script {
    let config = SchedulerConfig { max_batch_tokens: 16, max_overrun_tokens: 99, ..plain() };
    Script::new(SchedulerConfig { pools: Vec::new(), max_num_seqs: 32, ..config })
}

fn pooled(name: char, tokens: usize) -> Submission {
    Submission { pooling: Some(PoolingParams::default()), ..request(name, &text(1, tokens), 0) }
}

#[test]
fn texts_are_packed_whole_and_only_the_last_of_a_step_passes_its_budget() {
    let mut script = encoder();
    for (name, tokens) in [('A', 5), ('B', 9), ('C', 40), ('D', 40), ('E', 3)] {
        script.send(pooled(name, tokens));
    }
    assert_eq!(script.finish(), ["A 0..5, B 0..9, C 0..40", "D 0..40", "E 0..3"]);
    script.send(pooled('F', 40));
    assert_eq!(script.finish(), ["F 0..40"], "the same text again is not in any cache");
}

#[test]
fn tenants_with_long_texts_share_by_weight_and_a_newcomer_does_not_wait_for_them() {
    let mut script = encoder();
    let of = |tenant, weight, name| Submission {
        tenant: TenantId(tenant),
        share: Share { weight, ..Share::default() },
        ..pooled(name, 60)
    };
    ('a'..='h').for_each(|name| script.send(of(0, 1.0, name)));
    ('A'..='H').for_each(|name| script.send(of(1, 3.0, name)));
    script.steps(8);
    assert_eq!(script.ended(), "aABCbDEF");
    script.send(of(2, 1.0, 'Z'));
    script.steps(3);
    assert!(script.ended().contains('Z'), "{}", script.ended());
}

#[test]
fn background_texts_wait_for_the_others() {
    let mut script = encoder();
    script.send(Submission { class: ServiceClass::Background, ..pooled('a', 40) });
    ('A'..='B').for_each(|name| script.send(pooled(name, 40)));
    assert_eq!(script.finish(), ["A 0..40", "B 0..40", "a 0..40"]);
}

#[test]
fn a_decoder_pools_only_the_row_that_ends_a_text_and_reuses_its_prefix() {
    let mut script = Script::new(SchedulerConfig { max_batch_tokens: 32, ..plain() });
    for (name, expected) in [('A', &[(0, false), (32, true)][..]), ('B', &[(32, true)])] {
        script.send(pooled(name, 40));
        for &(start, pools) in expected {
            let plan = script.plan();
            assert_eq!((plan.rows[0].start, plan.rows[0].pooling.is_some()), (start, pools));
            script.commit(plan);
        }
    }
    assert_eq!(script.ended(), "AB");
}

#[test]
fn nothing_is_reused_of_a_text_whose_pooled_values_were_not_finite() {
    let mut script = Script::new(SchedulerConfig { max_batch_tokens: 64, ..plain() });
    script.send(pooled('A', 40));
    let plan = script.plan();
    script.scheduler.fail_pooled_row(&plan, plan.rows[0].seq);
    script.commit(plan);
    script.send(pooled('B', 40));
    assert_eq!(script.plan().rows[0].start, 0);
}
