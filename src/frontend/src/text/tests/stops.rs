use rand::prelude::*;

use crate::text::StopMatcher;

/// What each piece releases, then what `finish` does; and whether a stop string matched.
fn run(stops: &[impl ToString], pieces: &[impl AsRef<str>]) -> (Vec<String>, bool) {
    let stops: Vec<String> = stops.iter().map(ToString::to_string).collect();
    let mut matcher = StopMatcher::new(&stops).unwrap();
    let mut released: Vec<_> = pieces.iter().map(|piece| matcher.push(piece.as_ref())).collect();
    released.push(matcher.finish());
    (released, matcher.matched().is_some())
}

#[test]
fn stop_string_across_tokens() {
    let (released, stopped) = run(&["END!"], &["ok E", "ND", "! more", "late"]);
    assert_eq!(released, ["ok ", "", "", "", ""]);
    assert!(stopped);
}

#[test]
fn only_a_possible_start_is_held_and_never_lost() {
    assert_eq!(run(&["END!"], &["ok E", "N"]).0, ["ok ", "", "EN"]);
    assert_eq!(run(&["END!"], &["EN", "EN", "d"]).0, ["", "EN", "ENd", ""]);
    assert_eq!(run(&["\n"], &["!\n"]).0, ["!", ""]);
}

#[test]
fn an_empty_stop_never_matches() {
    assert_eq!(run(&[""], &["a"]), (vec!["a".into(), String::new()], false));
}

#[test]
fn stops_are_limited_in_number_and_length() {
    assert!(StopMatcher::new(&vec!["a".into(); 65]).is_err());
    assert!(StopMatcher::new(&["a".repeat(1025)]).is_err());
}

/// The definition: stop as soon as the text ends with a stop string, and remove the longest.
fn letter_by_letter(stops: &[String], text: &str) -> (String, bool) {
    let mut seen = String::new();
    for letter in text.chars() {
        seen.push(letter);
        if let Some(before) = stops.iter().filter_map(|stop| seen.strip_suffix(stop)).min() {
            return (before.to_owned(), true);
        }
    }
    (seen, false)
}

#[test]
fn any_split_gives_the_same_result() {
    for seed in 0..5000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut word = |lengths: std::ops::Range<usize>| -> String {
            let length = rng.random_range(lengths);
            (0..length).map(|_| ['a', 'b', '語'][rng.random_range(0..3)]).collect()
        };
        let stops = [word(2..4), word(3..6), word(3..6)];
        let pieces: Vec<String> = (0..6).map(|_| word(0..5)).collect();
        let (released, stopped) = run(&stops, &pieces);
        let expected = letter_by_letter(&stops, &pieces.concat());
        assert_eq!((released.concat(), stopped), expected, "seed {seed}");
    }
}
