//! What a chat template supports, detected at load by rendering small test chats.

use super::plain_schemas::Schemas;
use super::turn_rules::{Folding, TurnRules, calling, result};
use crate::request::{Chat, Message, Role, Tool};
use crate::text::reply::{CallSyntax, ThinkingTags};

/// No template has this word of its own.
pub const SOUGHT: &str = "zqsought";

#[derive(Clone, Copy, Debug)]
pub struct TemplateCapabilities {
    pub syntax: CallSyntax,
    /// The template shows tools, but asks for calls in a syntax that no parser reads.
    pub needs_call_example: bool,
    /// Set if the model is known to reason.
    pub thinking_tags: Option<ThinkingTags>,
    pub knows_developer_role: bool,
    pub rules: TurnRules,
    /// The template reads content that is a list of typed parts, as the templates of vision models
    /// do.
    pub takes_parts: bool,
    /// The template skips content that is a string.
    pub needs_parts: bool,
    /// The template reads past reasoning only from a part of the content, as Mistral's do.
    pub takes_reasoning_as_part: bool,
    pub writes_tools: bool,
    /// Each chat finds its own.
    pub schemas: Schemas,
    pub writes_results: bool,
    pub past_calls: PastCalls,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PastCalls {
    WithObjects,
    /// The template wants the arguments as JSON text.
    WithStrings,
    /// The template skips tool calls, so they are written into the turn's content.
    AsText,
}

impl TemplateCapabilities {
    /// `render` returns an empty string for a chat that the template refuses.
    pub fn probe(
        source: &str,
        is_tool_use: bool,
        has_token: &dyn Fn(&str) -> bool,
        render: impl Fn(&Self, &Chat) -> String,
    ) -> Self {
        let syntax = CallSyntax::detect(source, has_token);
        let mut capabilities = Self {
            syntax: syntax.unwrap_or(CallSyntax::HERMES),
            needs_call_example: false,
            thinking_tags: ThinkingTags::detect(source, has_token),
            knows_developer_role: source.contains("'developer'")
                || source.contains("\"developer\""),
            rules: TurnRules::LENIENT,
            takes_parts: false,
            needs_parts: false,
            takes_reasoning_as_part: false,
            writes_tools: true,
            schemas: Schemas::AsGiven,
            writes_results: true,
            past_calls: PastCalls::WithObjects,
        };
        let shows = |capabilities: Self, chat: Chat| render(&capabilities, &chat).contains(SOUGHT);
        let words = || Chat::from(vec![Message::new(Role::User, SOUGHT)]);
        let in_parts = render(&Self { needs_parts: true, ..capabilities }, &words());
        capabilities.takes_parts = in_parts.contains(SOUGHT) && !prints_key(&in_parts, "type");
        capabilities.needs_parts = capabilities.takes_parts && !shows(capabilities, words());
        let system = vec![Message::new(Role::System, SOUGHT), question()];
        if !shows(capabilities, system.into()) {
            capabilities.rules.folding = Folding::All;
        }
        capabilities.writes_tools = shows(capabilities, offering(SOUGHT, vec![question()]));
        if !capabilities.writes_tools && !capabilities.syntax.needs_no_template() {
            capabilities.syntax = CallSyntax::HERMES;
        }
        capabilities.needs_call_example =
            capabilities.writes_tools && syntax.is_none() && !is_tool_use;
        capabilities.past_calls = [PastCalls::WithObjects, PastCalls::WithStrings]
            .into_iter()
            .find(|&past_calls| shows(Self { past_calls, ..capabilities }, exchange(SOUGHT, "")))
            // The model would copy the syntax of its past calls.
            .filter(|_| !capabilities.needs_call_example)
            .unwrap_or(PastCalls::AsText);
        // Many templates print any role, though their model has never seen a tool's turn.
        let knows_tools = capabilities.writes_tools || capabilities.past_calls != PastCalls::AsText;
        capabilities.writes_results = knows_tools && shows(capabilities, exchange("", SOUGHT));
        let mut reasoned = exchange("", "b");
        reasoned.messages[1].reasoning = Some(SOUGHT.into());
        let as_part = render(&Self { takes_reasoning_as_part: true, ..capabilities }, &reasoned);
        capabilities.takes_reasoning_as_part = as_part.contains(SOUGHT)
            && !prints_key(&as_part, "thinking")
            && !shows(capabilities, reasoned);
        capabilities
    }
}

/// A template that knows only strings prints a list of parts as it is, with its keys.
fn prints_key(prompt: &str, key: &str) -> bool {
    ['\'', '"'].iter().any(|quote| prompt.contains(&format!("{quote}{key}{quote}")))
}

fn question() -> Message {
    Message::new(Role::User, "a")
}

pub fn offering(name: &str, messages: Vec<Message>) -> Chat {
    let tool = Tool { name: name.into(), ..Tool::default() };
    Chat { messages, tools: vec![tool], ..Chat::default() }
}

/// A chat that has a tool call with this argument, and its result.
fn exchange(argument: &str, content: &str) -> Chat {
    let call = calling(&[format!(r#"{{"x": "{argument}"}}"#)]);
    offering("f", vec![question(), call, result(0, content)])
}
