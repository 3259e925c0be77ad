//! Engines inside the test's own process, where MLX's memory counters can be read.

use clap::Parser;
use futures_util::StreamExt;
use mlx_rs::memory::{active_memory, cache_memory, peak_memory, reset_peak_memory};
use serde_json::json;
use slabserve::startup::{EngineArgs, Machine, SharedDevice, estimate};
use slabserve_engine::{DeviceProfile, EngineHandle};
use slabserve_frontend::request::{
    Engine, Request, Sampling, SamplingOptions, TenantId, Token, TokenEvent,
};
use slabserve_frontend::service::Settings;
use tokio::sync::Mutex;

use crate::harness::reference::{self, TOLERANCE, TOP};
use crate::harness::{Folder, KERNELS, WEIGHTS, assert_mentions, eventually, prompt};

/// The counters are the whole process's. All other tests run MLX in child processes.
static MLX: Mutex<()> = Mutex::const_new(());

fn args(flags: &str) -> EngineArgs {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        engine: EngineArgs,
    }
    let line = format!("engine --device cpu --threads 1 {flags}");
    Flags::parse_from(line.split(' ')).engine
}

async fn start(model: &Folder, flags: &str) -> EngineHandle {
    load(&SharedDevice::start(&args(flags)).await.unwrap(), model, flags).await
}

async fn load(device: &SharedDevice, model: &Folder, flags: &str) -> EngineHandle {
    device
        .load(model.as_ref().into(), args(flags), Settings::default().label(), None)
        .await
        .unwrap()
}

async fn generate(engine: &EngineHandle, prompt: Vec<u32>, max_tokens: usize) -> Vec<Token> {
    let greedy =
        SamplingOptions { temperature: Some(0.0), n_probs: Some(TOP), ..Default::default() };
    let (tenant, sampling) = (TenantId::default(), Sampling::resolve(&greedy).unwrap());
    let request = Request {
        tenant,
        share: Default::default(),
        class: Default::default(),
        priority: 0,
        cache_scope: [0; 32],
        adapter: None,
        prompt,
        branch_points: Vec::new(),
        images: Vec::new(),
        max_tokens,
        stop_tokens: Vec::new(),
        sampling,
        prompt_logprobs: false,
        pooling: None,
        choice: 0,
        logits_processors: Default::default(),
    };
    let events = engine.submit(request).await.unwrap();
    let tokens = events.filter_map(async |event| match event {
        TokenEvent::Token(token) => Some(token),
        TokenEvent::Pooled(_) => panic!("the model generates"),
        TokenEvent::Started { .. } | TokenEvent::Finished(_) => None,
        TokenEvent::Failed(failure) => panic!("{failure}"),
    });
    tokens.collect().await
}

/// A reply ends before its last step's arrays are freed.
async fn memory_between_steps(thread: &slabserve_engine::EngineThread) -> usize {
    let active = thread.run(|| {
        slabserve_kernels::synchronize()?;
        Ok(active_memory()?)
    });
    active.await.unwrap()
}

fn one_layer_model() -> Folder {
    Folder::tiny("llama").with_config(json!({"num_hidden_layers": 1})).without(WEIGHTS)
}

#[tokio::test]
async fn two_models_on_one_thread_both_answer_rightly() {
    let _alone = MLX.lock().await;
    let check = async |device: &SharedDevice, family: &str, kernels: &str| {
        let engine = load(device, &Folder::tiny(family), &format!("--kernels {kernels}")).await;
        for case in reference::tiny(family) {
            let tokens = generate(&engine, case.prompt, case.tokens.len()).await;
            assert_eq!(tokens.iter().map(|token| token.id).collect::<Vec<_>>(), case.tokens);
            for (token, expected) in tokens.into_iter().zip(case.top_logprobs) {
                for (actual, expected) in token.logprobs.unwrap().top.into_iter().zip(expected) {
                    assert!((actual.1 - expected.1).abs() < TOLERANCE, "{family}, {kernels}");
                }
            }
        }
    };
    for kernels in KERNELS {
        let device = SharedDevice::start(&args(&format!("--kernels {kernels}"))).await.unwrap();
        tokio::join!(check(&device, "llama", kernels), check(&device, "qwen2", kernels));
        device.thread.stop().await.unwrap();
    }
}

#[tokio::test]
async fn memory_is_flat_over_many_steps_and_ever_larger_prompts() {
    const CACHE_LIMIT: usize = 1 << 20;
    const REQUESTS: usize = 50;
    let _alone = MLX.lock().await;
    for (kernels, steps) in [("tuned", 25_000), ("portable", 1_500)] {
        let flags = format!(
            "--random-weights --kernels {kernels} --kv-tokens 2048 --batch-size 512 \
             --mlx-cache-limit {CACHE_LIMIT}"
        );
        let unloaded = active_memory().unwrap();
        let engine = start(&one_layer_model(), &flags).await;
        generate(&engine, prompt(1, 0), 2).await;
        let at_rest = memory_between_steps(engine.thread()).await;
        for index in 1..=REQUESTS {
            let tokens = generate(&engine, prompt(index * 7, index), steps / REQUESTS).await;
            assert_eq!(tokens.len(), steps / REQUESTS);
            let cached = cache_memory().unwrap();
            assert!(cached <= CACHE_LIMIT, "{kernels}: {cached} bytes are cached");
        }
        await_active_memory(at_rest, kernels).await;
        engine.thread().stop().await.unwrap();
        await_active_memory(unloaded, kernels).await;
    }
}

