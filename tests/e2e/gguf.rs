//! GGUF files: every architecture against transformers, their tokenizers, and damaged ones.

use serde_json::{Value, json};
use slabserve_files::read_json;
use slabserve_frontend::text::{ModelText, SpecialTokens};

use crate::bad_checkpoints::assert_refused;
use crate::harness::adapters::{cases, flags, picking};
use crate::harness::gguf::{Gguf, fixture};
use crate::harness::reference::{self, TOLERANCE, worst_error, worst_error_in_chosen};
use crate::harness::{Daemon, Folder, Process, assert_identical, assert_mentions, slabserve};
use crate::quantized::ROUNDED_TOLERANCE;

/// A quantised file's KV is kept in f16.
const F16_TOLERANCE: f32 = 0.0125;

async fn error_of(model: &Gguf, flags: &str) -> f32 {
    let daemon = Daemon::serve(model, flags).await;
    worst_error(&model.cases, &daemon.all_at_once(&reference::requests(&model.cases)).await)
}

/// The tuned kernels round the activations for quantised weights, so those take the portable ones.
#[tokio::test]
async fn accuracy_of_every_architecture() {
    for name in Gguf::names() {
        let is_quantized = name.ends_with("-q8") || name.ends_with("-mxfp4");
        let (flags, tolerance) =
            if is_quantized { ("--kernels portable", F16_TOLERANCE) } else { ("", TOLERANCE) };
        let error = error_of(&Gguf::tiny(&name), flags).await;
        println!("{name}: off by {error:.1e}");
        assert!(error < tolerance, "{name}: {error}");
    }
}

#[tokio::test]
async fn accuracy_of_reordered_blocks_with_the_tuned_kernels() {
    for model in ["llama-q8", "qwen3_5-q8"].map(Gguf::tiny) {
        let daemon = Daemon::serve(&model, "").await;
        assert_mentions(&daemon.process.logged("loaded ").await, &["8-bit"]);
        let replies = daemon.all_at_once(&reference::requests(&model.cases)).await;
        let error = worst_error_in_chosen(&model.cases, &replies);
        assert!(error < ROUNDED_TOLERANCE, "{error}");
    }
}

#[tokio::test]
async fn an_old_file_gives_its_linear_scaling_under_another_key_and_with_no_type() {
    // One key shrinks as much as the other grows, so the tensors stay in place.
    let keys = [("scaling.factor", "scale_linear"), ("scaling.type", "scaling.unread")];
    let model = Gguf::tiny("llama-biased").with_bytes(|bytes| {
        let stored = |end: &str| {
            let key = format!("llama.rope.{end}");
            [&(key.len() as u64).to_le_bytes(), key.as_bytes()].concat()
        };
        for (old, new) in keys.map(|(old, new)| (stored(old), stored(new))) {
            let at = bytes.windows(old.len()).position(|it| it == old).unwrap();
            bytes.splice(at..at + old.len(), new);
        }
    });
    assert!(error_of(&model, "").await < TOLERANCE);
}

#[tokio::test]
async fn accuracy_of_gemma_1_from_safetensors() {
    let cases = Gguf::tiny("gemma").cases;
    let model =
        Folder::tiny("gemma2").with_config(json!({"model_type": "gemma", "rope_theta": 1e4}));
    let replies = Daemon::serve(&model, "").await.all_at_once(&reference::requests(&cases)).await;
    assert!(worst_error(&cases, &replies) < TOLERANCE);
}

#[tokio::test]
async fn an_adapter_made_for_the_original_fits_the_reordered_rows() {
    let names = ["llama.all", "llama.head", "llama.mlx"];
    let daemon = Daemon::serve(Gguf::tiny("llama"), &flags(&names)).await;
    for name in names {
        let cases = cases(name);
        let requests =
            Vec::from_iter(reference::requests(&cases).iter().map(|it| picking(name, it)));
        let error = worst_error(&cases, &daemon.all_at_once(&requests).await);
        assert!(error < TOLERANCE, "{name}: {error}");
    }
}

#[tokio::test]
async fn a_gguf_file_drafts_for_a_folder_without_changing_its_replies() {
    let (model, draft) = (Folder::tiny("llama"), Gguf::tiny("llama-q8"));
    let request = &reference::requests(&draft.cases)[2];
    let drafted = Daemon::serve(&model, &format!("-md {}", draft.as_ref().display())).await;
    let alone = Daemon::serve(&model, "").await.generate(request).await;
    assert_identical(&drafted.generate(request).await, &alone, "drafted");
}

