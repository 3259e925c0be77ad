//! Converts a `GenerateRequest` to the service's types.

use serde::de::DeserializeOwned;

use super::proto::generate_request::Format as WireFormat;
use super::proto::media::Source;
use super::proto::{self, GenerateRequest};
use crate::request::{
    Attachment, Chat, ChatEnding, Failure, Format, MediaKind, MediaSource, Message, Prompt,
    ReplyOptions, Role, Tool, ToolCall, ToolChoice, in_plain_words, service_class,
};

/// The limit on all JSON fields together. Parsed JSON takes up to forty times as much.
const MAX_JSON_BYTES: usize = 2 << 20;

pub fn prompt_and_options(mut request: GenerateRequest) -> Result<(Prompt, ReplyOptions), Failure> {
    let mut json = JsonReader { bytes_left: MAX_JSON_BYTES };
    let chat = take_chat(&mut request, &mut json)?;
    let prompt = match (request.prompt, request.prompt_ids.is_empty(), chat) {
        (Some(text), true, None) => Prompt::Text(text),
        (None, false, None) => Prompt::Tokens(request.prompt_ids),
        (None, true, Some(chat)) => Prompt::Chat(chat),
        _ => {
            let problem = "set exactly one of prompt, prompt_ids and messages";
            return Err(Failure::invalid("prompt", problem));
        }
    };
    let format = match request.format {
        None => None,
        Some(WireFormat::JsonObject(wanted)) => wanted.then_some(Format::JsonObject),
        Some(WireFormat::JsonSchema(text)) => {
            Some(Format::JsonSchema(json.read("json_schema", &text)?))
        }
        Some(WireFormat::Regex(regex)) => Some(Format::Regex(regex)),
        Some(WireFormat::Choice(strings)) => Some(Format::Choice(strings.values)),
        Some(WireFormat::Grammar(grammar)) => Some(Format::Grammar(grammar)),
    };
    let options = ReplyOptions {
        model: request.model,
        sampling: request.sampling.unwrap_or_default().try_into()?,
        without_logprobs: request.without_logprobs,
        echo: request.echo,
        max_tokens: request.max_tokens.map(|limit| limit as usize),
        stop: request.stop,
        stop_token_ids: request.stop_token_ids,
        ignore_eos: request.ignore_eos,
        reasoning_budget: None,
        format,
        priority: request.priority,
        class: service_class(request.service_tier.as_deref()),
        cache_salt: request.cache_salt,
    };
    Ok((prompt, options))
}

/// Pairs the service's field names with this request's names for them.
pub fn field_names(request: &GenerateRequest) -> [(&'static str, &'static str); 3] {
    let format = match request.format {
        None => Format::FIELD,
        Some(WireFormat::JsonObject(_)) => "json_object",
        Some(WireFormat::JsonSchema(_)) => "json_schema",
        Some(WireFormat::Regex(_)) => "regex",
        Some(WireFormat::Choice(_)) => "choice",
        Some(WireFormat::Grammar(_)) => "grammar",
    };
    [
        (Format::FIELD, format),
        ("prompt", if request.prompt_ids.is_empty() { "prompt" } else { "prompt_ids" }),
        ("tool_choice", if request.tool_name.is_some() { "tool_name" } else { "tool_choice" }),
    ]
}

