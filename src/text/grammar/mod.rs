//! Holds a reply to its format and its tools, with llguidance.
//!
//! [`layout`] writes one grammar for the whole reply, around the user's own from [`format`]. It is
//! compiled here, and [`Follower`] walks it on the engine's thread.

mod arguments;
mod calls;
mod follower;
mod format;
mod gbnf;
mod lark;
mod layout;

use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, ensure};
use follower::Follower;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::{ModelText, ReplyShape, Vocabulary};
use crate::request::{Failure, Format, Grammar, TokenId};

/// Of the format and the tools' schemas together.
const MAX_SOURCE_BYTES: usize = 512 << 10;

/// The compiler recurses along chains of rules, and an overflow would end the process.
const STACK_BYTES_PER_SOURCE_BYTE: usize = 2048;
const LEAST_STACK_BYTES: usize = 8 << 20;

/// Built on first use, because it takes time and memory that most servers never need.
#[derive(Default)]
pub(super) struct Compiler(OnceLock<Result<ParserFactory>>);

/// The tokens that may end one reply.
#[derive(Clone)]
pub struct StopTokens {
    /// These end it.
    pub active: Vec<TokenId>,
    /// These never show in its text, whether or not they end it.
    pub hidden: Vec<TokenId>,
}

/// `None` if the reply is free. It may be slow, so callers offload it.
pub fn compile(
    model: &ModelText,
    shape: &ReplyShape,
    format: Option<&Format>,
    stop_tokens: &StopTokens,
) -> Result<Option<Arc<dyn Grammar>>, Failure> {
    if format.is_none() && !shape.must_call && !shape.tools.iter().any(|tool| tool.strict) {
        return Ok(None);
    }
    match build(model, shape, format, stop_tokens) {
        Ok(follower) => Ok(Some(Arc::new(follower))),
        Err(error) => {
            let without_tools = ReplyShape { tools: Vec::new(), must_call: false, ..shape.clone() };
            let is_format_sound = || build(model, &without_tools, format, stop_tokens).is_ok();
            let blames_tools = format.is_none() || !shape.tools.is_empty() && is_format_sound();
            Err(Failure::invalid(if blames_tools { "tools" } else { Format::FIELD }, brief(&error)))
        }
    }
}

fn build(
    model: &ModelText,
    shape: &ReplyShape,
    format: Option<&Format>,
    stop_tokens: &StopTokens,
) -> Result<Follower> {
    let schemas = shape.tools.iter().filter_map(|tool| tool.parameters.as_ref());
    let bytes = schemas.map(|schema| schema.to_string().len()).chain(format.map(format::size));
    let bytes: usize = bytes.sum();
    ensure!(bytes <= MAX_SOURCE_BYTES, "{bytes} bytes, but the limit is {MAX_SOURCE_BYTES}");

    let factory = model.grammars.0.get_or_init(|| factory(model.tokenizer.vocabulary()));
    let factory = factory.as_ref().map_err(|error| anyhow!("{error:#}"))?;
    let work = || {
        let format = format.map(|it| format::grammar(it, &model.tokenizer)).transpose()?;
        let parser = factory.create_parser(layout::whole_reply(shape, format))?;
        let end = factory.tok_env().eos_token();
        Follower::new(Matcher::new(Ok(parser)), end, stop_tokens.clone())
    };
    let stack = LEAST_STACK_BYTES + bytes * STACK_BYTES_PER_SOURCE_BYTE;
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(stack).spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|_| Err(anyhow!("cannot be compiled")))
    })
}

/// Its end-of-text token is one past the vocabulary, and stands for each request's stop tokens.
fn factory(vocabulary: &Vocabulary) -> Result<ParserFactory> {
    let special = |name: &[u8]| [&[TokTrie::SPECIAL_TOKEN_MARKER], name].concat();
    let spell = |id| match vocabulary.bytes(id) {
        name if vocabulary.is_special(id) => special(name),
        bytes => bytes.to_vec(),
    };
    let end = vocabulary.size() as TokenId;
    let words: Vec<_> = (0..end).map(spell).chain([special(b"<|end of grammar|>")]).collect();
    let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &words);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&tokens)?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

/// llguidance may quote the whole grammar.
fn brief(error: &anyhow::Error) -> String {
    const MAX_CHARS: usize = 400;
    format!("{error:#}").trim().chars().take(MAX_CHARS).collect()
}
