use super::*;
use crate::http::llama_server::RawCompletion;
use crate::request::{Sampling, SamplingOptions};
use crate::server::harness::serve;
use crate::service::scripted::LIMITS;
use crate::text::fixtures::{BOS, EOS, TEMPLATE};

fn sampling(fields: Value) -> Sampling {
    Sampling::resolve(&job::<RawCompletion>(body(fields)).options.sampling).unwrap()
}

#[tokio::test]
async fn a_mixed_prompt_gets_bos_only_if_it_starts_with_text() {
    let engine = ScriptedEngine::saying("");
    let (_server, client) = serve(&engine).await;
    for (prompt, ids) in [
        (json!([5, "a", 9]), vec![5, 97, 9]),
        (json!(["a", 9]), vec![BOS, 97, 9]),
        (json!({"prompt_string": "a"}), vec![BOS, 97]),
    ] {
        assert_eq!(client.post(RAW, &json!({"prompt": prompt})).await.status(), 200);
        assert_eq!(engine.latest().await.request.prompt, ids);
    }
}

#[tokio::test]
async fn several_replies_come_as_a_list() {
    let results = answer("!", RAW, json!({"prompt": ["a", [98, "c"]], "n_cmpl": 2})).await;
    let results = results.as_array().unwrap();
    assert_eq!(column(results, "/index"), [0, 1, 2, 3]);
    assert_eq!(column(results, "/prompt"), ["a", "a", "bc", "bc"]);
}

#[tokio::test]
async fn a_result_says_how_it_ended_whole_or_streamed() {
    let nearly_full = vec![1; LIMITS.max_sequence_tokens - 1];
    for (fields, content, stop_type, word, truncated) in [
        (json!({}), "a\nb", "eos", "", false),
        (json!({"stop": ["b"]}), "a\n", "word", "b", false),
        (json!({"n_predict": 1}), "a", "limit", "", false),
        (json!({"prompt": nearly_full}), "a", "limit", "", true),
    ] {
        let whole = answer("a\nb", RAW, body(fields.clone())).await;
        let chunks = events("a\nb", RAW, body(fields)).await;
        assert_eq!((&whole["content"], &*joined(&chunks, "/content")), (&json!(content), content));
        let (last, earlier) = chunks.split_last().unwrap();
        assert!(earlier.iter().all(|chunk| chunk["stop"] == false));
        let summary = json!({
            "stop": true, "stop_type": stop_type, "stopping_word": word, "truncated": truncated,
            "has_new_line": content.contains('\n'), "tokens": [],
        });
        for result in [&whole, last] {
            assert_eq!(with(result.clone(), summary.clone()), *result);
        }
    }
}

#[tokio::test]
async fn tokens_and_probabilities_come_on_request() {
    let result = answer("a", RAW, body(json!({"return_tokens": true, "n_probs": 1}))).await;
    assert_eq!(result["tokens"], json!([97, EOS]));
    let token = json!({"id": 97, "token": "a", "logprob": -0.1, "bytes": [97]});
    let position = with(token.clone(), json!({"top_logprobs": [token]}));
    assert_eq!(result["completion_probabilities"][0], position);
}

#[tokio::test]
async fn only_this_route_counts_the_prompt_for_penalties() {
    let engine = ScriptedEngine::saying("");
    let (_server, client) = serve(&engine).await;
    for (path, counts_prompt) in [(RAW, true), ("/completions", true), (COMPLETIONS, false)] {
        assert_eq!(client.post(path, &body(json!({"presence_penalty": 1}))).await.status(), 200);
        assert_eq!(engine.latest().await.request.sampling.penalties.counts_prompt, counts_prompt);
    }
}

#[test]
fn a_negative_temperature_is_greedy() {
    assert_eq!(sampling(json!({"temperature": -1})).temperature, 0.0);
}

#[test]
fn a_sampler_that_the_list_leaves_out_is_off() {
    for samplers in [json!(["top-k", "tfs_z", "temp"]), json!("kft")] {
        let it =
            sampling(json!({"samplers": samplers, "top_k": 3, "top_p": 0.5, "temperature": 2}));
        assert_eq!((it.filters.top_k, it.filters.top_p, it.temperature), (Some(3), 1.0, 2.0));
    }
}

#[test]
fn a_prompt_that_may_not_use_the_cache_shares_it_with_nobody() {
    let salt = || job::<RawCompletion>(body(json!({"cache_prompt": false}))).options.cache_salt;
    assert_ne!(salt(), salt());
}

