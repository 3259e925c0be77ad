//! Structured output: constrains a reply to its format and its tools, with llguidance.
//!
//! [`layout`] writes one grammar for the whole reply, around the user's own from [`format`]. It is
//! compiled here, and [`GrammarMatcher`] walks it on the engine's thread.

mod arguments;
mod budget;
mod calls;
mod format;
mod gbnf;
mod json_position;
mod lark;
mod layout;
mod matcher;
mod schema;
mod trial;
mod unique_items;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
pub use budget::CompileBudget;
use budget::MAX_COMPILE_TIME;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use matcher::GrammarMatcher;
use schema::Steps;
use trial::{Order, Trials};
pub use trial::{TRIAL_ARGUMENT, run_trials};
use unique_items::UniqueItems;

use super::{ModelText, ReplyShape, Vocabulary};
use crate::request::{Failure, Format, Grammar, TokenId};

/// The size limit for the format and the tools' schemas together.
const MAX_SOURCE_BYTES: usize = 512 << 10;

/// The parser needs about four items for each optional property of an object.
const MAX_PARSER_ITEMS: usize = 10_000;

/// The compiler recurses along chains of rules, and an overflow would end the process.
const STACK_BYTES_PER_SOURCE_BYTE: usize = 2048;
const LEAST_STACK_BYTES: usize = 8 << 20;

/// The first byte of a special token's spelling.
const SPECIAL: u8 = TokTrie::SPECIAL_TOKEN_MARKER;

#[derive(Default)]
pub(super) struct Compiler {
    /// Built on first use, because it takes time and memory that most servers never need.
    factory: OnceLock<Result<ParserFactory>>,
    trials: Option<Trials>,
}

impl ModelText {
    /// Makes a compile stop at its limit, by trying each grammar in a child process first. `program`
    /// must obey [`TRIAL_ARGUMENT`].
    pub fn try_grammars_in(&mut self, program: PathBuf) {
        self.grammars.trials = Some(Trials::new(program, words(self.tokenizer.vocabulary())));
    }
}

/// The tokens that may end one reply.
#[derive(Clone)]
pub struct StopTokens {
    /// The tokens that end the reply.
    pub active: Vec<TokenId>,
    /// The tokens that never appear in the reply's text, whether or not they end it.
    pub hidden: Vec<TokenId>,
}

