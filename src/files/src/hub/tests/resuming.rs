//! Downloads that are cut off, damaged or run twice at once.

use reqwest::StatusCode;

use super::mock_hub::Fault;
use super::*;

/// The hub lists this file with a hash.
const WEIGHTS: &str = "model.safetensors";
/// The hub lists this file with a size only.
const TOKENIZER: &str = "tokenizer.json";

#[tokio::test]
async fn a_download_killed_during_shard_2_resumes_with_or_without_an_index() {
    for has_index in [true, false] {
        let mut fixture = Fixture::new(&SHARDS).await;
        if has_index {
            fixture.put_index(&SHARDS);
        }
        fixture.hub.fail(SHARDS[1], &[Fault::StallAfter(400)]);
        let partial = format!("blobs/{}.incomplete", blob_name(SHARDS[1], &content(SHARDS[1])));
        let only_shard_2_is_left = async {
            while !(fixture.cached(&partial).metadata().is_ok_and(|file| file.len() == 400)
                && [0, 2].iter().all(|&n| fixture.snapshot().join(SHARDS[n]).exists()))
            {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::select! {
            outcome = fixture.locate() => panic!("a stalled download ended: {outcome:?}"),
            () = only_shard_2_is_left => {}
        }
        assert!(!fixture.snapshot().join(SHARDS[1]).exists());

        fixture.settings.offline = true;
        assert_mentions(&fixture.error().await, &[&format!("lacks {}.", SHARDS[1])]);

        fixture.settings.offline = false;
        fixture.expect_intact(&SHARDS).await;
        assert_eq!(SHARDS.map(|shard| fixture.hub.offsets(shard)), [&[0][..], &[0, 400], &[0]]);
    }
}

#[tokio::test]
async fn dropped_connections_are_resumed_as_long_as_they_make_progress() {
    for name in [WEIGHTS, TOKENIZER] {
        let fixture = Fixture::single_file().await;
        fixture.hub.fail(name, &[Fault::DropAfter(100); 8]);
        fixture.expect_intact(&[name]).await;
        assert_eq!(fixture.hub.offsets(name), [0, 100, 200, 300, 400, 500, 600, 700, 800]);
    }
}

#[tokio::test]
async fn retries_that_get_nowhere_are_bounded() {
    let fixture = Fixture::single_file().await;
    fixture.hub.fail(WEIGHTS, &[Fault::DropAfter(0); 100]);
    assert_mentions(&fixture.error().await, &[WEIGHTS, "run again to resume"]);
    assert_eq!(fixture.hub.offsets(WEIGHTS).len(), 6);
}

#[tokio::test]
async fn a_silent_connection_counts_as_dropped() {
    let mut fixture = Fixture::single_file().await;
    fixture.settings.read_timeout = Duration::from_secs(2);
    fixture.hub.fail(WEIGHTS, &[Fault::StallAfter(300)]);
    fixture.expect_intact(&[WEIGHTS]).await;
    assert_eq!(fixture.hub.offsets(WEIGHTS), [0, 300]);
}

#[tokio::test]
async fn a_refused_or_ignored_range_restarts_the_file() {
    for name in [WEIGHTS, TOKENIZER] {
        for fault in [Fault::Status(StatusCode::RANGE_NOT_SATISFIABLE), Fault::IgnoreRange] {
            let fixture = Fixture::single_file().await;
            fixture.leave_partial(name, &content(name)[..400]);
            fixture.hub.fail(name, &[fault]);
            fixture.expect_intact(&[name]).await;
            assert_eq!(fixture.hub.offsets(name), [400, 0]);
        }
    }
}

#[tokio::test]
async fn a_partial_file_is_kept_only_if_it_proves_right() {
    let cases: [(&[u8], &[usize]); 4] =
        [(&content(WEIGHTS), &[]), (&[0; 400], &[400, 0]), (&[0; 1000], &[0]), (&[0; 1001], &[0])];
    for (partial, offsets) in cases {
        let fixture = Fixture::single_file().await;
        fixture.leave_partial(WEIGHTS, partial);
        fixture.expect_intact(&[WEIGHTS]).await;
        assert_eq!(fixture.hub.offsets(WEIGHTS), offsets);
    }
}

#[tokio::test]
async fn a_file_with_the_wrong_hash_never_gets_its_name() {
    let fixture = Fixture::single_file().await;
    fixture.hub.fail(WEIGHTS, &[Fault::Corrupt]);
    assert_mentions(&fixture.error().await, &[WEIGHTS, "SHA-256"]);
    assert!(!fixture.snapshot().join(WEIGHTS).exists());
    fixture.expect_intact(&[WEIGHTS]).await;
}

#[tokio::test]
async fn a_cached_file_that_was_cut_short_is_fetched_again() {
    for name in [WEIGHTS, INDEX] {
        let fixture = Fixture::single_file().await;
        fixture.put_index(&[WEIGHTS]);
        fs::write(fixture.locate().await.unwrap().join(name), b"{").unwrap();
        fixture.expect_intact(&[WEIGHTS]).await;
        assert_eq!(fixture.hub.offsets(name), [0, 0]);
    }
}

/// The lock belongs to an open file, not to a process, so two tasks contend as two processes do.
#[tokio::test]
async fn downloads_at_the_same_time_fetch_each_byte_once() {
    let fixture = Fixture::new(&SHARDS).await;
    for shard in SHARDS {
        fixture.hub.fail(shard, &[Fault::DropAfter(300); 2]);
    }
    futures_util::future::join_all([(); 3].map(|()| fixture.expect_intact(&SHARDS))).await;
    for shard in SHARDS {
        assert_eq!(fixture.hub.offsets(shard), [0, 300, 600]);
    }
}
