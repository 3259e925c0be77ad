use reqwest::Method;

use super::*;
use crate::server::harness::listen_for;
use crate::service::TenantOptions;

#[tokio::test]
async fn keys_share_cached_prompts_only_if_the_tenants_file_lists_them_together() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "tenants.team.keys = ['c', 'd']").unwrap();
    let (api_key, tenants) = (vec!["a,b".into()], Some(file.path().into()));
    let callers = TenantOptions { api_key, tenants, ..TenantOptions::default() };
    let (engine, (server, client)) =
        (ScriptedEngine::saying(""), listen_for(callers, &options()).await);
    server.open(engine.service());
    let scope = async |key: &str, salt: Option<&str>| {
        let request = client.request(Method::POST, "/completion").bearer_auth(key);
        let response = request.json(&json!({"prompt": "a", "cache_salt": salt})).send().await;
        assert_eq!(response.unwrap().status(), 200);
        let request = engine.latest().await.request;
        (request.tenant, request.cache_scope)
    };
    for salt in [None, Some("salt")] {
        assert_eq!(scope("a", salt).await, scope("a", salt).await);
        assert_ne!(scope("a", salt).await, scope("b", salt).await);
        assert_ne!(scope("a", salt).await, scope("a", Some("other")).await);
        assert_eq!(scope("c", salt).await, scope("d", salt).await);
    }
}

#[tokio::test]
async fn slots_show_a_reply_only_to_its_key_and_to_keys_listed_with_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "tenants.team.keys = ['c', 'd']").unwrap();
    let (api_key, tenants) = (vec!["a,b".into()], Some(file.path().into()));
    let callers = TenantOptions { api_key, tenants, ..TenantOptions::default() };
    let (server, client) = listen_for(callers, &options()).await;
    server.open(ScriptedEngine::stalling_after("").service());
    let open = async |key: &str| {
        let request = client.request(Method::POST, "/completion").bearer_auth(key);
        request.json(&json!({"prompt": "a", "stream": true})).send().await.unwrap()
    };
    let _open = [open("a").await, open("c").await];
    for (key, busy) in [("a", 1), ("b", 0), ("c", 1), ("d", 1)] {
        let response = client.request(Method::GET, "/slots").bearer_auth(key).send().await;
        let slots: Vec<serde_json::Value> = response.unwrap().json().await.unwrap();
        assert_eq!(slots.iter().filter(|it| it["is_processing"] == true).count(), busy, "{key}");
    }
}
