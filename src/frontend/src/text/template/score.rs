//! A reranker's template, which takes one message with the role `query` and one with `document`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use minijinja::{Environment, Error, context};

use super::escaping::Escaper;
use super::jinja::NAME;
use super::python::python_environment;
use crate::request::TokenId;
use crate::text::control_tokens::ControlTokens;
use crate::text::{EncodeError, JoinedSegments, SpecialTokens, Tokenizer, unescape};

/// Placeholders for the query and the document.
const MARKS: [&str; 2] = ["\u{e000}", "\u{e001}"];

pub struct ScoreTemplate {
    environment: Environment<'static>,
    controls: ControlTokens,
    /// The control tokens that the template writes.
    own_tokens: Vec<String>,
    /// What follows the last text. It asks for the verdict, so truncation keeps it.
    ending: Vec<TokenId>,
}

impl ScoreTemplate {
    /// The prompt that Qwen3's rerankers were trained on, for a copy that does not have it.
    pub const QWEN3: &str = include_str!("qwen3_score.jinja");

    /// Returns `None` for a template that is only for chats.
    pub fn compile(
        source: &str,
        special_tokens: BTreeMap<String, String>,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Self>> {
        let mut environment = python_environment()?;
        special_tokens.into_iter().for_each(|(name, token)| environment.add_global(name, token));
        environment.add_template_owned(NAME, source.replace("\r\n", "\n"))?;
        let sample = render(&environment, None, MARKS).unwrap_or_default();
        // A chat's template may write a message of any role, but it does not name these two.
        let names_roles = source.contains("query") && source.contains("document");
        if !(names_roles && MARKS.iter().all(|mark| sample.contains(mark))) {
            return Ok(None);
        }
        let ending =
            sample.rsplit(|letter| MARKS.concat().contains(letter)).next().unwrap_or_default();
        let ending = tokenizer.encode(ending, SpecialTokens::AsWritten, usize::MAX);
        let ending = ending.context("cannot use the reranker's template")?;
        let controls = ControlTokens::new(tokenizer, |text| source.contains(text))?;
        let own_tokens = controls.spelt_in(&sample).into_iter().map(str::to_owned).collect();
        Ok(Some(Self { environment, controls, own_tokens, ending }))
    }

    /// The prompt has no control token but the template's own. If it is longer than `limit`, it loses
    /// the end of its last text.
    pub fn encode(
        &self,
        tokenizer: &Tokenizer,
        instruction: Option<&str>,
        texts: [&str; 2],
        limit: usize,
    ) -> Result<JoinedSegments, EncodeError> {
        let own_tokens = Vec::from_iter(self.own_tokens.iter().map(String::as_str));
        let escaper = Escaper::breaking(&self.controls, &own_tokens, &[]);
        let (instruction, texts) =
            (instruction.map(|it| escaper.text(it)), texts.map(|it| escaper.text(it)));
        let prompt = render(&self.environment, instruction.as_deref(), [&texts[0], &texts[1]]);
        let prompt =
            prompt.map_err(|error| EncodeError::Unencodable(unescape(&error.to_string())))?;
        let (mut ids, []) = tokenizer.encode_marked(&prompt, [], usize::MAX)?;
        let is_truncated = ids.len() > limit;
        if is_truncated {
            ids.truncate(limit.saturating_sub(self.ending.len()));
            ids.extend(&self.ending);
        }
        Ok(JoinedSegments { ids, second_segment: None, is_truncated })
    }
}

fn render(
    environment: &Environment,
    instruction: Option<&str>,
    [query, document]: [&str; 2],
) -> Result<String, Error> {
    let turns = instruction
        .map(|it| ("system", it))
        .into_iter()
        .chain([("query", query), ("document", document)]);
    let messages = Vec::from_iter(turns.map(|(role, content)| context! { role, content }));
    environment.get_template(NAME)?.render(context! { messages, add_generation_prompt => true })
}
