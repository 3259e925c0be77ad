//! Starting from the cache.

use super::mock_hub::Fault;
use super::*;

#[tokio::test]
async fn d2_a_cached_model_starts_without_a_single_request() {
    let mut scene = Scene::single_file().await;
    scene.locate().await.unwrap();
    scene.hub.state().requests = 0;
    for offline in [false, true] {
        scene.settings.offline = offline;
        scene.expect_intact(&["model.safetensors"]).await;
    }
    assert_eq!(scene.hub.state().requests, 0);
}

#[tokio::test]
async fn d2_offline_with_nothing_cached_says_how_to_get_the_model() {
    let mut scene = Scene::single_file().await;
    scene.settings.offline = true;
    assert_mentions(&scene.error().await, &["is not in", "slabserve download acme/tiny"]);
    assert_eq!(scene.hub.state().requests, 0);
}

#[tokio::test]
async fn d2_an_incomplete_cache_names_what_is_missing_offline_or_with_a_hanging_hub() {
    let mut scene = Scene::new(&SHARDS).await;
    let folder = scene.locate().await.unwrap();
    fs::remove_file(folder.join("tokenizer.json")).unwrap();
    fs::write(folder.join(SHARDS[2]), b"short").unwrap();
    scene.hub.state().hangs = true;
    scene.settings.silence_limit = Duration::from_millis(50);
    for offline in [false, true] {
        scene.settings.offline = offline;
        assert_mentions(&scene.error().await, &[&format!("lacks tokenizer.json, {}", SHARDS[2])]);
    }
}

#[tokio::test]
async fn d2_a_snapshot_with_no_listing_starts_offline_or_with_a_hanging_hub() {
    let mut scene = Scene::new(&SHARDS).await;
    scene.leave_unlisted_snapshot(&SHARDS);
    scene.hub.state().hangs = true;
    scene.settings.top_up_limit = Duration::from_millis(50);
    for offline in [false, true] {
        scene.settings.offline = offline;
        scene.expect_intact(&SHARDS).await;
    }
}

#[tokio::test]
async fn d2_with_no_listing_and_no_index_the_shard_numbers_show_what_is_missing() {
    let mut scene = Scene::new(&SHARDS).await;
    scene.leave_unlisted_snapshot(&SHARDS[1..2]);
    scene.settings.offline = true;
    assert_mentions(&scene.error().await, &[&format!("lacks {}, {}.", SHARDS[0], SHARDS[2])]);
}

#[tokio::test]
async fn t5_a_template_that_another_tool_left_out_is_added_once() {
    let scene = Scene::new(&["model.safetensors", "chat_template.jinja"]).await;
    scene.leave_unlisted_snapshot(&["model.safetensors"]);
    scene.expect_intact(&["chat_template.jinja"]).await;
    assert_eq!(scene.hub.state().downloads, [("chat_template.jinja".to_owned(), 0)]);

    scene.hub.state().requests = 0;
    scene.locate().await.unwrap();
    assert_eq!(scene.hub.state().requests, 0);
}

#[tokio::test]
async fn a_model_does_not_start_without_a_file_that_its_listing_names() {
    for name in ["generation_config.json", "preprocessor_config.json"] {
        let mut scene = Scene::new(&["model.safetensors", name]).await;
        fs::remove_file(scene.locate().await.unwrap().join(name)).unwrap();
        scene.settings.offline = true;
        assert_mentions(&scene.error().await, &[&format!("lacks {name}.")]);

        scene.settings.offline = false;
        scene.settings.top_up_limit = Duration::ZERO;
        scene.expect_intact(&[name]).await;
    }
}

#[tokio::test]
async fn a_file_that_a_new_listing_names_is_waited_for_however_slow_it_is() {
    const NAME: &str = "generation_config.json";
    let mut scene = Scene::new(&["model.safetensors", NAME]).await;
    scene.leave_unlisted_snapshot(&["model.safetensors"]);
    scene.hub.fail(NAME, &[Fault::StallAfter(10)]);
    scene.settings.top_up_limit = Duration::from_secs(5);
    scene.expect_intact(&[NAME]).await;
}
