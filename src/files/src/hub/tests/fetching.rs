//! What is fetched, where it goes, and what a refusal says.

use super::*;

#[tokio::test]
async fn every_home_of_the_chat_template_is_fetched_and_nothing_needless() {
    let needed = [
        "chat_template.jinja",
        "chat_template.json",
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ];
    let needless = [
        "README.md",
        "consolidated.safetensors",
        "models/old.safetensors",
        "onnx/model.onnx",
        "pytorch_model.bin",
    ];
    let fixture = Fixture::new(&[&needed[..], &needless[..]].concat()).await;
    fixture.expect_intact(&needed).await;
    assert_eq!(names_in(&fixture.snapshot()), needed);
    assert_eq!(fixture.hub.state().downloads.len(), needed.len());
}

#[tokio::test]
async fn a_tekken_file_is_fetched_only_in_place_of_the_usual_tokenizer() {
    let both = Fixture::new(&["model.safetensors", "tekken.json"]).await;
    assert!(!both.locate().await.unwrap().join("tekken.json").exists());

    let mut only = Fixture::new(&["model.safetensors", "tekken.json"]).await;
    only.hub.state().files.remove("tokenizer.json");
    only.expect_intact(&["tekken.json"]).await;
    only.settings.offline = true;
    only.expect_intact(&["tekken.json"]).await;
}

#[tokio::test]
async fn the_cache_has_the_standard_layout() {
    let fixture = Fixture::single_file().await;
    assert_eq!(fixture.locate().await.unwrap(), fixture.snapshot());
    assert_eq!(fs::read_to_string(fixture.cached("refs/main")).unwrap(), COMMIT);
    let hash = blob_name("model.safetensors", &content("model.safetensors"));
    let target = fs::read_link(fixture.snapshot().join("model.safetensors")).unwrap();
    assert_eq!(target, Path::new("../../blobs").join(hash));
    assert_eq!(names_in(&fixture.cached("")), ["blobs", "refs", "snapshots", "trees"]);
}

#[tokio::test]
async fn the_index_decides_which_shards_are_fetched() {
    let shards = [SHARDS[0], "parts/vision.safetensors"];
    let fixture = Fixture::new(&[shards[0], shards[1], "model-stray.safetensors"]).await;
    fixture.put_index(&shards);
    fixture.expect_intact(&shards).await;
    assert!(fixture.hub.offsets("model-stray.safetensors").is_empty());
}

#[tokio::test]
async fn an_index_that_names_no_existing_file_is_passed_over() {
    let mut fixture = Fixture::single_file().await;
    fixture.put_index(&SHARDS);
    fixture.expect_intact(&["model.safetensors"]).await;
    fixture.settings.offline = true;
    fixture.expect_intact(&["model.safetensors"]).await;
}

#[tokio::test]
async fn a_shard_that_the_repository_lacks_is_named_before_any_is_fetched() {
    let fixture = Fixture::new(&[SHARDS[0], SHARDS[2]]).await;
    fixture.put_index(&SHARDS);
    assert_mentions(&fixture.error().await, &["lacks", SHARDS[1]]);
    assert!(fixture.hub.offsets(SHARDS[0]).is_empty());
}

#[tokio::test]
async fn names_from_the_hub_or_an_index_cannot_leave_the_cache() {
    for name in ["../escape.safetensors", "a/../../escape.safetensors", "/escape.safetensors"] {
        let listed = Fixture::new(&["model.safetensors", name]).await;
        assert_mentions(&listed.error().await, &["outside the repository", name]);

        let indexed = Fixture::single_file().await;
        indexed.put_index(&["model.safetensors", name]);
        assert_mentions(&indexed.error().await, &[INDEX, name]);
    }
}

#[tokio::test]
async fn a_repository_that_cannot_be_served_is_refused_before_any_download() {
    let pickled = Fixture::new(&["pytorch_model.bin"]).await;
    assert_mentions(&pickled.error().await, &["no safetensors", "save_pretrained"]);

    let untokenized = Fixture::single_file().await;
    untokenized.hub.state().files.remove("tokenizer.json");
    assert_mentions(&untokenized.error().await, &["no tokenizer.json"]);

    assert!([pickled, untokenized].iter().all(|s| s.hub.state().downloads.is_empty()));
}

#[tokio::test]
async fn a_config_that_fails_its_check_costs_no_weights() {
    let mut fixture = Fixture::single_file().await;
    fixture.settings.check = Some(|folder| anyhow::bail!("{:?}", names_in(folder)));
    let error = fixture.error().await;
    assert_mentions(&error, &["cannot be served", r#"["config.json", "tokenizer.json"]"#]);
    assert!(!error.contains("download failed"), "{error}");
    assert!(fixture.hub.offsets("model.safetensors").is_empty());
}

#[tokio::test]
async fn a_gated_repository_needs_the_token_and_errors_never_show_it() {
    let mut fixture = Fixture::single_file().await;
    fixture.hub.state().token = Some("hf_right");
    assert_mentions(&fixture.error().await, &["gated", "set HF_TOKEN"]);

    fixture.settings.token = Some("hf_wrong".into());
    let error = fixture.error().await;
    assert_mentions(&error, &["gated", "your token"]);
    assert!(!error.contains("hf_wrong"));

    fixture.settings.token = Some("hf_right".into());
    fixture.expect_intact(&["model.safetensors"]).await;
}

#[tokio::test]
async fn an_unknown_model_or_revision_is_named() {
    let mut fixture = Fixture::single_file().await;
    let unknown = locate_on_hub(&RepoId::parse("acme/typo").unwrap(), &fixture.settings).await;
    assert_mentions(&format!("{:#}", unknown.unwrap_err()), &["no model acme/typo", "spelling"]);

    fixture.settings.revision = "v9".into();
    assert_mentions(&fixture.error().await, &["revision v9"]);
}

#[tokio::test]
async fn revisions_of_one_commit_share_their_files() {
    let mut fixture = Fixture::single_file().await;
    for revision in [COMMIT, "refs/pr/1", "main"] {
        fixture.settings.revision = revision.into();
        for offline in [false, true] {
            fixture.settings.offline = offline;
            assert_eq!(fixture.locate().await.unwrap(), fixture.snapshot());
        }
    }
    assert_eq!(fixture.hub.offsets("model.safetensors"), [0]);
}

#[tokio::test]
async fn the_config_can_be_fetched_alone_and_the_rest_later() {
    let mut fixture = Fixture::single_file().await;
    fixture.settings.config_only = true;
    assert_eq!(names_in(&fixture.locate().await.unwrap()), ["config.json"]);
    fixture.settings.config_only = false;
    fixture.expect_intact(&["config.json", "model.safetensors"]).await;
}
