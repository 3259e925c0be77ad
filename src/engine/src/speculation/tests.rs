use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::DeviceProfile;

fn policy(profile: DeviceProfile) -> SpeculationPolicy {
    SpeculationPolicy {
        max_draft_tokens: 8,
        max_batch_tokens: profile.step_cost.compute_bound_tokens,
        weights_cost: profile.step_cost.weights,
        overlap: profile.overlap,
    }
}

/// The acceptance rate after each of these one-token drafts was accepted or rejected.
fn acceptance(outcomes: impl IntoIterator<Item = bool>) -> AcceptanceRate {
    let (mut acceptance, mut history) = (AcceptanceRate::default(), Vec::new());
    for is_right in outcomes {
        acceptance.expect(vec![1]);
        history.push(is_right.into());
        acceptance.update(&history);
    }
    acceptance
}

#[test]
fn an_ngram_draft_follows_the_longest_match_and_trusts_a_short_one_little() {
    let cases = [
        ("", ""),
        ("abcda", ""),
        ("abcdefg ab", "cd"),
        ("xabcde yabfgh ab", "fg"),
        ("xabcdefg yabhij xab", "cdef"),
        ("abcdefghijklmnopq abcdef", "ghijklmn"),
        ("abababab", "abababab"),
    ];
    let ids = |text: &str| Vec::from_iter(text.bytes().map(TokenId::from));
    for (history, draft) in cases {
        let history = ids(&history.replace(' ', "_").replacen('_', "-", 1));
        assert_eq!(NgramProposer::default().propose(&history, 8), ids(draft), "{history:?}");
    }
}

#[test]
fn an_ngram_draft_is_the_same_however_the_history_grew() {
    for seed in 0..50 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let (mut lookup, mut history) = (NgramProposer::default(), Vec::new());
        while history.len() < 100 {
            history.extend((0..rng.random_range(0..5)).map(|_| rng.random_range(0..3_u32)));
            let matched =
                |end: usize| common_length(history[..end].iter().rev(), history.iter().rev());
            let best =
                (0..history.len()).filter(|&end| matched(end) >= 2).max_by_key(|&end| matched(end));
            assert_eq!(
                lookup.propose(&history, 1),
                Vec::from_iter(best.map(|end| history[end])),
                "{seed}"
            );
        }
    }
}

#[test]
fn drafts_shrink_as_acceptance_falls_and_as_the_batch_grows() {
    let length = |acceptance: &AcceptanceRate, rows| {
        let policy = policy(DeviceProfile::CPU);
        let mut drafts = vec![policy.chances(acceptance, rows, 0.0, policy.max_draft_tokens); rows];
        policy::keep_likeliest(policy.budget(rows), drafts.iter_mut());
        drafts[0].len()
    };
    let wrong_times = |count| acceptance([true; 30].into_iter().chain(vec![false; count]));
    assert_eq!([0, 2, 4, 8, 16].map(|count| length(&wrong_times(count), 1)), [8, 5, 2, 1, 0]);
    assert_eq!([1, 2, 4, 8, 16].map(|rows| length(&wrong_times(0), rows)), [8, 7, 3, 1, 0]);
}

#[test]
fn the_likeliest_tokens_get_the_room() {
    let mut drafts = [vec![0.5, 0.25], vec![0.9, 0.8, 0.7], vec![0.3]];
    policy::keep_likeliest(4, drafts.iter_mut());
    assert_eq!(drafts.map(|draft| draft.len()), [1, 3, 0]);
}

#[test]
fn a_source_that_failed_is_tried_again_later() {
    let (policy, mut acceptance) = (policy(DeviceProfile::CPU), acceptance([false; 20]));
    let is_tried = |acceptance: &AcceptanceRate| !policy.chances(acceptance, 1, 0.3, 8).is_empty();
    let retried_at = (20..200).find(|&length| {
        acceptance.update(&vec![0; length]);
        is_tried(&acceptance)
    });
    assert!((40..100).contains(&retried_at.unwrap()), "{retried_at:?}");
}

#[test]
fn where_steps_overlap_one_draft_among_many_rows_is_not_worth_the_wait() {
    assert!(
        policy(DeviceProfile::CPU).is_worthwhile(1.0, 15)
            && policy(DeviceProfile::CUDA).is_worthwhile(1.0, 1)
    );
    assert!(
        !policy(DeviceProfile::CUDA).is_worthwhile(1.0, 15)
            && !policy(DeviceProfile::CPU).is_worthwhile(0.0, 1)
    );
}
