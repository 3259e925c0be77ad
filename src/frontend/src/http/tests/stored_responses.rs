use bytesize::ByteSize;
use reqwest::Method;

use super::*;
use crate::server::ListenOptions;
use crate::server::harness::{listen_for, serve};
use crate::service::TenantOptions;

async fn create(client: &Client, body: Value) -> Value {
    let (status, json) = status_and_json(client.post(RESPONSES, &body).await).await;
    assert_eq!(status, 200, "{json}");
    json
}

fn path(response: &Value, rest: &str) -> String {
    format!("{RESPONSES}/{}{rest}", response["id"].as_str().unwrap())
}

async fn prompt(engine: &ScriptedEngine) -> String {
    let ids = engine.latest().await.request.prompt;
    ids.into_iter().filter_map(|id| u8::try_from(id).ok()).map(char::from).collect()
}

#[tokio::test]
async fn a_previous_response_brings_its_conversation_but_not_its_instructions() {
    let engine = ScriptedEngine::saying("ok");
    let (_server, client) = serve(&engine).await;
    let first = create(&client, json!({"input": "a", "instructions": "old"})).await;
    let second = json!({"input": "b", "previous_response_id": first["id"], "stream": true});
    let events = frames(client.post(RESPONSES, &second).await).await;
    let second = &events.last().unwrap()["response"];
    assert_eq!((&second["store"], &second["previous_response_id"]), (&json!(true), &first["id"]));
    assert_eq!(&status_and_json(client.get(&path(second, "")).await).await.1, second);

    let deleted = client.request(Method::DELETE, &path(&first, "")).send().await.unwrap();
    assert_eq!(status_and_json(deleted).await.1["deleted"], true);
    assert_eq!(client.get(&path(&first, "")).await.status(), 404);
    let third = json!({"input": "c", "instructions": "new", "previous_response_id": second["id"]});
    create(&client, third.clone()).await;
    let turns = "[system]new[user]a[assistant]ok[user]b[assistant]ok[user]c[assistant]";
    assert_eq!(prompt(&engine).await, turns);

    let bad = with(third, json!({"input": [{"role": "cat", "content": "a"}]}));
    let (_, refusal) = status_and_json(client.post(RESPONSES, &bad).await).await;
    assert_eq!(refusal["error"]["param"], "input[0].role");
}

#[tokio::test]
async fn references_and_a_previous_response_give_the_prompt_of_the_items_themselves() {
    let engine = ScriptedEngine::saying(BUSY_REPLY);
    let (_server, client) = serve_tools(&engine).await;
    let (question, tools) =
        (json!({"role": "user", "content": "a"}), json!([{"type": "function", "name": "w"}]));
    let first = create(&client, json!({"input": [question], "tools": tools})).await;
    let [reasoning, message, call] = [0, 1, 2].map(|at| &first["output"][at]);
    let result =
        json!({"type": "function_call_output", "call_id": call["call_id"], "output": "sun"});
    let typed = json!({"type": "item_reference", "id": reasoning["id"]});
    for fields in [
        json!({"input": [question, reasoning, message, call, result]}),
        json!({"input": [question, typed, {"id": message["id"]}, {"id": call["id"]}, result]}),
        json!({"input": [result], "previous_response_id": first["id"]}),
    ] {
        create(&client, with(fields, json!({"tools": tools}))).await;
        assert_eq!(prompt(&engine).await, r#"(w)[user]a[assistant]ok{"x": 1}[tool]sun[assistant]"#);
    }
    // The scripted model spells its tags, and reasoning is known to begin at the first one's end.
    assert_eq!(first["usage"]["output_tokens_details"]["reasoning_tokens"], ">hm</think>".len());
}

#[tokio::test]
async fn input_items_come_in_pages_with_ids_types_and_parts() {
    let (_server, client) = serve(&ScriptedEngine::saying("b")).await;
    let first = create(&client, json!({"input": "a"})).await;
    let second = create(&client, json!({"input": "c", "previous_response_id": first["id"]})).await;
    let page = async |query: &str| {
        status_and_json(client.get(&path(&second, &format!("/input_items?{query}"))).await).await
    };
    let texts = |page: &Value| joined(page["data"].as_array().unwrap(), "/content/0/text");
    assert_eq!(texts(&page("").await.1), "cba");
    let (_, start) = page("order=asc&limit=2").await;
    assert_eq!((texts(&start), &start["has_more"]), ("ab".into(), &json!(true)));
    let content = json!([{"type": "input_text", "text": "a"}]);
    let expected =
        json!({"id": start["first_id"], "type": "message", "role": "user", "content": content});
    assert_eq!(start["data"][0], expected);
    let (_, end) = page(&format!("order=asc&after={}", start["last_id"].as_str().unwrap())).await;
    assert_eq!((texts(&end), &end["has_more"]), ("c".into(), &json!(false)));
    assert_eq!(
        [page("limit=0").await.0, page("order=up").await.0, page("after=x").await.0],
        [400, 400, 404]
    );
}

#[tokio::test]
async fn only_the_same_key_or_its_tenant_finds_a_response_and_only_if_it_was_stored() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "tenants.team.keys = ['c', 'd']").unwrap();
    let (api_key, tenants) = (vec!["a,b".into()], Some(file.path().into()));
    let (server, client) =
        listen_for(TenantOptions { api_key, tenants, ..Default::default() }, &options()).await;
    server.open(ScriptedEngine::saying("ok").service());
    let call = async |key: &str, method, path: &str, body: Value| {
        let request = client.request(method, path).bearer_auth(key).json(&body);
        status_and_json(request.send().await.unwrap()).await
    };
    for (owner, store, other, expected) in [
        ("a", true, "a", 200),
        ("a", false, "a", 404),
        ("a", true, "b", 404),
        ("a", true, "c", 404),
        ("c", true, "d", 200),
    ] {
        let (_, made) =
            call(owner, Method::POST, RESPONSES, json!({"input": "a", "store": store})).await;
        assert_eq!(made["store"], store);
        for (method, path, body) in [
            (
                Method::POST,
                RESPONSES.into(),
                json!({"input": "b", "previous_response_id": made["id"]}),
            ),
            (
                Method::POST,
                RESPONSES.into(),
                json!({"input": [{"role": "user", "content": "a"}, {"id": made["output"][0]["id"]}, {"role": "user", "content": "b"}]}),
            ),
            (Method::GET, path(&made, ""), Value::Null),
            (Method::GET, path(&made, "/input_items"), Value::Null),
            (Method::DELETE, path(&made, ""), Value::Null),
        ] {
            assert_eq!(
                call(other, method, &path, body).await.0,
                expected,
                "{owner} {other} {path}"
            );
        }
    }
}

