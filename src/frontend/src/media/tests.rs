use std::io::Cursor;
use std::path::PathBuf;

use axum::Router;
use axum::extract::Query;
use axum::response::Redirect;
use axum::routing::get;
use base64::prelude::*;
use image::codecs::jpeg::JpegEncoder;
use image::{
    DynamicImage, ImageBuffer, ImageEncoder, ImageFormat, Luma, LumaA, Rgb, RgbImage, Rgba,
};
use serde_json::json;
use tempfile::TempDir;

use super::still::EncodedImage;
use super::*;
use crate::request::{MediaSource, Message, Role};

/// The quarters of the test cards in `tests/fixtures/media`.
const QUARTERS: [[u8; 3]; 4] = [[200, 40, 40], [40, 180, 60], [30, 60, 210], [250, 240, 200]];

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(
        PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/media").join(name),
    )
    .unwrap()
}

fn file(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn card(width: u32, height: u32) -> RgbImage {
    RgbImage::from_fn(width, height, |x, y| {
        Rgb(QUARTERS[(2 * y / height * 2 + 2 * x / width) as usize])
    })
}

fn decode(bytes: &[u8]) -> RgbImage {
    let image = EncodedImage::open(bytes).unwrap();
    let [height, width] = image.size;
    let decoded = image.decode().unwrap();
    assert_eq!(decoded.dimensions(), (width as u32, height as u32));
    decoded
}

/// Which of the card's quarters lies in each corner.
#[track_caller]
fn corners(image: &RgbImage) -> [usize; 4] {
    [(1, 1), (3, 1), (1, 3), (3, 3)].map(|(x, y)| {
        let Rgb(found) = image.get_pixel(x * image.width() / 4, y * image.height() / 4);
        let is_near =
            |quarter: &[u8; 3]| quarter.iter().zip(found).all(|(a, b)| a.abs_diff(*b) <= 6);
        QUARTERS
            .iter()
            .position(is_near)
            .unwrap_or_else(|| panic!("{found:?} is no quarter's colour"))
    })
}

/// Builds a processor with the published sizes of Qwen2.5-VL or SmolVLM-256M.
fn vision(model_type: &str, options: &MediaOptions) -> Vision {
    let (geometry, settings) = match model_type {
        "idefics3" => (
            PatchGeometry { patch: 16, merge: 4, frames: 1 },
            json!({"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}, "resample": 0}),
        ),
        _ => (
            PatchGeometry { patch: 14, merge: 2, frames: 2 },
            json!({"min_pixels": 3136, "max_pixels": 78_400}),
        ),
    };
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("config.json"), json!({"model_type": model_type}).to_string())
        .unwrap();
    std::fs::write(dir.path().join("preprocessor_config.json"), settings.to_string()).unwrap();
    Vision::load(dir.path(), geometry, options, ByteSize::gib(1)).unwrap()
}

fn showing(kind: MediaKind, source: MediaSource) -> Chat {
    let mut message = Message::new(Role::User, "");
    message.attach(Attachment::new(kind, source));
    vec![message].into()
}

/// Returns the height and width of each image, or the refusal.
fn sizes(vision: &Vision, kind: MediaKind, bytes: Vec<u8>) -> Result<Vec<[usize; 2]>, String> {
    let multimodal_prompt = vision
        .preprocess(&showing(kind, MediaSource::Bytes(bytes.into())), 1000, Depth::Pixels)
        .map_err(|it| it.to_string())?;
    Ok(multimodal_prompt.views[0]
        .images
        .iter()
        .map(|it| [it.image.height, it.image.width])
        .collect())
}

#[test]
fn every_exif_orientation_comes_out_upright() {
    let upright = [
        [0, 1, 2, 3],
        [1, 0, 3, 2],
        [3, 2, 1, 0],
        [2, 3, 0, 1],
        [0, 2, 1, 3],
        [2, 0, 3, 1],
        [3, 1, 2, 0],
        [1, 3, 0, 2],
    ];
    for (orientation, expected) in (1..).zip(upright) {
        let exif = [
            b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0",
            &[orientation, 0, 0, 0, 0, 0, 0, 0][..],
        ]
        .concat();
        let mut bytes = Vec::new();
        let mut encoder = JpegEncoder::new_with_quality(&mut bytes, 98);
        encoder.set_exif_metadata(exif).unwrap();
        encoder.encode_image(&card(60, 40)).unwrap();
        let image = decode(&bytes);
        assert_eq!(image.dimensions(), if orientation < 5 { (60, 40) } else { (40, 60) });
        assert_eq!(corners(&image), expected, "orientation {orientation}");
    }
}

#[test]
fn transparency_shows_white() {
    let alpha = |x: u32| [0, 255, 128][x as usize];
    let rgba = ImageBuffer::from_fn(3, 1, |x, _| Rgba([0u8, 0, 0, alpha(x)]));
    let grey = ImageBuffer::from_fn(3, 1, |x, _| LumaA([0u8, alpha(x)]));
    for bytes in [
        file(rgba.clone(), ImageFormat::Png),
        file(rgba, ImageFormat::WebP),
        file(grey, ImageFormat::Png),
    ] {
        assert_eq!(decode(&bytes).into_raw(), [255, 255, 255, 0, 0, 0, 127, 127, 127]);
    }
    assert_eq!(decode(&fixture("palette.png")).into_raw(), [255, 255, 255, 200, 40, 40]);
}

#[test]
fn every_format_and_colour_mode_gives_rgb() {
    use ImageFormat::*;
    let deep = DynamicImage::from(card(32, 32)).into_rgb16();
    let usual = [Png, Jpeg, WebP, Gif, Bmp].map(|format| file(card(64, 64), format));
    for bytes in
        usual.into_iter().chain([file(deep, Png), fixture("cmyk.jpg"), fixture("ycck.jpg")])
    {
        assert_eq!(corners(&decode(&bytes)), [0, 1, 2, 3]);
    }
    assert_eq!(decode(&file(ImageBuffer::from_pixel(1, 1, Luma([77u8])), Png)).into_raw(), [77; 3]);
    assert_eq!(
        decode(&file(ImageBuffer::from_pixel(1, 1, Luma([77u16 * 257])), Png)).into_raw(),
        [77; 3]
    );
}

#[test]
fn tiny_thin_and_large_images_get_the_references_sizes() {
    let [qwen, smol] =
        ["qwen2_5_vl", "idefics3"].map(|family| vision(family, &MediaOptions::default()));
    let of = |vision, [height, width]: [u32; 2]| {
        sizes(vision, MediaKind::Image, file(card(width, height), ImageFormat::Bmp))
    };
    for (sent, seen) in [
        ([1, 1], [56, 56]),
        ([11, 430], [28, 364]),
        ([70, 70], [56, 56]),
        ([600, 800], [224, 308]),
        ([30, 6000], [28, 3948]),
    ] {
        assert_eq!(of(&qwen, sent), Ok(vec![seen]), "{sent:?}");
    }
    assert!(of(&qwen, [1, 201]).unwrap_err().contains("at most 200 times"));
    assert_eq!(of(&smol, [1, 3000]), Ok(vec![[512; 2]; 5]));

    for (family, tokens, seen) in [
        ("qwen2_5_vl", 12, vec![[84, 112]]),
        ("idefics3", 400, vec![[512; 2]; 5]),
        ("idefics3", 1, vec![[512; 2]]),
    ] {
        let limited = vision(
            family,
            &MediaOptions { image_max_tokens: tokens.try_into().ok(), ..MediaOptions::default() },
        );
        assert_eq!(
            sizes(&limited, MediaKind::Image, file(card(800, 600), ImageFormat::Bmp)),
            Ok(seen)
        );
    }
}

#[test]
fn bad_files_are_refused_with_their_fault() {
    let qwen = vision("qwen2_5_vl", &MediaOptions::default());
    let refusal = |kind, bytes| sizes(&qwen, kind, bytes).unwrap_err();
    let cut = |mut bytes: Vec<u8>| {
        bytes.truncate(bytes.len() * 9 / 10);
        bytes
    };
    // The file has only a header, so the refusal must come from the header.
    let mut huge = file(card(1, 1), ImageFormat::Bmp);
    huge[18..26].copy_from_slice(&[30_000u32.to_le_bytes(); 2].concat());
    for (kind, bytes, fault) in [
        (MediaKind::Image, huge, "too many pixels: it is 30000x30000"),
        (MediaKind::Image, cut(file(card(64, 64), ImageFormat::Jpeg)), "corrupt"),
        (MediaKind::Image, cut(fixture("odd.png")), "corrupt"),
        (MediaKind::Image, b"<svg/>".to_vec(), "not a JPEG"),
        (MediaKind::Image, Vec::new(), "empty"),
        (MediaKind::Video, fixture("clip.mov")[..500].to_vec(), "corrupt"),
        (
            MediaKind::Video,
            b"ffconcat version 1.0\nfile other.mov\n".to_vec(),
            "corrupt, or is not",
        ),
        (
            MediaKind::Video,
            clip("color=size=16x16:rate=100:duration=181", "rawvideo"),
            "too many frames",
        ),
        (
            MediaKind::Video,
            clip("color=size=280x280:rate=2:duration=11", "mpeg4"),
            "prompt is too long",
        ),
    ] {
        let refusal = refusal(kind, bytes);
        assert!(refusal.contains(fault), "{refusal}");
    }
    let smol = vision("idefics3", &MediaOptions::default());
    assert!(sizes(&smol, MediaKind::Video, fixture("clip.mov")).unwrap_err().contains("not video"));
}

fn clip(source: &str, codec: &str) -> Vec<u8> {
    let arguments = ["-f", "lavfi", "-i", source, "-c:v", codec, "-f", "matroska", "-"];
    let made = std::process::Command::new("ffmpeg")
        .args(arguments)
        .output()
        .expect("the tests need ffmpeg");
    assert!(made.status.success());
    made.stdout
}

#[test]
fn a_clip_is_sampled_at_two_frames_a_second() {
    let qwen = vision("qwen2_5_vl", &MediaOptions::default());
    for (rate, seconds, pairs) in
        [("30", 5.1, 5), ("30000/1001", 0.5, 2), ("1", 5.0, 3), ("1", 1.0, 1)]
    {
        let bytes = clip(&format!("testsrc=size=112x56:rate={rate}:duration={seconds}"), "mpeg4");
        assert_eq!(sizes(&qwen, MediaKind::Video, bytes), Ok(vec![[56, 112]; pairs]), "{rate}");
    }
}

#[test]
fn a_clip_that_lost_some_packets_is_still_seen() {
    let made = std::process::Command::new("ffmpeg")
        .args(["-f", "lavfi", "-i", "testsrc=size=112x56:rate=10:duration=3", "-f", "mpegts", "-"])
        .output();
    let (whole, qwen) = (made.unwrap().stdout, vision("qwen2_5_vl", &MediaOptions::default()));
    for lost in [8, 30, whole.len() / 188 - 2] {
        let damaged = [&whole[..lost * 188], &whole[(lost + 1) * 188..]].concat();
        let seen = sizes(&qwen, MediaKind::Video, damaged).unwrap();
        assert!(seen.len() >= 2 && seen.iter().all(|&size| size == [56, 112]), "{lost}: {seen:?}");
    }
}

#[test]
fn a_list_of_images_is_a_clip() {
    let qwen = vision("qwen2_5_vl", &MediaOptions::default());
    let view = |frames: &[(u32, u8)]| {
        let encode = |&(width, shade): &(u32, u8)| {
            let image = RgbImage::from_pixel(width, 56, Rgb([shade; 3]));
            BASE64_STANDARD.encode(file(image, ImageFormat::Png))
        };
        let url = format!(
            "data:video/jpeg;base64,{}",
            Vec::from_iter(frames.iter().map(encode)).join(",")
        );
        let chat = showing(MediaKind::Video, MediaSource::Url(url.into()));
        let prompt = qwen.preprocess(&chat, 1000, Depth::Pixels).map_err(|it| it.to_string())?;
        let frames = prompt.views[0].images.iter().flat_map(|it| &it.image.frames);
        Ok::<_, String>(Vec::from_iter(frames.map(|frame| frame[0])))
    };
    assert_eq!(view(&[(56, 10), (56, 20), (56, 30)]), Ok(vec![10, 20, 30]));
    assert_eq!(view(&[(56, 10)]), Ok(vec![10]));
    assert!(view(&[(56, 10), (84, 20)]).unwrap_err().contains("frame 2 differs in size"));
    assert!(view(&[]).unwrap_err().contains("no frame"));
}

#[test]
fn a_clip_that_is_stored_on_its_side_comes_out_upright() {
    let made = std::process::Command::new("ffmpeg")
        .args(["-f", "lavfi", "-i", "testsrc=size=112x56:rate=1:duration=2", "-c:v", "mpeg4"])
        .args(["-movflags", "empty_moov", "-f", "mp4", "-"])
        .output();
    let mut bytes = made.expect("the tests need ffmpeg").stdout;
    // The track's header has a matrix, which this sets to a 90-degree rotation.
    let matrix = bytes.windows(4).position(|name| name == b"tkhd").unwrap() + 44;
    let turn = [0, 1 << 16, 0, -1 << 16, 0].map(i32::to_be_bytes);
    bytes[matrix..][..20].copy_from_slice(turn.as_flattened());
    let qwen = vision("qwen2_5_vl", &MediaOptions::default());
    assert_eq!(sizes(&qwen, MediaKind::Video, bytes), Ok(vec![[112, 56]]));
}

#[test]
fn headers_alone_give_the_same_prompt_and_no_pixels() {
    for (family, kind, name) in [
        ("idefics3", MediaKind::Image, "odd.png"),
        ("qwen2_5_vl", MediaKind::Image, "odd.png"),
        ("qwen2_5_vl", MediaKind::Video, "clip.mov"),
    ] {
        let vision = vision(family, &MediaOptions::default());
        let chat = showing(kind, MediaSource::Bytes(fixture(name).into()));
        let [counted, decoded] = [Depth::Header, Depth::Pixels]
            .map(|depth| vision.preprocess(&chat, 2000, depth).unwrap().views.remove(0));
        assert!(counted.images.iter().all(|it| it.image.frames.is_empty()));
        let [counted, decoded] = [counted, decoded].map(|view| {
            let sizes = view.images.iter().map(|it| [it.image.height, it.image.width]);
            (Vec::from_iter(sizes), view.text)
        });
        assert_eq!(counted, decoded, "{family} {name}");
    }
}

async fn fetch(options: &MediaOptions, url: &str) -> Result<Vec<u8>, String> {
    let mut chat = showing(MediaKind::Image, MediaSource::Url(url.into()));
    vision("qwen2_5_vl", options)
        .fetch(&mut chat, &|_| Ok(()))
        .await
        .map_err(|it| it.to_string())?;
    Ok(sources::content(&chat.messages[0].media[0].source).map_err(|it| it.to_string())?.into())
}

/// Starts a mock media host, and returns its address.
async fn mock_host(content: &'static str) -> String {
    let redirect = async |Query(to): Query<Vec<(String, String)>>| Redirect::temporary(&to[0].1);
    let routes = Router::new()
        .route("/file", get(content))
        .route("/go", get(redirect))
        .route("/loop", get(async || Redirect::temporary("/loop")));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(axum::serve(listener, routes).into_future());
    address
}

#[tokio::test]
async fn only_named_hosts_are_fetched_from_or_redirected_to() {
    let (open, closed) = (mock_host("open").await, mock_host("closed").await);
    let nothing = MediaOptions::default();
    let allowed = MediaOptions { media_host: vec![open.clone()], ..MediaOptions::default() };
    assert_eq!(fetch(&nothing, "data:image/png;base64,b3Bl\nbg==").await.unwrap(), b"open");
    for path in ["file", "go?to=/file"] {
        assert_eq!(fetch(&allowed, &format!("http://{open}/{path}")).await.unwrap(), b"open");
    }
    for (options, url, fault) in [
        (&nothing, format!("http://{open}/file"), "--media-host"),
        (&allowed, format!("http://{closed}/file"), "--media-host"),
        (&allowed, format!("http://{open}@{closed}/file"), "--media-host"),
        (
            &allowed,
            format!("http://{open}/go?to=http://{closed}/file"),
            "redirects to a host that is not allowed",
        ),
        (&allowed, format!("http://{open}/loop"), "more than 5 times"),
        (&allowed, format!("http://{open}/absent"), "404"),
        (&allowed, "picture.png".into(), "must start with"),
        (&allowed, "data:;base64,?".into(), "base64"),
    ] {
        let refusal = fetch(options, &url).await.unwrap_err();
        assert!(refusal.contains(fault), "{url}: {refusal}");
    }
}

#[tokio::test]
async fn only_files_in_the_named_folder_are_read() {
    let root = TempDir::new().unwrap();
    let (folder, outside) = (root.path().join("open"), root.path().join("outside"));
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(folder.join("a b"), "inside").unwrap();
    std::fs::write(&outside, "outside").unwrap();
    std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
    let whole = format!("file://{}/a%20b", folder.display());
    assert!(
        fetch(&MediaOptions::default(), &whole).await.unwrap_err().contains("may not read files")
    );

    let options = MediaOptions { media_path: Some(folder), ..MediaOptions::default() };
    for url in [&whole, "file://a%20b"] {
        assert_eq!(fetch(&options, url).await.unwrap(), b"inside");
    }
    for url in [
        "file://../outside",
        "file://link",
        "file://absent",
        "file://",
        &format!("file://{}", outside.display()),
    ] {
        assert!(fetch(&options, url).await.unwrap_err().contains("no such file"), "{url}");
    }
}

#[tokio::test]
async fn a_file_is_charged_to_its_request_before_it_is_read() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a.png"), "inside").unwrap();
    let options = MediaOptions { media_path: Some(folder.path().into()), ..Default::default() };
    let mut chat = showing(MediaKind::Image, MediaSource::Url("file://a.png".into()));
    let full = |bytes| Failure::BodiesFull { limit: bytesize::ByteSize(bytes as u64) };
    let vision = vision("qwen2_5_vl", &options);
    assert_eq!(vision.fetch(&mut chat, &|bytes| Err(full(bytes))).await, Err(full(6)));
}
