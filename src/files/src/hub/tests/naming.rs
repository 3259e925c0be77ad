//! How the MODEL argument, the flags and the environment are read.

use super::*;
use crate::hub::source::ModelSource;
use crate::hub::{DEFAULT_MODEL, locate};

fn refusal(model: &str) -> String {
    ModelSource::identify(model, None).unwrap_err().to_string()
}

fn settings(options: &HubOptions, environment: &[(&str, &str)]) -> HubSettings {
    let find = |name: &str| environment.iter().find(|(key, _)| *key == name);
    HubSettings::new(options, |name| find(name).map(|(_, value)| value.to_string())).unwrap()
}

#[tokio::test]
async fn a_folder_is_used_as_it_is() {
    let folder = TempDir::new().unwrap();
    write(&folder.path().join("config.json"), b"{}");
    let model = folder.path().to_str().unwrap().to_owned();
    // Spawned, because callers need the future to be `Send`.
    let found =
        tokio::spawn(async move { locate(&model, &HubOptions::default(), |_| Ok(())).await });
    assert_eq!(found.await.unwrap().unwrap(), folder.path());
}

#[test]
fn only_a_well_formed_id_goes_to_the_hub() {
    for id in [DEFAULT_MODEL, "Qwen/Qwen2.5-0.5B", "a_b/c-GGUF"] {
        assert!(matches!(ModelSource::identify(id, None), Ok(ModelSource::Hub(..))), "{id}");
    }
    let paths = ["./gone", "../gone", "/gone/model", "~/gone", "a/b/c", "gone/", "gone", ""];
    for path in paths.into_iter().chain(["gone/model.safetensors", "a/b?c", "a--b/c"]) {
        assert_mentions(&refusal(path), &["no folder", path]);
    }
}

#[test]
fn a_file_is_refused_with_what_to_give_instead() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("model.safetensors");
    write(&file, b"");
    assert_mentions(&refusal(file.to_str().unwrap()), &["model.safetensors", "Give the folder"]);
    assert_mentions(&refusal("gone/q4.gguf"), &["no GGUF file"]);
}

#[test]
fn a_gguf_file_is_found_by_its_name_its_first_bytes_or_its_folder() {
    let dir = TempDir::new().unwrap();
    let identify = |path: &Path| ModelSource::identify(path.to_str().unwrap(), None).unwrap();
    for (name, bytes) in [("m-F16.GGUF", ""), ("sha256-0a1b", "GGUF"), ("m-Q8_0.gguf", "GGUF")] {
        let file = dir.path().join(name);
        write(&file, bytes.as_bytes());
        assert_eq!(identify(&file), ModelSource::Gguf(file));
    }
    let chosen = ModelSource::Gguf(dir.path().join("m-Q8_0.gguf"));
    assert_eq!(identify(dir.path()), chosen);
    assert_eq!(ModelSource::identify("m-Q8_0.gguf", Some(dir.path())).unwrap(), chosen);

    write(&dir.path().join("model.safetensors"), b"");
    assert_eq!(identify(dir.path()), ModelSource::Folder(dir.path().into()));
}

#[test]
fn a_tag_is_read_as_llama_server_and_ollama_write_it() {
    for (model, tag) in [
        ("acme/tiny:Q4_K_M", Some("Q4_K_M")),
        ("hf.co/acme/tiny:Q4_K_M", Some("Q4_K_M")),
        ("huggingface.co/acme/tiny:m.gguf", Some("m.gguf")),
        ("hf.co/acme/tiny", None),
    ] {
        let expected = ModelSource::Hub(RepoId::parse(REPO).unwrap(), tag.map(String::from));
        assert_eq!(ModelSource::identify(model, None).unwrap(), expected);
    }
    for model in ["llama3:8b", "acme/tiny:"] {
        assert_mentions(&refusal(model), &["org/name:QUANT"]);
    }
}

#[test]
fn a_folder_in_the_models_dir_must_match_the_whole_name() {
    let dir = TempDir::new().unwrap();
    let identify = |model| ModelSource::identify(model, Some(dir.path())).unwrap();
    write(&dir.path().join("tiny/config.json"), b"{}");
    assert_eq!(identify("tiny"), ModelSource::Folder(dir.path().join("tiny")));
    fs::create_dir_all(dir.path().join(REPO)).unwrap();
    assert!(matches!(identify(REPO), ModelSource::Hub(..)));

    write(&dir.path().join(REPO).join("config.json"), b"{}");
    assert_eq!(identify(REPO), ModelSource::Folder(dir.path().join(REPO)));
    assert!(matches!(identify("other/tiny"), ModelSource::Hub(..)));
}

