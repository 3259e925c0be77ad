//! A running daemon, as `chat --url` talks to it.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, stream};
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde_json::{Map, Value, json};

use super::flags::{self, Flag};
use super::printer::shown;
use crate::bench::event_data;
use slabserve_frontend::request::{
    Attachment, Chat, Ending, Event, Failure, FinishReason, MediaSource, Message, Output,
    SamplingOptions,
};
use slabserve_frontend::service::Reply;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The flags that `chat` applies by itself.
const OWN_FLAGS: [&str; 5] = ["url", "api-key", "system", "image", "video"];

pub struct Remote {
    http: reqwest::Client,
    /// The URL without its `/v1`.
    root: String,
    api_key: Option<String>,
    /// What every request has beside its messages.
    fields: Map<String, Value>,
    /// The most tokens in a prompt and its reply together.
    pub context: usize,
}

impl Remote {
    /// Fails at once for a wrong address, key or model.
    pub async fn connect(url: &str, api_key: Option<String>, flags: &[Flag]) -> Result<Self> {
        let http = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).build()?;
        let (root, fields) = (url.strip_suffix("/v1").unwrap_or(url).into(), fields(flags)?);
        let mut remote = Self { http, root, api_key, fields, context: 0 };
        let query = remote.fields.get("model").and_then(Value::as_str).map(|it| ("model", it));
        let url = Url::parse_with_params(&format!("{}/props", remote.root), query)?;
        let props: Value = remote.send(remote.http.get(url)).await?.json().await?;
        let context = props["default_generation_settings"]["n_ctx"].as_u64();
        remote.context = context.context("the server does not give its context")?.try_into()?;
        Ok(remote)
    }

    /// Whether the chat's prompt has at most `limit` tokens, beside those of its images.
    pub async fn fits(&self, chat: &Chat, limit: usize) -> Result<bool> {
        // Each call counts against the tenant's rate, so a chat that is plainly short is not counted.
        let bytes = chat
            .messages
            .iter()
            .map(|it| it.content.len() + it.reasoning.as_ref().map_or(0, String::len));
        if 2 * bytes.sum::<usize>() + 64 * chat.messages.len() < limit {
            return Ok(true);
        }
        let mut rendered: Value =
            self.post("/apply-template", self.body(chat)).await?.json().await?;
        let body = json!({"model": self.fields.get("model"), "content": rendered["prompt"].take()});
        let tokenized: Value = self.post("/tokenize", body).await?.json().await?;
        Ok(tokenized["tokens"].as_array().is_some_and(|tokens| tokens.len() <= limit))
    }

    pub async fn generate(&self, chat: &Chat) -> Result<Reply> {
        let mut body = self.body(chat);
        body["stream"] = true.into();
        let chunks =
            event_data(self.post("/v1/chat/completions", body).await?.bytes_stream()).boxed();
        let batches = stream::unfold(Some(chunks), |chunks| async {
            let mut chunks = chunks?;
            let chunk = chunks.next().await.context("the stream was cut").flatten();
            let events = chunk.and_then(|data| events(&serde_json::from_str(&data)?));
            let failed = |error| vec![Event::Failed(Failure::Unavailable(format!("{error:#}")))];
            let events = events.unwrap_or_else(failed);
            let goes_on = events.iter().all(|event| matches!(event, Event::Output(..)));
            Some((events, goes_on.then_some(chunks)))
        });
        Ok(Reply::from_events(batches.flat_map(stream::iter).boxed()))
    }

    fn body(&self, chat: &Chat) -> Value {
        let mut body = Value::from(self.fields.clone());
        body["messages"] = chat.messages.iter().map(message).collect();
        body
    }

    async fn post(&self, path: &str, body: Value) -> Result<Response> {
        self.send(self.http.post(format!("{}{path}", self.root)).json(&body)).await
    }

    /// A refusal that the next question may escape is a [`Failure::Invalid`].
    async fn send(&self, mut request: RequestBuilder) -> Result<Response> {
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key);
        }
        let response = request.send().await.context("cannot reach the daemon (--url)")?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let problem = complaint(&response.json().await.unwrap_or_default());
        match status {
            StatusCode::BAD_REQUEST
            | StatusCode::PAYLOAD_TOO_LARGE
            | StatusCode::TOO_MANY_REQUESTS => {
                Err(Failure::invalid(status.to_string(), problem).into())
            }
            StatusCode::UNAUTHORIZED => bail!("the daemon needs a valid key: pass --api-key"),
            _ => bail!("{status}: {problem}"),
        }
    }
}

