use clap::Parser;
use serde_json::{Value, json};

use super::*;

fn resolve(options: Value) -> Result<Sampling, Failure> {
    Sampling::resolve(&serde_json::from_value(options).unwrap())
}

#[test]
fn unset_options_are_neutral() {
    let sampling = resolve(json!({"top_p": null})).unwrap();
    assert_eq!(
        (sampling.temperature, sampling.filters.top_p, sampling.filters.min_p),
        (1.0, 1.0, 0.0)
    );
    assert_eq!((sampling.filters.top_k, sampling.logprobs), (None, None));
}

#[test]
fn off_values_are_neither_greedy_nor_errors() {
    for (top_k, settled) in [(0, None), (-1, None), (1, Some(1)), (9_999_999, Some(9_999_999))] {
        let sampling = resolve(json!({"top_k": top_k})).unwrap();
        assert_eq!((sampling.filters.top_k, sampling.temperature), (settled, 1.0));
    }
    assert_eq!(resolve(json!({"top_p": 0})).unwrap().filters.top_p, 0.0);
}

#[test]
fn tiny_and_negative_temperatures_are_greedy() {
    for (temperature, settled) in [(3e-6, 0.0), (-1.0, 0.0), (0.01, 0.01)] {
        assert_eq!(resolve(json!({"temperature": temperature})).unwrap().temperature, settled);
    }
}

#[test]
fn zero_is_a_seed_and_minus_one_is_random() {
    let seed = |seed: Value| resolve(json!({"seed": seed})).unwrap().seed;
    assert_eq!(seed(json!(0)), 0);
    assert_eq!(seed(json!(-2)), seed(json!(-2)));
    for random in [json!(-1), json!(4_294_967_295_u32), Value::Null] {
        assert_ne!(seed(random.clone()), seed(random));
    }
}

#[test]
fn values_out_of_range_name_their_field() {
    let cases = json!({
        "temperature": 1e60, "top_p": 1.5, "min_p": -0.1, "n_probs": 21, "n": 0, "mirostat": 3,
        "typical_p": 2, "xtc_probability": 2, "xtc_threshold": -1, "top_n_sigma": 1e60,
        "repeat_penalty": 0, "repetition_penalty": -1, "repeat_last_n": -2, "dry_base": -1,
        "presence_penalty": 1e60, "frequency_penalty": -1e60, "dry_multiplier": -1,
        "dry_penalty_last_n": -2, "dry_sequence_breakers": vec!["a"; 257], "mirostat_tau": -1,
        "mirostat_eta": -1, "logit_bias": {"1": 1e60},
    });
    for (field, value) in cases.as_object().unwrap() {
        let failure = resolve(json!({field: value})).unwrap_err();
        assert!(failure.to_string().starts_with(field), "{failure}");
    }
}

#[test]
fn flags_take_negative_numbers() {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        sampling: SamplingOptions,
    }
    let flags = Flags::parse_from("x --seed -1 --top-k -1 --temp 0.5".split(' ')).sampling;
    assert_eq!((flags.seed, flags.top_k, flags.temperature), (Some(-1), Some(-1), Some(0.5)));
}

#[test]
fn biases_and_breakers_have_several_forms_as_fields_and_as_flags() {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        sampling: SamplingOptions,
    }
    let flags =
        |line: &str| Sampling::resolve(&Flags::parse_from(line.split(' ')).sampling).unwrap();
    let biases = [(Piece::Token(5), 1.5), (Piece::Token(7), f32::NEG_INFINITY)];
    for sampling in [
        resolve(json!({"logit_bias": {"5": 1.5, "7": false}})).unwrap(),
        resolve(json!({"logit_bias": [[5, 1.5], [7, -1e30]]})).unwrap(),
        flags("x -l 5+1.5 --logit-bias 7-inf"),
        flags("x --logit-bias [[5,1.5],[7,false]]"),
    ] {
        assert_eq!(*sampling.logit_bias, biases);
    }

    let text = |text: &str| Piece::Text(text.into());
    for (line, breakers) in [
        (r#"x --dry-sequence-breaker \n --dry-sequence-breaker ""#, vec![text("\n"), text("\"")]),
        (r#"x --dry-sequence-breakers ["5",5]"#, vec![text("5"), Piece::Token(5)]),
        ("x --dry-sequence-breaker none", vec![]),
    ] {
        assert_eq!(flags(line).dry.breakers, breakers);
    }
}

#[test]
fn either_spelling_of_the_repetition_penalty_outranks_both_defaults() {
    let options = |json| serde_json::from_value::<SamplingOptions>(json).unwrap();
    let layered =
        options(json!({"repeat_penalty": 1})).or(options(json!({"repetition_penalty": 2})));
    assert_eq!(Sampling::resolve(&layered).unwrap().penalties.repeat, 1.0);
}
