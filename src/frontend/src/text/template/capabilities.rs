//! What a chat template supports, detected at load by rendering small test chats.

use crate::request::{Chat, Failure, Message, Role, Tool, ToolCall};
use crate::text::reply::{CallSyntax, ThinkingTags};

/// No template has this word of its own.
pub const SOUGHT: &str = "zqsought";

#[derive(Clone, Copy, Debug)]
pub struct TemplateCapabilities {
    pub syntax: CallSyntax,
    /// Set if the model is known to reason.
    pub thinking_tags: Option<ThinkingTags>,
    pub knows_developer_role: bool,
    /// The probes need a guess. Each chat then finds its own.
    pub folding: Folding,
    /// Otherwise neighbouring system and developer turns are joined.
    pub writes_two_instructions: bool,
    /// It takes several calls in a turn, but writes only the first.
    pub drops_further_calls: bool,
    /// The template reads content that is a list of typed parts, as the templates of vision models
    /// do.
    pub takes_parts: bool,
    /// The template skips content that is a string.
    pub needs_parts: bool,
    pub writes_tools: bool,
    pub writes_results: bool,
    pub past_calls: PastCalls,
}

/// Which system and developer turns are written into the user's, for want of a place of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Folding {
    None,
    /// Those after the start of the chat.
    Late,
    All,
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
        has_token: &dyn Fn(&str) -> bool,
        render: impl Fn(&Self, &Chat) -> String,
    ) -> Self {
        let is_known =
            |tags: &ThinkingTags| source.contains(tags.open) || source.contains(tags.close);
        let all_tags = [ThinkingTags::USUAL, ThinkingTags::MISTRAL];
        let in_tokenizer = || all_tags.into_iter().find(|tags| has_token(tags.open));
        let mut capabilities = Self {
            syntax: CallSyntax::detect(source, has_token),
            thinking_tags: all_tags.into_iter().find(is_known).or_else(in_tokenizer),
            knows_developer_role: source.contains("'developer'")
                || source.contains("\"developer\""),
            folding: Folding::None,
            writes_two_instructions: true,
            drops_further_calls: false,
            takes_parts: false,
            needs_parts: false,
            writes_tools: true,
            writes_results: true,
            past_calls: PastCalls::WithObjects,
        };
        let shows = |capabilities: Self, chat: Chat| render(&capabilities, &chat).contains(SOUGHT);
        let words = || Chat::from(vec![Message::new(Role::User, SOUGHT)]);
        let in_parts = render(&Self { needs_parts: true, ..capabilities }, &words());
        // A template that knows only strings prints the list as it is, with its keys.
        capabilities.takes_parts = in_parts.contains(SOUGHT)
            && !["'type'", "\"type\""].iter().any(|key| in_parts.contains(key));
        capabilities.needs_parts = capabilities.takes_parts && !shows(capabilities, words());
        let system = vec![Message::new(Role::System, SOUGHT), question()];
        if !shows(capabilities, system.into()) {
            capabilities.folding = Folding::All;
        }
        let two = vec![
            Message::new(Role::System, "a"),
            Message::new(Role::Developer, SOUGHT),
            question(),
        ];
        capabilities.writes_two_instructions = shows(capabilities, two.into());
        capabilities.writes_tools = shows(capabilities, offering(SOUGHT, vec![question()]));
        if !capabilities.writes_tools && capabilities.syntax != CallSyntax::Harmony {
            capabilities.syntax = CallSyntax::Hermes;
        }
        capabilities.past_calls = [PastCalls::WithObjects, PastCalls::WithStrings]
            .into_iter()
            .find(|&past_calls| shows(Self { past_calls, ..capabilities }, exchange(SOUGHT, "")))
            .unwrap_or(PastCalls::AsText);
        // Many templates print any role, though their model has never seen a tool's turn.
        let knows_tools = capabilities.writes_tools || capabilities.past_calls != PastCalls::AsText;
        capabilities.writes_results = knows_tools && shows(capabilities, exchange("", SOUGHT));

        let drops = |capabilities: Self, chat: Chat| {
            let text = render(&capabilities, &chat);
            !text.is_empty() && !text.contains(SOUGHT)
        };
        let mut two_calls = exchange(SOUGHT, "");
        two_calls.messages[1]
            .tool_calls
            .splice(..0, exchange("", "").messages.remove(1).tool_calls);
        capabilities.drops_further_calls =
            capabilities.past_calls != PastCalls::AsText && drops(capabilities, two_calls);
        capabilities
    }

    /// Refuses a chat of which the template would leave a call out without a word.
    pub fn check(&self, messages: &[Message]) -> Result<(), Failure> {
        match messages.iter().position(|message| message.tool_calls.len() > 1) {
            Some(index) if self.drops_further_calls => {
                let problem = "the chat template has no place for a second call in a turn";
                Err(Failure::invalid(format!("messages[{index}]"), problem))
            }
            _ => Ok(()),
        }
    }
}

fn question() -> Message {
    Message::new(Role::User, "a")
}

fn offering(name: &str, messages: Vec<Message>) -> Chat {
    let tool = Tool { name: name.into(), description: None, parameters: None, strict: false };
    Chat { messages, tools: vec![tool], ..Chat::default() }
}

/// A chat that has a tool call with this argument, and its result.
fn exchange(argument: &str, result: &str) -> Chat {
    let (id, arguments) = ("a1b2c3d4e".to_owned(), format!(r#"{{"x": "{argument}"}}"#));
    let tool_calls = vec![ToolCall { id: id.clone(), name: "f".into(), arguments }];
    let call = Message { tool_calls, ..Message::new(Role::Assistant, "") };
    let result = Message { tool_call_id: Some(id), ..Message::new(Role::Tool, result) };
    offering("f", vec![question(), call, result])
}
