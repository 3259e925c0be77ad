//! The commands other than `serve` and `chat`.

use std::process::Command;

use serde_json::{Value, json};
use slabserve_frontend::grpc::proto::GenerateRequest;
use tempfile::TempDir;

use crate::harness::{
    Ask, Daemon, Folder, Process, WEIGHTS, assert_mentions, greedy, slabserve, smollm2_folder,
};

fn generate(model: &Folder, flags: &str) -> Command {
    let mut command = slabserve(&format!("generate --device cpu --temp 0 -n 12 {flags} -m"));
    command.arg(model.as_ref());
    command
}

#[tokio::test]
async fn generate_prints_the_reply_alone_and_its_figures_on_stderr() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "").await;
    let templated = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
    for (flags, prompt) in [("-p Hi", templated), ("-p Hi --raw", "Hi")] {
        let request = GenerateRequest { prompt: Some(prompt.into()), ..greedy(vec![], 12) };
        let expected = daemon.generate(&request).await;
        let ended = Process::run(&mut generate(&model, flags)).await;
        assert_eq!(ended.stdout, expected.text);
        let prompt_count = format!("prompt: {} tokens", expected.usage.unwrap().prompt_tokens);
        let figures = [&prompt_count, "reply: 12 tokens", "tokens/s", "stop reason: length"];
        assert_mentions(&ended.stderr, &figures);
    }
}

#[tokio::test]
async fn generate_fails_with_nothing_on_stdout() {
    let model = Folder::tiny("llama");
    for (flags, cause) in [("-p Hi --ctx-size 4", "too long"), ("-p Hi --top-p 7", "top_p")] {
        let ended = Process::spawn(&mut generate(&model, flags)).ended().await;
        assert_eq!((ended.code, &*ended.stdout), (Some(1), ""));
        assert_mentions(&ended.stderr, &[cause]);
    }
}

#[tokio::test]
async fn a_model_without_a_template_suggests_raw() {
    let model = Folder::tiny("llama").with_text("tokenizer_config.json", "{}");
    let ended = Process::spawn(&mut generate(&model, "-p a")).ended().await;
    assert_mentions(&ended.stderr, &["no chat template. Pass --raw"]);
}

#[tokio::test]
async fn generate_prints_the_choices_that_grpc_gives_in_order() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "").await;
    let request = GenerateRequest { prompt: Some("Hi".into()), ..greedy(vec![], 12) };
    let options = json!({"temperature": 1, "seed": 3, "n": 3});
    let choices = daemon.generate(&request.sampled(options)).await.choices;
    let flags = "-p Hi --raw --ignore-eos --temp 1 --seed 3 --n 3";
    let ended = Process::run(&mut generate(&model, flags)).await;
    assert_eq!(ended.stdout, choices.iter().map(|it| format!("{}\n", it.text)).collect::<String>());
    assert_eq!(ended.stderr.matches("stop reason: length").count(), 3);
}

#[tokio::test]
async fn generate_follows_each_kind_of_format() {
    let model = Folder::tiny("llama")
        .with_text("schema", "\u{feff}{\"const\":\r\n 17}\r\n")
        .with_text("grammar", "\u{feff}root ::= \"a\" rest\r\nrest ::= \"b\"\r\n");
    let cases = [
        (r#"--json-schema {"const":"x"}"#, r#""x""#),
        ("--json-schema-file schema", "17"),
        (r#"--grammar start:"cd""#, "cd"),
        ("--grammar-file grammar", "ab"),
        ("--regex z{3}", "zzz"),
        ("--choice yes", "yes"),
    ];
    for (flags, answer) in cases {
        let mut command = generate(&model, &format!("-p Hi {flags}"));
        assert_eq!(Process::run(command.current_dir(&model)).await.stdout, answer, "{flags}");
    }
}

#[tokio::test]
async fn generate_puts_reasoning_on_stderr() {
    let template = "{{ messages[0].content }}{% if thinks %}<think>{% endif %}{# </think> #}";
    let model = Folder::tiny("llama").with_text("template", template);
    let flags = r#"-p Hi --chat-template-file template --chat-template-kwargs {"thinks":true}"#;
    let thought = Process::run(generate(&model, flags).current_dir(&model)).await;
    let raw = Process::run(&mut generate(&model, "--raw -p Hi<think>")).await;
    assert_eq!(thought.stdout, "");
    assert!(!raw.stdout.trim().is_empty());
    assert_mentions(&thought.stderr, &[raw.stdout.trim()]);
}

#[tokio::test]
async fn generate_gives_the_system_prompt_to_the_template() {
    let model = Folder::tiny("llama");
    let turns = "<|im_start|>system\nBrief<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n";
    let prompt = format!("{turns}<|im_start|>assistant\n");
    let raw = Process::run(generate(&model, "--raw").args(["-p", &prompt])).await;
    let chat = Process::run(&mut generate(&model, "--system Brief -p Hi")).await;
    assert_eq!(chat.stdout, raw.stdout);
}

#[tokio::test]
async fn completions_know_the_commands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = Process::run(slabserve("completions").arg(shell)).await.stdout;
        assert_mentions(&script, &["chat", "dry-multiplier"]);
    }
}

#[tokio::test]
async fn the_binary_needs_no_environment_and_no_particular_folder() {
    let (model, elsewhere) = (Folder::tiny("llama"), TempDir::new().unwrap());
    let usual = Process::run(&mut generate(&model, "-p Hi")).await;
    let bare = Process::run(generate(&model, "-p Hi").env_clear().current_dir(&elsewhere)).await;
    assert_eq!(bare.stdout, usual.stdout);
}

#[tokio::test]
async fn download_prints_a_folder_that_is_found_again_offline() {
    let folder = smollm2_folder().await;
    for file in ["config.json", "tokenizer.json", WEIGHTS] {
        assert!(folder.join(file).is_file(), "{file} is not in {folder:?}");
    }
    let offline = Process::run(slabserve("download").env("HF_HUB_OFFLINE", "1")).await;
    assert_eq!(offline.stdout, format!("{}\n", folder.display()));
}

#[tokio::test]
async fn bench_counts_what_the_daemon_counts() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "").await;
    let load = "--clients 4 --requests 10 --prompt 20 --reply 6 --token-ids 3:299";
    let mut bench = slabserve(&format!("bench --json --url {} {load}", daemon.url));
    let report: Value = serde_json::from_str(&Process::run(&mut bench).await.stdout).unwrap();
    let figures = ["requests", "failed", "prompt_tokens", "output_tokens"].map(|it| &report[it]);
    assert_eq!(json!(figures), json!([10, 0, 200, 60]));
    // `bench` may also send a request of its own to warm up.
    assert!(daemon.metrics().await.generated() >= 60);
}

#[tokio::test]
async fn an_ollama_name_is_explained_before_any_port_opens() {
    for line in ["serve llama3:8b --port 0 --grpc-port 0", "llama3:8b --port 0 --grpc-port 0"] {
        let ended = Process::spawn(&mut slabserve(line)).ended().await;
        assert_mentions(&ended.stderr, &["Hugging Face id", "ollama show --modelfile llama3:8b"]);
        assert!(!ended.stderr.contains("listening"), "{}", ended.stderr);
    }
}

#[cfg(not(any(target_os = "macos", feature = "cuda")))]
#[tokio::test]
async fn an_estimate_for_an_absent_gpu_asks_for_its_memory() {
    let model = Folder::tiny("llama");
    let ended =
        Process::spawn(slabserve("estimate --device gpu").arg(model.as_ref())).ended().await;
    assert_mentions(&ended.stderr, &["no GPU to measure", "--memory 80GiB"]);
}