/// Tests run in the crate's folder, which has `src`.
#[tokio::test]
async fn a_name_under_a_local_folder_is_looked_up_in_the_cache_but_never_on_the_hub() {
    let fixture = Fixture::single_file().await;
    let repo = RepoId::parse("src/tiny").unwrap();
    let error = locate_on_hub(&repo, &fixture.settings).await.unwrap_err();
    assert_mentions(&error.to_string(), &["no folder `src/tiny`", "`src` is a local folder"]);

    fixture.leave_unlisted_snapshot(&["model.safetensors"]);
    let cached = fixture.settings.cache_dir.join("models--src--tiny");
    fs::rename(fixture.cached(""), &cached).unwrap();
    assert!(locate_on_hub(&repo, &fixture.settings).await.unwrap().starts_with(cached));
    assert_eq!(fixture.hub.state().requests, 0);
}

#[test]
fn the_most_specific_cache_setting_wins() {
    let environment =
        [("HF_HUB_CACHE", "/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c"), ("HOME", "/d")];
    let expected = ["/a", "/b/hub", "/c/huggingface/hub", "/d/.cache/huggingface/hub"];
    for (skipped, expected) in expected.into_iter().enumerate() {
        let found = settings(&HubOptions::default(), &environment[skipped..]).cache_dir;
        assert_eq!(found, Path::new(expected));
    }
    let options = HubOptions { models_dir: Some("/flag".into()), ..Default::default() };
    assert_eq!(settings(&options, &environment).cache_dir, Path::new("/flag"));
}

#[test]
fn the_token_comes_from_the_environment_or_else_the_saved_file() {
    let home = TempDir::new().unwrap();
    let hf_home = ("HF_HOME", home.path().to_str().unwrap());
    let token = |variable| settings(&HubOptions::default(), &[hf_home, variable]).token;
    assert_eq!(token(("HF_TOKEN", "")), None);

    write(&home.path().join("token"), b"hf_saved\n");
    assert_eq!(token(("HF_TOKEN", "")).unwrap(), "hf_saved");
    assert_eq!(token(("HF_TOKEN", "hf_set")).unwrap(), "hf_set");
    assert_eq!(token(("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")), None);
}

#[test]
fn the_environment_can_turn_the_network_off_or_point_at_a_mirror() {
    let with = |variable| settings(&HubOptions::default(), &[("HOME", "/d"), variable]);
    for (value, offline) in [("1", true), ("True", true), ("0", false), ("", false)] {
        assert_eq!(with(("HF_HUB_OFFLINE", value)).offline, offline);
    }
    assert_eq!(with(("HF_ENDPOINT", "https://mirror.test/")).endpoint, "https://mirror.test");
}

#[test]
fn a_revision_cannot_leave_the_cache() {
    let options = HubOptions {
        models_dir: Some("/flag".into()),
        revision: Some("../../x".into()),
        ..Default::default()
    };
    assert!(HubSettings::new(&options, |_| None).is_err());
}

#[tokio::test]
async fn a_folder_without_a_config_is_refused() {
    let folder = TempDir::new().unwrap();
    let model = folder.path().to_str().unwrap();
    let error = locate(model, &HubOptions::default(), |_| Ok(())).await.unwrap_err();
    assert_mentions(&error.to_string(), &[model, "config.json"]);
}

#[tokio::test]
async fn a_folder_has_no_revisions() {
    let dir = TempDir::new().unwrap();
    let folder = dir.path().join(REPO);
    write(&folder.join("config.json"), b"{}");
    let folder = folder.to_str().unwrap();
    let options = HubOptions {
        models_dir: Some(dir.path().into()),
        revision: Some("v2".into()),
        offline: true,
        ..Default::default()
    };
    for model in [folder, REPO] {
        let error = locate(model, &options, |_| Ok(())).await.unwrap_err();
        assert_mentions(&error.to_string(), &["--revision", folder]);
    }
}

#[tokio::test]
async fn an_id_that_cannot_be_fetched_may_be_a_mistyped_folder() {
    let mut fixture = Fixture::single_file().await;
    for offline in [false, true] {
        fixture.settings.offline = offline;
        let found = locate_on_hub(&RepoId::parse("models/lama").unwrap(), &fixture.settings).await;
        assert_mentions(&format!("{:#}", found.unwrap_err()), &["no folder `models/lama`"]);
    }
}
