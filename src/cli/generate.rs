//! `slabserve generate`: one request through the same service and engine as any other.

use std::future::pending;
use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Result, bail};

use super::attachments::AttachmentFlags;
use super::model::ModelOptions;
use super::printer::Printer;
use slabserve_frontend::request::{Ending, Message, Prompt, ReplyOptions, Role, Usage};
use slabserve_frontend::service::{Caller, Service};

#[derive(clap::Args)]
pub struct Options {
    /// What to say to the model
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,

    /// The system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "raw")]
    system: Option<String>,

    /// Continue TEXT as it is, without the chat template
    #[arg(long, conflicts_with_all = ["image", "video"])]
    raw: bool,

    #[command(flatten)]
    attachments: AttachmentFlags,

    #[command(flatten)]
    model: ModelOptions,
}

pub async fn run(Options { prompt, system, raw, attachments, model }: Options) -> Result<()> {
    let prompt = if raw {
        Prompt::Text(prompt)
    } else {
        let system = system.map(|text| Message::new(Role::System, text));
        let mut question = attachments.read()?;
        question.content += &prompt;
        let messages = system.into_iter().chain([question]);
        Prompt::Chat(Vec::from_iter(messages).into())
    };
    let (service, engine) = model.load_for_terminal().await?;
    print_replies(&service, prompt).await?;
    Ok(engine.stop().await?)
}

async fn print_replies(service: &Service, prompt: Prompt) -> Result<()> {
    if let (Prompt::Chat(_), Some(problem)) = (&prompt, service.chat_problem()) {
        bail!("{problem}. Pass --raw to continue the text as it is");
    }
    let replies =
        service.generate_all(&Caller::default(), vec![prompt], &ReplyOptions::default()).await?;
    let remark = |ending: &_| Some(summary(ending));
    let printer = Printer { interactive: io::stdout().is_terminal(), remark };
    printer.print(replies, pending::<()>()).await.map(drop)
}

fn summary(Ending { reason, usage, timings, .. }: &Ending) -> String {
    let Usage { prompt_tokens, cached_tokens, completion_tokens, .. } = *usage;
    let speed = |tokens: usize, time: Duration| {
        format!("{:.1} tokens/s", tokens as f64 / time.as_secs_f64().max(1e-9))
    };
    let prompt_speed = speed(prompt_tokens, timings.prompt);
    let prompt = match (prompt_tokens, cached_tokens) {
        // Only the first choice counts the prompt.
        (0, _) => String::new(),
        (_, 0) => format!("prompt: {prompt_tokens} tokens, {prompt_speed}; "),
        _ => format!("prompt: {prompt_tokens} tokens ({cached_tokens} cached), {prompt_speed}; "),
    };
    // The first token comes with the prompt.
    let reply_speed = speed(completion_tokens.saturating_sub(1), timings.reply);
    let reason = reason.as_str();
    format!("{prompt}reply: {completion_tokens} tokens, {reply_speed}; stop reason: {reason}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use slabserve_frontend::request::{FinishReason, Timings};

    #[test]
    fn the_summary_mentions_the_prompt_and_the_cache_only_if_they_count() {
        let cases = [
            (9, 0, "prompt: 9 tokens, 4.5 tokens/s; "),
            (9, 8, "prompt: 9 tokens (8 cached), 4.5 tokens/s; "),
            (0, 0, ""),
        ];
        for (prompt_tokens, cached_tokens, start) in cases {
            let usage =
                Usage { prompt_tokens, cached_tokens, completion_tokens: 4, reasoning_tokens: 0 };
            let timings = Timings { prompt: Duration::from_secs(2), reply: Duration::from_secs(1) };
            let ending = Ending { reason: FinishReason::Stop, stop_string: None, usage, timings };
            let rest = "reply: 4 tokens, 3.0 tokens/s; stop reason: stop";
            assert_eq!(summary(&ending), format!("{start}{rest}"));
        }
    }
}
