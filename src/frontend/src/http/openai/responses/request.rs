//! The fields of a request for a response.

use schemars::JsonSchema;
use serde::Deserialize;

use super::input::{InputItem, conversation, take_additional_tools};
use super::tools::{Callees, ResponseTool, ToolList, ToolName};
use crate::http::body::JsonBody;
use crate::http::fields::unsupported::{self, Unsupported, refuse};
use crate::http::fields::{ResponseFormat, TemplateFields, TextOrList, required};
use crate::http::job::Job;
use crate::http::openai::tools::WireToolChoice;
use crate::request::{Chat, Failure};

const UNSUPPORTED: Unsupported = &[
    (&["conversation", "prompt"], &[]),
    (&["background"], &["false"]),
    (&["truncation"], &[r#""disabled""#]),
    (&["context_management"], &["[]"]),
    (&["top_logprobs"], &["0"]),
];

const LOGPROBS: &str = "message.output_text.logprobs";

#[derive(Deserialize, JsonSchema)]
pub struct ResponseFields {
    #[schemars(required)]
    input: Option<TextOrList<Vec<InputItem>>>,
    /// A system message to put first
    instructions: Option<String>,
    tools: Option<Vec<ResponseTool>>,
    tool_choice: Option<WireToolChoice>,
    text: Option<TextOptions>,
    include: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
struct TextOptions {
    format: Option<ResponseFormat>,
    /// A variable for the chat template
    verbosity: Option<String>,
}

pub fn read_job(body: &JsonBody) -> Result<(Job, Callees), Failure> {
    refuse(body, UNSUPPORTED)?;
    refuse(body, unsupported::IN_CHATS)?;
    refuse(body, unsupported::SYSTEM)?;
    let ResponseFields { input, instructions, tools, tool_choice, text, include } = body.parse()?;
    if include.iter().flatten().any(|extra| extra == LOGPROBS) {
        return Err(Failure::invalid("include", format!("{LOGPROBS} is not supported")));
    }
    let (mut input, mut list) = (required("input", input)?, ToolList::default());
    list.add(tools.unwrap_or_default())?;
    take_additional_tools(&mut input, &mut list)?;
    let ignored = std::mem::take(&mut list.ignored);
    let (tools, callees) = list.offer();
    let offered = |namespace, name| callees.offered_name(ToolName { namespace, name });
    let mut chat = Chat {
        tools,
        tool_choice: tool_choice.map(|it| it.convert(offered)).transpose()?.unwrap_or_default(),
        ..TemplateFields::chat(body, conversation(instructions, input, &callees)?)?
    };
    if let Some(verbosity) = text.as_ref().and_then(|text| text.verbosity.as_deref()) {
        chat.template_variables.entry("verbosity").or_insert(verbosity.into());
    }

    let mut job = Job::of_chat(body, chat, ignored)?;
    job.names.rename("messages", "input");
    job.options.without_logprobs = true;
    job.require_format_in("text.format", text.and_then(|text| text.format))?;
    Ok((job, callees))
}
