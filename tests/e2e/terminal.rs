//! `slabserve chat`, at a terminal and from a pipe.

use std::fs::File;
use std::process::Command;

use slabserve_frontend::grpc::proto::{GenerateRequest, Message};

use crate::harness::{
    ConfigFile, Daemon, Ended, Folder, Process, ROOM_FOR_ENDLESS, Terminal, assert_mentions,
    greedy, model_table, slabserve,
};

const PROMPT: &str = "> ";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const UP: &str = "\x1b[A";
const LEFT: &str = "\x1b[D";

fn chat(model: &Folder, flags: &str) -> Command {
    let mut command = slabserve(&format!("chat --device cpu --threads 1 --temp 0 {flags}"));
    command.arg(model.as_ref());
    command
}

async fn piped(flags: &str, lines: &str) -> Ended {
    let model = Folder::tiny("llama").with_text("input", lines);
    let input = File::open(model.file("input")).unwrap();
    let ended = Process::reading(&mut chat(&model, flags), input).ended().await;
    assert_eq!(ended.code, Some(0), "{ended:?}");
    ended
}

#[tokio::test]
async fn ctrl_c_stops_the_reply_and_ctrl_d_leaves() {
    let model = Folder::tiny("llama");
    let mut terminal =
        Terminal::spawn(chat(&model, &format!("{ROOM_FOR_ENDLESS} --regex z{{999999}}")));
    for _ in 0..2 {
        terminal.until(PROMPT).await;
        terminal.press("Hi\r");
        terminal.until("zzz").await;
        terminal.press(CTRL_C);
    }
    terminal.until(PROMPT).await;
    terminal.press(&format!("never sent{CTRL_C}"));
    terminal.until("\n").await;
    assert!(!terminal.until(PROMPT).await.contains('z'));
    terminal.press(CTRL_D);
    assert_eq!(terminal.exit_code().await, Some(0));
}

#[tokio::test]
async fn lines_can_be_edited_and_recalled() {
    let model = Folder::tiny("llama");
    let mut command = chat(&model, "");
    // The template reveals its messages by raising an error that quotes them.
    command.args(["--chat-template", "{{ raise_exception('got ' + messages[-1].content + '!') }}"]);
    let mut terminal = Terminal::spawn(command);
    for (keys, sent) in [(format!("ac{LEFT}b\r"), "got abc!"), (format!("{UP}d\r"), "got abcd!")] {
        terminal.until(PROMPT).await;
        terminal.press(&keys);
        terminal.until(sent).await;
    }
}

#[tokio::test]
async fn a_model_cannot_drive_the_terminal() {
    let (model, text) = (Folder::tiny("llama"), "a\x1b]0;b\x07\u{9b}c");
    let mut command = chat(&model, "");
    command.args(["--choice", text]);
    let mut terminal = Terminal::spawn(command);
    terminal.until(PROMPT).await;
    terminal.press("Hi\r");
    terminal.until(r"a\u{1b}]0;b\u{7}\u{9b}c").await;
}

#[tokio::test]
async fn piped_lines_are_turns_of_one_conversation() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "--regex [a-z]{8}").await;
    let turn = |role: &str, content: &str| Message {
        role: role.into(),
        content: content.into(),
        ..Message::default()
    };
    let (mut messages, mut answers) = (vec![turn("system", "Brief")], Vec::new());
    for question in ["One", "Two"] {
        messages.push(turn("user", question));
        let request = GenerateRequest { messages: messages.clone(), ..greedy(vec![], 20) };
        answers.push(daemon.generate(&GenerateRequest { ignore_eos: false, ..request }).await.text);
        messages.push(turn("assistant", answers.last().unwrap()));
    }
    let lines = "One\r\n\nTwo\n/clear\nOne\n/exit\nThree\n";
    let ended = piped("--system Brief --regex [a-z]{8}", lines).await;
    assert_eq!(ended.stdout, format!("{0}\n{1}\n{0}\n", answers[0], answers[1]));
}

#[tokio::test]
async fn a_full_context_is_explained_and_survived() {
    let lines = format!("{}{}\nHi\n", "Hi\n".repeat(6), "x".repeat(200));
    let ended = piped("--ctx-size 96 --choice yes", &lines).await;
    assert_eq!(ended.stdout, "yes\n".repeat(7));
    assert_mentions(&ended.stderr, &["96 tokens is full: forgetting", "[not sent: ", "too long"]);
}

#[tokio::test]
async fn a_chat_with_a_daemon_says_and_forgets_what_a_local_one_does() {
    let (lines, flags) = ("Hello there\n".repeat(6), "-n 12 --ignore-eos --system Hi");
    let local = piped(&format!("--ctx-size 160 {flags}"), &lines).await;
    assert_mentions(&local.stderr, &["forgetting the oldest"]);

    let (first, llama) = (Folder::tiny("qwen2"), Folder::tiny("llama").with_text("input", &lines));
    let tables =
        [model_table("first", &first, ""), model_table("\"a&b\"", &llama, "ctx_size = 160")];
    let daemon = ConfigFile::new(&[&tables.concat(), "[tenants.a]\nkeys = 'sk-a'"]).serve().await;
    let chat = async |more: &str| {
        let mut command = slabserve(&format!("chat --url {} --temp 0 {flags} {more}", daemon.url));
        let input = File::open(llama.file("input")).unwrap();
        Process::reading(command.env("NO_PROXY", "*"), input).ended().await
    };
    let remote = chat("a&b --api-key sk-a").await;
    assert_eq!((remote.code, &remote.stdout), (Some(0), &local.stdout), "{remote:?}");
    assert_eq!(
        remote.stderr.matches("forgetting").count(),
        local.stderr.matches("forgetting").count()
    );

    for (more, mention) in [
        ("a&b", "--api-key"),
        ("absent --api-key sk-a", "only first, a&b"),
        ("--api-key sk-a --kv-tokens 64", "--kv-tokens"),
    ] {
        let ended = chat(more).await;
        assert!(ended.code == Some(1) && ended.stderr.contains(mention), "{ended:?}");
    }
}
