//! Gives a template the switch for thinking and the effort level in the words that it knows.

use serde_json::{Map, Value, json};

use crate::request::THINKING_SWITCHES;

const EFFORT: &str = "reasoning_effort";
const BUDGET: &str = "thinking_budget";

/// From the least effort to the most.
const LEVELS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];
/// Harmony's template prints any level, but its models were trained on these.
const HARMONY_LEVELS: [&str; 3] = ["low", "medium", "high"];

type Variables = Map<String, Value>;

pub struct ThinkingVariables {
    /// The template's name for `enable_thinking`.
    switch: Option<&'static str>,
    /// What turns thinking off, or down, in a template with no switch.
    off: Option<(&'static str, Value)>,
    /// What the template gets for each of [`LEVELS`]. `None` if it refuses them all.
    levels: [Option<&'static str>; 6],
}

impl ThinkingVariables {
    /// `render` renders a small chat with these variables, or gives `None` if it is refused.
    pub fn probe(
        source: &str,
        is_harmony: bool,
        render: impl Fn(Variables) -> Option<String>,
    ) -> Self {
        let with = |name: &str, value: Value| render(Map::from_iter([(name.into(), value)]));
        let matters = |name, a: Value, b: Value| matches!((with(name, a), with(name, b)), (Some(a), Some(b)) if a != b);
        let mut switches = THINKING_SWITCHES.into_iter().chain(["reasoning"]);
        let switch = switches.find(|name| matters(name, true.into(), false.into()));

        let at_level = |level: &str| {
            let on = switch.map(|name| (name.to_owned(), true.into()));
            render(on.into_iter().chain([(EFFORT.into(), level.into())]).collect())
        };
        let is_named = |level: &str| match is_harmony {
            true => HARMONY_LEVELS.contains(&level),
            false => ['\'', '"'].iter().any(|it| source.contains(&format!("{it}{level}{it}"))),
        };
        let prompts = LEVELS.map(at_level);
        let accepted = Vec::from_iter((0..LEVELS.len()).filter(|&at| prompts[at].is_some()));
        let named = Vec::from_iter(accepted.iter().copied().filter(|&at| is_named(LEVELS[at])));
        let known = if named.is_empty() { &accepted } else { &named };
        let reads_effort = prompts.iter().any(|prompt| *prompt != prompts[0]);
        let levels = std::array::from_fn(|at| {
            // A template may take every level that it does not know for its highest.
            let is_mistaken = reads_effort && named.iter().any(|&it| prompts[it] == prompts[at]);
            if prompts[at].is_some() && !is_mistaken && !is_harmony {
                return Some(LEVELS[at]);
            }
            known.iter().rev().min_by_key(|it| it.abs_diff(at)).map(|&it| LEVELS[it])
        });

        let off = if is_named("none") && matters(EFFORT, "none".into(), json!(levels[3])) {
            Some((EFFORT, "none".into()))
        } else if matters(BUDGET, 0.into(), (-1).into()) {
            Some((BUDGET, 0.into()))
        } else {
            levels[0].filter(|_| reads_effort).map(|least| (EFFORT, least.into()))
        };
        Self { switch, off, levels }
    }

    pub fn translate(&self, variables: &mut Variables) {
        let effort = variables.get(EFFORT).and_then(Value::as_str);
        if let Some(at) = LEVELS.iter().position(|&level| Some(level) == effort) {
            match self.levels[at] {
                Some(level) => variables.insert(EFFORT.into(), level.into()),
                None => variables.remove(EFFORT),
            };
        }
        let thinks = THINKING_SWITCHES.iter().find_map(|&name| variables.get(name)?.as_bool());
        match (thinks, self.switch, &self.off) {
            (Some(thinks), Some(switch), _) => {
                variables.entry(switch).or_insert(thinks.into());
            }
            (Some(false), None, Some((name, value))) => {
                variables.insert((*name).into(), value.clone());
            }
            _ => {}
        }
    }
}
