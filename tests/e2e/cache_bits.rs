//! On the CPU, a reply from the prefix cache is bit-identical to an uncached one.

use serde_json::json;

use crate::harness::{
    Daemon, Folder, HYBRIDS, Reply, assert_identical, cached, every_kind_of_state, greedy, prompt,
};

const REPLY_TOKENS: usize = 20;

/// One model, served with the cache and without.
struct Twins {
    caching: Daemon,
    cold: Daemon,
    name: String,
}

impl Twins {
    async fn serve(model: &Folder, name: &str, flags: &str) -> Self {
        let cold_flags = format!("{flags} --no-prefix-cache");
        let (caching, cold) =
            tokio::join!(Daemon::serve(model, flags), Daemon::serve(model, &cold_flags));
        Self { caching, cold, name: format!("{name} {flags}") }
    }

    /// Returns the reply of the daemon with the cache, after checking it against the uncached one.
    async fn ask(&self, prompt: &[u32]) -> Reply {
        let request = greedy(prompt.into(), REPLY_TOKENS);
        let (reply, cold) =
            tokio::join!(self.caching.generate(&request), self.cold.generate(&request));
        assert_eq!(cached(&cold), 0, "{}", self.name);
        let what = format!("{}, {} of {} tokens cached", self.name, cached(&reply), prompt.len());
        assert_identical(&reply, &cold, &what);
        reply
    }

    /// Repeats the prompt, and then continues from the end of the reply.
    async fn check_repeat_and_sequel(&self, first: &[u32]) {
        let reply = self.ask(first).await;
        assert_eq!(cached(&reply), 0, "{}", self.name);
        let again = cached(&self.ask(first).await);
        assert!((first.len() - 16..first.len()).contains(&again), "{}: {again}", self.name);

        // The reply's last token was never fed to the model.
        let fed = first.len() + REPLY_TOKENS - 1;
        let sequel = cached(&self.ask(&[first, &reply.token_ids, &prompt(9, 7)].concat()).await);
        assert!((fed - 15..=fed).contains(&sequel), "{}: {sequel} of {fed}", self.name);
    }
}

/// The first `shared` tokens of `original`, and then others.
fn fork(original: &[u32], shared: usize, variant: u32) -> Vec<u32> {
    let rest = original[shared..].iter().map(|id| (id + variant) % 297 + 4);
    original[..shared].iter().copied().chain(rest).collect()
}

#[tokio::test]
async fn a_full_hit_leaves_a_token_to_compute_and_changes_no_bit() {
    for family in every_kind_of_state() {
        let twins = Twins::serve(&Folder::tiny(family), family, "").await;
        // Around a multiple of the block size, and a prompt whose reply ends at one.
        for length in [47, 48, 49, 45] {
            twins.check_repeat_and_sequel(&prompt(length, length)).await;
        }
    }
}

#[tokio::test]
async fn a_state_is_never_rewound_and_gains_a_snapshot_where_prompts_diverge() {
    let original = prompt(100, 0);
    for family in HYBRIDS {
        let twins = Twins::serve(&Folder::tiny(family), family, "").await;
        twins.ask(&original).await;
        assert_eq!(cached(&twins.ask(&fork(&original, 53, 1)).await), 0, "{family}");
        assert_eq!(twins.caching.metrics().await.unsnapshotted_tokens(), 48, "{family}");

        let third = cached(&twins.ask(&fork(&original, 53, 2)).await);
        assert!((48..=53).contains(&third), "{family}: {third}");
        assert_eq!(cached(&twins.ask(&fork(&original, 40, 3)).await), 0, "{family}");
        // The requests that resumed from its snapshots have not corrupted them.
        assert_eq!(cached(&twins.ask(&original).await), 99, "{family}");
    }
}

#[tokio::test]
async fn keys_that_have_left_the_window_are_never_taken_for_cached() {
    // In the small pool, other keys overwrite them.
    for flags in ["--batch-size 16", "--batch-size 16 --kv-tokens 176", "--batch-size 256"] {
        for family in ["mistral", "qwen2"] {
            let twins = Twins::serve(&Folder::tiny(family), family, flags).await;
            for shared in [16, 30, 64, 90, 139] {
                let original = prompt(140, shared);
                twins.ask(&original).await;
                let hit = cached(&twins.ask(&fork(&original, shared, 1)).await);
                assert!(hit <= shared, "{family} {flags}: {hit} of {shared}");
            }
            assert!(twins.caching.metrics().await.hit_tokens() > 0, "{family} {flags}");
        }
    }
}

/// A layer of LFM2 has one state, a Gated DeltaNet or Mamba layer two, and attention has blocks.
#[tokio::test]
async fn any_mix_of_layers_is_cached() {
    let [recurrent, full] = ["linear_attention", "full_attention"];
    for family in ["lfm2", "qwen3_5", "granite4"] {
        for kinds in [&[recurrent][..], &[full], &[full, recurrent, full, recurrent, recurrent]] {
            let layers = json!({"num_hidden_layers": kinds.len(), "layer_types": kinds});
            let model = Folder::tiny(family).with_config(layers);
            let twins =
                Twins::serve(&model, &format!("{family} {kinds:?}"), "--random-weights").await;
            twins.check_repeat_and_sequel(&prompt(40, 0)).await;
            let has_pools = twins.caching.metrics().await.spare().map(|count| count > 0);
            assert_eq!(
                has_pools,
                [full, recurrent].map(|kind| kinds.contains(&kind)),
                "{}",
                twins.name
            );
        }
    }
}
