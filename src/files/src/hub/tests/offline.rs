//! Starting from the cache.

use super::mock_hub::Fault;
use super::*;

#[tokio::test]
async fn a_cached_model_starts_without_a_single_request() {
    let mut fixture = Fixture::single_file().await;
    fixture.locate().await.unwrap();
    fixture.hub.state().requests = 0;
    for offline in [false, true] {
        fixture.settings.offline = offline;
        fixture.expect_intact(&["model.safetensors"]).await;
    }
    assert_eq!(fixture.hub.state().requests, 0);
}

#[tokio::test]
async fn offline_with_nothing_cached_says_how_to_get_the_model() {
    let mut fixture = Fixture::single_file().await;
    fixture.settings.offline = true;
    assert_mentions(&fixture.error().await, &["is not in", "slabserve download acme/tiny"]);
    assert_eq!(fixture.hub.state().requests, 0);
}

#[tokio::test]
async fn an_incomplete_cache_names_what_is_missing_offline_or_with_a_hanging_hub() {
    let mut fixture = Fixture::new(&SHARDS).await;
    let folder = fixture.locate().await.unwrap();
    fs::remove_file(folder.join("tokenizer.json")).unwrap();
    fs::write(folder.join(SHARDS[2]), b"short").unwrap();
    fixture.hub.state().hangs = true;
    fixture.settings.read_timeout = Duration::from_millis(50);
    for offline in [false, true] {
        fixture.settings.offline = offline;
        assert_mentions(&fixture.error().await, &[&format!("lacks tokenizer.json, {}", SHARDS[2])]);
    }
}

#[tokio::test]
async fn a_snapshot_with_no_listing_starts_offline_or_with_a_hanging_hub() {
    let mut fixture = Fixture::new(&SHARDS).await;
    fixture.leave_unlisted_snapshot(&SHARDS);
    fixture.hub.state().hangs = true;
    fixture.settings.listing_timeout = Duration::from_millis(50);
    for offline in [false, true] {
        fixture.settings.offline = offline;
        fixture.expect_intact(&SHARDS).await;
    }
}

#[tokio::test]
async fn with_no_listing_and_no_index_the_shard_numbers_show_what_is_missing() {
    let mut fixture = Fixture::new(&SHARDS).await;
    fixture.leave_unlisted_snapshot(&SHARDS[1..2]);
    fixture.settings.offline = true;
    assert_mentions(&fixture.error().await, &[&format!("lacks {}, {}.", SHARDS[0], SHARDS[2])]);
}

#[tokio::test]
async fn a_template_that_another_tool_left_out_is_added_once() {
    let fixture = Fixture::new(&["model.safetensors", "chat_template.jinja"]).await;
    fixture.leave_unlisted_snapshot(&["model.safetensors"]);
    fixture.expect_intact(&["chat_template.jinja"]).await;
    assert_eq!(fixture.hub.state().downloads, [("chat_template.jinja".to_owned(), 0)]);

    fixture.hub.state().requests = 0;
    fixture.locate().await.unwrap();
    assert_eq!(fixture.hub.state().requests, 0);
}

#[tokio::test]
async fn a_model_does_not_start_without_a_file_that_its_listing_names() {
    for name in ["generation_config.json", "preprocessor_config.json"] {
        let mut fixture = Fixture::new(&["model.safetensors", name]).await;
        fs::remove_file(fixture.locate().await.unwrap().join(name)).unwrap();
        fixture.settings.offline = true;
        assert_mentions(&fixture.error().await, &[&format!("lacks {name}.")]);

        fixture.settings.offline = false;
        fixture.settings.listing_timeout = Duration::ZERO;
        fixture.expect_intact(&[name]).await;
    }
}

#[tokio::test]
async fn a_file_that_a_new_listing_names_is_waited_for_however_slow_it_is() {
    const NAME: &str = "generation_config.json";
    let mut fixture = Fixture::new(&["model.safetensors", NAME]).await;
    fixture.leave_unlisted_snapshot(&["model.safetensors"]);
    fixture.hub.fail(NAME, &[Fault::StallAfter(10)]);
    fixture.settings.listing_timeout = Duration::from_secs(5);
    fixture.expect_intact(&[NAME]).await;
}
