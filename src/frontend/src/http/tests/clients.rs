//! Bodies shaped like those that real clients send, with all that they add unasked.

use super::*;

#[tokio::test]
async fn load_generators_get_the_length_they_ask_for_and_its_usage() {
    let usage = json!({"include_usage": true, "continuous_usage_stats": true});
    let common = json!({"model": "m", "ignore_eos": true, "min_tokens": 2});
    let saying = |part| json!([{"role": "user", "content": [{"type": part, "text": "Hi"}]}]);
    let cases = [
        (
            CHAT,
            json!({"messages": saying("text"), "max_completion_tokens": 2,
                   "stream_options": usage}),
            "/usage/completion_tokens",
        ),
        (
            COMPLETIONS,
            json!({"prompt": "Hi", "max_tokens": 2, "stream_options": usage}),
            "/usage/completion_tokens",
        ),
        (
            RESPONSES,
            json!({"input": saying("input_text"), "max_output_tokens": 2}),
            "/response/usage/output_tokens",
        ),
    ];
    for (path, fields, count) in cases {
        let events = events("a", path, with(common.clone(), fields)).await;
        assert_eq!(column(&events, count).last().unwrap(), 2, "{path}");
    }
}

#[tokio::test]
async fn what_sdks_and_front_ends_add_is_accepted() {
    let schema = json!({
        "$defs": {"Town": {"type": "string", "maxLength": 6, "title": "Town"}},
        "type": "object", "title": "Trip", "additionalProperties": false, "required": ["to"],
        "properties": {"to": {"anyOf": [{"$ref": "#/$defs/Town"}, {"type": "null"}]}},
    });
    let strict = json!({"name": "Trip", "strict": true, "schema": schema});
    let openai = json!({
        "stream": false, "service_tier": "auto", "metadata": {"a": "b"}, "store": false,
        "user": "u", "prompt_cache_key": "k", "seed": 1, "stop": "\n", "top_k": 5,
        "response_format": {"type": "json_schema", "json_schema": strict},
    });
    let function = json!({"name": "w", "strict": true, "parameters": schema});
    let langchain = json!({
        "tools": [{"type": "function", "function": function}], "tool_choice": weather(),
        "parallel_tool_calls": false, "temperature": 0.0,
    });
    let coding_agent = json!({
        "input": "a", "store": false, "include": ["reasoning.encrypted_content"], "tools": [],
        "tool_choice": "auto", "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "text"}, "verbosity": "medium"}, "truncation": "disabled",
        "previous_response_id": null,
    });
    let anthropic = json!({
        "max_tokens": 8, "metadata": {"user_id": "u"}, "stop_sequences": ["!"], "system": "",
        "thinking": {"type": "adaptive"}, "tool_choice": {"type": "auto"},
        "context_management": {"edits": [{"keep": "all", "type": "clear_thinking_20251015"}]},
    });
    let llama_front_end = json!({
        "n_predict": -1, "n_keep": 0, "id_slot": -1, "cache_prompt": true, "min_keep": 0,
        "samplers": "edskypmxt", "dynatemp_range": 0.0, "dynatemp_exponent": 1.0, "grammar": "",
        "logit_bias": [], "seed": -1, "lora": [], "image_data": [], "timings_per_token": true,
    });
    for (path, request, expected) in [
        (CHAT, body(openai), "choices"),
        (CHAT, body(langchain), "choices"),
        (RESPONSES, coding_agent, "output"),
        (MESSAGES, body(anthropic), "content"),
        (RAW, body(llama_front_end), "tokens"),
    ] {
        assert!(answer("", path, request).await[expected].is_array());
    }
}

#[tokio::test]
async fn every_optional_field_may_be_null() {
    let (_server, client) = serve_tools(&ScriptedEngine::saying("")).await;
    let (_, document) = status_and_json(client.get("/openapi.json").await).await;
    let schemas = document["components"]["schemas"].as_object().unwrap().values();
    let fields = schemas.filter_map(|schema| schema["properties"].as_object()).flatten();
    let nulls = Value::from_iter(fields.map(|(name, _)| (name, Value::Null)));
    for path in [CHAT, COMPLETIONS, RESPONSES, MESSAGES, RAW] {
        let needed = if path == RESPONSES { json!({"input": "a"}) } else { body(json!({})) };
        let response = client.post(path, &with(nulls.clone(), needed)).await;
        let (status, json) = status_and_json(response).await;
        assert_eq!(status, 200, "{path}: {json}");
    }
}