#[tokio::test]
async fn the_stores_size_and_the_limit_on_bodies_hold() {
    let [max_body, response_store_size] = [ByteSize::kb(20), ByteSize::kb(10)];
    let (server, client) =
        listen(&ListenOptions { max_body, response_store_size, ..options() }).await;
    server.open(ScriptedEngine::saying("ok").service());
    let padded =
        |bytes| json!({"input": [{"role": "user", "content": "a", "pad": "x".repeat(bytes)}]});
    assert_eq!(create(&client, padded(11_000)).await["store"], false);

    let stored = create(&client, padded(5000)).await;
    let (_, list) = status_and_json(client.get(&path(&stored, "/input_items")).await).await;
    let repeated = json!({"input": vec![json!({"id": list["first_id"]}); 5]});
    let (status, refusal) = status_and_json(client.post(RESPONSES, &repeated).await).await;
    assert!(status == 413 && refusal.to_string().contains("--max-body"), "{refusal}");
}

#[tokio::test]
async fn a_refused_request_evicts_nothing() {
    let response_store_size = ByteSize::kb(10);
    let (server, client) = listen(&ListenOptions { response_store_size, ..options() }).await;
    server.open(ScriptedEngine::saying("ok").service());
    let input = json!([{"role": "user", "content": "a", "pad": "x".repeat(5000)}]);
    let stored = create(&client, json!({"input": input})).await;
    assert_eq!(client.post(RESPONSES, &json!({"input": "a".repeat(5000)})).await.status(), 400);
    assert_eq!(client.get(&path(&stored, "")).await.status(), 200);
}

#[tokio::test]
async fn an_id_that_the_client_chose_refers_to_the_newest_stored_item_that_has_it() {
    let engine = ScriptedEngine::saying("ok");
    let (_server, client) = serve(&engine).await;
    let saying = |text| json!({"input": [{"id": "mine", "role": "user", "content": text}]});
    let (old, new) = (create(&client, saying("a")).await, create(&client, saying("b")).await);
    let reference = json!({"input": [{"type": "item_reference", "id": "mine"}], "store": false});
    for (response, expected) in [(new, "[user]b[assistant]"), (old, "[user]a[assistant]")] {
        let (_, list) = status_and_json(client.get(&path(&response, "/input_items")).await).await;
        assert_eq!(list["first_id"], "mine");
        create(&client, reference.clone()).await;
        assert_eq!(prompt(&engine).await, expected);
        client.request(Method::DELETE, &path(&response, "")).send().await.unwrap();
    }
    assert_eq!(client.post(RESPONSES, &reference).await.status(), 404);
}
