//! Every way of sending an image or a video, and the refusals.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use image::codecs::jpeg::JpegEncoder;
use image::{ImageEncoder, RgbImage};
use serde_json::{Value, json};
use slabserve_frontend::grpc::proto::GenerateRequest;

use crate::harness::images::{asking, bytes, model, path};
use crate::harness::{Daemon, Folder, Process, ROOM_FOR_ENDLESS, assert_mentions, slabserve};

const CHAT: &str = "/v1/chat/completions";

fn data_url(bytes: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(bytes))
}

fn saying(content: Value) -> Value {
    json!({"messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0, "ignore_eos": true})
}

fn showing(url: &str) -> Value {
    saying(json!([{"type": "image_url", "image_url": {"url": url}}]))
}

async fn refusal(daemon: &Daemon, body: &Value) -> String {
    let response = daemon.post(CHAT, body).await;
    assert_eq!(response.status(), 400);
    response.json::<Value>().await.unwrap()["error"]["message"].as_str().unwrap().into()
}

#[tokio::test]
async fn every_api_gives_the_same_answer() {
    let folder = model("qwen3_5");
    let daemon = Daemon::serve(&folder, &format!("--media-path {}", path("").display())).await;
    let expected = daemon.generate(&asking(&["a.png", "clip.mov", "Well?"])).await;
    let (text, tokens) = (json!(expected.text), json!(expected.usage.unwrap().prompt_tokens));
    let (image, video) = (data_url(&bytes("a.png")), data_url(&bytes("clip.mov")));
    let words = json!({"type": "text", "text": "Well?"});

    for [image, video] in [[&image[..], &video], ["file://a.png", "file://clip.mov"]] {
        let parts = json!([{"type": "image_url", "image_url": {"url": image, "detail": "auto"}}, {"type": "video_url", "video_url": {"url": video}}, words]);
        let reply = daemon.post_ok(CHAT, &saying(parts)).await;
        assert_eq!(
            (&reply["choices"][0]["message"]["content"], &reply["usage"]["prompt_tokens"]),
            (&text, &tokens)
        );
    }

    let [bare_image, bare_video] =
        ["a.png", "clip.mov"].map(|it| BASE64_STANDARD.encode(bytes(it)));
    let parts = json!([{"type": "image_url", "image_url": {"url": bare_image}}, {"type": "input_video", "input_video": {"data": bare_video}}, words]);
    let reply = daemon.post_ok(CHAT, &saying(parts)).await;
    assert_eq!(reply["choices"][0]["message"]["content"], text, "llama-server's forms");

    let parts = json!([{"type": "input_image", "image_url": image}, {"type": "input_video", "video_url": video}, words]);
    let body = json!({"input": [{"role": "user", "content": parts}], "max_output_tokens": 4, "temperature": 0, "ignore_eos": true});
    let reply = daemon.post_ok("/v1/responses", &body).await;
    assert_eq!(
        (&reply["output"][0]["content"][0]["text"], &reply["usage"]["input_tokens"]),
        (&text, &tokens)
    );

    let source = json!({"type": "base64", "media_type": "image/png", "data": BASE64_STANDARD.encode(bytes("a.png"))});
    let body = saying(
        json!([{"type": "image", "source": source}, {"type": "video", "source": {"type": "url", "url": video}}, words]),
    );
    assert_eq!(daemon.post_ok("/v1/messages", &body).await["content"][0]["text"], text);
    assert_eq!(daemon.post_ok("/v1/messages/count_tokens", &body).await["input_tokens"], tokens);
    assert_eq!(
        daemon.get("/props").await.json::<Value>().await.unwrap()["modalities"],
        json!({"vision": true, "video": true, "audio": false})
    );

    let mut generate =
        slabserve("generate --device cpu --threads 1 -n 4 --temp 0 --ignore-eos -p Well?");
    generate
        .arg(folder.as_ref())
        .arg("--image")
        .arg(path("a.png"))
        .arg("--video")
        .arg(path("clip.mov"));
    assert_eq!(Process::run(&mut generate).await.stdout.trim_end(), expected.text.trim_end());
}

#[tokio::test]
async fn images_are_refused_while_open_requests_hold_too_many() {
    let flags = format!("{ROOM_FOR_ENDLESS} --media-memory 1KB");
    let daemon = Daemon::serve(model("qwen2_5_vl"), &flags).await;
    let holder = daemon.stream(&GenerateRequest { max_tokens: None, ..asking(&["a.png"]) }).await;
    let another = showing(&data_url(&bytes("b.png")));
    let refused = daemon.post(CHAT, &another).await;
    assert_eq!(refused.status(), 429);
    assert!(refused.headers().contains_key("retry-after"));
    assert_mentions(&refused.text().await.unwrap(), &["--media-memory"]);
    daemon.post_ok(CHAT, &saying(json!("Words alone"))).await;

    drop(holder);
    daemon.await_metrics(|now| now.is_idle()).await;
    daemon.post_ok(CHAT, &another).await;
}

#[tokio::test]
async fn a_tools_result_may_hold_an_image() {
    let daemon = Daemon::serve(model("qwen2_5_vl"), "").await;
    let count = async |content: Value| {
        let call = json!([{"type": "tool_use", "id": "c", "name": "look", "input": {}}]);
        let result = json!([{"type": "tool_result", "tool_use_id": "c", "content": content}]);
        let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": call}, {"role": "user", "content": result}]);
        daemon.post_ok("/v1/messages/count_tokens", &json!({"messages": messages})).await["input_tokens"].as_u64().unwrap()
    };
    let image =
        json!([{"type": "image", "source": {"type": "url", "url": data_url(&bytes("b.png"))}}]);
    // Twelve tokens, and one on each side.
    assert_eq!(count(image).await, count(json!([])).await + 14);
}

#[tokio::test]
async fn a_photo_as_a_phone_saves_it_is_accepted() {
    let grain = |at: u32| (at.wrapping_mul(at ^ 0x9e37_79b9) >> 27) as u8;
    let photo =
        RgbImage::from_fn(4000, 3000, |x, y| [(x / 20) as u8 + grain(x + 4001 * y); 3].into());
    let mut file = Vec::new();
    let mut encoder = JpegEncoder::new_with_quality(&mut file, 97);
    encoder
        .set_exif_metadata(
            b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0".into(),
        )
        .unwrap();
    encoder.encode_image(&photo).unwrap();
    assert!(file.len() > 6_000_000, "only {} bytes", file.len());

    let daemon = Daemon::serve(model("qwen2_5_vl"), "").await;
    let tokens =
        async |body| daemon.post_ok(CHAT, &body).await["usage"]["prompt_tokens"].as_u64().unwrap();
    // Nine rows of six, and one token on each side.
    assert_eq!(tokens(showing(&data_url(&file))).await, tokens(saying(json!(""))).await + 56);
}

#[tokio::test]
async fn a_bad_attachment_fails_only_its_own_request() {
    let folder = model("qwen2_5_vl");
    let mut command = Daemon::command("--ctx-size 48");
    let daemon = Daemon::launch(command.arg(folder.as_ref()).env("PATH", folder.as_ref()))
        .await
        .ready()
        .await;
    let small = json!({"type": "image_url", "image_url": data_url(&bytes("b.png"))});
    for (body, fault) in [
        (showing(&data_url(&bytes("a.png")[..200])), "corrupt"),
        (showing(&data_url(&bytes("odd.png"))), "prompt is too long"),
        (showing(&format!("{}/health", daemon.url)), "--media-host"),
        (showing(&format!("file://{}", path("a.png").display())), "--media-path"),
        (
            saying(json!([{"type": "video_url", "video_url": data_url(&bytes("clip.mov"))}])),
            "needs ffmpeg",
        ),
        (saying(json!([{"type": "image_url"}])), "messages[0].content[0].image_url: is required"),
    ] {
        assert_mentions(&refusal(&daemon, &body).await, &[fault]);
    }
    daemon.post_ok(CHAT, &saying(json!([small]))).await;
    // A typed placeholder or mark is text, and takes no image's place.
    for typed in ["<|image_pad|>", "\u{fdd0}"] {
        let words = json!({"type": "text", "text": typed});
        daemon.post_ok(CHAT, &saying(json!([words, small]))).await;
    }

    // The second model has a vision_config, but its converter has left the vision encoder out.
    for (folder, flags) in
        [(Folder::tiny("llama"), ""), (Folder::converted("qwen3_5"), ""), (folder, "--no-vision")]
    {
        let daemon = Daemon::serve(&folder, flags).await;
        assert_mentions(&refusal(&daemon, &saying(json!([small]))).await, &["takes only text"]);
    }
}

#[tokio::test]
async fn a_vision_model_that_lacks_a_part_says_so_serves_text_and_refuses_images() {
    let no_weights =
        model("qwen3_5").with_tensors(|all| all.retain(|name, _| !name.contains("visual")));
    let no_config =
        model("qwen3_5").with_json("config.json", |it| it["vision_config"] = Value::Null);
    for (folder, cause) in [
        (model("qwen3_5").without("preprocessor_config.json"), "no preprocessor_config.json"),
        (no_weights, "no tensor matches"),
        (no_config, "no vision_config"),
    ] {
        let daemon = Daemon::serve(&folder, "").await;
        assert_mentions(&daemon.process.log(), &[cause, "takes only text"]);
        let image = showing(&data_url(&bytes("a.png")));
        assert_mentions(&refusal(&daemon, &image).await, &["takes only text"]);
        daemon.post_ok(CHAT, &saying(json!("Hi"))).await;
    }
}

#[tokio::test]
async fn no_image_is_decoded_if_a_later_header_gets_the_request_refused() {
    let daemon = Daemon::serve(model("qwen2_5_vl"), "--image-max-tokens 4").await;
    let image = |bytes: &[u8]| json!({"type": "image_url", "image_url": {"url": data_url(bytes)}});
    // A header of 8192 by 8192 pixels with none after it, so decoding it would be another error.
    let mut file = Vec::new();
    RgbImage::new(1, 1)
        .write_to(&mut std::io::Cursor::new(&mut file), image::ImageFormat::Bmp)
        .unwrap();
    file[18..26].copy_from_slice([8192_u32.to_le_bytes(); 2].as_flattened());
    let message = refusal(&daemon, &saying(json!(vec![image(&file); 33]))).await;
    assert_mentions(&message, &["attachment 33", "too many pixels"]);

    let cut_short = &bytes("a.png")[..200];
    let alone = refusal(&daemon, &saying(json!([image(cut_short)]))).await;
    assert_mentions(&alone, &["attachment 1", "corrupt"]);
    let both = refusal(&daemon, &saying(json!([image(cut_short), image(b"no image")]))).await;
    assert_mentions(&both, &["attachment 2"]);
}
