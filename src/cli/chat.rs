//! `slabserve chat`: a conversation in the terminal, through the same service as any other.

use std::future::pending;
use std::io::{self, IsTerminal, Write};

use anyhow::{Result, bail};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::block_in_place;

use super::attachments::{self, AttachmentFlags};
use super::model::ModelOptions;
use super::printer::Printer;
use slabserve_frontend::request::{
    Chat, Ending, Failure, FinishReason, MediaKind, Message, Prompt, ReplyOptions, Role,
};
use slabserve_frontend::service::{Caller, Service};

const HELP: &str = "Ctrl-C stops a reply, /image FILE or /video FILE goes with the next question, /clear forgets the conversation, Ctrl-D or /exit leaves";

/// Old turns are dropped until `1 / REPLY_SHARE` of the context is free for the reply.
const REPLY_SHARE: usize = 4;

#[derive(clap::Args)]
pub struct Options {
    /// The system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    #[command(flatten)]
    attachments: AttachmentFlags,

    #[command(flatten)]
    model: ModelOptions,
}

struct Conversation {
    service: Service,
    system: Option<Message>,
    /// Each turn is a question and its answer.
    turns: Vec<[Message; 2]>,
    /// The next user message, which holds only its attachments so far.
    begun: Message,
}

pub async fn run(Options { system, attachments, model }: Options) -> Result<()> {
    let begun = attachments.read()?;
    let (service, engine) = model.load_for_terminal().await?;
    if let Some(problem) = service.chat_problem() {
        bail!("{problem}. Pass one with --chat-template-file");
    }
    let system = system.map(|text| Message::new(Role::System, text));
    Conversation { service, system, turns: Vec::new(), begun }
        .hold(io::stdin().is_terminal())
        .await?;
    Ok(engine.stop().await?)
}

fn attachment_command(line: &str) -> Option<(MediaKind, &str)> {
    let (command, name) = line.strip_prefix('/')?.split_once(' ')?;
    Some((MediaKind::ALL.into_iter().find(|kind| kind.to_string() == command)?, name.trim()))
}

impl Conversation {
    async fn hold(&mut self, is_typed: bool) -> Result<()> {
        let (prompt, behavior) =
            if is_typed { ("> ", Behavior::PreferTerm) } else { ("", Behavior::Stdio) };
        let config = Config::builder().behavior(behavior).auto_add_history(true).build();
        let mut editor = DefaultEditor::with_config(config)?;
        if is_typed {
            writeln!(io::stderr(), "{HELP}")?;
        }
        loop {
            // A new listener does not see earlier Ctrl-C presses. With a pipe, Ctrl-C ends the
            // program.
            let interrupts = is_typed.then(|| signal(SignalKind::interrupt())).transpose()?;
            let interrupt = async {
                let Some(mut interrupts) = interrupts else { return pending().await };
                interrupts.recv().await
            };
            let line = match block_in_place(|| editor.readline(prompt)) {
                Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => return Ok(()),
                line => line?,
            };
            match line.trim() {
                "" => {}
                "/exit" => return Ok(()),
                "/clear" => (self.turns, self.begun) = (Vec::new(), Message::new(Role::User, "")),
                "/help" | "/image" | "/video" => writeln!(io::stderr(), "{HELP}")?,
                line if let Some((kind, name)) = attachment_command(line) => {
                    match attachments::read(kind, name) {
                        Ok(attachment) => self.begun.attach(attachment),
                        Err(error) => writeln!(io::stderr(), "[{error:#}]")?,
                    }
                }
                _ => match self.answer(&line, interrupt).await {
                    Err(error) if matches!(error.downcast_ref(), Some(Failure::Invalid { .. })) => {
                        writeln!(io::stderr(), "[not sent: {error}]")?;
                    }
                    answered => answered?,
                },
            }
        }
    }

    /// A refused question leaves the conversation as it was. An interrupted answer stays in it.
    async fn answer(&mut self, words: &str, interrupt: impl Future) -> Result<()> {
        let mut question = std::mem::replace(&mut self.begun, Message::new(Role::User, ""));
        question.content += words;
        let forgotten = self.turns_to_forget(&question).await;
        let prompt = Prompt::Chat(self.chat(forgotten, &question));
        let replies = self
            .service
            .generate_all(&Caller::default(), vec![prompt], &ReplyOptions::default())
            .await?;
        if forgotten > 0 {
            let (context, all) = (self.service.limits().max_sequence_tokens, self.turns.len());
            let cause = format!("the context of {context} tokens is full");
            writeln!(io::stderr(), "[{cause}: forgetting the oldest {forgotten} of {all} turns]")?;
            self.turns.drain(..forgotten);
        }
        let remark = |ending: &Ending| {
            let is_cut = ending.reason == FinishReason::Length;
            is_cut.then(|| "[cut short by -n or a full context (--ctx-size)]".into())
        };
        let said = Printer { interactive: true, remark }.print(replies, interrupt).await?;
        let reasoning = Some(said.reasoning).filter(|it| !it.is_empty());
        let answer = Message { reasoning, ..Message::new(Role::Assistant, said.text) };
        self.turns.push([question, answer]);
        Ok(())
    }

    async fn turns_to_forget(&self, question: &Message) -> usize {
        let context = self.service.limits().max_sequence_tokens;
        for forgotten in 0..self.turns.len() {
            // Errors other than length are reported when the question is sent.
            let tokens =
                self.service.count_tokens(&Caller::default(), self.chat(forgotten, question)).await;
            if tokens.is_ok_and(|tokens| tokens <= context - context / REPLY_SHARE) {
                return forgotten;
            }
        }
        self.turns.len()
    }

    fn chat(&self, forgotten: usize, question: &Message) -> Chat {
        let messages = self.system.iter().chain(self.turns[forgotten..].as_flattened());
        Vec::from_iter(messages.chain([question]).cloned()).into()
    }
}
