//! One call's prompts and options to the engine's requests. It may be slow, so callers offload it.

use super::cache_scope::cache_scope;
use super::prompt::{EncodedPrompt, PromptEncoder};
use super::steering::steering;
use super::transcriber::Transcriber;
use crate::request::{Failure, Format, Prompt, ReplyOptions, Request, Sampling, TenantId, TokenId};

/// Prompts times choices.
const MAX_REPLIES: usize = 256;
const MAX_STOP_TOKENS: usize = 256;

/// A request for each choice of each prompt. `options` already hold the server's defaults and cap.
pub fn prepare(
    encoder: &PromptEncoder,
    prompts: Vec<Prompt>,
    options: &ReplyOptions,
) -> Result<Vec<(Request, Transcriber)>, Failure> {
    let sampling = Sampling::resolve(&options.sampling)?;
    let replies = prompts.len() * sampling.choices;
    if replies > MAX_REPLIES {
        let problem = format!("{replies} replies in all, but the limit is {MAX_REPLIES}");
        return Err(Failure::invalid(if sampling.choices > 1 { "n" } else { "prompt" }, problem));
    }
    if options.format.is_some() {
        return Err(Failure::invalid(Format::FIELD, "not supported"));
    }
    let cache_scope = cache_scope(options.cache_salt.as_deref())?;
    let stop_tokens = stop_tokens(encoder, options)?;
    let steering = steering(encoder, &sampling)?;

    let mut prepared = Vec::with_capacity(replies);
    for prompt in prompts {
        let is_chat = matches!(prompt, Prompt::Chat(_));
        let EncodedPrompt { ids: prompt, branch_points } = encoder.encode(prompt)?;
        let room = encoder.limits.max_sequence_tokens - prompt.len();
        for choice in 0..sampling.choices {
            let request = Request {
                tenant: TenantId::default(),
                cache_scope,
                prompt: prompt.clone(),
                branch_points: branch_points.clone(),
                scores_prompt: options.echo && sampling.logprobs.is_some(),
                max_tokens: options.max_tokens.unwrap_or(room).min(room),
                stop_tokens: stop_tokens.clone(),
                sampling: sampling.clone(),
                choice,
                steering: steering.clone(),
            };
            let transcriber = Transcriber::new(encoder.text.clone(), &request, options, is_chat)?;
            prepared.push((request, transcriber));
        }
    }
    Ok(prepared)
}

fn stop_tokens(encoder: &PromptEncoder, options: &ReplyOptions) -> Result<Vec<TokenId>, Failure> {
    let invalid = |problem| Failure::invalid("stop_token_ids", problem);
    let given = &options.stop_token_ids;
    if given.len() > MAX_STOP_TOKENS {
        return Err(invalid(format!("{} ids, but the limit is {MAX_STOP_TOKENS}", given.len())));
    }
    encoder.check_ids(given).map_err(invalid)?;
    let own = if options.ignore_eos { &[][..] } else { &encoder.text.eos_tokens };
    Ok([own, given].concat())
}
