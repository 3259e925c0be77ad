//! Which GGUF files are fetched, and how little of one that cannot be served.

use super::mock_hub::Fault;
use super::*;
use crate::gguf::Gguf;
use crate::gguf::tests::{file, split};

const SMALL: &str = "tiny-Q4_K_M.gguf";
const SPLITS: [&str; 2] =
    ["Q8_0/tiny-Q8_0-00001-of-00002.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf"];

/// The header of the default file takes more than one request, and is a twentieth of the file.
async fn repository(others: &[&str]) -> Fixture {
    let fixture = Fixture::new(others).await;
    let mut small = file(20_000, &[], &["a"]);
    small.resize(20 * small.len(), 0);
    fixture.hub.put(SMALL, small);
    fixture.hub.put(SPLITS[0], split(0, 2, "a"));
    fixture.hub.put(SPLITS[1], split(1, 2, "b"));
    fixture.hub.put("mmproj-Q8_0.gguf", file(0, &[], &["c"]));
    fixture
}

#[tokio::test]
async fn a_tag_fetches_only_its_splits_which_then_work_offline() {
    let mut fixture = repository(&[]).await;
    fixture.settings.tag = Some("q8_0".into());
    for offline in [false, true] {
        fixture.settings.offline = offline;
        let found = fixture.locate().await.unwrap();
        assert_eq!(found, fixture.snapshot().join(SPLITS[0]));
        let gguf = Gguf::open(&found).unwrap();
        assert!(gguf.has_weights && gguf.tensors.len() == 2);
    }
    assert!(fixture.hub.state().downloads.iter().all(|(name, _)| SPLITS.contains(&name.as_str())));

    fixture.settings.tag = Some("Q4_K_M".into());
    assert_mentions(&fixture.error().await, &["lacks", SMALL, "download acme/tiny:Q4_K_M"]);
}

#[tokio::test]
async fn with_no_tag_safetensors_outrank_the_default_gguf() {
    let only_gguf = repository(&[]).await;
    assert_eq!(only_gguf.locate().await.unwrap(), only_gguf.snapshot().join(SMALL));

    let mut both = repository(&["model.safetensors"]).await;
    assert_eq!(both.locate().await.unwrap(), both.snapshot());
    both.settings.tag = Some(SMALL.into());
    assert_eq!(both.locate().await.unwrap(), both.snapshot().join(SMALL));
}

#[tokio::test]
async fn a_file_that_another_tool_cached_needs_no_network() {
    let mut fixture = repository(&[]).await;
    fixture.leave_unlisted_snapshot(&SPLITS);
    for tag in [None, Some("Q8_0".into())] {
        fixture.settings.tag = tag;
        assert_eq!(fixture.locate().await.unwrap(), fixture.snapshot().join(SPLITS[0]));
    }
    assert_eq!(fixture.hub.state().requests, 0);
}

#[tokio::test]
async fn what_the_repository_lacks_is_named_before_any_download() {
    let mut fixture = repository(&[]).await;
    fixture.settings.tag = Some("Q5_K_M".into());
    assert_mentions(&fixture.error().await, &["Q5_K_M", SMALL, SPLITS[0]]);
    fixture.settings.tag = Some("Q8_0".into());
    fixture.hub.state().files.remove(SPLITS[1]);
    assert_mentions(&fixture.error().await, &["lacks", SPLITS[1]]);
    assert!(fixture.hub.state().downloads.is_empty());

    let mut plain = Fixture::single_file().await;
    plain.settings.tag = Some("Q8_0".into());
    assert_mentions(&plain.error().await, &["`Q8_0` picks among GGUF models"]);
}

#[tokio::test]
async fn a_header_that_fails_its_check_costs_no_weights() {
    let mut fixture = repository(&[]).await;
    fixture.settings.check = Some(|path| {
        anyhow::bail!("{} words", Gguf::open(path)?.metadata.texts("words").unwrap().len())
    });
    fixture.hub.fail(SMALL, &[Fault::DropAfter(100)]);
    assert_mentions(&fixture.error().await, &["cannot be served", "20000 words"]);
    let state = fixture.hub.state();
    assert!(state.bytes_asked_for < state.files[SMALL].len() / 2);
    assert!(!fixture.cached("blobs").exists());
}

#[tokio::test]
async fn an_estimate_needs_only_the_header_even_from_a_mirror_that_ignores_ranges() {
    let mut fixture = repository(&[]).await;
    fixture.settings.config_only = true;
    fixture.hub.fail(SMALL, &[Fault::IgnoreRange; 2]);
    let header = fixture.locate().await.unwrap();
    assert!(!Gguf::open(&header).unwrap().has_weights);
    fixture.settings.offline = true;
    assert_eq!(fixture.locate().await.unwrap(), header);
    assert!(!fixture.cached("blobs").exists());
}

#[tokio::test]
async fn a_file_that_is_no_gguf_is_refused_by_its_start() {
    let fixture = Fixture::new(&[SMALL]).await;
    assert_mentions(&fixture.error().await, &[SMALL, "letters GGUF"]);
    assert!(!fixture.cached("blobs").exists());
}