/// Turns flags into the request's fields, and refuses those that a request has no field for.
fn fields(given: &[Flag]) -> Result<Map<String, Value>> {
    let (sampling, mut fields) = (flags::command::<SamplingOptions>(), Map::new());
    for flag in given.iter().filter(|flag| !OWN_FLAGS.contains(&&*flag.name)) {
        let texts = Vec::from_iter(
            flag.values.iter().flatten().map(|it| it.to_string_lossy().into_owned()),
        );
        let (key, value) = match (&*flag.name, &texts[..]) {
            ("model" | "regex", [text]) => (flag.key(), text.as_str().into()),
            ("stop", _) => (flag.key(), texts.into()),
            ("ignore-eos", _) => (flag.key(), true.into()),
            ("n-predict", [text]) => ("max_tokens".into(), text.parse::<u64>().ok().into()),
            ("chat-template-kwargs", _) => {
                let objects =
                    texts.iter().filter_map(|it| serde_json::from_str::<Map<_, _>>(it).ok());
                (flag.key(), Value::Object(objects.flatten().collect()))
            }
            (name, [text])
                if name != "n-cmpl"
                    && flags::find(&sampling, name).is_some()
                    && let Some(value) = number_or_json(text) =>
            {
                (flag.key(), value)
            }
            (name, _) => bail!(
                "--{name} cannot be sent to a daemon in this form, so it does not go with --url"
            ),
        };
        fields.insert(key, value);
    }
    Ok(fields)
}

/// A flag's number may be written as `.5`, which is not JSON.
fn number_or_json(text: &str) -> Option<Value> {
    serde_json::from_str(text).ok().or_else(|| Some(text.parse::<f64>().ok()?.into()))
}

fn message(Message { role, content, media, reasoning, .. }: &Message) -> Value {
    let (mut parts, mut written) = (Vec::new(), 0);
    let text = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
    for Attachment { kind, source, offset, .. } in media {
        let url = match source {
            MediaSource::Url(url) => url.to_string(),
            MediaSource::Bytes(bytes) => format!("data:;base64,{}", BASE64_STANDARD.encode(bytes)),
        };
        parts.extend(text(&content[written..*offset]));
        parts.push(json!({"type": format!("{kind}_url"), format!("{kind}_url"): {"url": url}}));
        written = offset + kind.mark().len_utf8();
    }
    parts.extend(text(&content[written..]));
    let content = if media.is_empty() { json!(content) } else { json!(parts) };
    json!({"role": role, "content": content, "reasoning_content": reasoning})
}

fn events(chunk: &Value) -> Result<Vec<Event>> {
    if chunk.get("error").is_some() {
        bail!(complaint(chunk));
    }
    let choice = &chunk["choices"][0];
    // A daemon may have been told to make several choices.
    if choice["index"] != 0 {
        return Ok(Vec::new());
    }
    let text = |field: &str| choice["delta"][field].as_str().unwrap_or_default().to_owned();
    let output =
        Output { text: text("content"), reasoning: text("reasoning_content"), ..Output::default() };
    let ending = choice["finish_reason"].as_str().map(|reason| Ending {
        reason: if reason == "length" { FinishReason::Length } else { FinishReason::Stop },
        stop_string: None,
        usage: Default::default(),
        timings: Default::default(),
    });
    Ok([Event::Output(output, Default::default())]
        .into_iter()
        .chain(ending.map(Event::Finished))
        .collect())
}

fn complaint(body: &Value) -> String {
    shown(body["error"]["message"].as_str().unwrap_or("no reason was given"), true).into()
}