/// Returns `None` if the reply is unconstrained. It may be slow, so callers offload it.
pub fn compile(
    model: &ModelText,
    shape: &ReplyShape,
    format: Option<&Format>,
    stop_tokens: &StopTokens,
    budget: &CompileBudget,
) -> Result<Option<Arc<dyn Grammar>>, Failure> {
    if format.is_none() && !shape.must_call && !shape.tools.iter().any(|tool| tool.strict) {
        return Ok(None);
    }
    let build = |shape: &ReplyShape| build(model, shape, format, stop_tokens, budget);
    match build(shape) {
        Ok(grammar_matcher) => Ok(Some(Arc::new(grammar_matcher))),
        Err(error) => {
            if let Some(failure) = error.downcast_ref::<Failure>() {
                return Err(failure.clone());
            }
            let without_tools = ReplyShape { tools: Vec::new(), must_call: false, ..shape.clone() };
            let is_format_sound = || build(&without_tools).is_ok();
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
    budget: &CompileBudget,
) -> Result<GrammarMatcher> {
    budget.check(Instant::now())?;
    let schemas = shape.tools.iter().filter_map(|tool| tool.parameters.as_ref());
    let bytes = schemas.map(|schema| schema.to_string().len()).chain(format.map(format::size));
    let bytes: usize = bytes.sum();
    ensure!(bytes <= MAX_SOURCE_BYTES, "{bytes} bytes, but the limit is {MAX_SOURCE_BYTES}");

    let Compiler { factory: shared, trials } = &model.grammars;
    let factory = shared.get_or_init(|| factory(&words(model.tokenizer.vocabulary())));
    let factory = factory.as_ref().map_err(|error| anyhow!("{error:#}"))?;
    let try_first = |order| trials.as_ref().map_or(Ok(()), |trials| trials.run(&order, budget));
    with_stack_for(bytes, || {
        if let Some(Format::Grammar(source)) = format
            && gbnf::is_gbnf(source)
        {
            try_first(Order::Gbnf(source.clone()))?;
        }
        let steps = &Steps::new(budget);
        let format = format.map(|it| format::rewritten(it, steps)).transpose()?;
        let shape = &arguments::with_rewritten_tools(shape, steps)?;
        let unique_items =
            format.as_ref().and_then(|it| UniqueItems::new(it, shape, factory.tok_env()));
        let to_grammar = |format| format::grammar(format, &model.tokenizer);
        let grammar = layout::whole_reply(shape, format.as_ref().map(to_grammar).transpose()?);
        let try_alone = |grammar: TopLevelGrammar| match trials {
            Some(trials) => trials.run(&Order::Compile(grammar), budget),
            None => factory.create_parser(grammar).map(drop),
        };
        let locate = |error: anyhow::Error| match error.is::<Failure>() {
            true => error,
            false => schema_at_fault(shape, format.as_ref(), budget, try_alone).unwrap_or(error),
        };
        try_first(Order::Compile(grammar.clone())).map_err(locate)?;

        let (began, end) = (Instant::now(), factory.tok_env().eos_token());
        let matcher = Matcher::new(Ok(factory.create_parser(grammar).map_err(locate)?));
        let grammar_matcher = GrammarMatcher::new(matcher, end, stop_tokens.clone(), unique_items)?;
        ensure!(
            began.elapsed() <= MAX_COMPILE_TIME,
            "too complex: it took over {MAX_COMPILE_TIME:?} to compile"
        );
        Ok(grammar_matcher)
    })
}

/// llguidance does not say which schema it refuses, so each is compiled alone until one fails.
fn schema_at_fault(
    shape: &ReplyShape,
    format: Option<&Format>,
    budget: &CompileBudget,
    compile: impl Fn(TopLevelGrammar) -> Result<()>,
) -> Option<anyhow::Error> {
    let began = Instant::now();
    budget.check(began).ok()?;
    if let Some(Format::JsonSchema(schema)) = format
        && let Err(error) =
            compile(TopLevelGrammar::from_grammar(format::json_schema(schema.clone())))
    {
        return Some(anyhow!("$: {}", brief(&error)));
    }
    let mut alone = shape.clone();
    for tool in std::mem::take(&mut alone.tools) {
        budget.check(began).ok()?;
        alone.tools = vec![tool];
        if let Err(error) = compile(layout::whole_reply(&alone, None)) {
            return Some(anyhow!("{}: $: {}", alone.tools[0].name, brief(&error)));
        }
    }
    None
}

/// Runs `work` on a thread whose stack is deep enough for a grammar of this many bytes.
fn with_stack_for<T: Send>(bytes: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let stack = LEAST_STACK_BYTES + bytes.min(MAX_SOURCE_BYTES) * STACK_BYTES_PER_SOURCE_BYTE;
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(stack).spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|_| Err(anyhow!("cannot be compiled")))
    })
}

/// Spells each token for llguidance. Its end-of-text token is one past the vocabulary, and stands
/// for each request's stop tokens.
fn words(vocabulary: &Vocabulary) -> Vec<Vec<u8>> {
    let special = |name: &[u8]| [&[SPECIAL], name].concat();
    let spell = |id| match vocabulary.bytes(id) {
        name if vocabulary.is_special(id) => special(name),
        bytes => bytes.to_vec(),
    };
    (0..vocabulary.size() as TokenId).map(spell).chain([special(b"<|end of grammar|>")]).collect()
}

fn factory(words: &[Vec<u8>]) -> Result<ParserFactory> {
    let end = words.len() as TokenId - 1;
    let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), words);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&tokens)?;
    let limits = factory.quiet().limits_mut();
    (limits.verbose_errors, limits.max_items_in_row) = (false, MAX_PARSER_ITEMS);
    Ok(factory)
}

/// Shortens an error, because llguidance may quote the whole grammar, or report its own panic with
/// a backtrace.
fn brief(error: &anyhow::Error) -> String {
    const MAX_CHARS: usize = 400;
    let message = format!("{error:#}");
    let message =
        if message.contains("panic: ") { "llguidance cannot handle it" } else { &message };
    message.trim().chars().take(MAX_CHARS).collect()
}
