//! The fields of a request for a response.

use schemars::JsonSchema;
use serde::Deserialize;

use super::input::{InputItem, conversation};
use crate::http::body::JsonBody;
use crate::http::fields::unsupported::{self, Unsupported, refuse};
use crate::http::fields::{
    ResponseFormat, TemplateFields, TextOrList, each, required, set_reasoning_effort,
};
use crate::http::job::Job;
use crate::http::openai::tools::{FunctionTool, WireToolChoice};
use crate::request::{Chat, Failure, Prompt};

const UNSUPPORTED: Unsupported = &[
    (&["previous_response_id", "conversation", "prompt"], &[]),
    (&["background"], &["false"]),
    (&["truncation"], &[r#""disabled""#]),
    (&["context_management"], &["[]"]),
    (&["text.verbosity"], &[r#""medium""#]),
    (&["top_logprobs"], &["0"]),
];

const LOGPROBS: &str = "message.output_text.logprobs";

#[derive(Deserialize, JsonSchema)]
pub struct ResponseFields {
    #[schemars(required)]
    input: Option<TextOrList<Vec<InputItem>>>,
    /// A system message to put first
    instructions: Option<String>,
    tools: Option<Vec<FunctionTool>>,
    tool_choice: Option<WireToolChoice>,
    text: Option<TextOptions>,
    reasoning: Option<ReasoningOptions>,
    include: Option<Vec<String>>,
}

#[derive(Deserialize, JsonSchema)]
struct TextOptions {
    format: Option<ResponseFormat>,
}

#[derive(Deserialize, JsonSchema)]
struct ReasoningOptions {
    effort: Option<String>,
}

pub fn read_job(body: &JsonBody) -> Result<Job, Failure> {
    refuse(body, UNSUPPORTED)?;
    refuse(body, unsupported::IN_CHATS)?;
    refuse(body, unsupported::SYSTEM)?;
    let ResponseFields { input, instructions, tools, tool_choice, text, reasoning, include } =
        body.parse()?;
    if include.iter().flatten().any(|extra| extra == LOGPROBS) {
        return Err(Failure::invalid("include", format!("{LOGPROBS} is not supported")));
    }
    let messages = conversation(instructions, required("input", input)?)?;
    let mut chat = Chat {
        tools: each("tools", tools.unwrap_or_default(), FunctionTool::convert)?,
        tool_choice: tool_choice.map(WireToolChoice::convert).transpose()?.unwrap_or_default(),
        ..body.parse::<TemplateFields>()?.chat(messages)?
    };
    set_reasoning_effort(&mut chat, reasoning.and_then(|reasoning| reasoning.effort));

    let mut job = Job::read(body, vec![Prompt::Chat(chat)])?;
    job.names.rename("messages", "input");
    job.options.without_logprobs = true;
    job.require_format_in("text.format", text.and_then(|text| text.format))?;
    Ok(job)
}
