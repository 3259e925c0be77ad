//! Vision models: accuracy, mixed batches and caching.

use serde_json::json;

use crate::harness::images::{FAMILIES, asking, cases, model, request, smolvlm_case};
use crate::harness::reference::{TOLERANCE, error_at, worst_error, worst_error_in_chosen};
use crate::harness::{Ask, Daemon, KERNELS, MAX_ROUNDS, assert_identical, cached};
use crate::quantized::ROUNDED_TOLERANCE;

/// Resamplers round differently, by a level or two in a few pixels.
const RESAMPLED_TOLERANCE: f32 = 0.3;

async fn encoded(daemon: &Daemon) -> usize {
    daemon.metrics().await.count("encoded_picture_tokens_total")
}

#[tokio::test]
async fn accuracy_of_images_and_video_in_any_turn() {
    for (family, kernels) in FAMILIES.into_iter().flat_map(|family| KERNELS.map(|it| (family, it)))
    {
        let (folder, cases) = (model(family), cases(family));
        let daemon = Daemon::serve(&folder, &format!("--kernels {kernels}")).await;
        let replies = daemon.all_at_once(&Vec::from_iter(cases.iter().map(request))).await;
        for (case, reply) in cases.iter().zip(&replies) {
            assert_eq!(reply.usage.unwrap().prompt_tokens as usize, case.prompt.len(), "{family}");
        }
        let last = cases.len() - 1;
        let exact = worst_error(&cases[..last], &replies);
        let resampled =
            error_at(&replies[last].logprobs[0], cases[last].top_logprobs[0].iter().copied());
        println!("{family}, {kernels}: {exact:.1e}, and {resampled:.1e} resampled");
        assert!(
            exact < TOLERANCE && resampled < RESAMPLED_TOLERANCE,
            "{family}: {exact}, {resampled}"
        );
    }
}

/// The first model has a plain vision encoder and is in f32, where portable kernels are exact. The
/// second has part of its vision encoder quantised, and keeps keys and values in f16.
#[tokio::test]
async fn a_4_bit_qwen2_5_vl_from_mlx_vlm_matches_its_dequantised_weights() {
    for name in ["qwen2_5_vl-4bit", "qwen2_5_vl-4bit-f16"] {
        let (folder, cases) = (model(name), cases(name));
        for kernels in KERNELS {
            let daemon = Daemon::serve(&folder, &format!("--kernels {kernels}")).await;
            let replies = daemon.all_at_once(&Vec::from_iter(cases.iter().map(request))).await;
            let (error, tolerance) = if kernels == "portable" && !name.ends_with("f16") {
                (worst_error(&cases, &replies), TOLERANCE)
            } else {
                (worst_error_in_chosen(&cases, &replies), ROUNDED_TOLERANCE)
            };
            println!("{name}, {kernels}: off by {error:.1e}");
            assert!(
                error < tolerance && daemon.process.log().contains("4-bit"),
                "{name}, {kernels}"
            );
        }
    }
}

#[tokio::test]
async fn accuracy_of_the_real_smolvlm() {
    let daemon =
        Daemon::serve("HuggingFaceTB/SmolVLM-256M-Instruct", "--threads 2 --kv-tokens 2048").await;
    let case = smolvlm_case();
    let reply = daemon.generate(&request(&case)).await;
    assert_eq!(reply.usage.unwrap().prompt_tokens as usize, case.prompt.len());
    let error = worst_error(&[case], std::slice::from_ref(&reply));
    println!("SmolVLM: {error:.1e}, {:?}", reply.text);
    assert!(error < RESAMPLED_TOLERANCE, "{error}");
}

/// Chunks end inside images where they may, slices are single passes, and the pool forces preemptions.
#[tokio::test]
async fn images_and_text_in_one_batch_each_equal_their_solo_run() {
    for family in FAMILIES {
        let folder = model(family);
        let longer = |case| slabserve_frontend::grpc::proto::GenerateRequest {
            max_tokens: Some(60),
            ..request(case)
        };
        let cases = cases(family);
        let requests = Vec::from_iter(cases.iter().map(longer));
        let solo = Daemon::serve(&folder, "--no-prefix-cache").await.one_by_one(&requests).await;
        let flags = "--batch-size 7 --encoder-budget 0.0001 --encoder-cache-tokens 10 --kv-tokens 272 --threads 2";
        let daemon = Daemon::serve(&folder, flags).await;
        for round in 0.. {
            let salted = Vec::from_iter(requests.iter().map(|request| request.salted(round)));
            for (index, reply) in daemon.all_at_once(&salted).await.iter().enumerate() {
                assert_identical(reply, &solo[index], &format!("{family}, request {index}"));
            }
            if daemon.metrics().await.preemptions() > 0 {
                break;
            }
            assert!(round < MAX_ROUNDS, "{family}: nobody was preempted");
        }
    }
}

