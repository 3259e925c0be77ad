//! A model's own Jinja chat template, rendered as transformers renders it.

mod call_words;
mod capabilities;
mod escaping;
mod jinja;
mod placing;
mod plain_schemas;
mod python;
mod rewriting;
mod score;
mod string_methods;
mod thinking;
mod tojson;
mod turn_ends;
mod turn_rules;
mod turns;
mod variables;

use std::collections::BTreeMap;

use anyhow::Context;

pub use capabilities::TemplateCapabilities;
use escaping::Escaper;
use jinja::{Jinja, NAME};
use placing::place_every_message;
use python::{python_environment, without_generation_tags};
use rewriting::RESULT_TAGS;
pub use score::ScoreTemplate;
use thinking::ThinkingVariables;
use turn_rules::TurnRules;
use variables::Variables;

use super::control_tokens::ControlTokens;
use super::reply::CallSyntax;
use super::{Tokenizer, unescape};
use crate::request::{Chat, ChatEnding, Failure, Message, Role, TokenId};

/// A request's variables may not replace these, nor the environment's globals.
const OWN_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// Placeholder content for a message. No real message starts with this private-use character.
const OTHER_WORDS: &str = "\u{e000}";

/// The prompt that asks for the assistant's next turn.
#[derive(Debug)]
pub struct RenderedChat {
    /// Escaped: [`Tokenizer::encode_marked`] reads it, and [`unescape`] shows it.
    pub text: String,
    /// The length of the prefix that another chat with the same system prompt and tools would start
    /// with too.
    pub opening_bytes: usize,
    /// The length of the text before the generation prompt, which the next turn may render
    /// differently.
    pub history_bytes: usize,
}

pub struct ChatTemplate {
    jinja: Jinja,
    source: String,
    capabilities: TemplateCapabilities,
    thinking: ThinkingVariables,
    controls: ControlTokens,
    /// What a reply's text may hold, and so a past one's too. Templates look for these in it.
    reply_markers: Vec<&'static str>,
    turn_ends: Vec<TokenId>,
    /// The model's template named `tool_use`, which renders the chats that offer tools.
    pub(super) tool_use: Option<Box<Self>>,
}

impl ChatTemplate {
    /// `special_tokens` become variables, such as `bos_token`.
    pub fn compile(
        source: &str,
        special_tokens: BTreeMap<String, String>,
        tokenizer: &Tokenizer,
    ) -> anyhow::Result<Self> {
        Self::compile_as(source, false, special_tokens, tokenizer)
    }

    /// A template named `tool_use` is the model's whole prompt for tools, so nothing is added to it.
    pub(super) fn compile_as(
        source: &str,
        is_tool_use: bool,
        special_tokens: BTreeMap<String, String>,
        tokenizer: &Tokenizer,
    ) -> anyhow::Result<Self> {
        let mut environment = python_environment()?;
        for (name, token) in special_tokens.clone() {
            environment.add_global(name, token);
        }
        // Python's Jinja reads every line ending as "\n".
        environment
            .add_template_owned(NAME, without_generation_tags(&source.replace("\r\n", "\n")))
            .context("the chat template does not compile")?;
        let variables = Variables::of(&environment.get_template(NAME)?);
        let mut jinja = Jinja { environment, variables, call_opening: None };
        let render = |jinja: &Jinja, capabilities: &TemplateCapabilities, chat: &Chat| {
            let opens_reply = chat.ending == ChatEnding::ReplyHeader;
            jinja.run(capabilities, chat, &chat.messages, opens_reply).ok()
        };
        let mut capabilities = TemplateCapabilities::probe(
            source,
            is_tool_use,
            &|text| tokenizer.id_of(text).is_some(),
            |capabilities, chat| render(&jinja, capabilities, chat).unwrap_or_default(),
        );
        jinja.call_opening = call_words::probe_opening(capabilities.syntax, |chat| {
            render(&jinja, &capabilities, chat).unwrap_or_default()
        });
        capabilities.rules = TurnRules::probe(capabilities.rules, |rules, chat| {
            let capabilities = TemplateCapabilities { rules, ..capabilities };
            render(&jinja, &capabilities, chat).unwrap_or_default()
        });
        let is_harmony = capabilities.syntax == CallSyntax::Harmony;
        let thinking = ThinkingVariables::probe(source, is_harmony, |template_variables| {
            let question = Chat::from(vec![Message::new(Role::User, "a")]);
            render(&jinja, &capabilities, &Chat { template_variables, ..question })
        });
        let tags = capabilities.thinking_tags.into_iter().flat_map(|tags| [tags.open, tags.close]);
        let calls = capabilities.syntax.markers().into_iter();
        let controls = ControlTokens::new(tokenizer, |text| {
            source.contains(text)
                || tags.clone().chain(calls.clone()).chain(RESULT_TAGS).any(|it| it == text)
                || special_tokens.values().any(|token| token == text)
        })?;
        let shown_calls = calls.filter(|marker| tokenizer.special_id_of(marker).is_none());
        let reply_markers = tags.chain(shown_calls).collect();
        let turn_ends = turn_ends::probe(&capabilities, tokenizer, |messages| {
            render(&jinja, &capabilities, &messages.into()).unwrap_or_default()
        });
        let source = source.to_owned();
        Ok(Self {
            jinja,
            source,
            capabilities,
            thinking,
            controls,
            reply_markers,
            turn_ends,
            tool_use: None,
        })
    }

