//! The fields that both OpenAI routes share.

use serde::Deserialize;

use super::body::JsonBody;
use super::text_or_list::TextOrList;
use crate::request::{Failure, ReplyOptions, Sampling, SamplingOptions, optional_whole};

#[derive(Deserialize)]
struct Fields {
    // Three fields, not aliases of one, because clients send several of them together.
    #[serde(default, deserialize_with = "optional_whole")]
    max_completion_tokens: Option<i64>,
    #[serde(default, deserialize_with = "optional_whole")]
    max_tokens: Option<i64>,
    #[serde(default, deserialize_with = "optional_whole")]
    n_predict: Option<i64>,
    stop: Option<TextOrList<Vec<String>>>,
    stop_token_ids: Option<Vec<u32>>,
    #[serde(default, deserialize_with = "optional_whole")]
    n_cmpl: Option<usize>,
    echo: Option<bool>,
    ignore_eos: Option<bool>,
    cache_salt: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

impl StreamOptions {
    pub fn usage_at_end(self) -> bool {
        self.include_usage == Some(true)
    }

    pub fn usage_on_every_chunk(self) -> bool {
        self.continuous_usage_stats == Some(true)
    }
}

/// What a route's own fields say about logprobs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LogprobsWish {
    Unstated,
    Declined,
    Alternatives(usize),
}

/// The options of the reply, and those of its stream if it is to be streamed.
pub fn parse(
    body: &JsonBody,
    logprobs: LogprobsWish,
) -> Result<(ReplyOptions, Option<StreamOptions>), Failure> {
    let fields: Fields = body.parse()?;
    let mut sampling: SamplingOptions = body.parse()?;
    sampling.n = sampling.n.or(fields.n_cmpl);
    // llama-server's clients send `n_probs: 0` for "none".
    let declined = logprobs == LogprobsWish::Declined || sampling.n_probs == Some(0);
    sampling.n_probs = match logprobs {
        LogprobsWish::Alternatives(count) => Some(count),
        _ => sampling.n_probs.filter(|&count| count > 0),
    };
    let options = ReplyOptions {
        without_logprobs: declined && sampling.n_probs.is_none(),
        sampling,
        max_tokens: fields.max_tokens()?,
        stop: match fields.stop {
            None => Vec::new(),
            Some(TextOrList::Text(stop)) => vec![stop],
            Some(TextOrList::List(stops)) => stops,
        },
        stop_token_ids: fields.stop_token_ids.unwrap_or_default(),
        echo: fields.echo.unwrap_or(false),
        ignore_eos: fields.ignore_eos.unwrap_or(false),
        cache_salt: fields.cache_salt,
        ..ReplyOptions::default()
    };
    let streamed = fields.stream.unwrap_or(false);
    Ok((options, streamed.then(|| fields.stream_options.unwrap_or_default())))
}

/// Checked here so that the refusal names the route's field, not `n_probs`.
pub fn logprob_count(field: &str, count: usize) -> Result<usize, Failure> {
    if count > Sampling::MAX_LOGPROBS {
        let problem = format!("must be at most {}, not {count}", Sampling::MAX_LOGPROBS);
        return Err(Failure::invalid(field, problem));
    }
    Ok(count)
}

impl Fields {
    fn max_tokens(&self) -> Result<Option<usize>, Failure> {
        let spellings = [
            ("max_completion_tokens", self.max_completion_tokens),
            ("max_tokens", self.max_tokens),
            ("n_predict", self.n_predict),
        ];
        match spellings.into_iter().find_map(|(field, limit)| Some((field, limit?))) {
            None | Some((_, -1)) => Ok(None),
            Some((field, limit)) => usize::try_from(limit).map(Some).map_err(|_| {
                Failure::invalid(
                    field,
                    format!("must be 0 or more, or -1 for no limit, not {limit}"),
                )
            }),
        }
    }
}
