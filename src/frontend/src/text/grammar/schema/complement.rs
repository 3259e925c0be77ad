//! A regex for the strings in which another is not found. llguidance has no way to say so in a
//! schema, so the regex's automaton is negated and written out again.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::pattern::{compile, literal};
use super::steps::Steps;

const MAX_STATES: usize = 256;
const MAX_BYTES: usize = 64 << 10;

/// The steps that one complement counts as, before those for its states.
const COST: usize = 20_000;

pub fn complement(regex: &str, steps: &Steps) -> Result<String> {
    steps.spend(COST)?;
    let mut automaton = compile(&[regex.to_owned()])?;
    let mut alphabet = Vec::from_iter(('\0'..='\x7f').map(|letter| (letter, literal(letter))));
    // A regex that names no other characters treats them all alike. Otherwise they are left out.
    if names_only_ascii(regex) {
        alphabet.push(('é', r"[^\x00-\x7f\s]".into()));
    }
    let mut states = vec![automaton.initial_state()];
    // `paths[from][to]` matches what leads from one state to another, or to the end.
    let (mut paths, end) = (Vec::new(), usize::MAX);
    while let Some(&state) = states.get(paths.len()) {
        ensure!(states.len() <= MAX_STATES, "it is too complex to negate");
        let mut classes = BTreeMap::<usize, String>::new();
        let mut last = None;
        for (letter, written) in &alphabet {
            steps.spend(1)?;
            let next = automaton.transition_bytes(state, letter.to_string().as_bytes());
            let to = states.iter().position(|&it| it == next).unwrap_or(states.len());
            states.extend((to == states.len()).then_some(next));
            let class = classes.entry(to).or_default();
            // Neighbouring letters become a range.
            match last.filter(|&(known, _)| known == to && letter.is_ascii()) {
                Some((_, length)) => class.replace_range(length.., &format!("-{written}")),
                None => {
                    *class += written;
                    last = Some((to, class.len()));
                }
            }
        }
        classes.values_mut().for_each(|class| *class = format!("[{class}]"));
        classes.extend((!automaton.is_accepting(state)).then(|| (end, String::new())));
        paths.push(classes);
    }
    loop {
        let mut onward = paths.pop().expect("the first state returns");
        let state = paths.len();
        let repeat = onward.remove(&state).map_or(String::new(), |it| format!("(?:{it})*"));
        if state == 0 {
            return Ok(onward.get(&end).map_or(r"[^\s\S]".into(), |it| format!("^{repeat}{it}$")));
        }
        for earlier in &mut paths {
            let Some(before) = earlier.remove(&state) else { continue };
            for (&to, after) in &onward {
                let path = format!("{before}{repeat}{after}");
                let either = earlier.get(&to).map_or(path.clone(), |it| format!("(?:{it}|{path})"));
                earlier.insert(to, either);
                let bytes: usize = earlier.values().map(String::len).sum();
                steps.spend(1 + bytes / 256)?;
                ensure!(bytes <= MAX_BYTES, "it is too complex to negate");
            }
        }
    }
}

/// The line separators that `.` leaves out do not count, because they are whitespace.
fn names_only_ascii(regex: &str) -> bool {
    let codes = regex.split(r"\x{").skip(1).filter_map(|it| it.split_once('}'));
    let mut letters = codes.filter_map(|(it, _)| char::from_u32(u32::from_str_radix(it, 16).ok()?));
    regex.is_ascii()
        && ![r"\p", r"\P", "(?i"].iter().any(|it| regex.contains(it))
        && letters.all(|it| it.is_ascii() || it.is_whitespace())
}