    /// The template that renders `chat`, chosen as transformers chooses it.
    pub(super) fn for_chat(&self, chat: &Chat) -> &Self {
        self.tool_use.as_deref().filter(|_| chat.offers_tools()).unwrap_or(self)
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub(super) fn turn_ends(&self) -> &[TokenId] {
        &self.turn_ends
    }

    pub(super) fn capabilities(&self) -> &TemplateCapabilities {
        &self.capabilities
    }

    /// The prompt has every message, and no control token but the template's own.
    pub fn render(&self, chat: &Chat) -> Result<RenderedChat, Failure> {
        self.for_chat(chat).render_itself(chat)
    }

    fn render_itself(&self, chat: &Chat) -> Result<RenderedChat, Failure> {
        self.check_variables(chat)?;
        let escaped = |escaper: Escaper| {
            let mut chat = escaper.chat(chat);
            self.thinking.translate(&mut chat.template_variables);
            chat
        };
        let plain = escaped(Escaper::default());
        let capabilities = place_every_message(self.capabilities, &plain, |capabilities, it| {
            self.text(capabilities, it)
        })?;
        let text = self.text(&capabilities, &plain)?;

        // A break can sway the template's logic, so breaks stay only if they stop a token.
        let tokens = self.controls.spelt_in(&text);
        let with_breaks = |in_prompt| {
            let broken = escaped(Escaper::breaking(&self.controls, in_prompt, &self.reply_markers));
            self.text(&capabilities, &broken).map(|text| (broken, text))
        };
        // The template may need a schema's key that is also part of a token's spelling.
        let (broken, broken_text) = with_breaks(&tokens).or_else(|_| with_breaks(&[]))?;
        Ok(if self.controls.spelt_in(&broken_text) == tokens {
            self.with_boundaries(&capabilities, &plain, text)
        } else {
            self.with_boundaries(&capabilities, &broken, broken_text)
        })
    }

    /// For tests of templates that write no messages.
    #[cfg(test)]
    pub(super) fn render_unchecked(&self, chat: &Chat) -> Result<String, Failure> {
        self.text(&TemplateCapabilities { rules: TurnRules::LENIENT, ..self.capabilities }, chat)
    }

    fn text(&self, capabilities: &TemplateCapabilities, chat: &Chat) -> Result<String, Failure> {
        match (chat.ending, &chat.messages[..]) {
            (ChatEnding::LastWords, [history @ .., last]) => {
                self.up_to_last_words(capabilities, chat, history, last)
            }
            (ending, messages) => {
                self.run(capabilities, chat, messages, ending == ChatEnding::ReplyHeader)
            }
        }
    }

    /// Templates mark no boundaries, so those are found by rendering two variants of the chat and
    /// seeing where each departs from it. A variant that the template refuses shares no bytes.
    fn with_boundaries(
        &self,
        capabilities: &TemplateCapabilities,
        chat: &Chat,
        text: String,
    ) -> RenderedChat {
        let history = match (chat.ending, &chat.messages[..]) {
            (ChatEnding::LastWords, [history @ .., _]) | (_, history) => history,
        };
        let shared_with = |variant: &[Message]| {
            self.run(capabilities, chat, variant, false).map_or("", |it| common_prefix(&text, &it))
        };
        // Whitespace before the user's words may join their first token, which varies.
        let opening_bytes = shared_with(&with_other_user(&chat.messages)).trim_end().len();
        let history_bytes = shared_with(history).len();
        RenderedChat { text, opening_bytes, history_bytes }
    }

    fn check_variables(&self, chat: &Chat) -> Result<(), Failure> {
        let globals = self.jinja.environment.globals().map(|(name, _)| name);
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
        capabilities: &TemplateCapabilities,
        chat: &Chat,
        history: &[Message],
        last: &Message,
    ) -> Result<String, Failure> {
        let marked = Message { content: last.content.clone() + OTHER_WORDS, ..last.clone() };
        let mut text = self.run(capabilities, chat, &[history, &[marked]].concat(), false)?;
        let end = text.rfind(OTHER_WORDS).filter(|_| last.tool_calls.is_empty());
        let unfit = || Failure::invalid("messages", "the last message cannot be continued");
        text.truncate(end.ok_or_else(unfit)?);
        Ok(text)
    }

    fn run(
        &self,
        capabilities: &TemplateCapabilities,
        chat: &Chat,
        messages: &[Message],
        opens_reply: bool,
    ) -> Result<String, Failure> {
        self.jinja.run(capabilities, chat, messages, opens_reply).map_err(|error| {
            Failure::invalid(
                "messages",
                unescape(&format!("refused by the chat template: {error}")),
            )
        })
    }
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
