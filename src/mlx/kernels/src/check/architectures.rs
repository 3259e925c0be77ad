//! Compiles the CUDA kernels for the common cards. It needs NVRTC, but no card.

use std::path::{Path, PathBuf};
use std::{fs, thread};

use anyhow::Result;

use super::{CHECKS, CheckContext, attention, dense, invariance, mlx_alone};
use crate::cuda::recording::{self, Text};
use crate::cuda::{Card, compile_for};
use crate::{AttentionSpec, Backend, BackendConfig, Device, Float, KvFormat, Scheme};

/// The A100; the A10 and RTX 30; the L4, L40S and RTX 40; the H100; and the RTX 50.
const CARDS: [Card; 5] = [card(80, 163), card(86, 99), card(89, 99), card(90, 227), card(120, 99)];

const fn card(arch: usize, kibibytes: usize) -> Card {
    Card { arch, shared_bytes: kibibytes << 10, multiprocessors: 100, is_capped: false }
}

fn launched_by(card: Card, run: impl FnOnce(&mut CheckContext) -> Result<()>) -> Vec<Text> {
    let texts = recording::launched_by(card, || {
        let config =
            BackendConfig { device: Device::Cpu, tuned: false, threads: 1, float: Float::Bf16 };
        let mut ignore = |_| ();
        let mut context = CheckContext::new(Backend::open(config)?, 0, &mut ignore);
        context.tuned = context.tuned.with_cuda_kernels()?;
        run(&mut context)
    });
    texts.unwrap()
}

/// The attention kernel that `card` takes for these heads.
fn attention_on(card: Card, spec: &AttentionSpec, format: KvFormat) -> Text {
    let texts = launched_by(card, |context| attention::launch(context, spec.clone(), format));
    texts.into_iter().find(|(name, _)| name.starts_with("attend")).unwrap()
}

/// Launches the kernels that no check does in bf16.
fn launch_the_rest(context: &mut CheckContext) -> Result<()> {
    let packed = dense::weight(context, 16, 64).quantized(Scheme::affine(4, 64)?);
    let backend = context.tuned.clone().with_float(Float::F32);
    let x = context.matrix(1, 64, 1.0).on(&backend)?;
    backend.matrix(&[packed], None)?.apply(&x)?;
    crate::transfer::cuda::CopyKernel::new(&backend)?;
    backend.gather()?.rows(&x, &backend.upload(&[0])?).map(drop)
}

fn deepseek() -> AttentionSpec {
    AttentionSpec { latent: Some(512), ..AttentionSpec::plain(2, 1, 64) }
}

fn source_files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { source_files(&path) } else { vec![path] });
    files.filter(|file| file.extension().is_some_and(|it| it == "cu" || it == "cuh")).collect()
}

#[test]
fn common_heads_take_tensor_cores_on_every_card() {
    let _alone = mlx_alone();
    let plain = [64, 80, 96, 128, 192, 256].map(|dim| AttentionSpec::plain(2, 1, dim));
    for spec in plain.into_iter().chain([deepseek()]) {
        for card in CARDS {
            assert_eq!(attention_on(card, &spec, KvFormat::Float).0, "attend", "{card:?} {spec:?}");
        }
    }
    let gemma4 = AttentionSpec::plain(2, 1, 512);
    assert_eq!(attention_on(CARDS[0], &gemma4, KvFormat::Float).0, "attend");
    assert_eq!(attention_on(card(75, 64), &deepseek(), KvFormat::Float).0, "attend_plain");
}

#[test]
#[ignore = "needs libnvrtc.so.13 on LD_LIBRARY_PATH"]
fn every_kernel_compiles_for_every_card() {
    let _alone = mlx_alone();
    let mut all = launched_by(CARDS[1], |it| CHECKS.iter().try_for_each(|(_, check)| check(it)));
    all.extend(launched_by(CARDS[1], launch_the_rest));
    all.sort_by_key(|&(name, _)| name);
    // Which matmuls run depends on the card.
    let matmuls = CARDS.map(|card| launched_by(card, invariance::check));
    let mut missed = source_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    missed.retain(|file| {
        let code = fs::read_to_string(file).unwrap();
        !all.iter().chain(matmuls.iter().flatten()).any(|(_, text)| text.contains(&code))
    });
    assert!(missed.is_empty(), "no check launches {missed:#?}");

    thread::scope(|threads| {
        for (index, card) in CARDS.into_iter().enumerate() {
            // All variants would take many minutes, so each card gets another one of each kernel.
            let kernels = all.chunk_by(|a, b| a.0 == b.0);
            let mut texts =
                Vec::from_iter(kernels.map(|it| it[index * it.len() / CARDS.len()].clone()));
            texts.push(attention_on(card, &AttentionSpec::plain(2, 1, 256), KvFormat::Float));
            texts.push(attention_on(card, &deepseek(), KvFormat::Q8));
            let own = matmuls[index].iter().filter(|(name, _)| ["gemm", "quantize"].contains(name));
            texts.extend(own.step_by(if card.is_hopper() { 3 } else { 7 }).cloned());
            threads.spawn(move || {
                for (name, text) in texts {
                    compile_for(card, name, &text).unwrap();
                }
            });
        }
    });
}
