//! The fields of a request for a message.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::conversation::{InputMessage, conversation};
use crate::http::body::JsonBody;
use crate::http::fields::unsupported::{self, Unsupported, refuse};
use crate::http::fields::{
    ANTHROPIC_TOOLS, IgnoredTools, ResponseFormat, TemplateFields, Text, ThinkingFields, each,
    not_one_of, required, set_reasoning_effort,
};
use crate::http::job::Job;
use crate::http::openapi::{Describe, describe};
use crate::request::{Chat, ChatEnding, Failure, Message, Role, Tool, ToolChoice};

pub const CHAT_FIELDS: &[Describe] =
    &[describe::<MessagesFields>, describe::<TemplateFields>, describe::<ThinkingFields>];
pub const JOB_FIELDS: &[Describe] = &[
    describe::<MessagesFields>,
    describe::<TemplateFields>,
    describe::<ThinkingFields>,
    describe::<OutputFields>,
];

const KEEP_ALL_THINKING: &str = r#"[{"type":"clear_thinking_20251015","keep":"all"}]"#;
const UNSUPPORTED: Unsupported = &[
    (&["container"], &[]),
    (&["mcp_servers"], &["[]"]),
    (&["context_management.edits"], &["[]", KEEP_ALL_THINKING]),
];

#[derive(Deserialize, JsonSchema)]
struct MessagesFields {
    system: Option<Text>,
    /// If the last message is the assistant's, the reply continues it
    #[schemars(required)]
    messages: Option<Vec<InputMessage>>,
    tools: Option<Vec<CustomTool>>,
    tool_choice: Option<MessagesToolChoice>,
    output_config: Option<Effort>,
}

#[derive(Deserialize, JsonSchema)]
struct CustomTool {
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Value>,
    strict: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct MessagesToolChoice {
    /// auto, any, tool or none
    r#type: String,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct Effort {
    effort: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct OutputFields {
    output_config: Option<OutputConfig>,
    /// The older name of `output_config.format`
    output_format: Option<ResponseFormat>,
}

#[derive(Deserialize, JsonSchema)]
struct OutputConfig {
    format: Option<ResponseFormat>,
}

pub fn read_job(body: &JsonBody) -> Result<Job, Failure> {
    let (chat, ignored) = read_chat(body)?;
    let mut job = Job::of_chat(body, chat, ignored)?;
    let OutputFields { output_config, output_format } = body.parse()?;
    job.options.without_logprobs = true;
    job.require_format_in("output_config.format", output_config.and_then(|it| it.format))?;
    job.require_format_in("output_format", output_format)?;
    Ok(job)
}

pub fn read_chat(body: &JsonBody) -> Result<(Chat, IgnoredTools), Failure> {
    refuse(body, UNSUPPORTED)?;
    refuse(body, unsupported::IN_CHATS)?;
    let MessagesFields { system, messages, tools, tool_choice, output_config } = body.parse()?;
    let system = system.map(|text| text.join("system")).transpose()?.filter(|it| !it.is_empty());
    let mut turns = Vec::from_iter(system.map(|text| Message::new(Role::System, text)));
    turns.extend(conversation(required("messages", messages)?)?);

    let mut chat = TemplateFields::chat(body, turns)?;
    let last = chat.messages.last();
    if last.is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty()) {
        chat.ending = ChatEnding::LastWords;
    }
    let mut ignored = IgnoredTools::default();
    let tools = each("tools", tools.unwrap_or_default(), |tool| {
        let is_hosted = ignored.note(tool.r#type.as_deref(), ANTHROPIC_TOOLS);
        (!is_hosted).then(|| tool.convert()).transpose()
    })?;
    chat.tools = tools.into_iter().flatten().collect();
    tool_choice.map_or(Ok(()), |choice| choice.apply(&mut chat))?;
    set_reasoning_effort(
        &mut chat.template_variables,
        output_config.and_then(|config| config.effort),
    );
    Ok((chat, ignored))
}

impl CustomTool {
    /// Any other type is a tool whose schema only Anthropic's models know.
    fn convert(self) -> Result<Tool, Failure> {
        let Self { r#type, name, description, input_schema, strict } = self;
        if let Some(other) = r#type.filter(|it| it != "custom") {
            return Err(not_one_of("type", "custom", &other));
        }
        let name = required("name", name)?;
        Ok(Tool {
            name,
            description,
            parameters: input_schema,
            strict: strict == Some(true),
            grammar: None,
        })
    }
}

impl MessagesToolChoice {
    fn apply(self, chat: &mut Chat) -> Result<(), Failure> {
        chat.single_call |= self.disable_parallel_tool_use == Some(true);
        chat.tool_choice = match self.r#type.as_str() {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            "any" => ToolChoice::Required,
            "tool" => ToolChoice::Named(required("tool_choice.name", self.name)?),
            other => return Err(not_one_of("tool_choice.type", "auto, any, tool or none", other)),
        };
        Ok(())
    }
}
