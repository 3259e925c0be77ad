use super::*;
use crate::http::openai::Responses;
use crate::request::{Failure, TokenEvent, ToolChoice};

fn offering_weather() -> Value {
    json!({"input": "a", "tools": [{"type": "function", "name": "w"}]})
}

#[test]
fn items_are_gathered_into_turns() {
    let chat = chat::<Responses>(json!({
        "instructions": "Be brief",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
            {"type": "reasoning", "summary": [],
             "content": [{"type": "reasoning_text", "text": "hm"}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Looking"}]},
            {"type": "function_call", "call_id": "c1", "name": "w", "arguments": r#"{"x":1}"#},
            {"type": "function_call_output", "call_id": "c1", "output": "sun"},
            {"type": "message", "role": "user", "content": "Thanks"},
        ],
        "tool_choice": {"type": "function", "name": "w"},
        "reasoning": {"effort": "low"},
    }));
    assert_eq!((chat.messages, chat.tool_choice), (exchange(), ToolChoice::Named("w".into())));
    assert_eq!(chat.template_variables["reasoning_effort"], "low");
}

#[test]
fn instructions_and_the_developers_words_are_one_turn() {
    let input = json!([{"role": "developer", "content": "b"}]);
    let chat = chat::<Responses>(json!({"instructions": "a", "input": input}));
    assert_eq!(chat.messages, [Message::new(Role::System, "a\nb")]);
}

#[tokio::test]
async fn a_whole_response_has_an_item_for_each_part_and_can_be_sent_back() {
    let response = answer(BUSY_REPLY, RESPONSES, offering_weather()).await;
    assert_eq!([&response["object"], &response["status"]], ["response", "completed"]);
    assert_eq!(response["tools"], offering_weather()["tools"]);
    assert_eq!(response["usage"]["output_tokens"], BUSY_REPLY.len() + 1);
    let items = response["output"].as_array().unwrap();
    assert_eq!(column(items, "/type"), ["reasoning", "message", "function_call"]);
    assert_eq!(column(items, "/content/0/text"), ["hm", "ok"]);

    let [turn] = &chat::<Responses>(json!({"input": items})).messages[..] else { panic!() };
    assert_eq!((turn.reasoning.as_deref(), &*turn.content), (Some("hm"), "ok"));
    assert_eq!(turn.tool_calls[0].arguments, r#"{"x":1}"#);
}

#[tokio::test]
async fn a_stream_announces_fills_and_closes_each_item() {
    let events = events(BUSY_REPLY, RESPONSES, offering_weather()).await;
    let expected = "created in_progress \
        output_item.added content_part.added reasoning_text.delta reasoning_text.done \
        content_part.done output_item.done \
        output_item.added content_part.added output_text.delta output_text.done \
        content_part.done output_item.done \
        output_item.added function_call_arguments.delta function_call_arguments.done \
        output_item.done completed";
    assert_eq!(outline(&events).join(" ").replace("response.", ""), expected);
    assert_eq!(column(&events, "/sequence_number"), Vec::from_iter(0..events.len()));

    let response = &events.last().unwrap()["response"];
    assert_eq!(response["id"], events[0]["response"]["id"]);
    for (index, text) in ["hm", "ok", r#"{"x":1}"#].into_iter().enumerate() {
        let item = &response["output"][index];
        let own = Vec::from_iter(events.iter().filter(|it| it["output_index"] == index).cloned());
        assert_eq!(joined(&own, "/delta"), text);
        assert_eq!((&own[0]["item"]["id"], &own.last().unwrap()["item"]), (&item["id"], item));
        assert!(column(&own, "/item_id").iter().all(|id| *id == item["id"]));
    }
}

#[tokio::test]
async fn the_length_limit_ends_the_stream_with_an_incomplete_response() {
    let events = events("abc", RESPONSES, json!({"input": "a", "max_output_tokens": 2})).await;
    let (last, response) = events.last().map(|last| (last, &last["response"])).unwrap();
    assert_eq!(last["type"], "response.incomplete");
    assert_eq!([&response["status"], &response["output"][0]["status"]], ["incomplete"; 2]);
    assert_eq!(response["incomplete_details"]["reason"], "max_output_tokens");
}

#[tokio::test]
async fn a_failure_ends_the_stream_visibly() {
    let engine = ScriptedEngine::stalling_after("");
    let (_server, client) = serve_tools(&engine).await;
    let response = client.post(RESPONSES, &json!({"input": "a", "stream": true})).await;
    engine.latest().await.events.send(TokenEvent::Failed(Failure::Internal("NaN".into()))).unwrap();
    let events = frames(response).await;
    assert_eq!(outline(&events)[2..], ["error", "response.failed"]);
    assert_eq!(events[2]["error"]["message"], "NaN");
    assert_eq!(events[3]["response"]["status"], "failed");
}

#[tokio::test]
async fn what_needs_state_or_other_tools_is_named() {
    let image = json!([{"role": "user", "content": [{"type": "input_image"}]}]);
    let cases = [
        (json!({"conversation": {"id": "c"}}), "conversation"),
        (json!({"background": true}), "background"),
        (json!({"truncation": "auto"}), "truncation"),
        (json!({"include": ["message.output_text.logprobs"]}), "include"),
        (json!({"tools": [{"type": "functoin"}]}), "tools[0].type"),
        (json!({"input": image}), "input[0].content[0].image_url"),
        (json!({"input": "a".repeat(200)}), "input"),
        (json!({"input": null}), "input"),
        (json!({"n": 2}), "n"),
    ];
    assert_refusals(RESPONSES, json!({"input": "a"}), &cases).await;
}
