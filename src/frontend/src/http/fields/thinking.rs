//! The many ways in which clients turn thinking on or off, and say how much of it they want.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::not_one_of;
use super::reply::first_limit;
use crate::request::{Failure, THINKING_SWITCHES, optional_whole};

#[derive(Deserialize, JsonSchema)]
pub struct ThinkingFields {
    /// Turns thinking on or off, if the chat template can
    enable_thinking: Option<bool>,
    /// Ollama's switch: true, false or an effort level
    think: Option<Think>,
    thinking: Option<Thinking>,
    /// The thinking is closed after this many tokens; -1 is no limit
    #[serde(default, deserialize_with = "optional_whole")]
    thinking_budget: Option<i64>,
    /// The chat template gets the nearest level that it knows; `none` turns thinking off
    reasoning_effort: Option<String>,
    reasoning: Option<Reasoning>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be true, false or an effort level")]
enum Think {
    Switch(bool),
    Effort(String),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "must be true, false or an object with a type and a whole budget")]
enum Thinking {
    Switch(bool),
    Typed {
        /// enabled, adaptive or disabled
        r#type: String,
        /// The thinking is closed after this many tokens; -1 is no limit
        #[serde(default, deserialize_with = "optional_whole")]
        budget_tokens: Option<i64>,
    },
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "must be true, false, an effort level or an object with an effort, a switch or a whole budget"
)]
enum Reasoning {
    Switch(bool),
    Effort(String),
    Options(ReasoningOptions),
}

#[derive(Default, Deserialize, JsonSchema)]
struct ReasoningOptions {
    /// The chat template gets the nearest level that it knows; `none` turns thinking off
    effort: Option<String>,
    /// OpenRouter's switch
    enabled: Option<bool>,
    /// The thinking is closed after this many tokens; -1 is no limit
    #[serde(default, deserialize_with = "optional_whole")]
    max_tokens: Option<i64>,
}

impl ThinkingFields {
    pub fn budget(&self) -> Result<Option<usize>, Failure> {
        let typed = match self.thinking {
            Some(Thinking::Typed { budget_tokens, .. }) => budget_tokens,
            _ => None,
        };
        let nested = match &self.reasoning {
            Some(Reasoning::Options(options)) => options.max_tokens,
            _ => None,
        };
        first_limit([
            ("thinking.budget_tokens", typed),
            ("thinking_budget", self.thinking_budget),
            ("reasoning.max_tokens", nested),
        ])
    }

    /// Adds the template variables that `chat_template_kwargs` has not set.
    pub fn apply(self, variables: &mut Map<String, Value>) -> Result<(), Failure> {
        if let Some(budget) = self.budget()? {
            variables.entry("thinking_budget").or_insert(budget.into());
        }
        let reasoning = self.reasoning.map(Reasoning::into_options).unwrap_or_default();
        let thinking = self.thinking.map(Thinking::enabled).transpose()?;
        let (think, level) = match self.think {
            Some(Think::Switch(is_on)) => (Some(is_on), None),
            Some(Think::Effort(level)) => (Some(level != "none"), Some(level)),
            None => (None, None),
        };
        if let Some(is_on) = self.enable_thinking.or(thinking).or(think).or(reasoning.enabled) {
            set_switch(variables, is_on);
        }
        set_reasoning_effort(variables, self.reasoning_effort.or(reasoning.effort).or(level));
        Ok(())
    }
}

impl Reasoning {
    fn into_options(self) -> ReasoningOptions {
        match self {
            Self::Switch(is_on) => ReasoningOptions { enabled: Some(is_on), ..Default::default() },
            Self::Effort(level) => ReasoningOptions { effort: Some(level), ..Default::default() },
            Self::Options(options) => options,
        }
    }
}

impl Thinking {
    fn enabled(self) -> Result<bool, Failure> {
        match self {
            Self::Switch(is_on) => Ok(is_on),
            Self::Typed { r#type, .. } => match r#type.as_str() {
                "enabled" | "adaptive" => Ok(true),
                "disabled" => Ok(false),
                other => Err(not_one_of("thinking.type", "enabled, adaptive or disabled", other)),
            },
        }
    }
}

/// Templates know `none` by another name, or not at all.
pub fn set_reasoning_effort(variables: &mut Map<String, Value>, effort: Option<String>) {
    match effort.as_deref() {
        None | Some("") => {}
        Some("none") => set_switch(variables, false),
        Some(effort) => {
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
    }
}

fn set_switch(variables: &mut Map<String, Value>, is_on: bool) {
    if !THINKING_SWITCHES.iter().any(|&name| variables.contains_key(name)) {
        variables.insert("enable_thinking".into(), is_on.into());
    }
}
