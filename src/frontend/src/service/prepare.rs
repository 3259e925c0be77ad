//! Turns one call's prompts and options into engine requests. It may be slow, so callers offload
//! it.

use std::sync::Arc;

use super::admission::check_replies;
use super::bad_words::BadWords;
use super::cache_scope::cache_scope;
use super::logits_processors::logits_processors;
use super::narrowing::narrowed;
use super::output_processor::OutputProcessor;
use super::prompt::{EncodedPrompt, Preprocessor};
use super::reasoning_budget::ReasoningBudget;
use super::tenants::Caller;
use super::unclosed_reasoning::UnclosedReasoning;
use crate::request::{
    AdapterId, Failure, Grammar, Prompt, ReplyOptions, Request, Sampling, TokenId,
};
use crate::text::ReplyShape;
use crate::text::grammar::{self, CompileBudget, Compiled, StopTokens};

/// The limit on prompts times choices in one call.
const MAX_REPLIES: usize = 256;
const MAX_STOP_TOKENS: usize = 256;

/// Builds a request for each choice of each prompt. `options` already hold the server's defaults
/// and cap.
pub fn prepare(
    preprocessor: &Preprocessor,
    caller: &Caller,
    prompts: Vec<Prompt>,
    adapter: Option<AdapterId>,
    options: &ReplyOptions,
    compile_budget: &CompileBudget,
) -> Result<Vec<(Request, OutputProcessor)>, Failure> {
    let sampling = Sampling::resolve(&options.sampling)?;
    let replies = prompts.len() * sampling.choices;
    if replies > MAX_REPLIES {
        let problem = format!("{replies} replies in all, but the limit is {MAX_REPLIES}");
        return Err(Failure::invalid(if sampling.choices > 1 { "n" } else { "prompt" }, problem));
    }
    let tenant = &caller.tenant;
    check_replies(tenant, prompts.len(), sampling.choices, preprocessor.limits)?;
    let cache_scope = cache_scope(caller, options.cache_salt.as_deref())?;
    check_stop_tokens(preprocessor, &options.stop_token_ids)?;
    let mut logits_processors = logits_processors(preprocessor, &sampling)?;
    let format = options.format.as_ref();

    let mut prepared = Vec::with_capacity(replies);
    let (mut compiled_for, mut compiled) = (None, None);
    for prompt in prompts {
        let held = preprocessor.vision.as_ref().filter(|_| prompt.has_media()).map(|it| &it.held);
        held.map_or(Ok(()), |held| held.check_room(tenant.id))?;
        let EncodedPrompt { ids: prompt, images, branch_points, reply_shape } =
            preprocessor.encode(prompt, format.is_some())?;
        if let Some(held) = held {
            held.add(tenant.id, &images);
        }
        let shape = Arc::new(reply_shape);
        let stop_tokens = stop_tokens(preprocessor, &shape, options);
        if compiled_for.replace(shape.clone()).is_none_or(|last| last != shape) {
            compiled =
                grammar::compile(&preprocessor.text, &shape, format, &stop_tokens, compile_budget)?;
        }
        let room = preprocessor.limits.max_sequence_tokens - prompt.len();
        let max_tokens = options.max_tokens.unwrap_or(room).min(room);
        // A mask costs time in every step, so a budget that cannot be passed gets none.
        let budget = options.reasoning_budget.filter(|&budget| budget < max_tokens);
        logits_processors.grammar =
            constraints(preprocessor, &prompt, &shape, compiled.as_ref(), &stop_tokens, budget)?;
        let check = compiled.as_ref().map(|it| it.check.clone());
        for choice in 0..sampling.choices {
            let request = Request {
                tenant: tenant.id,
                share: tenant.share,
                class: tenant.class.max(options.class),
                priority: options.priority,
                cache_scope,
                adapter,
                prompt: prompt.clone(),
                images: images.clone(),
                branch_points: branch_points.clone(),
                prompt_logprobs: options.echo && sampling.logprobs.is_some(),
                pooling: None,
                max_tokens,
                stop_tokens: stop_tokens.active.clone(),
                sampling: sampling.clone(),
                choice,
                logits_processors: logits_processors.clone(),
            };
            let hidden = stop_tokens.hidden.clone();
            let output_processor = OutputProcessor::new(
                preprocessor.text.clone(),
                &request,
                options,
                shape.clone(),
                check.clone(),
                hidden,
            )?;
            prepared.push((request, output_processor));
        }
    }
    Ok(prepared)
}

/// The compiled grammar, if there is one, with each further rule for the next token laid over it.
fn constraints(
    preprocessor: &Preprocessor,
    prompt: &[TokenId],
    shape: &Arc<ReplyShape>,
    compiled: Option<&Compiled>,
    stop_tokens: &StopTokens,
    reasoning_budget: Option<usize>,
) -> Result<Option<Arc<dyn Grammar>>, Failure> {
    let (text, vocab_size) = (&preprocessor.text, preprocessor.limits.vocab_size);
    let budget = match reasoning_budget {
        Some(budget) => ReasoningBudget::new(text, shape, budget)?,
        None => None,
    };
    let unclosed =
        compiled.and_then(|it| UnclosedReasoning::new(text, shape, &it.check, &stop_tokens.active));
    let grammar = narrowed(compiled.map(|it| it.grammar.clone()), unclosed, vocab_size);
    let grammar = narrowed(grammar, BadWords::new(text, prompt), vocab_size);
    Ok(narrowed(grammar, budget, vocab_size))
}

fn check_stop_tokens(preprocessor: &Preprocessor, given: &[TokenId]) -> Result<(), Failure> {
    let invalid = |problem| Failure::invalid("stop_token_ids", problem);
    if given.len() > MAX_STOP_TOKENS {
        return Err(invalid(format!("{} ids, but the limit is {MAX_STOP_TOKENS}", given.len())));
    }
    preprocessor.check_ids(given).map_err(invalid)
}

fn stop_tokens(
    preprocessor: &Preprocessor,
    shape: &ReplyShape,
    options: &ReplyOptions,
) -> StopTokens {
    let given = &options.stop_token_ids;
    let eos_tokens = &preprocessor.text.eos_tokens;
    let turn_ends = shape.turn_ends.iter().filter(|id| !eos_tokens.contains(id));
    // A checkpoint may name an EOS id that is past its logits, which the model can never sample.
    let own =
        eos_tokens.iter().chain(turn_ends).filter(|&&id| preprocessor.check_ids(&[id]).is_ok());
    let hidden = Vec::from_iter(own.chain(given).copied());
    StopTokens { active: if options.ignore_eos { given.clone() } else { hidden.clone() }, hidden }
}
