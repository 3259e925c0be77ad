//! A chat's next turn recomputes little of what it shares with the last one.

use serde_json::Value;
use slabserve_files::read_json;
use slabserve_frontend::grpc::proto::{GenerateRequest, Message, TokenizeRequest};

use crate::harness::{Ask, Daemon, Folder, assert_identical, cached, every_kind_of_state, greedy};

const MOST_RECOMPUTED: usize = 32;
const REPLY_TOKENS: usize = 70;
const SYSTEM: &str = "Answer as the harbour master would, in few words, and never guess at a time \
    or a tide that is not in the table. If the weather is bad, say so before anything else.";

#[tokio::test]
async fn a_turn_is_reused_when_the_template_keeps_the_reply() {
    check_turns("").await;
}

/// As in Qwen's templates, the reply opens with something that the history leaves out.
#[tokio::test]
async fn a_turn_is_reused_when_the_template_rewrites_the_reply() {
    check_turns("<think>\n").await;
}

#[tokio::test]
async fn a_new_chat_reuses_the_system_prompt() {
    for family in every_kind_of_state() {
        let chat = Chat::serve(family, "").await;
        let opening = |question| [message("system", SYSTEM), message("user", question)];
        let first = chat.say(&opening("When does the ferry leave?"), &[]).await;
        let second = chat.say(&opening("Is the tide in?"), &first.tokens).await;
        assert!(
            second.shared > 100 && second.recomputed <= MOST_RECOMPUTED,
            "{family}: {second:?}"
        );
    }
}

async fn check_turns(reply_opening: &'static str) {
    for family in every_kind_of_state() {
        let chat = Chat::serve(family, reply_opening).await;
        let mut messages = vec![message("system", SYSTEM), message("user", SYSTEM)];
        let mut last = chat.say(&messages, &[]).await;
        let mut recomputed = Vec::new();
        for question in ["And tomorrow?", SYSTEM, "Why?"] {
            messages.extend([message("assistant", &last.reply), message("user", question)]);
            let turn = chat.say(&messages, &last.tokens).await;
            let dropped = last.tokens.len() - turn.shared;
            if reply_opening.is_empty() {
                assert_eq!(dropped, 0, "{family}: the reply must be kept");
            } else {
                assert!(dropped > REPLY_TOKENS, "{family}: the reply must be rewritten");
            }
            recomputed.push(turn.recomputed);
            last = turn;
        }
        println!("{family} with {reply_opening:?} recomputes {recomputed:?} shared tokens");
        assert!(recomputed.iter().all(|&tokens| tokens <= MOST_RECOMPUTED));
    }
}

struct Chat {
    daemon: Daemon,
    family: &'static str,
    reply_opening: &'static str,
}

#[derive(Debug)]
struct Turn {
    reply: String,
    /// The prompt's tokens, followed by the reply's.
    tokens: Vec<u32>,
    /// The length of the prefix that the prompt shares with the last turn's tokens.
    shared: usize,
    /// How many of the shared tokens did not come from the cache.
    recomputed: usize,
}

impl Chat {
    async fn serve(family: &'static str, reply_opening: &'static str) -> Self {
        let model = speaking_digits(family).with_json("tokenizer_config.json", |config| {
            let template = config["chat_template"].as_str().unwrap();
            let opened = template.replace("assistant\n", &format!("assistant\n{reply_opening}"));
            config["chat_template"] = opened.into();
        });
        Self { daemon: Daemon::serve(&model, "").await, family, reply_opening }
    }

    /// Sends one turn, and checks that the reply is bit-identical to an uncached one.
    async fn say(&self, messages: &[Message], last_turn: &[u32]) -> Turn {
        let request = GenerateRequest { messages: messages.into(), ..greedy(vec![], REPLY_TOKENS) };
        let reply = self.daemon.generate(&request).await;
        let prompt = self.prompt_ids(messages).await;
        let cold = greedy(prompt.clone(), REPLY_TOKENS).salted(prompt.len());
        assert_identical(&reply, &self.daemon.generate(&cold).await, self.family);

        let shared = prompt.iter().zip(last_turn).take_while(|(new, old)| new == old).count();
        let recomputed = shared.checked_sub(cached(&reply)).expect("only shared tokens are cached");
        Turn { tokens: [prompt, reply.token_ids].concat(), reply: reply.text, shared, recomputed }
    }

    /// No route shows a chat's ids, so this does the template's work again.
    async fn prompt_ids(&self, messages: &[Message]) -> Vec<u32> {
        let turn = |it: &Message| format!("<|im_start|>{}\n{}<|im_end|>\n", it.role, it.content);
        let history = String::from_iter(messages.iter().map(turn));
        let text = format!("{history}<|im_start|>assistant\n{}", self.reply_opening);
        let request = TokenizeRequest { text, add_special_tokens: false, model: None };
        self.daemon.grpc().tokenize(request).await.unwrap().into_inner().token_ids
    }
}

fn message(role: &str, content: &str) -> Message {
    Message { role: role.into(), content: content.into(), ..Message::default() }
}

/// Random weights generate broken characters, whose text gives other tokens when it is sent back.
/// Digits never merge, so their text gives the same ones.
fn speaking_digits(family: &str) -> Folder {
    let model = Folder::tiny(family);
    let tokenizer: Value = read_json(&model.file("tokenizer.json")).unwrap();
    let id = |digit: u32| tokenizer["model"]["vocab"][digit.to_string()].as_u64().unwrap() as u32;
    model.with_own_head(|_, head| {
        let mut original = head.clone();
        head.values.fill(0.0);
        // One digit of each pair has a logit above zero, which is that of every other token.
        for digit in 0..5 {
            let row = original.row(id(digit));
            head.row(id(digit)).copy_from_slice(row);
            row.iter_mut().for_each(|weight| *weight = -*weight);
            head.row(id(digit + 5)).copy_from_slice(row);
        }
    })
}
