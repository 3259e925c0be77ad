//! A conversation, whichever API it came in.

use serde::Serialize;
use serde_json::{Map, Value};

use super::{Attachment, Failure};

/// The names that templates have for the variable that turns thinking on or off.
pub const THINKING_SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

#[derive(Clone, Debug, Default)]
pub struct Chat {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// The reply may make only one call.
    pub single_call: bool,
    /// More variables for the template, such as `enable_thinking`.
    pub template_variables: Map<String, Value>,
    pub ending: ChatEnding,
}

/// Where the rendered prompt ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChatEnding {
    /// After the generation prompt, which opens a new reply.
    #[default]
    ReplyHeader,
    /// After the last message and its closing marker.
    LastTurn,
    /// Inside the last message, so that the reply continues it.
    LastWords,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub role: Role,
    /// The text, with the [mark](super::MediaKind::mark) of each of `media`.
    pub content: String,
    pub media: Vec<Attachment>,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    /// The tool calls in an assistant message.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool's turn answers.
    pub tool_call_id: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    /// A JSON schema. Unset, the tool takes no arguments.
    pub parameters: Option<Value>,
    /// A call that the model chooses to make must match `parameters` too.
    pub strict: bool,
    /// For a strict custom tool, the Lark grammar of its one parameter, [`Self::INPUT`].
    pub grammar: Option<String>,
}

impl Tool {
    pub const INPUT: &str = "input";
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text.
    pub arguments: String,
}

impl ToolCall {
    /// `None` if they were cut short, or are not a JSON object.
    pub fn parse_arguments(json: &str) -> Option<Map<String, Value>> {
        serde_json::from_str(json).ok()
    }
}

impl From<Vec<Message>> for Chat {
    fn from(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }
}

impl Chat {
    pub fn offers_tools(&self) -> bool {
        !self.tools.is_empty() && self.tool_choice != ToolChoice::None
    }

    /// Whether a grammar has to check the reply's calls.
    pub fn constrains_calls(&self) -> bool {
        match self.tool_choice {
            ToolChoice::None => false,
            ToolChoice::Auto => self.tools.iter().any(|tool| tool.strict),
            ToolChoice::Required | ToolChoice::Named(_) => true,
        }
    }

    pub fn attachments(&self) -> impl Iterator<Item = &Attachment> {
        self.messages.iter().flat_map(|message| &message.media)
    }

    pub fn has_media(&self) -> bool {
        self.attachments().next().is_some()
    }

    /// The approximate size of all the text that a template is given.
    pub fn bytes(&self) -> usize {
        let optional = |text: &Option<String>| text.as_ref().map_or(0, String::len);
        let of_call = |it: &ToolCall| it.id.len() + it.name.len() + it.arguments.len();
        let of_message = |it: &Message| {
            let others = [&it.name, &it.reasoning, &it.tool_call_id].map(optional);
            it.tool_calls.iter().map(of_call).chain(others).sum::<usize>() + it.content.len()
        };
        let of_tool = |it: &Tool| {
            it.name.len() + optional(&it.description) + it.parameters.as_ref().map_or(0, json_bytes)
        };
        let variables =
            self.template_variables.iter().map(|(name, it)| name.len() + json_bytes(it));
        let choice = if let ToolChoice::Named(name) = &self.tool_choice { name.len() } else { 0 };
        let (messages, tools) =
            (self.messages.iter().map(of_message), self.tools.iter().map(of_tool));
        messages.chain(tools).chain(variables).sum::<usize>() + choice
    }
}

/// About the length of `value` as JSON. It is not written out, because it may be huge.
fn json_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len() + 2,
        Value::Array(items) => items.iter().map(|it| json_bytes(it) + 1).sum(),
        Value::Object(fields) => {
            fields.iter().map(|(name, it)| name.len() + json_bytes(it) + 4).sum()
        }
        scalar => scalar.to_string().len(),
    }
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            media: Vec::new(),
            name: None,
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
    }

    pub fn has_words_beside_calls(&self) -> bool {
        !self.tool_calls.is_empty() && !self.content.trim().is_empty()
    }

    /// Appends an attachment after the text so far.
    pub fn attach(&mut self, attachment: Attachment) {
        let (mark, offset) = (attachment.kind.mark(), self.content.len());
        self.media.push(Attachment { offset, ..attachment });
        self.content.push(mark);
    }

    /// Puts `text` before the content.
    pub fn prepend(&mut self, text: &str) {
        self.content.insert_str(0, text);
        self.media.iter_mut().for_each(|attachment| attachment.offset += text.len());
    }
}

impl Role {
    pub fn instructs(self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }

    /// Reads the role of the message at `index`.
    pub fn of_message(index: usize, name: &str) -> Result<Self, Failure> {
        match name {
            "system" => Ok(Self::System),
            "developer" => Ok(Self::Developer),
            "user" => Ok(Self::User),
            "assistant" => Ok(Self::Assistant),
            "tool" => Ok(Self::Tool),
            _ => Err(Failure::invalid(
                format!("messages[{index}].role"),
                format!("must be system, developer, user, assistant or tool, not {name:?}"),
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_string_counts_towards_a_chats_size() {
        let places: [fn(&mut Chat, String); 14] = [
            |chat, text| chat.messages[0].content = text,
            |chat, text| chat.messages[0].name = Some(text),
            |chat, text| chat.messages[0].reasoning = Some(text),
            |chat, text| chat.messages[0].tool_call_id = Some(text),
            |chat, text| chat.messages[0].tool_calls[0].id = text,
            |chat, text| chat.messages[0].tool_calls[0].name = text,
            |chat, text| chat.messages[0].tool_calls[0].arguments = text,
            |chat, text| chat.tools[0].name = text,
            |chat, text| chat.tools[0].description = Some(text),
            |chat, text| chat.tools[0].parameters = Some(json!({"title": text})),
            |chat, text| chat.tool_choice = ToolChoice::Named(text),
            |chat, text| _ = chat.template_variables.insert(text, Value::Null),
            |chat, text| _ = chat.template_variables.insert("a".into(), json!([{"b": text}])),
            |chat, text| _ = chat.template_variables.insert("a".into(), json!({text: 1})),
        ];
        for (index, put) in places.into_iter().enumerate() {
            let tool_calls = vec![ToolCall::default()];
            let mut chat = Chat::from(vec![Message { tool_calls, ..Message::new(Role::User, "") }]);
            chat.tools.push(Tool::default());
            put(&mut chat, "x".repeat(1000));
            assert!((1000..1020).contains(&chat.bytes()), "{index}: {}", chat.bytes());
        }
    }
}
