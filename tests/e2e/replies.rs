//! What a reply holds and where it ends, with real tokens behind it.

use serde_json::{Value, json};
use slabserve_frontend::grpc::proto::{DetokenizeRequest, GenerateRequest, TokenizeRequest};

use crate::harness::{Ask, Daemon, Folder, KNOWN_IDS, collect, events, greedy, prompt, reference};

/// Random weights generate any byte, so these replies are full of split and broken characters.
#[tokio::test]
async fn streams_add_up_to_the_whole_reply() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "--seed 3 --temp 3 --no-prefix-cache").await;
    let mut chat = json!({
        "messages": [{"role": "user", "content": "🦊語"}], "max_tokens": 300, "ignore_eos": true,
    });
    let whole = daemon.post_ok("/v1/chat/completions", &chat).await;
    let text = whole["choices"][0]["message"]["content"].as_str().unwrap();
    assert!(text.chars().any(|c| !c.is_ascii() && c != char::REPLACEMENT_CHARACTER));

    (chat["stream"], chat["stream_options"]) = (true.into(), json!({"include_usage": true}));
    let events = events(daemon.post("/v1/chat/completions", &chat).await).await;
    let [chunks @ .., last, usage, done] = &events[..] else { panic!("{events:?}") };
    let delta = |chunk: &Value| chunk["choices"][0]["delta"].clone();
    let piece = |chunk| delta(chunk)["content"].as_str().unwrap_or_default().to_owned();
    assert_eq!(chunks.iter().map(piece).collect::<String>(), text);
    assert_eq!(delta(&chunks[0])["role"], "assistant");
    assert!(chunks.iter().all(|chunk| chunk["choices"][0]["finish_reason"].is_null()));
    assert_eq!(last["choices"][0]["finish_reason"], "length");
    assert_eq!((&usage["choices"], &usage["usage"]), (&json!([]), &whole["usage"]));
    assert_eq!(usage["usage"]["completion_tokens"], 300);
    assert_eq!(done, "[DONE]");

    let request = greedy(prompt(3, 0), 300).sampled(json!({}));
    assert_eq!(collect(daemon.stream(&request).await).await, daemon.generate(&request).await);
}

#[tokio::test]
async fn a_stop_string_cuts_the_text_and_a_near_miss_is_flushed() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "").await;
    let request = greedy(prompt(3, 0), 60).sampled(json!({"seed": 1}));
    let text = daemon.generate(&request).await.text;
    let characters: Vec<_> = text.chars().collect();
    let stop = String::from_iter(&characters[20..26]);
    let near_miss = String::from_iter(&characters[characters.len() - 3..]) + "never";
    for (stop, kept, reason) in
        [(&stop, text.find(&stop).unwrap(), "stop"), (&near_miss, text.len(), "length")]
    {
        let request = GenerateRequest { stop: vec![stop.clone()], ..request.clone() };
        let reply = collect(daemon.stream(&request).await).await;
        assert_eq!((&*reply.text, &*reply.finish_reason), (&text[..kept], reason));
    }
    daemon.await_metrics(|now| now.is_idle()).await;
}

#[tokio::test]
async fn every_form_of_a_prompt_gives_the_same_reply() {
    let model = Folder::tiny("qwen2");
    let daemon = Daemon::serve(&model, "--temp 0 -n 12").await;
    let text = "The ferry left at seven";
    let request = TokenizeRequest { text: text.into(), add_special_tokens: true, model: None };
    let ids = daemon.grpc().tokenize(request).await.unwrap().into_inner().token_ids;
    let expected = daemon.generate(&greedy(ids.clone(), 12)).await.text;
    for (prompt, choice) in [
        (json!(text), 0),
        (json!(ids), 0),
        (json!(["other", text]), 1),
        (json!([[5], [9], ids]), 2),
    ] {
        let body = json!({"prompt": prompt, "ignore_eos": true});
        let reply = daemon.post_ok("/v1/completions", &body).await;
        assert_eq!(reply["choices"][choice]["text"], expected, "{prompt}");
    }
}

#[tokio::test]
async fn any_of_the_end_tokens_ends_the_reply_unseen() {
    let case = reference::tiny("llama").remove(0);
    let (end, said) = (case.tokens[5], &case.tokens[..5]);
    for (file, ids) in [("generation_config.json", json!([2, end])), ("config.json", json!(end))] {
        let model = Folder::tiny("llama").with_json(file, |config| config["eos_token_id"] = ids);
        let daemon = Daemon::serve(&model, "").await;
        let ignoring = greedy(case.prompt.clone(), case.tokens.len());
        assert_eq!(daemon.generate(&ignoring).await.token_ids, case.tokens);

        let reply = daemon.generate(&GenerateRequest { ignore_eos: false, ..ignoring }).await;
        let request = DetokenizeRequest { token_ids: said.into(), model: None };
        let text = daemon.grpc().detokenize(request).await.unwrap().into_inner().text;
        assert_eq!((&*reply.finish_reason, &reply.text), ("stop", &text), "{file}");
        assert_eq!(reply.token_ids, [said, &[end]].concat());
        assert_eq!(reply.usage.unwrap().completion_tokens, 6);
        assert!(daemon.metrics().await.is_idle());
    }
}

#[tokio::test]
async fn a_sampled_id_that_the_tokenizer_lacks_gives_no_text() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "").await;
    let case = reference::tiny("llama").remove(1);
    assert!(case.tokens[0] >= KNOWN_IDS, "this case must begin with such an id");
    let reply = daemon.generate(&greedy(case.prompt.clone(), 1)).await;
    assert_eq!((&*reply.token_ids, &*reply.text), (&case.tokens[..1], ""));

    let body = json!({"prompt": case.prompt, "max_tokens": 1, "temperature": 0, "logprobs": 20});
    let choice = &daemon.post_ok("/v1/completions", &body).await["choices"][0];
    assert_eq!((&choice["text"], &choice["logprobs"]["tokens"]), (&json!(""), &json!([""])));
}

#[tokio::test]
async fn no_reply_passes_max_tokens_or_the_servers_cap() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "--n-predict 9 --batch-size 16").await;
    for (max_tokens, expected) in [(0, 0), (1, 1), (7, 7), (50, 9), (-1, 9)] {
        let body = json!({"prompt": prompt(40, 0), "max_tokens": max_tokens, "ignore_eos": true});
        let reply = daemon.post_ok("/v1/completions", &body).await;
        assert_eq!(reply["usage"]["completion_tokens"], expected);
        assert_eq!(reply["choices"][0]["finish_reason"], "length");
        assert!(daemon.metrics().await.is_idle());
    }
    let empty = collect(daemon.stream(&greedy(prompt(40, 0), 0)).await).await;
    assert_eq!((&*empty.text, &*empty.finish_reason), ("", "length"));
    assert_eq!(empty.usage.unwrap().total_tokens, 40);
}
