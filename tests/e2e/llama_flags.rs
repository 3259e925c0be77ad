//! Command lines written for llama-server, and flags as defaults for clients.

use serde_json::{Value, json};
use slabserve_frontend::grpc::proto::{GenerateRequest, GetModelRequest, Message};

use crate::harness::{Daemon, Folder, Process, WEIGHTS, assert_mentions, slabserve};

const PORTS: &str = "--port 0 --grpc-port 0";

#[tokio::test]
async fn a_llama_server_command_line_serves() {
    let model = Folder::tiny("llama");
    let flags = "-c 96 -np 2 -b 32 -t 1 -n 3 -ngl 99 -fa on -ctk q8_0 --jinja -dev none";
    let mut command = slabserve(&format!("{PORTS} {flags} --ignore-eos --alias tiny,small"));
    command.env("LLAMA_ARG_MODEL", model.as_ref()).env("LLAMA_ARG_CTX_SIZE", "64");
    let daemon = Daemon::launch(&mut command).await.ready().await;
    assert_eq!(daemon.process.logged("no meaning here: ").await, "-ngl -fa --jinja");
    let served = daemon.grpc().get_model(GetModelRequest::default()).await.unwrap().into_inner();
    assert_eq!((&*served.name, served.max_sequence_tokens), ("tiny", 96));
    let reply: Value = daemon.post_ok("/v1/completions", &json!({"prompt": "Hi"})).await;
    assert_eq!(reply["usage"]["completion_tokens"], 3);
}

#[tokio::test]
async fn what_cannot_work_stops_the_start_and_says_why() {
    let model = Folder::tiny("llama").with_text("broken", "{% if %}");
    let gguf = Folder::tiny("llama").without(WEIGHTS).with_text("q4.gguf", "");
    let cases = [
        (&gguf, "-m q4.gguf", 1, "q4.gguf is not a valid GGUF file"),
        (&gguf, "-m .", 1, "q4.gguf is not a valid GGUF file"),
        (&model, "-m . --rope-scale 2", 2, "--rope-scale is not supported"),
        (&model, "-m . --chat-template-file broken", 1, "does not compile"),
        (&model, "-m . --chat-template-file absent", 2, "--chat-template-file"),
        (&model, "-m . --regex (", 1, "bad reply flag"),
        (&model, "-m . --regex a --choice b", 2, "cannot be used with"),
    ];
    for (folder, flags, code, cause) in cases {
        let mut command = slabserve(&format!("{PORTS} --device cpu {flags}"));
        let ended = Process::spawn(command.current_dir(folder)).ended().await;
        assert_eq!(ended.code, Some(code), "{ended:?}");
        assert_mentions(&ended.stderr, &[cause]);
    }
}

#[tokio::test]
async fn a_request_outranks_the_template_variables_of_the_flags() {
    let template = "\u{feff}{{ a }}\r\n{{ b }} {{ enable_thinking }} {{ messages[0].content }}";
    let model = Folder::tiny("llama").with_text("template", template);
    let flags =
        r#"-m . --chat-template-file template --chat-template-kwargs {"a":1,"b":2} -rea off"#;
    let daemon = Daemon::launch(Daemon::command(flags).current_dir(&model)).await.ready().await;
    let request = GenerateRequest {
        messages: vec![Message { role: "user".into(), content: "Hi".into(), ..Message::default() }],
        chat_template_kwargs: Some(r#"{"b": 3}"#.into()),
        echo: true,
        max_tokens: Some(0),
        ..GenerateRequest::default()
    };
    let applied = daemon.grpc().apply_template(request.clone()).await.unwrap().into_inner();
    assert_eq!(applied.prompt, "1\n3 False Hi");
    assert_eq!(daemon.generate(&request).await.echo.unwrap().text, applied.prompt);

    let chat_template_kwargs = Some(r#"{"thinking": true}"#.into());
    let under_another_name = GenerateRequest { chat_template_kwargs, ..request };
    let applied = daemon.grpc().apply_template(under_another_name).await.unwrap().into_inner();
    assert_eq!(applied.prompt, "1\n2 True Hi");
}
