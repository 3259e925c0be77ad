//! A terminal as a DFA over bytes.

use std::collections::HashMap;

use anyhow::Result;
use llguidance::derivre::{ExprRef, Regex, RegexAst, RegexBuilder, StateID};

use super::parts::{Kind, PartId, Parts};

pub struct Automaton {
    regex: Regex,
    /// The bytes that each state has a transition for, once it has been asked.
    live: HashMap<StateID, Vec<u8>>,
}

impl Automaton {
    /// A token has no bytes to match.
    pub fn of(parts: &Parts, id: PartId) -> Result<Self> {
        let mut builder = RegexBuilder::new();
        let expression = expression(parts, id, &mut builder, &mut HashMap::new())?;
        Ok(Self { regex: builder.into_regex(expression), live: HashMap::new() })
    }

    pub fn start(&mut self) -> StateID {
        self.regex.initial_state()
    }

    pub fn accepts(&mut self, state: StateID) -> bool {
        self.regex.is_accepting(state)
    }

    pub fn after(&mut self, state: StateID, byte: u8) -> StateID {
        self.regex.transition(state, byte)
    }

    pub fn next_bytes(&mut self, state: StateID) -> &[u8] {
        let is_live = |&byte: &u8| !self.regex.transition(state, byte).is_dead();
        self.live.entry(state).or_insert_with(|| (0..=u8::MAX).filter(is_live).collect())
    }
}

fn expression(
    parts: &Parts,
    id: PartId,
    builder: &mut RegexBuilder,
    known: &mut HashMap<PartId, ExprRef>,
) -> Result<ExprRef> {
    if let Some(&expression) = known.get(&id) {
        return Ok(expression);
    }
    let items = parts[id].items.iter().map(|&item| expression(parts, item, builder, known));
    let mut items = items.map(|item| item.map(RegexAst::ExprRef)).collect::<Result<Vec<_>>>()?;
    let expression = builder.mk(&match &parts[id].kind {
        Kind::Text(text) => RegexAst::Literal(text.clone()),
        Kind::Class(class) => RegexAst::Regex(class.clone()),
        Kind::Token(_) => RegexAst::NoMatch,
        Kind::Rule | Kind::Sequence => RegexAst::Concat(items),
        Kind::Choice => RegexAst::Or(items),
        Kind::Repeat(times) => {
            RegexAst::Repeat(items.remove(0).into(), times.least, times.most.unwrap_or(u32::MAX))
        }
    })?;
    known.insert(id, expression);
    Ok(expression)
}
