//! `POST /v1/completions`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::body::JsonBody;
use super::options::{LogprobsWish, logprob_count};
use super::respond::Route;
use super::text_or_list::TextOrList;
use crate::request::{
    Candidate, Failure, Output, Prompt, TokenId, TokenLogprobs, Whole, optional_whole,
};

const MAX_PROMPTS: usize = 256;

pub struct Completions;

impl Route for Completions {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";

    type Content = Content;

    fn parse(body: &JsonBody) -> Result<(Vec<Prompt>, LogprobsWish), Failure> {
        let Fields { prompt, logprobs } = body.parse()?;
        let prompts = match prompt.ok_or_else(|| Failure::invalid("prompt", "is required"))? {
            TextOrList::Text(text) => vec![Prompt::Text(text)],
            TextOrList::List(List::Tokens(ids)) => vec![token_prompt(ids)],
            TextOrList::List(List::Texts(texts)) => texts.into_iter().map(Prompt::Text).collect(),
            TextOrList::List(List::TokenLists(lists)) => {
                lists.into_iter().map(token_prompt).collect()
            }
        };
        if prompts.len() > MAX_PROMPTS {
            let problem = format!("{} prompts, but the limit is {MAX_PROMPTS}", prompts.len());
            return Err(Failure::invalid("prompt", problem));
        }
        let alternatives = logprobs.map(|count| logprob_count("logprobs", count)).transpose()?;
        Ok((prompts, alternatives.map_or(LogprobsWish::Unstated, LogprobsWish::Alternatives)))
    }

    fn whole(output: Output) -> Content {
        let Some(echo) = output.echo else {
            return Content { text: output.text, logprobs: Logprobs::of(&output.logprobs) };
        };
        let mut logprobs = Logprobs::of(&[echo.logprobs, output.logprobs].concat());
        if let Some(logprobs) = &mut logprobs {
            logprobs.tokens.insert(0, String::from_utf8_lossy(&echo.first_token).into());
            logprobs.token_logprobs.insert(0, None);
            logprobs.top_logprobs.insert(0, None);
            logprobs.text_offset.insert(0, 0);
        }
        Content { text: echo.text + &output.text, logprobs }
    }

    fn opening() -> Option<Content> {
        None
    }

    fn delta(output: Output) -> Content {
        Self::whole(output)
    }
}

#[derive(Deserialize)]
struct Fields {
    prompt: Option<TextOrList<List>>,
    #[serde(default, deserialize_with = "optional_whole")]
    logprobs: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "must be a list of token ids (0 or more), strings or id lists")]
enum List {
    Tokens(Vec<Whole<TokenId>>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<Whole<TokenId>>>),
}

fn token_prompt(ids: Vec<Whole<TokenId>>) -> Prompt {
    Prompt::Tokens(ids.into_iter().map(|Whole(id)| id).collect())
}

#[derive(Serialize)]
pub struct Content {
    text: String,
    logprobs: Option<Logprobs>,
}

/// OpenAI's older shape: parallel lists, with an entry for each token.
#[derive(Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    /// As wide as the numbers in the maps, because evaluation suites compare the two exactly.
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

impl Logprobs {
    fn of(tokens: &[TokenLogprobs]) -> Option<Self> {
        (!tokens.is_empty()).then(|| Self {
            tokens: tokens.iter().map(|token| spelling(&token.chosen)).collect(),
            token_logprobs: tokens.iter().map(|it| Some(it.chosen.logprob.into())).collect(),
            top_logprobs: tokens.iter().map(top_by_spelling).map(Some).collect(),
            text_offset: tokens.iter().map(|token| token.text_offset).collect(),
        })
    }
}

/// Includes the chosen token, as OpenAI does. Where two are spelt alike, the likelier one is kept.
fn top_by_spelling(token: &TokenLogprobs) -> Map<String, Value> {
    let mut map = Map::new();
    for candidate in token.top.iter().chain([&token.chosen]) {
        map.entry(spelling(candidate)).or_insert(f64::from(candidate.logprob).into());
    }
    map
}

/// Parts of characters are escaped, or they would all collide as U+FFFD.
fn spelling(candidate: &Candidate) -> String {
    String::from_utf8(candidate.bytes.clone())
        .unwrap_or_else(|_| format!("bytes:{}", candidate.bytes.escape_ascii()))
}
