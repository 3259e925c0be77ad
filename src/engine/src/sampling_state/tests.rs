use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::*;
use crate::request::{Breakers, SamplingOptions, TenantId};

const BREAKER: TokenId = 0;
const STOP: TokenId = 9;

impl Breakers for TokenId {
    fn end(&self, tokens: &[TokenId]) -> bool {
        tokens.last() == Some(self)
    }
}

fn options(options: Value) -> SamplingOptions {
    serde_json::from_value(options).unwrap()
}

fn state(options: &SamplingOptions, prompt: &[TokenId]) -> SamplingState {
    SamplingState::new(Request {
        images: Vec::new(),
        tenant: TenantId::default(),
        share: Default::default(),
        class: Default::default(),
        priority: 0,
        cache_scope: [0; 32],
        adapter: None,
        prompt: prompt.to_vec(),
        branch_points: Vec::new(),
        prompt_logprobs: false,
        pooling: None,
        max_tokens: usize::MAX,
        stop_tokens: vec![STOP],
        sampling: Sampling::resolve(options).unwrap(),
        choice: 0,
        logits_processors: LogitsProcessors {
            breakers: Some(Arc::new(BREAKER)),
            ..LogitsProcessors::default()
        },
    })
}

fn sampled(token: TokenId, surprise: f32) -> SampledToken {
    SampledToken { token, logprob: 0.0, surprise: Some(surprise), top_logprobs: Vec::new() }
}

/// The logits of ten tokens after adjustment, if each starts at 2.
fn logits(state: &mut SamplingState) -> [f32; 10] {
    let mut logits = [2.0; 10];
    for adjustment in state.next_input().adjustments {
        logits[adjustment.token as usize] = adjustment.apply(logits[adjustment.token as usize]);
    }
    logits
}

#[test]
fn the_input_after_a_draft_equals_the_input_once_it_is_accepted() {
    let options = options(json!({
        "seed": 1, "repeat_penalty": 1.5, "repeat_last_n": 4, "frequency_penalty": 0.5,
        "dry_multiplier": 1, "dry_allowed_length": 1, "xtc_probability": 0.5, "min_tokens": 3,
    }));
    let draft = [2, 3, 1, BREAKER, 1, 2, 3];
    let (mut lookahead, mut real) =
        (state(&options, &[1, 2, 3, 1]), state(&options, &[1, 2, 3, 1]));
    for (count, &draft_token) in draft.iter().enumerate() {
        let (predicted, input) = (lookahead.input_after(&draft[..count]), real.next_input());
        let params = SamplerParams { mirostat_mu: input.params.mirostat_mu, ..predicted.params };
        assert_eq!(
            (predicted.adjustments, params),
            (input.adjustments, input.params),
            "after {count}"
        );
        real.accept(&sampled(draft_token, 1.0)).unwrap();
    }
}

/// Computes the expected logit from the definitions, by counting and comparing afresh.
fn plain_logit(sampling: &Sampling, history: &[TokenId], prompt_len: usize, token: TokenId) -> f32 {
    let (penalties, dry) = (sampling.penalties, &sampling.dry);
    let last = |tokens: &[TokenId], window| tokens[tokens.len().saturating_sub(window)..].to_vec();
    let counted = if penalties.counts_prompt { history } else { &history[prompt_len..] };
    let count = last(counted, penalties.count_window).iter().filter(|&&it| it == token).count();
    let mut logit = 2.0;
    if last(history, penalties.repeat_window).contains(&token) {
        logit /= penalties.repeat;
    }
    logit -= count as f32 * penalties.frequency + f32::from(count > 0) * penalties.presence;

    let recent = last(history, dry.window);
    let runs = (1..recent.len()).filter(|&at| recent[at] == token && token != BREAKER).map(|at| {
        let pairs = recent[..at].iter().rev().zip(recent.iter().rev());
        pairs.take_while(|&(a, b)| a == b && *a != BREAKER).count()
    });
    let excess = runs.max().and_then(|run| run.checked_sub(dry.allowed_length));
    logit - excess.map_or(0.0, |excess| dry.multiplier * dry.base.powi(excess as i32))
}

