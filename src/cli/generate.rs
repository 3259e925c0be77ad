//! `slabserve generate`: one request through the same service and engine as any other.

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

use anyhow::{Result, bail};
use futures_util::StreamExt;

use super::model::ModelOptions;
use crate::request::{
    Event, FinishReason, Message, Prompt, ReplyOptions, Role, TokenLogprobs, Usage,
};
use crate::service::Service;

#[derive(clap::Args)]
pub struct Options {
    /// What to say to the model
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,

    /// Continue TEXT as it is, without the chat template
    #[arg(long)]
    raw: bool,

    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// Go on past the model's end-of-reply token
    #[arg(long)]
    ignore_eos: bool,

    #[command(flatten)]
    model: ModelOptions,
}

pub async fn run(options: Options) -> Result<()> {
    let Options { prompt, raw, stop, ignore_eos, model } = options;
    let prompt = if raw {
        Prompt::Text(prompt)
    } else {
        Prompt::Chat(vec![Message::new(Role::User, prompt)].into())
    };
    let (service, engine) = model.load().await?;
    print_reply(&service, prompt, &ReplyOptions { stop, ignore_eos, ..ReplyOptions::default() })
        .await?;
    Ok(engine.stop().await?)
}

async fn print_reply(service: &Service, prompt: Prompt, options: &ReplyOptions) -> Result<()> {
    if let (Prompt::Chat(_), Some(problem)) = (&prompt, service.chat_problem()) {
        bail!("{problem}. Pass --raw to continue the text as it is");
    }
    let began = Instant::now();
    let mut reply = service.generate(prompt, options).await?;
    let (mut first_token, mut logprobs) = (None, Vec::new());
    while let Some(event) = reply.next().await {
        match event {
            Event::Output(output, _) => {
                first_token.get_or_insert_with(Instant::now);
                logprobs.extend(output.logprobs);
                match write!(io::stdout(), "{}", output.text).and_then(|()| io::stdout().flush()) {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                    written => written?,
                }
            }
            Event::Finished(crate::request::Ending { reason, usage, .. }) => {
                // The reply is all that goes to stdout, so the line is ended on stderr.
                let mut stderr = io::stderr();
                if io::stdout().is_terminal() {
                    writeln!(stderr)?;
                }
                logprobs.iter().try_for_each(|token| writeln!(stderr, "{}", describe(token)))?;
                let first_token = first_token.unwrap_or_else(Instant::now);
                writeln!(stderr, "{}", summary(reason, usage, began, first_token))?;
            }
            Event::Failed(failure) => bail!(failure),
        }
    }
    Ok(())
}

fn describe(token: &TokenLogprobs) -> String {
    let candidates = [&token.chosen].into_iter().chain(&token.top);
    let cells = candidates
        .map(|each| format!("{:?} {:.4}", String::from_utf8_lossy(&each.bytes), each.logprob));
    cells.collect::<Vec<_>>().join("\t")
}

fn summary(reason: FinishReason, usage: Usage, began: Instant, first_token: Instant) -> String {
    let Usage { prompt_tokens, cached_tokens, completion_tokens } = usage;
    let cached =
        if cached_tokens > 0 { format!(" ({cached_tokens} cached)") } else { String::new() };
    let prompt_speed = prompt_tokens as f64 / (first_token - began).as_secs_f64();
    let reply_speed =
        completion_tokens.saturating_sub(1) as f64 / first_token.elapsed().as_secs_f64().max(1e-9);
    let reason = reason.as_str();
    format!(
        "prompt: {prompt_tokens} tokens{cached}, {prompt_speed:.1} tokens/s; \
         reply: {completion_tokens} tokens, {reply_speed:.1} tokens/s; stop reason: {reason}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::service::Settings;
    use crate::service::scripted::ScriptedEngine;

    #[tokio::test]
    async fn a_model_without_a_template_suggests_raw() {
        let files = [("tokenizer_config.json", "{}")];
        let service = ScriptedEngine::saying("").service_with(&files, Settings::default());
        let chat = Prompt::Chat(vec![Message::new(Role::User, "a")].into());
        let error = print_reply(&service, chat, &ReplyOptions::default()).await.unwrap_err();
        assert!(error.to_string().contains("no chat template. Pass --raw"), "{error}");
    }

    #[test]
    fn the_summary_mentions_cached_tokens_only_if_there_are_any() {
        for (cached_tokens, start) in
            [(0, "prompt: 9 tokens, "), (8, "prompt: 9 tokens (8 cached), ")]
        {
            let usage = Usage { prompt_tokens: 9, cached_tokens, completion_tokens: 1 };
            let line = summary(FinishReason::Stop, usage, Instant::now(), Instant::now());
            assert!(line.starts_with(start), "{line}");
        }
    }
}
