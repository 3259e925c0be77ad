//! Features in combination. Each reply must be bit-identical to the one that its request gets
//! alone, without drafts, a cache or a shortage of memory.

use slabserve_frontend::grpc::proto::GenerateRequest;

use crate::harness::adapters::{self, picking};
use crate::harness::{Daemon, Folder, MAX_ROUNDS, MixedBatch, drafted_by, prompt, repetitive};

/// Attention alone, then Gated DeltaNet and Mamba-2, each with attention and experts.
const MODELS: [(&str, &[&str]); 3] = [
    ("llama", &["llama.all", "llama.head"]),
    ("qwen3_next", &["qwen3_next.mixers"]),
    ("granite4", &["granite4.mixers"]),
];

/// Pairs of weight format and KV cache type.
const FORMATS: [[&str; 2]; 4] = [["", "auto"], ["q8", "auto"], ["", "q4"], ["q4", "q8"]];

/// The requests share a prefix, and cycle through the adapters and the base model.
fn requests(adapters: &[&str]) -> Vec<GenerateRequest> {
    let member = |(index, mut request): (usize, GenerateRequest)| {
        request.prompt_ids.splice(..0, prompt(20, 7));
        picking(adapters.get(index % (adapters.len() + 1)).unwrap_or(&"none"), &request)
    };
    repetitive(40).into_iter().enumerate().map(member).collect()
}

#[tokio::test]
async fn every_combination_equals_its_solo_run() {
    for (family, adapters) in MODELS {
        let (model, draft) = (Folder::tiny(family), Folder::nearly(family));
        for [weights, kv] in FORMATS {
            let quantize = if weights.is_empty() { "" } else { "--quantize" };
            let shape =
                format!("{quantize} {weights} --kv-cache-type {kv} {}", adapters::flags(adapters));
            let mixed_batch = MixedBatch::of(model.as_ref(), &shape, requests(adapters)).await;
            let drafters = [String::new(), "--spec-type ngram".into(), drafted_by(&draft)];
            for (drafter, is_cached) in drafters.iter().flat_map(|it| [(it, true), (it, false)]) {
                let cache = if is_cached { "" } else { "--no-prefix-cache" };
                let flags = format!("{shape} {drafter} {cache} --kv-tokens 256 --batch-size 50");
                let (daemon, what) =
                    (Daemon::serve(&model, &flags).await, format!("{family} {flags}"));
                if let Some(bits) = weights.strip_prefix('q') {
                    assert!(daemon.process.log().contains(&format!("{bits}-bit")), "{what}");
                }
                for round in 1.. {
                    mixed_batch.check(&daemon, &what).await;
                    let now = daemon.await_metrics(|now| now.is_idle()).await;
                    let counts = [now.preemptions(), now.hit_tokens(), now.drafts().1];
                    if counts.map(|count| count > 0) == [true, is_cached, !drafter.is_empty()] {
                        break;
                    }
                    assert!(round < MAX_ROUNDS, "{what}: preempted, cached, accepted: {counts:?}");
                }
            }
        }
    }
}

/// A sequence of Mamba-2 alone never grows, so a shortage can make it wait but cannot preempt it.
/// Beside attention, its state is given up with the blocks, and computed again or found in the cache.
#[tokio::test]
async fn mamba2_waits_for_a_slot_and_is_preempted_only_for_blocks() {
    for (family, is_preempted) in [("mamba2", false), ("granite4-dense", true)] {
        let model = Folder::tiny(family);
        let mixed_batch = MixedBatch::of(model.as_ref(), "", requests(&[])).await;
        for more in ["", "--no-prefix-cache", "--spec-type ngram"] {
            let flags = format!("--kv-tokens 160 --state-slots 3 --batch-size 13 {more}");
            let (daemon, what) = (Daemon::serve(&model, &flags).await, format!("{family} {more}"));
            if is_preempted {
                mixed_batch.check_under_preemption(&daemon, &what).await;
            } else {
                mixed_batch.check(&daemon, &what).await;
            }
            let idle = daemon.await_metrics(|now| now.is_idle()).await;
            assert_eq!((idle.preemptions() > 0, idle.spare()[1]), (is_preempted, 3), "{what}");
        }
    }
}
