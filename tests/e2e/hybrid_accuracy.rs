//! Models with recurrent layers against transformers, wherever a prompt is cut into chunks.

use crate::harness::reference::{self, TOLERANCE};
use crate::harness::{Daemon, Folder, HYBRIDS, KERNELS, cached};

#[tokio::test]
async fn tuned_kernels_match_transformers_at_every_small_chunk_size() {
    check_chunk_sizes("tuned", &Vec::from_iter(1..=20)).await;
}

/// The longest prompt has 150 tokens, and all together have 194.
#[tokio::test]
async fn tuned_kernels_match_transformers_at_large_chunk_sizes() {
    check_chunk_sizes("tuned", &[23, 31, 32, 33, 47, 64, 100, 149, 150, 151, 256]).await;
}

#[tokio::test]
async fn portable_kernels_match_transformers_at_a_few_chunk_sizes() {
    check_chunk_sizes("portable", &[2, 7, 256]).await;
}

/// Alone, a prompt's chunks have just that size. Batched, they are ragged and share steps with
/// decodes.
async fn check_chunk_sizes(kernels: &str, sizes: &[usize]) {
    for family in HYBRIDS {
        let (model, cases) = (Folder::tiny(family), reference::tiny(family));
        let requests = reference::requests(&cases);
        let (mut worst, mut has_shared_steps) = (0f32, false);
        for size in sizes {
            let flags = format!("--kernels {kernels} --batch-size {size} --no-prefix-cache");
            let daemon = Daemon::serve(&model, &flags).await;
            let alone = reference::worst_error(&cases, &daemon.one_by_one(&requests).await);
            let steps_alone = daemon.metrics().await.steps();
            let batched = reference::worst_error(&cases, &daemon.all_at_once(&requests).await);
            has_shared_steps |= daemon.metrics().await.steps() < 2 * steps_alone;
            assert!(
                alone < TOLERANCE && batched < TOLERANCE,
                "{family} {flags}: off by {alone} alone, {batched} batched"
            );
            worst = worst.max(alone).max(batched);
        }
        println!("{family}, {kernels} kernels, {} chunk sizes: off by {worst:.1e}", sizes.len());
        assert!(has_shared_steps, "{family} was never batched");
    }
}

#[tokio::test]
async fn replies_from_a_snapshot_match_transformers() {
    for family in HYBRIDS {
        let (model, cases) = (Folder::tiny(family), reference::tiny(family));
        let requests = reference::requests(&cases);
        for kernels in KERNELS {
            let daemon = Daemon::serve(&model, &format!("--kernels {kernels}")).await;
            daemon.all_at_once(&requests).await;
            let replies = daemon.all_at_once(&requests).await;
            for (case, reply) in cases.iter().zip(&replies) {
                assert_eq!(cached(reply), case.prompt.len() - 1, "{family}, {kernels} kernels");
            }
            let worst = reference::worst_error(&cases, &replies);
            assert!(worst < TOLERANCE, "{family}, {kernels} kernels: off by {worst}");
        }
    }
}
