//! On the CPU, a request gets bit-identical logprobs whatever else the engine is doing.

use crate::harness::{Daemon, Folder, HYBRIDS, MixedBatch, every_kind_of_state, smollm2_folder};

#[tokio::test]
async fn batching_changes_no_bit() {
    for family in ["llama", "llama-biased", "mistral", "qwen2"] {
        let model = Folder::tiny(family);
        let daemon = Daemon::serve(&model, "").await;
        MixedBatch::of_tiny(&model).await.check_in_shared_steps(&daemon, family).await;
    }
}

#[tokio::test]
async fn batching_batch_size_and_threads_change_no_bit_of_a_hybrid() {
    for family in HYBRIDS {
        let model = Folder::tiny(family);
        let mixed_batch = MixedBatch::new(model.as_ref(), &[1, 3, 40, 300], 30).await;
        mixed_batch.check_in_shared_steps(&Daemon::serve(&model, "").await, family).await;
        for flags in ["--batch-size 37 --threads 2", "--batch-size 100 --state-slots 3 --threads 5"]
        {
            mixed_batch
                .check(&Daemon::serve(&model, flags).await, &format!("{family} {flags}"))
                .await;
        }
    }
}

#[tokio::test]
async fn batch_size_and_threads_change_no_bit() {
    // qwen2 has one layer with a window and one without.
    for family in ["qwen3", "qwen2"] {
        let model = Folder::tiny(family);
        let mixed_batch = MixedBatch::of_tiny(&model).await;
        for flags in [
            "--batch-size 1",
            "--batch-size 5 --parallel 16",
            "--batch-size 37 --threads 2",
            "--batch-size 100 --parallel 3 --threads 5",
        ] {
            mixed_batch
                .check(&Daemon::serve(&model, flags).await, &format!("{family} {flags}"))
                .await;
        }
    }
}

#[tokio::test]
async fn preemption_changes_no_bit() {
    // A window needs few blocks however long its sequence is.
    for (family, kv_tokens) in [("llama", 896), ("mistral", 160)] {
        let model = Folder::tiny(family);
        let flags = format!("--kv-tokens {kv_tokens} --batch-size 50 --no-prefix-cache");
        let daemon = Daemon::serve(&model, &flags).await;
        MixedBatch::of_tiny(&model).await.check_under_preemption(&daemon, family).await;
    }
}

/// With the cache, a sequence resumes from what it left there. Without it, the sequence is
/// recomputed.
#[tokio::test]
async fn no_kind_of_state_changes_a_bit_in_preemption() {
    // Mamba has no blocks to run out of.
    for family in every_kind_of_state().filter(|&family| family != "mamba2") {
        let model = Folder::tiny(family);
        let mixed_batch = MixedBatch::new(model.as_ref(), &[1, 12, 40], 36).await;
        for cache in ["", "--no-prefix-cache"] {
            let flags = format!("--kv-tokens 160 --batch-size 50 {cache}");
            let daemon = Daemon::serve(&model, &flags).await;
            mixed_batch.check_under_preemption(&daemon, &format!("{family} {flags}")).await;
        }
    }
}

#[tokio::test]
async fn the_real_model_gives_the_same_bits_in_a_batch_and_after_preemption() {
    let model = smollm2_folder().await;
    // One long prompt is all that a quick test can afford.
    let mut prompt_lengths = [3, 40].repeat(8);
    prompt_lengths[0] = 700;
    let mixed_batch = MixedBatch::new(model, &prompt_lengths, 14).await;
    let daemon = Daemon::serve(model, "--kv-tokens 816 --batch-size 100 --threads 2").await;
    mixed_batch.check_under_preemption(&daemon, "SmolLM2").await;
}

/// On a processor without AVX-512, both daemons take the same path.
#[tokio::test]
async fn the_instruction_set_changes_no_bit() {
    for family in ["llama", "llama-biased", "qwen3_5", "mixed"] {
        let model = Folder::tiny(family);
        let mixed_batch = MixedBatch::new(model.as_ref(), &[1, 3, 40], 6).await;
        let mut command = Daemon::command("");
        let narrow = Daemon::launch(command.arg(model.as_ref()).env("SLABSERVE_AVX512", "0")).await;
        mixed_batch.check(&narrow.ready().await, family).await;
    }
}
