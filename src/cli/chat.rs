//! `slabserve chat`: a conversation in the terminal, with a model in this process or in a daemon.

use std::future::pending;
use std::io::{self, IsTerminal, Write};
use std::pin::pin;

use anyhow::{Result, bail};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::block_in_place;

use super::attachments::{self, AttachmentFlags};
use super::flags::Flag;
use super::model::ModelOptions;
use super::printer::Printer;
use super::remote::Remote;
use slabserve_frontend::request::{
    Chat, Ending, Failure, FinishReason, MediaKind, Message, Prompt, ReplyOptions, Role,
};
use slabserve_frontend::service::{Caller, Reply, Service};

const HELP: &str = "Ctrl-C stops a reply, /image FILE or /video FILE goes with the next question, /clear forgets the conversation, Ctrl-D or /exit leaves";

/// Old turns are dropped until `1 / REPLY_SHARE` of the context is free for the reply.
const REPLY_SHARE: usize = 4;

#[derive(clap::Args)]
pub struct Options {
    /// The system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    /// Talk to the daemon at this address, and load nothing. MODEL is then one of its names
    #[arg(long, value_parser = crate::bench::base_url)]
    url: Option<String>,

    /// The key for --url
    #[arg(long, value_name = "KEY", env = "SLABSERVE_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    #[command(flatten)]
    attachments: AttachmentFlags,

    #[command(flatten)]
    model: ModelOptions,

    /// The flags that were set, as opposed to defaults.
    #[arg(skip)]
    pub given: Vec<Flag>,
}

enum Model {
    Local(Box<Service>),
    Remote(Remote),
}

struct Conversation {
    model: Model,
    system: Option<Message>,
    /// Each turn is a question and its answer.
    turns: Vec<[Message; 2]>,
    /// The next user message, which holds only its attachments so far.
    begun: Message,
}

pub async fn run(
    Options { system, url, api_key, attachments, model, given }: Options,
) -> Result<()> {
    let (begun, system) =
        (attachments.read()?, system.map(|text| Message::new(Role::System, text)));
    let hold = async |model| {
        Conversation { model, system, turns: Vec::new(), begun }
            .hold(io::stdin().is_terminal())
            .await
    };
    if let Some(url) = url {
        return hold(Model::Remote(Remote::connect(&url, api_key, &given).await?)).await;
    }
    let (service, engine) = model.load_for_terminal().await?;
    if let Some(problem) = service.chat_problem() {
        bail!("{problem}. Pass one with --chat-template-file");
    }
    hold(Model::Local(service.into())).await?;
    Ok(engine.stop().await?)
}

impl Model {
    fn context(&self) -> usize {
        match self {
            Self::Local(service) => service.limits().max_sequence_tokens,
            Self::Remote(remote) => remote.context,
        }
    }

    /// Errors other than length are reported when the question is sent.
    async fn fits(&self, chat: Chat, limit: usize) -> bool {
        match self {
            Self::Local(service) => {
                service.count_tokens(&Caller::default(), chat).await.is_ok_and(|it| it <= limit)
            }
            Self::Remote(remote) => remote.fits(&chat, limit).await.unwrap_or(true),
        }
    }

    async fn generate(&self, chat: Chat) -> Result<Vec<Reply>> {
        let (caller, options) = (Caller::default(), ReplyOptions::default());
        Ok(match self {
            Self::Local(service) => {
                service.generate_all(&caller, vec![Prompt::Chat(chat)], &options).await?
            }
            Self::Remote(remote) => vec![remote.generate(&chat).await?],
        })
    }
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
        let mut interrupt = pin!(interrupt);
        let replies = tokio::select! {
            biased;
            replies = self.model.generate(self.chat(forgotten, &question)) => replies?,
            _ = &mut interrupt => return Ok(()),
        };
        if forgotten > 0 {
            let (context, all) = (self.model.context(), self.turns.len());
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
        let context = self.model.context();
        for forgotten in 0..self.turns.len() {
            if self
                .model
                .fits(self.chat(forgotten, question), context - context / REPLY_SHARE)
                .await
            {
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
