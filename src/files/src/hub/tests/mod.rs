mod fetching;
mod gguf;
mod mock_hub;
mod naming;
mod offline;
mod rate_limits;
mod resuming;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use super::settings::HubSettings;
use super::source::RepoId;
use super::{HubOptions, locate_on_hub};
use mock_hub::{COMMIT, MockHub, REPO, blob_name};

const INDEX: &str = "model.safetensors.index.json";
const SHARDS: [&str; 3] = [
    "model-00001-of-00003.safetensors",
    "model-00002-of-00003.safetensors",
    "model-00003-of-00003.safetensors",
];

/// A mock hub with one repository, and an empty cache.
struct Fixture {
    hub: MockHub,
    settings: HubSettings,
    _home: TempDir,
}

impl Fixture {
    /// The repository has a config, a tokenizer and `files`.
    async fn new(files: &[&str]) -> Self {
        let hub = MockHub::start().await;
        for name in ["config.json", "tokenizer.json"].iter().chain(files) {
            hub.put(name, content(name));
        }
        let home = TempDir::new().unwrap();
        let options = HubOptions { models_dir: Some(home.path().into()), ..Default::default() };
        let settings = HubSettings {
            endpoint: hub.endpoint.clone(),
            retry_delay: Duration::ZERO,
            listing_timeout: Duration::from_secs(60),
            ..HubSettings::new(&options, |_| None).unwrap()
        };
        Self { hub, settings, _home: home }
    }

    async fn single_file() -> Self {
        Self::new(&["model.safetensors"]).await
    }

    fn put_index(&self, shards: &[&str]) {
        let weight_map: serde_json::Map<_, _> =
            shards.iter().map(|shard| (format!("tensor of {shard}"), (*shard).into())).collect();
        self.hub.put(INDEX, serde_json::json!({ "weight_map": weight_map }).to_string().into());
    }

    async fn locate(&self) -> anyhow::Result<PathBuf> {
        locate_on_hub(&RepoId::parse(REPO).unwrap(), &self.settings).await
    }

    async fn error(&self) -> String {
        format!("{:#}", self.locate().await.unwrap_err())
    }

    /// Locates the model and checks that `files` are exactly what the hub has.
    async fn expect_intact(&self, files: &[&str]) {
        let folder = self.locate().await.unwrap();
        for name in files {
            assert!(fs::read(folder.join(name)).unwrap() == content(name), "{name} differs");
        }
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.settings.cache_dir.join("models--acme--tiny").join(path)
    }

    fn snapshot(&self) -> PathBuf {
        self.cached("snapshots").join(COMMIT)
    }

    fn leave_partial(&self, name: &str, bytes: &[u8]) {
        let blob = blob_name(name, &content(name));
        write(&self.cached(&format!("blobs/{blob}.incomplete")), bytes);
    }

    /// A cache as older Python tools leave it: a ref and files, but no listing.
    fn leave_unlisted_snapshot(&self, files: &[&str]) {
        write(&self.cached("refs/main"), COMMIT.as_bytes());
        for name in ["config.json", "tokenizer.json"].iter().chain(files) {
            write(&self.snapshot().join(name), &content(name));
        }
    }
}

/// 1,000 bytes that differ from file to file and from place to place.
fn content(name: &str) -> Vec<u8> {
    (0..).flat_map(|line| format!("{name} {line}\n").into_bytes()).take(1000).collect()
}

fn write(path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
fn assert_mentions(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "no `{part}` in: {message}");
    }
}
