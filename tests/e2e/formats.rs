//! Quantised safetensors as other tools write them. Each must answer as a plain checkpoint of its
//! dequantised weights does.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::bad_checkpoints::assert_refused;
use crate::harness::adapters::{flags, picking};
use crate::harness::formats::{Layout, Written};
use crate::harness::reference::{TOLERANCE, error_at};
use crate::harness::{
    Daemon, Folder, MixedBatch, Process, Reply, Tensor, WEIGHTS, assert_identical, assert_mentions,
    greedy, prompt, repetitive, slabserve,
};
use crate::quantized::{ROUNDED_TOLERANCE, with_stored, worst};

const ACT_ORDER: Layout = Layout::Gptq { bits: 4, zero: None, version: 1, act_order: true };
const FP8_BLOCKS: Layout = Layout::Fp8 { block: Some([48, 48]), scale: "weight_scale_inv" };
const DOWN: &str = "model.layers.1.mlp.down_proj";

/// The tiny Llama with four experts, made from its MLP's weights. Every token uses all four, since
/// a choice between two that nearly tie would make a rounding error large.
fn with_experts() -> Folder {
    let fields = json!({"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 4});
    Folder::tiny("llama").with_config(fields).with_tensors(|all| {
        for layer in 0..2 {
            let moe = format!("model.layers.{layer}.block_sparse_moe");
            for (old, new) in [("gate", "w1"), ("up", "w3"), ("down", "w2")] {
                let mut weight =
                    all.remove(&format!("model.layers.{layer}.mlp.{old}_proj.weight")).unwrap();
                for expert in 0..4 {
                    weight.values.rotate_left(67);
                    all.insert(format!("{moe}.experts.{expert}.{new}.weight"), weight.clone());
                }
                (weight.shape[0], weight.values) = (4, weight.values[..4 * 64].to_vec());
                all.insert(format!("{moe}.gate.weight"), weight);
            }
        }
    })
}

async fn assert_answers_as_dequantised(written: &Written, adapter: &str, format: &str) {
    let requests = [1, 5, 40].map(|length| picking(adapter, &greedy(prompt(length, length), 1)));
    let adapters = if adapter == "none" { String::new() } else { flags(&[adapter]) };
    let expected = Daemon::serve(&written.dequantized, &adapters).await.one_by_one(&requests).await;
    let tuned = if format == "fp8" { TOLERANCE } else { ROUNDED_TOLERANCE };
    for (kernels, tolerance) in [("portable", TOLERANCE), ("tuned", tuned)] {
        let daemon =
            Daemon::serve(&written.packed, &format!("{adapters} --kernels {kernels}")).await;
        let error = |(actual, expected): (&Reply, &Reply)| {
            let best = &expected.logprobs[0].top[0];
            error_at(&actual.logprobs[0], [(best.token_id, best.logprob)].into_iter())
        };
        let replies = daemon.one_by_one(&requests).await;
        let worst = worst(replies.iter().zip(&expected).map(error).collect());
        println!("{:?}, {kernels}: off by {worst:.1e}", written.layout);
        assert!(worst < tolerance);
        assert_mentions(&daemon.process.log(), &[&format!(" {format} ")]);
    }
}

#[tokio::test]
async fn each_format_answers_as_its_dequantised_weights_do() {
    let gptq = |bits, zero, version| Layout::Gptq { bits, zero, version, act_order: false };
    for (layout, format) in [
        (FP8_BLOCKS, "fp8"),
        (Layout::Fp8 { block: None, scale: "weight_scale" }, "fp8"),
        (Layout::Fp8 { block: None, scale: "qscale_weight" }, "fp8"),
        (Layout::CompressedFp8, "fp8"),
        (Layout::Mxfp8 { is_mlx: false }, "fp8"),
        (Layout::Mxfp8 { is_mlx: true }, "fp8"),
        (Layout::Awq, "4-bit"),
        (ACT_ORDER, "4-bit"),
        (gptq(3, None, 2), "3-bit"),
        (gptq(8, Some(127), 1), "8-bit"),
        // This one is labelled as version 1, and has the zeros of version 2.
        (gptq(4, Some(8), 1), "4-bit"),
        (Layout::Compressed { bits: 4, is_symmetric: false }, "4-bit"),
        (Layout::Compressed { bits: 8, is_symmetric: true }, "8-bit"),
        (Layout::CompressedInt8, "8-bit"),
        (Layout::ModelOptNvfp4, "nvfp4"),
        (Layout::CompressedNvfp4, "nvfp4"),
        (Layout::MlxNvfp4, "nvfp4"),
    ] {
        assert_answers_as_dequantised(&layout.write(with_experts), "none", format).await;
    }
}

#[tokio::test]
async fn adapters_apply_and_no_batch_or_draft_changes_a_bit() {
    for (layout, format) in
        [(FP8_BLOCKS, "fp8"), (ACT_ORDER, "4-bit"), (Layout::ModelOptNvfp4, "nvfp4")]
    {
        let dense = layout.write(|| Folder::tiny("llama"));
        assert_answers_as_dequantised(&dense, "llama.all", format).await;
        let model = layout.write(with_experts).packed;
        let mixed_batch = MixedBatch::of(model.as_ref(), "", repetitive(20)).await;
        let daemon = Daemon::serve(&model, "--spec-type ngram --batch-size 37 --threads 3").await;
        mixed_batch.check(&daemon, format).await;
    }
}

/// The scales are powers of two, so that undoing them is exact.
#[tokio::test]
async fn awq_scales_of_an_activation_are_divided_out() {
    let scale = |input: usize| [0.5, 4.0, 1.0][input % 3];
    let scaled = Folder::tiny("starcoder2").with_tensors(|all| {
        let down = all.get_mut("model.layers.1.mlp.c_proj.weight").unwrap();
        let width = down.shape[1];
        down.values.iter_mut().enumerate().for_each(|(at, it)| *it *= scale(at % width));
        let (values, dtype) = ((0..width).map(scale).collect(), down.dtype);
        all.insert(
            "model.layers.1.mlp.act.scales".into(),
            Tensor { shape: vec![width], values, dtype },
        );
    });
    let request = greedy(prompt(9, 0), 4);
    let expected = Daemon::serve(&Folder::tiny("starcoder2"), "").await.generate(&request).await;
    assert_identical(&Daemon::serve(&scaled, "").await.generate(&request).await, &expected, "AWQ");
}

/// Older tools keep their settings in a file of their own.
#[tokio::test]
async fn settings_beside_the_config_count_as_in_it() {
    let request = greedy(prompt(9, 0), 2);
    for (layout, file) in [
        (Layout::Awq, "quant_config.json"),
        (ACT_ORDER, "quantize_config.json"),
        (Layout::ModelOptNvfp4, "hf_quant_config.json"),
    ] {
        let model = layout.write(|| Folder::tiny("llama")).packed;
        let expected = Daemon::serve(&model, "").await.generate(&request).await;
        let mut settings = layout.config();
        settings.as_object_mut().unwrap().remove("quant_method");
        if file.starts_with("hf") {
            settings = json!({"quantization": settings});
        }
        let model = model
            .with_config(json!({"quantization_config": null}))
            .with_text(file, &settings.to_string());
        assert_identical(
            &Daemon::serve(&model, "").await.generate(&request).await,
            &expected,
            file,
        );
    }
}

#[tokio::test]
async fn a_lying_file_is_refused_by_name() {
    let write = |layout: Layout| layout.write(|| Folder::tiny("llama")).packed;
    let name = |part: &str| format!("{DOWN}.{part}");
    for (layout, part) in [
        (FP8_BLOCKS, "weight_scale_inv"),
        (Layout::Awq, "qzeros"),
        (Layout::Awq, "scales"),
        (ACT_ORDER, "g_idx"),
        (Layout::Compressed { bits: 4, is_symmetric: false }, "weight_zero_point"),
        (Layout::ModelOptNvfp4, "weight_scale_2"),
        (Layout::CompressedNvfp4, "weight_scale"),
    ] {
        let lost = with_stored(write(layout), |all| all.retain(|it| it.0 != name(part)));
        assert_refused(lost, "", &[&name(part)]).await;
        let misshapen = replaced(write(layout), &name(part), Dtype::F32, &[3], &[1; 12]);
        assert_refused(misshapen, "", &[&name(part)]).await;
    }
    let wrong: [(_, _, _, &[usize], &[u8]); _] = [
        (ACT_ORDER, "g_idx", Dtype::I32, &[64], &[0x7f; 256]),
        (ACT_ORDER, "g_idx", Dtype::I32, &[64], &[0; 256]),
        (ACT_ORDER, "qweight", Dtype::I32, &[0, 64], &[]),
        (Layout::CompressedNvfp4, "weight_global_scale", Dtype::F32, &[1], &[0; 4]),
        (FP8_BLOCKS, "weight", Dtype::F8_E5M2, &[64, 64], &[0; 4096]),
    ];
    for (layout, part, dtype, shape, bytes) in wrong {
        assert_refused(
            replaced(write(layout), &name(part), dtype, shape, bytes),
            "",
            &[&name(part)],
        )
        .await;
    }
    let relabelled = |fields: Value| json!({"quantization_config": fields});
    let blocks = relabelled(json!({"quant_method": "fp8", "weight_block_size": [16, 16]}));
    assert_refused(write(FP8_BLOCKS).with_config(blocks), "", &["weight_scale_inv", "[16, 16]"])
        .await;
    assert_refused(
        write(ACT_ORDER).with_config(relabelled(json!(null))),
        "",
        &["qweight", "quantization_config"],
    )
    .await;
}

/// Llama 3 8B has 6.98 billion weights in its layers, and 1.05 billion in its embedding and head.
#[tokio::test]
async fn a_declared_format_gives_its_size_to_random_weights() {
    let shape = json!({
        "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "dtype": "bfloat16",
    });
    let compressed = json!({
        "quant_method": "compressed-tensors", "ignore": ["re:.*lm_head"],
        "config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 128}}},
    });
    for (declared, expected) in [
        (json!({"quant_method": "awq", "group_size": 128}), "5488 MiB  4-bit and Bf16\n"),
        (compressed, "5436 MiB  4-bit and Bf16\n"),
        (
            json!({"quant_method": "fp8", "weight_block_size": [128, 128]}),
            "8868 MiB  fp8 and Bf16\n",
        ),
    ] {
        let declared = json!({"quantization_config": declared});
        let tiny = Folder::tiny("llama").with_config(declared).without(WEIGHTS);
        let daemon = Daemon::serve(&tiny, "--random-weights").await;
        assert!(daemon.generate(&greedy(prompt(9, 0), 1)).await.logprobs[0].top[0].logprob < 0.0);
        let model = tiny.with_config(shape.clone());
        let mut command = slabserve("estimate --device cpu --memory 80GiB");
        assert_mentions(&Process::run(command.arg(model.as_ref())).await.stdout, &[expected]);
    }
}

fn replaced(
    model: Folder,
    name: &str,
    dtype: Dtype,
    shape: &[usize],
    bytes: &'static [u8],
) -> Folder {
    let view = safetensors::tensor::TensorView::new(dtype, shape.into(), bytes).unwrap();
    with_stored(model, |all| all.iter_mut().find(|it| it.0 == name).unwrap().1 = view)
}
