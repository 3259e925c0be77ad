//! Sends one streamed completion, times its chunks and checks that it is whole.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::TryStreamExt;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::BenchOptions;
use super::sse::event_data;

const MODELS_TIMEOUT: Duration = Duration::from_secs(5);
const EXCERPT_CHARS: usize = 300;

pub struct Client {
    http: reqwest::Client,
    url: String,
    timeout: Duration,
    /// The fields to set on each request: the model name, merged with each entry of `--extra`.
    overrides: Vec<Map<String, Value>>,
    sent: AtomicUsize,
}

pub struct Reply {
    pub prompt_tokens: u64,
    pub output_tokens: u64,
    pub first_token: Duration,
    /// Time between chunks that carry a token.
    pub gaps: Vec<Duration>,
    pub total: Duration,
}

impl Client {
    pub async fn connect(options: &BenchOptions) -> Result<Self> {
        let mut headers = HeaderMap::new();
        if let Some(key) = &options.api_key {
            let mut value = HeaderValue::try_from(format!("Bearer {key}"))
                .context("--api-key has characters that a header cannot hold")?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        // Use one connection per request: HTTP/2 would squeeze all clients through one, and some
        // servers close a kept one just as it is reused.
        let http = (reqwest::Client::builder().default_headers(headers))
            .http1_only()
            .pool_max_idle_per_host(0)
            .build()?;

        let model = match &options.model {
            Some(model) => Some(model.clone()),
            None => first_model(&http, &options.url).await?,
        };
        let model = model.map(|model| ("model".to_owned(), model.into()));
        let with_model =
            |extra: &Map<_, _>| model.clone().into_iter().chain(extra.clone()).collect();
        Ok(Self {
            http,
            url: format!("{}/completions", options.url),
            timeout: options.timeout,
            overrides: options.extra.iter().map(with_model).collect(),
            sent: 0.into(),
        })
    }

    /// Sends one request. Latencies are measured from `due`.
    pub async fn complete(&self, prompt: Vec<u32>, max_tokens: u32, due: Instant) -> Result<Reply> {
        let mut body = json!({
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": true,
            "stream": true,
            "stream_options": { "include_usage": true },
        });
        let turn = self.sent.fetch_add(1, Ordering::Relaxed) % self.overrides.len();
        for (field, value) in &self.overrides[turn] {
            body[field] = value.clone();
        }

        let stream = tokio::time::timeout(self.timeout, self.read_stream(&body))
            .await
            .map_err(|_| anyhow!("no end after {:?} (--timeout)", self.timeout))??;
        let total = due.elapsed();

        let usage = stream.usage.context("the stream gave no usage, so its length is unknown")?;
        let (asked, produced) = (&body["max_tokens"], usage.completion_tokens);
        ensure!(*asked == produced, "asked for {asked} tokens, but usage says {produced}");
        let first = stream.token_times.first().context("the stream had no tokens")?;
        Ok(Reply {
            prompt_tokens: usage.prompt_tokens.unwrap_or(prompt.len() as u64),
            output_tokens: produced,
            first_token: first.duration_since(due),
            gaps: stream.token_times.windows(2).map(|pair| pair[1] - pair[0]).collect(),
            total,
        })
    }

    async fn read_stream(&self, body: &Value) -> Result<Transcript> {
        let response = self.http.post(&self.url).json(body).send().await?;
        let status = response.status();
        if !status.is_success() {
            bail!("HTTP {status}: {}", excerpt(&response.bytes().await.unwrap_or_default()));
        }
        let mut events = pin!(event_data(response.bytes_stream()));
        let mut transcript = Transcript::default();
        while let Some(data) = events.try_next().await? {
            if data == "[DONE]" {
                return Ok(transcript);
            }
            transcript.record(data.as_bytes(), Instant::now())?;
        }
        // Not every server sends `[DONE]`.
        let is_whole = transcript.finished && transcript.usage.is_some();
        ensure!(is_whole, "the stream was cut: it ended before its last chunk");
        Ok(transcript)
    }
}

/// A server need not list its models, but it must be reachable.
async fn first_model(http: &reqwest::Client, url: &str) -> Result<Option<String>> {
    let response = match http.get(format!("{url}/models")).timeout(MODELS_TIMEOUT).send().await {
        Ok(response) => response,
        Err(error) if error.is_connect() => {
            return Err(error).context(format!("cannot reach {url}: start a server or set --url"));
        }
        Err(_) => return Ok(None),
    };
    let list: Value = response.json().await.unwrap_or_default();
    Ok(list["data"][0]["id"].as_str().map(str::to_owned))
}

/// What one stream has delivered so far.
#[derive(Default)]
struct Transcript {
    token_times: Vec<Instant>,
    finished: bool,
    usage: Option<Usage>,
}

impl Transcript {
    fn record(&mut self, data: &[u8], now: Instant) -> Result<()> {
        let chunk: Chunk = serde_json::from_slice(data)
            .with_context(|| format!("unreadable chunk `{}`", excerpt(data)))?;
        ensure!(chunk.error.is_none(), "error in the stream: {}", excerpt(data));
        if let Some(choice) = chunk.choices.iter().flatten().next() {
            self.finished |= choice.finish_reason.is_some();
            // A token may have no text, but a last chunk with none only closes the stream.
            let only_closes = self.finished && choice.text.as_deref().is_none_or(str::is_empty);
            if !only_closes || self.token_times.is_empty() {
                self.token_times.push(now);
            }
        }
        self.usage = chunk.usage.or(self.usage);
        Ok(())
    }
}

#[derive(Deserialize)]
struct Chunk {
    choices: Option<Vec<Choice>>,
    usage: Option<Usage>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Choice {
    text: Option<String>,
    finish_reason: Option<IgnoredAny>,
}

#[derive(Clone, Copy, Deserialize)]
struct Usage {
    prompt_tokens: Option<u64>,
    completion_tokens: u64,
}

fn excerpt(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim().chars().take(EXCERPT_CHARS).collect()
}