#[tokio::test]
async fn caches_go_by_what_an_image_shows() {
    const OPENING: &str = "Some words that come first, and fill a block or two. ";
    for family in FAMILIES {
        // Both test cards are 32 by 32, which is 16 tokens, and differ only by their rounding.
        let folder = model(family);
        let (daemon, cold) =
            (Daemon::serve(&folder, "").await, Daemon::serve(&folder, "--no-prefix-cache").await);
        let ask = async |parts: &[&str]| {
            let (before, reply) = (encoded(&daemon).await, daemon.generate(&asking(parts)).await);
            assert_identical(&reply, &cold.generate(&asking(parts)).await, family);
            (cached(&reply), encoded(&daemon).await - before)
        };
        let echoed = slabserve_frontend::grpc::proto::GenerateRequest {
            echo: true,
            ..asking(&[OPENING, "cmyk.jpg"])
        };
        let ids = cold.generate(&echoed).await.echo.unwrap().token_ids;
        let start = ids.iter().position(|&id| id == 302).unwrap();

        assert_eq!(ask(&[OPENING, "cmyk.jpg", "What is this?"]).await, (0, 16));
        let (reused, made) = ask(&[OPENING, "cmyk.jpg", "And its colours?"]).await;
        assert!(reused > start && made == 0, "{family}: {reused}, {made}");
        let (reused, made) = ask(&[OPENING, "ycck.jpg", "What is this?"]).await;
        assert!(reused <= start && made == 16, "{family}: {reused}, {made}");
        assert_eq!(ask(&["Other words. ", "ycck.jpg"]).await, (0, 0));
    }
}

#[tokio::test]
async fn gemma3_sees_a_whole_image_at_any_batch_size_and_from_any_cache_hit() {
    // With no window, the cache serves any whole block, even one that ends inside an image.
    for window in [json!(12), json!(null)] {
        let folder = model("gemma3").with_config(json!({"sliding_window": window}));
        let cold = Daemon::serve(&folder, "--no-prefix-cache").await;
        let requests = ["", "ab", "abcd"].map(|opening| asking(&[opening, "c.png", "d.png"]));
        let expected = cold.one_by_one(&requests).await;
        for batch_size in [1, 5, 17] {
            let daemon = Daemon::serve(&folder, &format!("--batch-size {batch_size}")).await;
            daemon.one_by_one(&["", "ab", "abcd"].map(|it| asking(&[it, "c.png", "Hi"]))).await;
            for (reply, expected) in daemon.all_at_once(&requests).await.iter().zip(&expected) {
                assert!(cached(reply) > 0);
                assert_identical(reply, expected, &format!("{window}, steps of {batch_size}"));
            }
        }
    }
}

#[tokio::test]
async fn other_layouts_and_templates_give_the_same_answers() {
    let strings_only = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n\
                        {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
    for family in ["qwen2_5_vl", "qwen3_vl"] {
        // As mlx-vlm's converter names the tensors and orders the convolution.
        let folder =
            model(family).with_text("chat_template.jinja", strings_only).with_tensors(|tensors| {
                for (name, mut tensor) in std::mem::take(tensors) {
                    if let [outputs, 3, frames, height, width] = tensor.shape[..] {
                        let pixels = frames * height * width;
                        let source = |at: usize| {
                            at / (3 * pixels) * 3 * pixels + at % 3 * pixels + at / 3 % pixels
                        };
                        tensor.values =
                            (0..tensor.values.len()).map(|at| tensor.values[source(at)]).collect();
                        tensor.shape = vec![outputs, frames, height, width, 3];
                    }
                    let name = match name.split_once("visual.") {
                        Some((_, rest)) => format!("vision_tower.{rest}"),
                        None => format!("language_model.{}", name.replace("language_model.", "")),
                    };
                    tensors.insert(name, tensor);
                }
            });
        // As transformers 5 saves a processor.
        let part = |file| slabserve_files::read_json(&folder.file(file)).unwrap_or(json!(null));
        let mut nested = json!({"image_processor": part("preprocessor_config.json"), "video_processor": part("video_preprocessor_config.json")});
        nested.as_object_mut().unwrap().retain(|_, part| !part.is_null());
        let folder = folder
            .without("preprocessor_config.json")
            .with_text("processor_config.json", &nested.to_string());

        let cases = &cases(family)[..4];
        let replies = Daemon::serve(&folder, "")
            .await
            .all_at_once(&Vec::from_iter(cases.iter().map(request)))
            .await;
        assert!(worst_error(cases, &replies) < TOLERANCE, "{family}");
    }
}

/// The first two are how transformers 5.4.0 and 5.5.2 save a fine-tune.
#[tokio::test]
async fn qwen3_5_loads_with_its_vision_encoder_under_any_prefixes() {
    for (text, vision) in [
        ("model.language_model.language_model.language_model.", "model.language_model.visual."),
        ("model.language_model.", "model.language_model.visual."),
        ("", "wrapper.eyes."),
    ] {
        let folder = model("qwen3_5").with_tensors(|tensors| {
            for (name, tensor) in std::mem::take(tensors) {
                let name = name.replace("model.language_model.", text);
                tensors.insert(name.replace("model.visual.", vision), tensor);
            }
        });
        let cases = &cases("qwen3_5")[..2];
        let daemon = Daemon::serve(&folder, "").await;
        let replies = daemon.all_at_once(&Vec::from_iter(cases.iter().map(request))).await;
        assert!(worst_error(cases, &replies) < TOLERANCE, "{text} and {vision}");
        assert!(encoded(&daemon).await > 0);
    }
}
