//! A model's own Jinja chat template, rendered as transformers renders it.

mod habits;
mod python;
mod string_methods;
mod tojson;
mod turns;

use std::collections::BTreeMap;

use anyhow::Context;
use minijinja::value::Serde;
use minijinja::{Environment, Error, Value};

pub use habits::Habits;
use python::{python_environment, without_generation_tags};

use crate::request::{Chat, ChatEnding, Failure, Message, Role, ToolChoice};

const NAME: &str = "chat_template";

/// A request's variables may not replace these, nor the environment's globals.
const OWN_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// Stands in for someone's words. No real message starts with this private-use character.
const OTHER_WORDS: &str = "\u{e000}";

/// The prompt that asks for the assistant's next turn.
#[derive(Debug)]
pub struct RenderedChat {
    pub text: String,
    /// The bytes that another chat with the same system prompt and tools would start with too.
    pub opening_bytes: usize,
    /// The bytes before the header of the reply, which the next turn may render differently.
    pub history_bytes: usize,
}

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    habits: Habits,
}

impl ChatTemplate {
    /// `special_tokens` become variables, such as `bos_token`. `has_token` asks the tokenizer.
    pub fn compile(
        source: &str,
        special_tokens: BTreeMap<String, String>,
        has_token: &dyn Fn(&str) -> bool,
    ) -> anyhow::Result<Self> {
        let mut environment = python_environment()?;
        for (name, token) in special_tokens {
            environment.add_global(name, token);
        }
        // Python's Jinja reads every line ending as "\n".
        environment
            .add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n")))
            .context("the chat template does not compile")?;
        let habits = Habits::probe(source, has_token, |habits, chat| {
            run(&environment, habits, chat, &chat.messages, true).unwrap_or_default()
        });
        Ok(Self { environment, source: source.to_owned(), habits })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub(super) fn habits(&self) -> &Habits {
        &self.habits
    }

    /// Templates mark no boundaries, so those are found by rendering two variants of the chat and
    /// seeing where each departs from it. A variant that the template refuses shares no bytes.
    pub fn render(&self, chat: &Chat) -> Result<RenderedChat, Failure> {
        self.check_variables(chat)?;
        self.habits.check(&chat.messages)?;
        let messages = &chat.messages[..];
        let (text, history) = match (chat.ending, messages) {
            (ChatEnding::LastWords, [history @ .., last]) => {
                (self.up_to_last_words(chat, history, last)?, history)
            }
            (ending, _) => (self.run(chat, messages, ending == ChatEnding::ReplyHeader)?, messages),
        };
        let shared_with = |variant: &[Message]| {
            self.run(chat, variant, false).map_or("", |variant| common_prefix(&text, &variant))
        };
        // Whitespace before the user's words may join their first token, which varies.
        let opening_bytes = shared_with(&with_other_user(messages)).trim_end().len();
        let history_bytes = shared_with(history).len();
        Ok(RenderedChat { text, opening_bytes, history_bytes })
    }

    fn check_variables(&self, chat: &Chat) -> Result<(), Failure> {
        let globals = self.environment.globals().map(|(name, _)| name);
        let mut reserved = globals.chain(OWN_VARIABLES);
        match reserved.find(|&name| chat.template_variables.contains_key(name)) {
            Some(name) => {
                Err(Failure::invalid("chat_template_kwargs", format!("may not set {name}")))
            }
            None => Ok(()),
        }
    }

    fn up_to_last_words(
        &self,
        chat: &Chat,
        history: &[Message],
        last: &Message,
    ) -> Result<String, Failure> {
        let marked = Message { content: last.content.clone() + OTHER_WORDS, ..last.clone() };
        let mut text = self.run(chat, &[history, &[marked]].concat(), false)?;
        let end = text.rfind(OTHER_WORDS).filter(|_| last.tool_calls.is_empty());
        let unfit = || Failure::invalid("messages", "the last message cannot be continued");
        text.truncate(end.ok_or_else(unfit)?);
        Ok(text)
    }

    fn run(&self, chat: &Chat, messages: &[Message], opens_reply: bool) -> Result<String, Failure> {
        run(&self.environment, &self.habits, chat, messages, opens_reply).map_err(|error| {
            Failure::invalid("messages", format!("refused by the chat template: {error}"))
        })
    }
}

/// Renders `messages` with the tools and the variables of `chat`.
fn run(
    environment: &Environment,
    habits: &Habits,
    chat: &Chat,
    messages: &[Message],
    opens_reply: bool,
) -> Result<String, Error> {
    // A model that is shown tools calls them, whatever it is told.
    let tools = if chat.tool_choice == ToolChoice::None { &[][..] } else { &chat.tools };
    let shown = (habits.writes_tools && !tools.is_empty()).then(|| turns::tools(tools));
    let mut variables = chat.template_variables.clone();
    variables.entry("documents").or_insert(().into());
    variables.insert("messages".into(), turns::turns(habits, messages, tools).into());
    variables.insert("tools".into(), shown.into());
    variables.insert("add_generation_prompt".into(), opens_reply.into());
    environment.get_template(NAME)?.render(Value::from(Serde(variables)))
}

/// The system prompt alone would not do: templates refuse it, or fold it into the user's turn.
fn with_other_user(messages: &[Message]) -> Vec<Message> {
    let system = messages.iter().take_while(|it| it.role.instructs());
    system.cloned().chain([Message::new(Role::User, OTHER_WORDS)]).collect()
}

fn common_prefix<'a>(text: &'a str, other: &str) -> &'a str {
    let equal = text.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
    &text[..text.floor_char_boundary(equal)]
}
