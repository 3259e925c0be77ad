//! One call's prompts and options to the engine's requests. It may be slow, so callers offload it.

use std::sync::Arc;

use super::bad_words::BadWords;
use super::cache_scope::cache_scope;
use super::narrowing::narrowed;
use super::prompt::{EncodedPrompt, PromptEncoder};
use super::reasoning_budget::ReasoningBudget;
use super::steering::steering;
use super::tenants::Caller;
use super::transcriber::Transcriber;
use crate::request::{AdapterId, Failure, Prompt, ReplyOptions, Request, Sampling};
use crate::text::grammar::{self, StopTokens};

/// Prompts times choices.
const MAX_REPLIES: usize = 256;
const MAX_STOP_TOKENS: usize = 256;

/// A request for each choice of each prompt. `options` already hold the server's defaults and cap.
pub fn prepare(
    encoder: &PromptEncoder,
    caller: &Caller,
    prompts: Vec<Prompt>,
    adapter: Option<AdapterId>,
    options: &ReplyOptions,
) -> Result<Vec<(Request, Transcriber)>, Failure> {
    let sampling = Sampling::resolve(&options.sampling)?;
    let replies = prompts.len() * sampling.choices;
    if replies > MAX_REPLIES {
        let problem = format!("{replies} replies in all, but the limit is {MAX_REPLIES}");
        return Err(Failure::invalid(if sampling.choices > 1 { "n" } else { "prompt" }, problem));
    }
    let tenant = &caller.tenant;
    let cache_scope = cache_scope(caller, options.cache_salt.as_deref())?;
    let stop_tokens = stop_tokens(encoder, options)?;
    let mut steering = steering(encoder, &sampling)?;
    let format = options.format.as_ref();

    let mut prepared = Vec::with_capacity(replies);
    let (mut compiled_for, mut compiled) = (None, None);
    for prompt in prompts {
        let held = encoder.vision.as_ref().filter(|_| prompt.has_media()).map(|it| &it.held);
        held.map_or(Ok(()), |held| held.check_room(tenant.id))?;
        let EncodedPrompt { ids: prompt, pictures, branch_points, reply_shape } =
            encoder.encode(prompt, format.is_some())?;
        if let Some(held) = held {
            held.add(tenant.id, &pictures);
        }
        let shape = Arc::new(reply_shape);
        if compiled_for.replace(shape.clone()).is_none_or(|last| last != shape) {
            compiled = grammar::compile(&encoder.text, &shape, format, &stop_tokens)?;
        }
        let room = encoder.limits.max_sequence_tokens - prompt.len();
        let max_tokens = options.max_tokens.unwrap_or(room).min(room);
        // A mask costs time in every step, so a budget that cannot be passed gets none.
        let budget = match options.reasoning_budget.filter(|&budget| budget < max_tokens) {
            Some(budget) => ReasoningBudget::new(&encoder.text, &shape, budget)?,
            None => None,
        };
        let vocab_size = encoder.limits.vocab_size;
        let grammar = narrowed(compiled.clone(), BadWords::new(&encoder.text, &prompt), vocab_size);
        steering.grammar = narrowed(grammar, budget, vocab_size);
        for choice in 0..sampling.choices {
            let request = Request {
                tenant: tenant.id,
                share: tenant.share,
                priority: options.priority,
                cache_scope,
                adapter,
                prompt: prompt.clone(),
                pictures: pictures.clone(),
                branch_points: branch_points.clone(),
                scores_prompt: options.echo && sampling.logprobs.is_some(),
                max_tokens,
                stop_tokens: stop_tokens.active.clone(),
                sampling: sampling.clone(),
                choice,
                steering: steering.clone(),
            };
            let hidden = stop_tokens.hidden.clone();
            let transcriber =
                Transcriber::new(encoder.text.clone(), &request, options, shape.clone(), hidden)?;
            prepared.push((request, transcriber));
        }
    }
    Ok(prepared)
}

fn stop_tokens(encoder: &PromptEncoder, options: &ReplyOptions) -> Result<StopTokens, Failure> {
    let invalid = |problem| Failure::invalid("stop_token_ids", problem);
    let given = &options.stop_token_ids;
    if given.len() > MAX_STOP_TOKENS {
        return Err(invalid(format!("{} ids, but the limit is {MAX_STOP_TOKENS}", given.len())));
    }
    encoder.check_ids(given).map_err(invalid)?;
    let hidden = [&encoder.text.eos_tokens[..], given].concat();
    Ok(StopTokens {
        active: if options.ignore_eos { given.clone() } else { hidden.clone() },
        hidden,
    })
}