#[tokio::test]
async fn every_command_gives_for_the_file_what_it_gives_for_the_folder() {
    let (folder, file) = (Folder::tiny("llama"), Gguf::tiny("llama-split"));
    let folder = folder.without("generation_config.json");
    for command in [
        "generate --device cpu --temp 0 -n 8 -p Hello -m",
        "estimate --device cpu --memory 4GiB -m",
    ] {
        let expected = Process::run(slabserve(command).arg(folder.as_ref())).await.stdout;
        for path in [file.as_ref(), file.as_ref().parent().unwrap()] {
            assert_eq!(Process::run(slabserve(command).arg(path)).await.stdout, expected);
        }
    }
}

#[test]
fn each_kind_of_tokenizer_gives_the_ids_of_the_original_and_the_text_back() {
    for name in ["llama", "mistral", "gemma2", "gemma4"] {
        let text = ModelText::load(Gguf::tiny(name).as_ref()).unwrap();
        let expected: Vec<(String, Vec<u32>)> =
            read_json(&fixture(&format!("{name}.tokens.json"))).unwrap();
        for (words, ids) in expected {
            let found = text.tokenizer.encode(&words, SpecialTokens::Add, 1000).unwrap();
            assert_eq!(found, ids, "{name}: {words:?}");
            let vocabulary = text.tokenizer.vocabulary();
            let spelt = ids.iter().filter(|&&id| !vocabulary.is_bos(id));
            let spelt = Vec::from_iter(spelt.flat_map(|&id| vocabulary.bytes(id)).copied());
            let padding = if name == "mistral" { " " } else { "" };
            assert_eq!(spelt, format!("{padding}{words}").as_bytes(), "{name}");
        }
    }
}

/// The file names only `</s>` as an end, and its template has no BOS.
#[tokio::test]
async fn a_chat_starts_and_ends_as_in_llama_server() {
    let model = Gguf::tiny("gemma2");
    let text = ModelText::load(model.as_ref()).unwrap();
    let ends = ["</s>", "<end_of_turn>"].map(|token| text.tokenizer.id_of(token).unwrap());
    assert!(ends.iter().all(|end| text.eos_tokens.contains(end)), "{:?}", text.eos_tokens);

    let chat = json!({"messages": [{"role": "user", "content": "hi"}]});
    let applied: Value = Daemon::serve(&model, "").await.post_ok("/apply-template", &chat).await;
    assert_eq!(applied["prompt"], "<s><start_of_turn>hi<end_of_turn>");
}

#[tokio::test]
async fn a_truncated_or_lying_file_is_refused_with_the_cause() {
    let llama = || Gguf::tiny("llama");
    let huge = (1u64 << 40).to_le_bytes();
    // After a matrix's name come its number of dimensions, the two sizes, and its type.
    let (matrix, to_size, to_type) = ("blk.1.attn_k.weight", 4, 20);
    for (model, causes) in [
        (llama().with_bytes(Vec::clear), &["llama.gguf", "download it again"][..]),
        (llama().with_bytes(|bytes| bytes.truncate(3000)), &["ends within its header"]),
        (llama().with_bytes(|bytes| bytes.truncate(50_000)), &["50000 bytes", "download it again"]),
        (llama().with_bytes(|bytes| bytes.truncate(bytes.len() - 40)), &["download it again"]),
        (llama().with_patch(matrix, to_size, &huge), &[matrix, "the file has 8192"]),
        (llama().with_patch(matrix, to_type, &[16]), &[matrix, "IQ2_XXS", "Q4_K_M"]),
        (llama().with_patch(matrix, to_type, &[12]), &[matrix, "Q4_K"]),
        (llama().with_key("block_count", u32::MAX), &["llama.block_count"]),
        (llama().with_key("block_count", 3), &["no tensor for model.layers.2."]),
        (llama().with_key("block_count", 1), &["layer 1, past its block_count"]),
        (Gguf::tiny("qwen3").with_renamed("qwen3", "llama"), &["q_norm.weight", "no place"]),
        (llama().with_key("embedding_length", 1 << 20), &["the metadata implies"]),
        (llama().with_key("rope.dimension_count", 8), &["rotates 8 of a head's 16"]),
        (llama().with_renamed("llama", "alpac"), &["\"alpac\"", "qwen3moe"]),
        (llama().with_renamed("attn_output", "attn_offset"), &["attn_offset.weight"]),
        (llama().with_renamed("gpt-2", "gpt-9"), &["pre-tokenizer \"gpt-9\"", "llama-bpe"]),
        (llama().with_renamed("gpt2", "bert"), &["tokenizer \"bert\"", "gemma4"]),
        (Gguf::tiny("qwen3_5").with_key("ssm.group_count", 3), &["4 heads in 3 groups"]),
    ] {
        assert_refused(model, "", causes).await;
    }
}