#[tokio::test]
async fn the_defaults_in_props_mean_the_same_when_sent_back() {
    let engine = ScriptedEngine::saying("");
    let (server, client) = listen(&options()).await;
    let sampling = SamplingOptions { top_k: Some(7), ..SamplingOptions::default() };
    server.open(engine.service_with(&[], Settings { sampling, ..Settings::default() }));
    let (_, props) = status_and_json(client.get("/props").await).await;
    assert_eq!([&props["chat_template"], &props["eos_token"]], [TEMPLATE, "</s>"]);
    assert_eq!(props["total_slots"], LIMITS.max_num_seqs);
    let params = &props["default_generation_settings"]["params"];
    assert_eq!([&params["top_k"], &params["seed"]], [7, u32::MAX]);

    let mut settled = Vec::new();
    for fields in [json!({}), params.clone()] {
        let (_, result) = status_and_json(client.post(RAW, &body(fields)).await).await;
        assert_eq!(result["generation_settings"], *params);
        let mut sampling = engine.latest().await.request.sampling;
        sampling.seed = 0;
        settled.push(sampling);
    }
    assert_eq!(settled[0], settled[1]);
}

#[tokio::test]
async fn slots_give_counts_and_never_a_prompt() {
    let (_server, client) = serve(&ScriptedEngine::stalling_after("a")).await;
    let request = json!({"prompt": "secret", "n_predict": 5, "stream": true});
    let mut first = client.post(RAW, &request).await;
    first.chunk().await.unwrap();
    let (_, slots) = status_and_json(client.get("/slots?fail_on_no_slot=1").await).await;
    let busy = json!({
        "id": 0, "n_ctx": 128, "is_processing": true, "id_task": 0, "n_prompt_tokens": 7,
        "next_token": [{"has_next_token": true, "n_remain": 4, "n_decoded": 1}],
    });
    assert_eq!(slots[0], busy);
    assert_eq!(slots[3], json!({"id": 3, "n_ctx": 128, "is_processing": false}));

    let _others = client.post(RAW, &with(request, json!({"n_cmpl": 3}))).await;
    assert_eq!(client.get("/slots?fail_on_no_slot=1").await.status(), 503);
    assert_eq!(client.get("/slots").await.status(), 200);
}

#[tokio::test]
async fn text_and_tokens_convert_both_ways() {
    let tokens = async |fields| answer("", "/tokenize", fields).await["tokens"].take();
    assert_eq!(tokens(json!({"content": "a</s>"})).await, json!([97, EOS]));
    assert_eq!(tokens(json!({"content": "a", "add_special": true})).await, json!([BOS, 97]));
    let pieces = tokens(json!({"content": "aé", "with_pieces": true})).await;
    assert_eq!(pieces[0], json!({"id": 97, "piece": "a"}));
    assert_eq!(pieces[1], json!({"id": 0xc3, "piece": [0xc3]}));
    let text = answer("", "/detokenize", json!({"tokens": [0xc3, 0xa9, EOS]})).await;
    assert_eq!(text, json!({"content": "é</s>"}));
}

#[tokio::test]
async fn a_template_is_applied_with_the_options_of_a_chat() {
    let request = body(json!({"tools": [weather()], "add_generation_prompt": false}));
    assert_eq!(answer("", "/apply-template", request).await, json!({"prompt": "(w)[user]a"}));
}

#[tokio::test]
async fn a_bad_or_unsupported_field_is_named() {
    let cases = [
        (json!({"prompt": [5, 300]}), "prompt"),
        (json!({"prompt": [5, [6]]}), "prompt"),
        (json!({"prompt": []}), "prompt"),
        (json!({"prompt": [[["a"]]]}), "prompt"),
        (
            json!({"prompt": {"prompt_string": "a", "multimodal_data": ["x"]}}),
            "prompt.multimodal_data",
        ),
        (json!({"samplers": ["temperature", "top_k"]}), "samplers"),
        (json!({"adaptive_target": 0.5}), "adaptive_target"),
        (json!({"post_sampling_probs": true}), "post_sampling_probs"),
        (json!({"n_cmpl": 0}), "n_cmpl"),
    ];
    assert_refusals(RAW, body(json!({})), &cases).await;
    let cases = [(json!({}), "content"), (json!({"parse_special": false}), "parse_special")];
    assert_refusals("/tokenize", json!({}), &cases).await;
    assert_refusals("/detokenize", json!({}), &[(json!({"tokens": [300]}), "tokens")]).await;
}
