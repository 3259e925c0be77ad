//! Models from a hub on loopback: what is refused before its weights are fetched, and what starts.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::Path;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;
use tempfile::TempDir;

use crate::harness::gguf::Gguf;
use crate::harness::{Ended, Folder, Process, WEIGHTS, assert_mentions, files_in, slabserve};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// It has the one repository `acme/tiny`, and comes with an empty cache.
struct Hub {
    endpoint: String,
    cache: TempDir,
}

impl Hub {
    async fn with(files: impl IntoIterator<Item = (impl ToString, Vec<u8>)>) -> Self {
        let files = files.into_iter().map(|(name, bytes)| (name.to_string(), bytes));
        let files = Arc::new(BTreeMap::from_iter(files));
        let listing = Vec::from_iter(files.iter().enumerate().map(|(index, (name, bytes))| {
            json!({"type": "file", "path": name, "size": bytes.len(), "oid": format!("{index:040}")})
        }));
        let revision = Json(json!({"id": "acme/tiny", "sha": COMMIT}));
        let file = move |Path((_, name)): Path<(String, String)>| {
            std::future::ready(files[name.as_str()].clone())
        };
        let router = Router::new()
            .route("/api/models/acme/tiny/revision/main", get(revision))
            .route("/api/models/acme/tiny/tree/{commit}", get(Json(listing)))
            .route("/acme/tiny/resolve/{commit}/{*name}", get(file));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, router).into_future());
        Self { endpoint, cache: TempDir::new().unwrap() }
    }

    async fn of_folder(folder: Folder) -> Self {
        let names = ["config.json", "tokenizer.json", WEIGHTS];
        Self::with(names.map(|name| (name, fs::read(folder.file(name)).unwrap()))).await
    }

    async fn run(&self, arguments: &str) -> Ended {
        let mut command = slabserve(arguments);
        command.env("HF_ENDPOINT", &self.endpoint).env("HF_HUB_CACHE", self.cache.path());
        command.env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").env("NO_PROXY", "127.0.0.1");
        Process::spawn(&mut command).ended().await
    }

    fn cached(&self, name: &str) -> PathBuf {
        self.cache.path().join("models--acme--tiny/snapshots").join(COMMIT).join(name)
    }
}

#[tokio::test]
async fn a_tag_downloads_its_file_and_then_needs_no_network() {
    let [plain, small] = ["llama", "llama-q8"].map(|name| Gguf::tiny(name).bytes());
    let hub = Hub::with([("tiny-F32.gguf", plain), ("tiny-Q8_0.gguf", small)]).await;
    let estimate = hub.run("estimate --device cpu --memory 4GiB acme/tiny:Q8_0").await;
    assert_eq!(estimate.code, Some(0), "{estimate:?}");
    assert!(!hub.cached("tiny-Q8_0.gguf").exists());

    let mut replies = Vec::new();
    for model in [
        "-hf acme/tiny:Q8_0",
        "--offline hf.co/acme/tiny:q8_0",
        "--offline -hf acme/tiny -hff tiny-Q8_0.gguf",
    ] {
        let ended = hub.run(&format!("generate --device cpu --temp 0 -n 8 -p Hi {model}")).await;
        assert_eq!(ended.code, Some(0), "{ended:?}");
        replies.push(ended.stdout);
    }
    assert!(replies.iter().all(|reply| *reply == replies[0]));
    assert!(!hub.cached("tiny-F32.gguf").exists());
}

#[tokio::test]
async fn a_gguf_file_that_cannot_be_served_is_refused_by_its_header() {
    let llama = || Gguf::tiny("llama");
    for (model, causes) in [
        (llama().with_renamed("llama", "alpac"), ["\"alpac\"", "qwen3moe"]),
        (llama().with_patch("blk.1.attn_k.weight", 20, &[16]), ["IQ2_XXS", "Q4_K_M"]),
        (llama().with_renamed("gpt-2", "gpt-9"), ["\"gpt-9\"", "llama-bpe"]),
        (llama().with_key("block_count", 3), ["no tensor", "layers.2"]),
    ] {
        let hub = Hub::with([("tiny.gguf", model.bytes())]).await;
        let ended = hub.run("download acme/tiny").await;
        assert_mentions(&ended.stderr, &causes);
        assert_mentions(&ended.stderr, &["weights were not downloaded"]);
        assert!(!hub.cached("tiny.gguf").exists());
    }
}

#[tokio::test]
async fn safetensors_are_fetched_only_if_their_config_can_be_served() {
    for (fields, causes) in [
        (json!({"model_type": "alpaca"}), ["\"alpaca\"", "qwen3_moe"]),
        (json!({"quantization_config": {"quant_method": "bitsandbytes"}}), ["bitsandbytes", "AWQ"]),
        (json!({"rope_scaling": {"rope_type": "spiral"}}), ["\"spiral\"", "yarn"]),
    ] {
        let hub = Hub::of_folder(Folder::tiny("llama").with_config(fields)).await;
        let ended = hub.run("download acme/tiny").await;
        assert_mentions(&ended.stderr, &causes);
        assert_mentions(&ended.stderr, &["weights were not downloaded"]);
        assert!(!hub.cached(WEIGHTS).exists());
    }
    for family in ["llama", "qwen3_5", "gpt_oss"] {
        let hub = Hub::of_folder(Folder::tiny(family)).await;
        let ended = hub.run("download acme/tiny").await;
        assert!(hub.cached(WEIGHTS).exists(), "{ended:?}");
    }
}

#[tokio::test]
async fn an_embedding_model_comes_with_its_modules_and_an_estimate_fetches_only_their_configs() {
    let folder = Folder::pooling("bert-dense");
    let read = |name: String| (name.clone(), fs::read(folder.file(&name)).unwrap());
    let hub = Hub::with(files_in(folder.as_ref()).into_iter().map(read)).await;
    let estimate = hub.run("estimate --device cpu --memory 4GiB acme/tiny").await;
    assert_mentions(&estimate.stdout, &["32 of 300 tokens"]);
    assert!(hub.cached("2_Dense/config.json").exists() && !hub.cached(WEIGHTS).exists());

    assert_eq!(hub.run("download acme/tiny").await.code, Some(0));
    let mut missing = files_in(folder.as_ref());
    missing.retain(|name| !hub.cached(name).exists());
    assert_eq!(missing, ["reference.json"]);
    fs::remove_file(hub.cached("1_Pooling/config.json")).unwrap();
    let offline = hub.run("download --offline acme/tiny").await;
    assert_mentions(&offline.stderr, &["lacks 1_Pooling/config.json"]);
}

#[tokio::test]
async fn a_model_that_is_removed_is_no_longer_listed_or_served_and_leaves_no_weights() {
    let hub = Hub::of_folder(Folder::tiny("llama")).await;
    assert_eq!(hub.run("download acme/tiny").await.code, Some(0));
    let blob = hub.cached(WEIGHTS).canonicalize().unwrap();
    assert_mentions(&hub.run("list").await.stdout, &["acme/tiny", "complete"]);

    assert_mentions(&hub.run("remove acme/tiny").await.stdout, &["removed acme/tiny", "KiB"]);
    assert!(!blob.exists() && !hub.run("list").await.stdout.contains("acme"));
    for arguments in ["remove acme/tiny", "generate --offline -p Hi acme/tiny"] {
        let ended = hub.run(arguments).await;
        assert_eq!(ended.code, Some(1), "{ended:?}");
        assert_mentions(&ended.stderr, &["acme/tiny"]);
    }
}
