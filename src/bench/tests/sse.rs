use std::convert::Infallible;

use axum::body::Bytes;
use futures_util::{TryStreamExt, stream};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::bench::sse::event_data;

/// Lines on the wire, and the data they stand for.
const EVENTS: [(&[&str], Option<&str>); 7] = [
    (&["data: {\"text\":\"🦊語\"}"], Some("{\"text\":\"🦊語\"}")),
    (&["data:tight"], Some("tight")),
    (&["data:  data: x"], Some(" data: x")),
    (&["data: two", ": aside", "data: lines"], Some("two\nlines")),
    (&["event: token", "id: 4", "data: [DONE]"], Some("[DONE]")),
    (&[": ping"], None),
    (&["data:"], None),
];

#[tokio::test]
async fn events_are_the_same_however_the_bytes_are_split() {
    for seed in 0..1000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let ending = *["\n", "\r\n", "\r"].choose(&mut rng).unwrap();
        let events: Vec<_> = (0..12).map(|_| *EVENTS.choose(&mut rng).unwrap()).collect();
        let mut wire: String =
            events.iter().map(|(lines, _)| lines.join(ending) + ending + ending).collect();
        wire += "data: an event that never ends";
        wire += ending;

        let mut pieces = Vec::new();
        let mut rest = wire.as_bytes();
        let longest = rng.random_range(1..100);
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rng.random_range(0..=longest.min(rest.len())));
            pieces.push(Ok::<_, Infallible>(Bytes::copy_from_slice(piece)));
        }
        let found: Vec<_> = event_data(stream::iter(pieces)).try_collect().await.unwrap();
        let expected: Vec<_> = events.iter().filter_map(|event| event.1).collect();
        assert_eq!(found, expected, "seed {seed}");
    }
}
