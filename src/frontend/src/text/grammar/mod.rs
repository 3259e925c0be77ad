//! Structured output: constrains a reply to its format and its tools, with llguidance.
//!
//! [`layout`] writes one grammar for the whole reply, around the user's own from [`format`]. It is
//! compiled here, and [`GrammarMatcher`] walks it on the engine's thread.

mod arguments;
mod budget;
mod call_check;
mod calls;
mod custom_input;
mod format;
mod gbnf;
mod gemma;
mod json_position;
mod lark;
mod layout;
mod matcher;
mod quoting;
mod schema;
mod trial;
mod unique_items;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
pub use budget::CompileBudget;
use budget::MAX_COMPILE_TIME;
use custom_input::CustomInput;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use matcher::GrammarMatcher;
use schema::{Steps, Use};
use trial::{Order, Trials};
pub use trial::{TRIAL_ARGUMENT, run_trials};
use unique_items::UniqueItems;

use super::{CallCheck, ModelText, ReplyShape, Vocabulary};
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

#[derive(Clone)]
pub struct Compiled {
    pub grammar: Arc<dyn Grammar>,
    /// For the calls that the model writes where the grammar leaves it free.
    pub check: CallCheck,
}

/// Returns `None` if the reply is unconstrained. It may be slow, so callers offload it.
pub fn compile(
    model: &ModelText,
    shape: &ReplyShape,
    format: Option<&Format>,
    stop_tokens: &StopTokens,
    budget: &CompileBudget,
) -> Result<Option<Compiled>, Failure> {
    if format.is_none() && !shape.must_call && !shape.tools.iter().any(|tool| tool.strict) {
        return Ok(None);
    }
    let build = |shape: &ReplyShape| build(model, shape, format, stop_tokens, budget);
    match build(shape) {
        Ok(compiled) => Ok(Some(compiled)),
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
) -> Result<Compiled> {
    budget.check(Instant::now())?;
    let schemas = shape.tools.iter().filter_map(|tool| tool.parameters.as_ref());
    let bytes = schemas.map(|schema| schema.to_string().len()).chain(format.map(format::size));
    let grammars = shape.tools.iter().filter_map(|tool| tool.grammar.as_ref());
    let bytes: usize = bytes.chain(grammars.map(String::len)).sum();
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
        let (steps, tokens) = (&Steps::new(budget), factory.tok_env());
        let hidden = hidden_token(tokens.tok_trie());
        let answer = format.map(|it| format::rewritten(it, steps)).transpose()?;
        let rewritten = arguments::with_rewritten_tools(shape, steps)?;
        let unique_items = answer.as_ref().and_then(|it| UniqueItems::new(it, shape, tokens));
        let to_grammar = |format| format::grammar(format, &model.tokenizer);
        let answer = answer.as_ref().map(to_grammar).transpose()?;
        let grammar = layout::whole_reply(&rewritten, answer, hidden);
        let refusal_of = |grammar: TopLevelGrammar| {
            let compiled = match trials {
                Some(trials) => trials.run(&Order::Compile(grammar), budget),
                None => factory.create_parser(grammar).map(drop),
            };
            compiled.err().map(|error| brief(&error))
        };
        let locate = |error: anyhow::Error| match error.is::<Failure>() {
            true => error,
            false => {
                let fault = find_fault([shape, &rewritten], format, hidden, budget, refusal_of);
                fault.map_or(error, anyhow::Error::msg)
            }
        };
        try_first(Order::Compile(grammar.clone())).map_err(locate)?;

        let began = Instant::now();
        let start = Matcher::new(Ok(factory.create_parser(grammar).map_err(locate)?));
        let grammar_matcher = GrammarMatcher::new(
            start.clone(),
            tokens.tok_trie(),
            stop_tokens.clone(),
            unique_items,
            CustomInput::new(shape, tokens),
        )?;
        ensure!(
            began.elapsed() <= MAX_COMPILE_TIME,
            "too complex: it took over {MAX_COMPILE_TIME:?} to compile"
        );
        let check = call_check::new(start, tokens.clone(), rewritten.tools);
        Ok(Compiled { grammar: Arc::new(grammar_matcher), check })
    })
}

/// llguidance does not say what it refuses, so the format and each tool are compiled alone.
fn find_fault(
    [shape, rewritten]: [&ReplyShape; 2],
    format: Option<&Format>,
    hidden: TokenId,
    budget: &CompileBudget,
    refusal_of: impl Fn(TopLevelGrammar) -> Option<String>,
) -> Option<String> {
    let steps = &Steps::new(budget);
    let of_schema = |it| refusal_of(TopLevelGrammar::from_grammar(format::json_schema(it)));
    if let Some(Format::JsonSchema(schema)) = format
        && let Some(reason) = of_schema(schema::rewrite(schema, Use::Format, steps).ok()?)
    {
        return Some(schema::locate(schema, reason, Use::Format, steps, &of_schema));
    }
    let mut alone = ReplyShape { tools: Vec::new(), ..rewritten.clone() };
    for (tool, rewritten) in shape.tools.iter().zip(&rewritten.tools) {
        steps.spend(1).ok()?;
        alone.tools = vec![rewritten.clone()];
        let Some(reason) = refusal_of(layout::whole_reply(&alone, None, hidden)) else { continue };
        let fault = match tool.parameters.as_ref().filter(|_| tool.grammar.is_none()) {
            Some(schema) => schema::locate(schema, reason, Use::of_tool(tool), steps, &of_schema),
            None => format!("format: {reason}"),
        };
        return Some(format!("{}: {fault}", tool.name));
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

/// Spells each token for llguidance. Two more follow the vocabulary: the hidden token, and an
/// end-of-text token that stands for each request's stop tokens.
fn words(vocabulary: &Vocabulary) -> Vec<Vec<u8>> {
    let special = |name: &[u8]| [&[SPECIAL], name].concat();
    let spell = |id| match vocabulary.bytes(id) {
        name if vocabulary.is_special(id) => special(name),
        bytes => bytes.to_vec(),
    };
    let own = [special(b"<|hidden|>"), special(b"<|end of grammar|>")];
    (0..vocabulary.size() as TokenId).map(spell).chain(own).collect()
}

/// A token that only the server gives the matcher, to reach parts of the grammar that do not
/// describe the model's text as it is: see [`custom_input`] and [`call_check`].
fn hidden_token(trie: &TokTrie) -> TokenId {
    trie.eos_token() - 1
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