#[tokio::test]
async fn unloading_a_model_frees_all_its_arrays_and_leaves_the_other_as_it_was() {
    let _alone = MLX.lock().await;
    let flags = "--kv-tokens 4096";
    let unloaded = active_memory().unwrap();
    let device = SharedDevice::start(&args(flags)).await.unwrap();
    let stays = load(&device, &Folder::tiny("llama"), flags).await;
    let reply = generate(&stays, prompt(9, 0), 9).await;
    let with_one = memory_between_steps(&device.thread).await;
    for family in ["llama", "qwen3_5", "mixtral"] {
        let leaves = load(&device, &Folder::tiny(family), flags).await;
        generate(&leaves, prompt(9, 0), 9).await;
        assert!(active_memory().unwrap() > with_one, "{family}");
        drop(leaves);
        await_active_memory(with_one, family).await;
        assert_eq!(generate(&stays, prompt(9, 0), 9).await, reply);
    }
    drop(stays);
    await_active_memory(unloaded, "the last model").await;
    device.thread.stop().await.unwrap();
}

/// MLX's own thread may let go of the last step's buffers a moment after the reply.
async fn await_active_memory(bytes: usize, what: &str) {
    eventually(async || match active_memory().unwrap() {
        active if active == bytes => Ok(()),
        active => Err(format!("{what}: {active} bytes are active, not {bytes}")),
    })
    .await
}

#[tokio::test]
async fn a_step_updates_the_slab_in_place() {
    const SLAB_BYTES: usize = 256 << 20;
    let _alone = MLX.lock().await;
    for kernels in KERNELS {
        let flags = format!(
            "--random-weights --kernels {kernels} --batch-size 16 --kv-memory {SLAB_BYTES}"
        );
        let engine = start(&one_layer_model(), &flags).await;
        reset_peak_memory().unwrap();
        let long = generate(&engine, prompt(100, 0), 100);
        tokio::join!(long, generate(&engine, prompt(3, 1), 50));
        // The peak counts the slab once. A copy of it, however brief, would count it twice.
        let peak = peak_memory().unwrap();
        assert!((SLAB_BYTES..2 * SLAB_BYTES).contains(&peak), "{kernels}: the peak is {peak}");
        engine.thread().stop().await.unwrap();
    }
}

#[tokio::test]
async fn steps_and_snapshots_update_the_recurrent_slabs_in_place() {
    let _alone = MLX.lock().await;
    for family in ["lfm2", "mamba2", "qwen3_5"] {
        // With one layer there are two slabs at most, and neither is under a quarter of the whole.
        let one_layer = json!({"num_hidden_layers": 1, "layer_types": ["linear_attention"], "full_attn_idxs": null});
        let model = Folder::tiny(family).with_config(one_layer);
        for kernels in KERNELS {
            let flags = format!("--kernels {kernels} --batch-size 16 --state-slots 60000");
            let engine = start(&model, &flags).await;
            generate(&engine, prompt(1, 0), 2).await;
            let at_rest = active_memory().unwrap();
            assert!(at_rest > 16 << 20, "{family}, {kernels}: the slabs are not counted");
            reset_peak_memory().unwrap();
            for _cold_and_then_cached in 0..2 {
                let long = generate(&engine, prompt(100, 0), 20);
                tokio::join!(long, generate(&engine, prompt(3, 1), 10));
            }
            let peak = peak_memory().unwrap();
            assert!(peak < at_rest + at_rest / 8, "{family}, {kernels}: {at_rest} rose to {peak}");
            engine.thread().stop().await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_mac_serves_with_the_pool_that_was_estimated_for_it() {
    let _alone = MLX.lock().await;
    // So little is usable that the activations decide the pool, and the pool the longest sequence.
    let flags = "--gpu-memory-utilization 0.03 --ctx-size 1000000000";
    let (model, mut pools) = (Folder::tiny("llama"), Vec::new());
    for bytes in [8, 16, 36, 128].map(|gb| gb << 30) {
        let device = SharedDevice::start(&args(flags)).await.unwrap().like_a_mac(bytes);
        let dir = model.as_ref().to_owned();
        let report = device.thread.run(move || estimate(&dir, &args(flags), Machine::Mac(bytes)));
        let report = report.await.unwrap();
        let engine = load(&device, &model, flags).await;
        let tokens = engine.limits().max_sequence_tokens;
        assert_mentions(&report, &[&format!(" {tokens} tokens of")]);
        assert_eq!(generate(&engine, prompt(20, 0), 3).await.len(), 3);
        pools.push(tokens);
        engine.thread().stop().await.unwrap();
    }
    assert!(pools.is_sorted_by(|small, large| small < large), "{pools:?}");
}

#[tokio::test]
async fn overlapped_and_padded_steps_change_no_bit() {
    let _alone = MLX.lock().await;
    for family in ["llama", "qwen3_5"] {
        let (model, mut replies) = (Folder::tiny(family), Vec::new());
        for like_a_gpu in [false, true] {
            let profile = DeviceProfile {
                overlap: like_a_gpu,
                pad_batches: like_a_gpu,
                ..DeviceProfile::CPU
            };
            let flags = "--batch-size 24 --kv-tokens 160";
            let mut device = SharedDevice::start(&args(flags)).await.unwrap();
            device.profile = profile;
            let engine = load(&device, &model, flags).await;
            let reply = |index| generate(&engine, prompt(3 + 11 * index, index), 30);
            replies.push(futures_util::future::join_all((0..5).map(reply)).await);
            engine.thread().stop().await.unwrap();
        }
        assert!(replies[0].iter().all(|reply| reply.len() == 30));
        assert_eq!(replies[0], replies[1], "{family}");
    }
}