fn take_chat(
    request: &mut GenerateRequest,
    json: &mut JsonReader,
) -> Result<Option<Chat>, Failure> {
    if request.messages.is_empty() {
        let mut chat_fields = [
            ("tools", !request.tools.is_empty()),
            ("tool_choice", request.tool_choice() == proto::ToolChoice::Required),
            ("tool_name", request.tool_name.is_some()),
            ("chat_template_kwargs", request.chat_template_kwargs.is_some()),
            ("chat_ending", request.chat_ending != 0),
        ]
        .into_iter();
        let stray = chat_fields.find(|&(_, is_set)| is_set);
        return stray.map_or(Ok(None), |(field, _)| Err(Failure::invalid(field, "needs messages")));
    }
    let tools = request.tools.drain(..).enumerate().map(|(index, it)| tool(index, it, json));
    let tools = tools.collect::<Result<_, _>>()?;
    let variables = request.chat_template_kwargs.as_deref().unwrap_or("{}");
    Ok(Some(Chat {
        template_variables: json.read("chat_template_kwargs", variables)?,
        messages: request.messages.drain(..).enumerate().map(message).collect::<Result<_, _>>()?,
        tools,
        tool_choice: match (known("tool_choice", request.tool_choice)?, request.tool_name.take()) {
            (proto::ToolChoice::Auto, None) => ToolChoice::Auto,
            (proto::ToolChoice::None, None) => ToolChoice::None,
            (proto::ToolChoice::Required, None) => ToolChoice::Required,
            (proto::ToolChoice::None, Some(_)) => {
                return Err(Failure::invalid("tool_name", "contradicts TOOL_CHOICE_NONE"));
            }
            (_, Some(name)) => ToolChoice::Named(name),
        },
        single_call: request.parallel_tool_calls == Some(false),
        ending: match known("chat_ending", request.chat_ending)? {
            proto::ChatEnding::ReplyHeader => ChatEnding::ReplyHeader,
            proto::ChatEnding::LastTurn => ChatEnding::LastTurn,
            proto::ChatEnding::LastWords => ChatEnding::LastWords,
        },
    }))
}

fn message((index, message): (usize, proto::Message)) -> Result<Message, Failure> {
    let proto::Message { role, content, name, reasoning, tool_calls, tool_call_id, media } =
        message;
    let (mut message, mut written) = (Message::new(Role::of_message(index, &role)?, ""), 0);
    for (number, proto::Media { source, offset, low_detail }) in media.into_iter().enumerate() {
        let invalid =
            |problem| Failure::invalid(format!("messages[{index}].media[{number}]"), problem);
        let (kind, source) = match source.ok_or_else(|| invalid("has no source"))? {
            Source::Image(bytes) => (MediaKind::Image, MediaSource::Bytes(bytes.into())),
            Source::Video(bytes) => (MediaKind::Video, MediaSource::Bytes(bytes.into())),
            Source::ImageUrl(url) => (MediaKind::Image, MediaSource::Url(url.into())),
            Source::VideoUrl(url) => (MediaKind::Video, MediaSource::Url(url.into())),
        };
        let before = content.get(std::mem::replace(&mut written, offset as usize)..offset as usize);
        message.content += before.ok_or_else(|| {
            invalid("offsets must not fall, and must lie between characters of the content")
        })?;
        message.attach(Attachment { low_detail, ..Attachment::new(kind, source) });
    }
    message.content += &content[written..];
    let call = |proto::ToolCall { id, name, arguments, index: _ }| ToolCall { id, name, arguments };
    let tool_calls = tool_calls.into_iter().map(call).collect();
    Ok(Message { name, reasoning, tool_calls, tool_call_id, ..message })
}

fn tool(index: usize, tool: proto::Tool, json: &mut JsonReader) -> Result<Tool, Failure> {
    let proto::Tool { name, description, parameters, strict } = tool;
    let parameters = parameters.map(|it| json.read(&format!("tools[{index}].parameters"), &it));
    Ok(Tool { name, description, parameters: parameters.transpose()?, strict, grammar: None })
}

/// prost's own accessors take an unknown value for the default.
fn known<Enum: TryFrom<i32>>(field: &str, value: i32) -> Result<Enum, Failure> {
    value.try_into().map_err(|_| Failure::invalid(field, format!("has no value {value}")))
}

struct JsonReader {
    bytes_left: usize,
}

impl JsonReader {
    fn read<T: DeserializeOwned>(&mut self, field: &str, text: &str) -> Result<T, Failure> {
        self.bytes_left = self.bytes_left.checked_sub(text.len()).ok_or_else(|| {
            Failure::invalid(field, format!("the limit is {MAX_JSON_BYTES} bytes of JSON in all"))
        })?;
        serde_json::from_str(text).map_err(|error| match error.is_data() {
            true => Failure::invalid(field, in_plain_words(&error)),
            false => Failure::invalid(field, format!("is not JSON: {error}")),
        })
    }
}
