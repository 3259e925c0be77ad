//! Quantised keys and values, and the bound on a sequence's.

use serde_json::json;

use crate::harness::reference::{self, TOLERANCE};
use crate::harness::{
    Daemon, Folder, KERNELS, MAX_ROUNDS, POISON, Process, Reply, WEIGHTS, assert_identical,
    assert_mentions, cached, greedy, prompt, slabserve,
};

/// The largest difference in a likely token's logprob, at the first position.
fn distance(one: &Reply, other: &Reply) -> f32 {
    let expected = other.logprobs[0].top.iter().map(|each| (each.token_id, each.logprob));
    reference::error_at(&one.logprobs[0], expected)
}

#[tokio::test]
async fn q8_holds_at_least_1_8_times_the_tokens_of_16_bits_in_the_same_bytes() {
    let model = Folder::tiny("llama")
        .with_config(json!({"head_dim": 64, "dtype": "bfloat16"}))
        .without(WEIGHTS);
    for kernels in KERNELS {
        let blocks = async |format: &str| {
            let flags = format!("--kernels {kernels} --kv-memory 8MiB --kv-cache-type {format}");
            let daemon = Daemon::serve(&model, &format!("--random-weights {flags}")).await;
            let blocks = daemon.metrics().await.spare()[0];
            let estimate = Process::run(
                slabserve(&format!("estimate --device cpu {flags}")).arg(model.as_ref()),
            )
            .await;
            assert_mentions(&estimate.stdout, &[&format!(" {} tokens of", 16 * blocks)]);
            blocks as f64
        };
        let (float, q8, q4) = (blocks("auto").await, blocks("q8").await, blocks("q4").await);
        println!("{kernels}: q8 holds {:.3} times as many, and q4 {:.3}", q8 / float, q4 / float);
        assert!(q8 >= 1.8 * float && q4 >= 3.6 * float);
    }
}

#[tokio::test]
async fn codes_cost_little_and_fewer_bits_cost_more() {
    let model = Folder::tiny("qwen3");
    let requests = Vec::from_iter((0..12).map(|variant| greedy(prompt(50, variant), 1)));
    let exact = Daemon::serve(&model, "").await.all_at_once(&requests).await;
    for kernels in KERNELS {
        let mean_error = async |format: &str| {
            let flags = format!("--kernels {kernels} --kv-cache-type {format}");
            let replies = Daemon::serve(&model, &flags).await.all_at_once(&requests).await;
            let best = |reply: &Reply| reply.logprobs[0].top[0].logprob;
            replies
                .iter()
                .zip(&exact)
                .map(|(one, other)| (best(one) - best(other)).abs())
                .sum::<f32>()
                / 12.0
        };
        let (q8, q4) = (mean_error("q8").await, mean_error("q4").await);
        println!("{kernels}: off by {q8:.4} with q8 and {q4:.4} with q4");
        assert!(0.0 < q8 && q8 < 0.02 && 4.0 * q8 < q4 && q4 < 0.32);
    }
}

#[tokio::test]
async fn no_bit_changes_with_batching_chunks_the_cache_or_preemption() {
    for (family, kv) in [
        ("llama", "--kv-cache-type q8"),
        ("qwen2", "--kv-cache-type q4"),
        ("llama", "--max-kv-size 40"),
        ("deepseek_v3", "--kv-cache-type q4"),
        ("qwen3_5", "--kv-cache-type q8 --max-kv-size 21"),
    ] {
        let model = Folder::tiny(family);
        let member =
            |index: usize| greedy([prompt(70, index % 2), prompt(3 * index, 9)].concat(), 60);
        let requests = Vec::from_iter((0..8).map(member));
        let cold = Daemon::serve(&model, &format!("{kv} --no-prefix-cache")).await;
        let cold = cold.one_by_one(&requests).await;
        let small_pool =
            Daemon::serve(&model, &format!("{kv} --kv-tokens 192 --batch-size 7")).await;
        for round in 0.. {
            for (reply, cold) in small_pool.all_at_once(&requests).await.iter().zip(&cold) {
                assert_identical(reply, cold, &format!("{family} {kv}"));
            }
            let metrics = small_pool.metrics().await;
            if metrics.preemptions() > 0 && metrics.hit_tokens() > 0 {
                break;
            }
            assert!(round < MAX_ROUNDS, "{family} {kv}: no preemption or no cache hit");
        }
    }
}

#[tokio::test]
async fn codes_do_not_hide_a_nan() {
    for (kernels, format) in [("tuned", "q8"), ("tuned", "q4"), ("portable", "q8")] {
        let flags = format!("--kernels {kernels} --kv-cache-type {format} --kv-tokens 16");
        let daemon = Daemon::serve(&Folder::poisoned("llama"), &flags).await;
        assert!(daemon.try_generate(&greedy(vec![5, POISON, 6, 7], 1)).await.is_err(), "{flags}");
        daemon.generate(&greedy(vec![5], 2)).await;
    }
}

#[tokio::test]
async fn a_bounded_sequence_outruns_its_pool_and_resumes_from_the_cache() {
    for family in ["llama", "qwen2", "granite4"] {
        let (model, request) = (Folder::tiny(family), greedy(prompt(300, 0), 200));
        let flags = "--max-kv-size 48 --ctx-size 1000";
        let expected = Daemon::serve(&model, flags).await.generate(&request).await;
        let daemon = Daemon::serve(&model, &format!("{flags} --kv-tokens 112")).await;
        let reply = daemon.generate(&request).await;
        assert_identical(&reply, &expected, family);
        let sequel = greedy([&request.prompt_ids[..], &reply.token_ids].concat(), 1);
        assert_eq!(cached(&daemon.generate(&sequel).await), 499, "{family}");
    }
}

/// With one layer, a token that the last query does not see cannot matter.
#[tokio::test]
async fn a_bound_leaves_exactly_the_first_block_and_the_last_tokens() {
    let model = Folder::tiny("llama").with_config(json!({"num_hidden_layers": 1}));
    let unbounded = Daemon::serve(&model, "").await;
    for kernels in KERNELS {
        let daemon = Daemon::serve(&model, &format!("--kernels {kernels} --max-kv-size 20")).await;
        let original = daemon.generate(&greedy(prompt(90, 0), 1)).await;
        for (position, is_seen) in [(0, true), (15, true), (16, false), (69, false), (70, true)] {
            let mut changed = prompt(90, 0);
            changed[position] ^= 1;
            let moved = distance(&daemon.generate(&greedy(changed, 1)).await, &original);
            assert_eq!(moved > 2e-5, is_seen, "{kernels}: token {position} moves it by {moved}");
        }
        let whole = greedy(prompt(36, 1), 1);
        assert!(
            distance(&daemon.generate(&whole).await, &unbounded.generate(&whole).await) < TOLERANCE
        );
    }
}
