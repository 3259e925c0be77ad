use clap::{Args, Command, FromArgMatches};
use slabserve_engine::EngineConfig;
use slabserve_kernels::Device;

use super::*;

fn resolve(flags: &str, device: Device, is_tuned: bool) -> (EngineConfig, ExecutorConfig) {
    let words = ["", "--device=cpu"].into_iter().chain(flags.split_whitespace());
    let matches = EngineArgs::augment_args(Command::new("")).get_matches_from(words);
    let args = EngineArgs::from_arg_matches(&matches).unwrap();
    args.resolve(&config::profile(device, is_tuned)).unwrap()
}

#[test]
fn each_kind_of_device_has_its_documented_defaults() {
    let cpu_cache = if cfg!(any(target_os = "macos", feature = "cuda")) { 32 } else { 0 };
    let cpu = ((32, 128, cpu_cache), (false, false), (40, 512), (100, 50));
    for (device, is_tuned, expected) in [
        (Device::Cpu, true, cpu),
        (Device::Cpu, false, cpu),
        (Device::Gpu, true, ((256, 1024, 2048), (true, true), (10_000, 8192), (92, 100))),
        (Device::Gpu, false, ((256, 512, 2048), (true, true), (10_000, 8192), (92, 50))),
    ] {
        let (engine, executor) = resolve("", device, is_tuned);
        let actual = (
            (engine.max_num_seqs, engine.max_batch_tokens, executor.mlx_cache_bytes >> 20),
            (engine.overlap, engine.pad_batches),
            (engine.vision.budget / 1_000_000_000, executor.vision_batching.max_patches),
            (engine.memory.usable_percent, engine.memory.pool_percent),
        );
        assert_eq!(actual, expected, "{device}, tuned: {is_tuned}");
    }
}

#[test]
fn a_draft_is_never_longer_than_a_step_can_verify() {
    for (flags, device, longest) in [
        ("", Device::Cpu, 0),
        ("--spec-type ngram", Device::Cpu, 8),
        ("--spec-type ngram --draft-max 100", Device::Cpu, 15),
        ("--spec-type ngram --draft-max 100", Device::Gpu, 100),
        ("--draft-model small --batch-size 4", Device::Gpu, 3),
    ] {
        assert_eq!(resolve(flags, device, true).1.max_draft_tokens, longest, "{flags}");
    }
}

#[test]
fn vllms_flags_set_ours() {
    let flags = "--max-model-len 99 --max-num-seqs 7 --max-num-batched-tokens 33 \
                 --gpu-memory-utilization 0.29 --no-enable-prefix-caching";
    let (engine, _) = resolve(flags, Device::Gpu, true);
    assert_eq!(
        (engine.max_sequence_tokens, engine.max_num_seqs, engine.max_batch_tokens),
        (Some(99), 7, 33)
    );
    assert_eq!((engine.memory.usable_percent, engine.cache.prefix_caching), (29, false));
}
