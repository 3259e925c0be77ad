//! Finds the terminals that a greedy lexer would let run too far.
//!
//! The lexer runs every terminal that the parser allows, and goes on for as long as any of them
//! can. That loses a reading if one terminal may end where another, or itself, can go on with a
//! byte that could also start what follows. Single characters never can, so splitting ends.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::automaton::Automaton;
use super::parts::{Kind, PartId, Parts};

/// After this, every terminal is split. That is exact too, but slower to follow.
const MAX_SEARCH_TIME: Duration = Duration::from_millis(500);

pub fn split_greedy_terminals(parts: &mut Parts) -> Result<()> {
    let deadline = Instant::now() + MAX_SEARCH_TIME;
    let mut automata = HashMap::new();
    while !parts[parts.root].is_terminal {
        let (edges, successors) = (edges(parts), HashMap::new());
        let mut search = Search { parts, edges, successors, automata: &mut automata, deadline };
        let greedy = search.greedy_terminals()?;
        if Instant::now() > deadline {
            (0..parts.count()).for_each(|id| parts.split(id));
            break;
        }
        if greedy.is_empty() {
            break;
        }
        greedy.into_iter().for_each(|id| parts.split(id));
    }
    Ok(())
}

/// The place before or after a part.
type Place = usize;

fn before(id: PartId) -> Place {
    2 * id
}

fn after(id: PartId) -> Place {
    2 * id + 1
}

/// Where the parser can go from each place without reading. A rule may return to any of its uses,
/// which can only add conflicts.
fn edges(parts: &Parts) -> Vec<Vec<Place>> {
    let mut edges = vec![Vec::new(); 2 * parts.count()];
    let (mut pending, mut seen) = (vec![parts.root], HashSet::new());
    while let Some(id) = pending.pop() {
        let part = &parts[id];
        if is_leaf(parts, id) || !seen.insert(id) {
            continue;
        }
        pending.extend(&part.items);
        let run = if matches!(part.kind, Kind::Choice) { 1 } else { part.items.len() };
        for items in part.items.chunks(run) {
            let mut place = before(id);
            for &item in items {
                edges[place].push(before(item));
                place = after(item);
            }
            edges[place].push(after(id));
        }
        if let Kind::Repeat(times) = part.kind {
            edges[before(id)].extend((times.least == 0).then_some(after(id)));
            let item = part.items[0];
            edges[after(item)].extend((times.most != Some(1)).then_some(before(item)));
        }
    }
    edges
}

fn is_leaf(parts: &Parts, id: PartId) -> bool {
    parts[id].is_terminal || matches!(parts[id].kind, Kind::Token(_))
}

/// The terminals that may come next, and the bytes that they start with.
struct Successors {
    terminals: Vec<PartId>,
    bytes: [bool; 256],
}

struct Search<'a> {
    parts: &'a Parts,
    edges: Vec<Vec<Place>>,
    successors: HashMap<Place, Rc<Successors>>,
    automata: &'a mut HashMap<PartId, Automaton>,
    deadline: Instant,
}

impl Search<'_> {
    /// Visits each pair of places that the parser can be in at once. It stops at the deadline.
    fn greedy_terminals(&mut self) -> Result<BTreeSet<PartId>> {
        let (mut greedy, mut seen) = (BTreeSet::new(), HashSet::new());
        let mut pending = vec![[before(self.parts.root); 2]];
        while let Some([left, right]) = pending.pop() {
            let (left, right) = (self.successors(left)?, self.successors(right)?);
            let pairs =
                left.terminals.iter().flat_map(|&a| right.terminals.iter().map(move |&b| [a, b]));
            for [a, b] in pairs {
                if Instant::now() > self.deadline {
                    return Ok(greedy);
                }
                if seen.insert([a.min(b), a.max(b)]) && self.race([a, b], &mut greedy)? {
                    pending.push([after(a), after(b)]);
                }
            }
        }
        Ok(greedy)
    }

    /// Runs two terminals over the same texts, and says whether they can end together.
    fn race(&mut self, pair: [PartId; 2], greedy: &mut BTreeSet<PartId>) -> Result<bool> {
        let mut end_together = pair.iter().all(|&id| !self.parts[id].is_terminal);
        let start = [self.automaton(pair[0])?.start(), self.automaton(pair[1])?.start()];
        let (mut pending, mut seen) = (vec![start], HashSet::new());
        while let Some([left, right]) = pending.pop().filter(|_| Instant::now() <= self.deadline) {
            for byte in self.automaton(pair[0])?.next_bytes(left).to_vec() {
                let right = self.automaton(pair[1])?.after(right, byte);
                let states = [self.automaton(pair[0])?.after(left, byte), right];
                if right.is_dead() || !seen.insert(states) {
                    continue;
                }
                pending.push(states);
                let mut ended = 0;
                for (ends, runs) in [(0, 1), (1, 0)] {
                    if self.automaton(pair[ends])?.accepts(states[ends]) {
                        ended += 1;
                        let following = self.successors(after(pair[ends]))?;
                        let further = self.automaton(pair[runs])?.next_bytes(states[runs]);
                        if further.iter().any(|&byte| following.bytes[usize::from(byte)]) {
                            greedy.insert(pair[runs]);
                            return Ok(false);
                        }
                    }
                }
                end_together |= ended == 2;
            }
        }
        Ok(end_together)
    }

    fn successors(&mut self, from: Place) -> Result<Rc<Successors>> {
        if let Some(known) = self.successors.get(&from) {
            return Ok(known.clone());
        }
        let mut found = Successors { terminals: Vec::new(), bytes: [false; 256] };
        let (mut pending, mut seen) = (vec![from], HashSet::new());
        while let Some(place) = pending.pop().filter(|_| Instant::now() <= self.deadline) {
            let id = place / 2;
            if !seen.insert(place) {
                continue;
            }
            pending.extend(&self.edges[place]);
            if place == before(id) && is_leaf(self.parts, id) {
                found.terminals.push(id);
                let automaton = self.automaton(id)?;
                let start = automaton.start();
                pending.extend(automaton.accepts(start).then_some(after(id)));
                automaton
                    .next_bytes(start)
                    .iter()
                    .for_each(|&it| found.bytes[usize::from(it)] = true);
            }
        }
        Ok(self.successors.entry(from).or_insert(Rc::new(found)).clone())
    }

    fn automaton(&mut self, id: PartId) -> Result<&mut Automaton> {
        Ok(match self.automata.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(entry) => entry.insert(Automaton::of(self.parts, id)?),
        })
    }
}
