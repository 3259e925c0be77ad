//! Recursive grammars, against the sentences that they derive.

use std::collections::BTreeSet;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::grammars::formatted;
use crate::request::Format;

const LONGEST: usize = 5;

type Sentences = BTreeSet<String>;

/// What an item derives, up to [`LONGEST`], given what `root` does.
type Meaning = Box<dyn Fn(&Sentences) -> Sentences>;

fn set(sentences: &[&str]) -> Sentences {
    sentences.iter().map(|&it| it.to_owned()).collect()
}

fn concat(left: &Sentences, right: &Sentences) -> Sentences {
    let pairs = left.iter().flat_map(|a| right.iter().map(move |b| [a.as_str(), b]));
    pairs.filter(|[a, b]| a.len() + b.len() <= LONGEST).map(|pair| pair.concat()).collect()
}

fn closure(start: Sentences, step: impl Fn(&Sentences) -> Sentences) -> Sentences {
    let more = &start | &step(&start);
    if more == start { start } else { closure(more, step) }
}

fn random_item(rng: &mut StdRng, depth: usize) -> (String, Meaning) {
    let leaves: [(&str, &[&str]); 5] = [
        (r#""a""#, &["a"]),
        (r#""b""#, &["b"]),
        (r#""ab""#, &["ab"]),
        (r#""aab""#, &["aab"]),
        ("[ab]", &["a", "b"]),
    ];
    if depth == 0 {
        let &(source, sentences) = leaves.choose(rng).unwrap();
        return (source.into(), Box::new(move |_| set(sentences)));
    }
    let [(a, left), (b, right)] =
        [depth - 1, rng.random_range(0..depth)].map(|it| random_item(rng, it));
    match rng.random_range(0..6) {
        0 => (format!("({a} | {b})"), Box::new(move |root| &left(root) | &right(root))),
        1 => (format!("({a})?"), Box::new(move |root| &left(root) | &set(&[""]))),
        2 => {
            let repeated = |once: Sentences| closure(once.clone(), |it| concat(it, &once));
            (format!("({a})+"), Box::new(move |root| repeated(left(root))))
        }
        3 => (
            format!("({a} root?)"),
            Box::new(move |root| concat(&left(root), &(root | &set(&[""])))),
        ),
        _ => (format!("({a} {b})"), Box::new(move |root| concat(&left(root), &right(root)))),
    }
}

#[test]
fn a_recursive_grammar_accepts_exactly_what_it_derives() {
    let mut rng = StdRng::seed_from_u64(1);
    let all = closure(set(&[""]), |it| concat(it, &set(&["a", "b"])));
    for _ in 0..100 {
        let [(a, first), (b, second), (c, other)] = [2, 2, 1].map(|it| random_item(&mut rng, it));
        let source = format!(r#"root ::= {a} "b" root {b} | {c}"#);
        let derived = closure(Sentences::new(), |root| {
            let start = concat(&first(root), &set(&["b"]));
            &concat(&concat(&start, root), &second(root)) | &other(root)
        });
        let bound = formatted(Format::Grammar(source.clone())).unwrap();
        let accepted = Sentences::from_iter(all.iter().filter(|it| bound.accepts(it)).cloned());
        assert_eq!(accepted, derived, "{source}");
    }
}

#[test]
fn a_repetition_does_not_swallow_what_follows_it() {
    let bound = formatted(Format::Grammar(r#"root ::= [a-c]+ "c" "." root?"#.into())).unwrap();
    bound.check(&["ac.", "ccc.bc."], &["c.", "ab.", "ac"]);
}