#[test]
fn penalties_agree_with_their_definitions_on_random_histories() {
    for seed in 0..300 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut one_of = |values: Value| values.as_array().unwrap().choose(&mut rng).cloned();
        let mut options = options(json!({
            "repeat_penalty": one_of(json!([null, 1.3])),
            "repetition_penalty": one_of(json!([null, 0.7])),
            "repeat_last_n": one_of(json!([null, -1, 0, 1, 7])),
            "frequency_penalty": one_of(json!([0, 0.25])),
            "presence_penalty": one_of(json!([0, -0.5])),
            "dry_multiplier": one_of(json!([0, 0.8, 0.8])),
            "dry_base": one_of(json!([1, 1.125])),
            "dry_allowed_length": one_of(json!([0, 1, 2, 4])),
            "dry_penalty_last_n": one_of(json!([null, -1, 0, 9])),
        }));
        options.penalties_count_prompt = rng.random();
        let (tokens, prompt_len) = (rng.random_range(0..2)..4, rng.random_range(1..80));
        let history: Vec<_> = (0..100).map(|_| rng.random_range(tokens.clone())).collect();
        let mut state = state(&options, &history[..prompt_len]);
        for end in prompt_len..history.len() {
            for (got, token) in logits(&mut state).into_iter().zip(0..5) {
                let want = plain_logit(&state.sampling, &history[..end], prompt_len, token);
                assert!((got - want).abs() < 1e-4, "seed {seed}: {got} for {want} at {end}");
            }
            assert_eq!(state.accept(&sampled(history[end], 0.0)), Ok(false));
        }
    }
}

#[test]
fn dry_grows_with_the_run_stops_at_a_breaker_and_stays_finite() {
    let dry = options(json!({"dry_multiplier": 1, "dry_penalty_last_n": -1}));
    let logit_of_4 = |prompt: &[TokenId]| logits(&mut state(&dry, prompt))[4];
    assert_eq!(logit_of_4(&[3, 4, 3]), 2.0);
    assert_eq!(logit_of_4(&[2, 3, 4, 2, 3]), 1.0);
    assert_eq!(logit_of_4(&[1, 2, 3, 4, 1, 2, 3]), 0.25);
    assert_eq!(logit_of_4(&[1, BREAKER, 3, 4, 1, BREAKER, 3]), 2.0);
    // A quadratic scan would not get through this.
    assert_eq!(logit_of_4(&vec![4; 1_000_000]), -1e9);
}

#[test]
fn a_word_only_in_the_prompt_counts_for_repetition_alone() {
    let far = [[1].as_slice(), &[2; 64]].concat();
    let first_two = |options: &_| logits(&mut state(options, &far))[1..3].to_vec();
    let mut counting = options(json!({"presence_penalty": 1, "frequency_penalty": 0.5}));
    assert_eq!(first_two(&counting), [2.0, 2.0]);
    counting.penalties_count_prompt = true;
    assert_eq!(first_two(&counting), [2.0, -31.0]);
    assert_eq!(first_two(&options(json!({"repetition_penalty": 2}))), [1.0, 1.0]);
    assert_eq!(first_two(&options(json!({"repeat_penalty": 2}))), [2.0, 1.0]);
}

#[test]
fn stop_tokens_are_banned_until_min_tokens() {
    let mut state = state(&options(json!({"min_tokens": 2})), &[1]);
    for expected in [f32::NEG_INFINITY, f32::NEG_INFINITY, 2.0] {
        assert_eq!(logits(&mut state)[STOP as usize], expected);
        state.accept(&sampled(1, 0.0)).unwrap();
    }
    assert_eq!(state.accept(&sampled(STOP, 0.0)), Ok(true));
}

#[test]
fn mirostat_starts_at_twice_its_target_and_learns_from_each_surprise() {
    let mirostat = options(json!({"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.5}));
    let mut state = state(&mirostat, &[1]);
    for (mu, surprise) in [(6.0, 5.0), (5.0, 0.0), (6.5, 0.0)] {
        assert_eq!(state.next_input().params.mirostat_mu, mu);
        state.accept(&sampled(1, surprise)).unwrap();
    }
}

#[test]
fn xtc_tosses_its_own_coin_at_each_position() {
    let mut state = state(&options(json!({"xtc_probability": 0.3, "seed": 1})), &[1]);
    let mut uniforms_with_xtc = Vec::new();
    for _ in 0..10_000 {
        let params = state.next_input().params;
        uniforms_with_xtc.extend((params.xtc_threshold == 0.1).then_some(params.uniform));
        state.accept(&sampled(1, 0.0)).unwrap();
    }
    assert!((2850..3150).contains(&uniforms_with_xtc.len()));
    assert!((1400..1600).contains(&uniforms_with_xtc.iter().filter(|&&it| it < 0.5).count()));
}

#[test]
fn random_numbers_are_uniform_across_positions_seeds_and_choices() {
    let uniform = |seed: usize, choice, position| {
        Random::new(seed as u64, choice).uniform(Purpose::Token, position)
    };
    for varied in 0..3 {
        let mut bins = [0; 10];
        for n in 0..100_000 {
            let mut key = [0, 0, 7];
            key[varied] = n;
            bins[(uniform(key[0], key[1], key[2]) * 10.0) as usize] += 1;
        }
        assert!(bins.iter().all(|count| (9_600..10_400).contains(count)), "{bins:?}");
    }
}
