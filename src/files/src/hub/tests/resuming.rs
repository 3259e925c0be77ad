//! Downloads that are cut off, damaged or run twice at once.

use reqwest::StatusCode;

use super::mock_hub::Fault;
use super::*;

/// Listed with a hash.
const WEIGHTS: &str = "model.safetensors";
/// Listed with a size only.
const TOKENIZER: &str = "tokenizer.json";

#[tokio::test]
async fn d1_a_download_killed_during_shard_2_resumes_with_or_without_an_index() {
    for has_index in [true, false] {
        let mut scene = Scene::new(&SHARDS).await;
        if has_index {
            scene.put_index(&SHARDS);
        }
        scene.hub.fail(SHARDS[1], &[Fault::StallAfter(400)]);
        let partial = format!("blobs/{}.incomplete", blob_name(SHARDS[1], &content(SHARDS[1])));
        let only_shard_2_is_left = async {
            while !(scene.cached(&partial).metadata().is_ok_and(|file| file.len() == 400)
                && [0, 2].iter().all(|&n| scene.snapshot().join(SHARDS[n]).exists()))
            {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::select! {
            outcome = scene.locate() => panic!("a stalled download ended: {outcome:?}"),
            () = only_shard_2_is_left => {}
        }
        assert!(!scene.snapshot().join(SHARDS[1]).exists());

        scene.settings.offline = true;
        assert_mentions(&scene.error().await, &[&format!("lacks {}.", SHARDS[1])]);

        scene.settings.offline = false;
        scene.expect_intact(&SHARDS).await;
        assert_eq!(SHARDS.map(|shard| scene.hub.offsets(shard)), [&[0][..], &[0, 400], &[0]]);
    }
}

#[tokio::test]
async fn d1_dropped_connections_are_resumed_as_long_as_they_make_progress() {
    for name in [WEIGHTS, TOKENIZER] {
        let scene = Scene::single_file().await;
        scene.hub.fail(name, &[Fault::DropAfter(100); 8]);
        scene.expect_intact(&[name]).await;
        assert_eq!(scene.hub.offsets(name), [0, 100, 200, 300, 400, 500, 600, 700, 800]);
    }
}

#[tokio::test]
async fn d1_retries_that_get_nowhere_are_bounded() {
    let scene = Scene::single_file().await;
    scene.hub.fail(WEIGHTS, &[Fault::DropAfter(0); 100]);
    assert_mentions(&scene.error().await, &[WEIGHTS, "run again to resume"]);
    assert_eq!(scene.hub.offsets(WEIGHTS).len(), 6);
}

#[tokio::test]
async fn d1_a_silent_connection_counts_as_dropped() {
    let mut scene = Scene::single_file().await;
    scene.settings.silence_limit = Duration::from_secs(2);
    scene.hub.fail(WEIGHTS, &[Fault::StallAfter(300)]);
    scene.expect_intact(&[WEIGHTS]).await;
    assert_eq!(scene.hub.offsets(WEIGHTS), [0, 300]);
}

#[tokio::test]
async fn d1_a_refused_or_ignored_range_restarts_the_file() {
    for name in [WEIGHTS, TOKENIZER] {
        for fault in [Fault::Status(StatusCode::RANGE_NOT_SATISFIABLE), Fault::IgnoreRange] {
            let scene = Scene::single_file().await;
            scene.leave_partial(name, &content(name)[..400]);
            scene.hub.fail(name, &[fault]);
            scene.expect_intact(&[name]).await;
            assert_eq!(scene.hub.offsets(name), [400, 0]);
        }
    }
}

#[tokio::test]
async fn d1_a_partial_file_is_kept_only_if_it_proves_right() {
    let cases: [(&[u8], &[usize]); 4] =
        [(&content(WEIGHTS), &[]), (&[0; 400], &[400, 0]), (&[0; 1000], &[0]), (&[0; 1001], &[0])];
    for (partial, offsets) in cases {
        let scene = Scene::single_file().await;
        scene.leave_partial(WEIGHTS, partial);
        scene.expect_intact(&[WEIGHTS]).await;
        assert_eq!(scene.hub.offsets(WEIGHTS), offsets);
    }
}

#[tokio::test]
async fn d1_a_file_with_the_wrong_hash_never_gets_its_name() {
    let scene = Scene::single_file().await;
    scene.hub.fail(WEIGHTS, &[Fault::Corrupt]);
    assert_mentions(&scene.error().await, &[WEIGHTS, "SHA-256"]);
    assert!(!scene.snapshot().join(WEIGHTS).exists());
    scene.expect_intact(&[WEIGHTS]).await;
}

#[tokio::test]
async fn d1_a_cached_file_that_was_cut_short_is_fetched_again() {
    for name in [WEIGHTS, INDEX] {
        let scene = Scene::single_file().await;
        scene.put_index(&[WEIGHTS]);
        fs::write(scene.locate().await.unwrap().join(name), b"{").unwrap();
        scene.expect_intact(&[WEIGHTS]).await;
        assert_eq!(scene.hub.offsets(name), [0, 0]);
    }
}

/// The lock belongs to an open file, not to a process, so two tasks contend as two processes do.
#[tokio::test]
async fn d1_downloads_at_the_same_time_fetch_each_byte_once() {
    let scene = Scene::new(&SHARDS).await;
    for shard in SHARDS {
        scene.hub.fail(shard, &[Fault::DropAfter(300); 2]);
    }
    futures_util::future::join_all([(); 3].map(|()| scene.expect_intact(&SHARDS))).await;
    for shard in SHARDS {
        assert_eq!(scene.hub.offsets(shard), [0, 300, 600]);
    }
}
