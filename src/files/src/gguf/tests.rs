use std::fs;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use super::*;

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// Returns a file with a list of `words` words, the given u32 keys, and 2 by 8 floats for each of
/// `tensors`.
pub fn file(words: u64, keys: &[(&str, u32)], tensors: &[&str]) -> Vec<u8> {
    let mut bytes = [&b"GGUF"[..], &3u32.to_le_bytes()].concat();
    bytes.extend([tensors.len(), keys.len() + 1].map(|it| (it as u64).to_le_bytes()).concat());
    bytes.extend([text("words"), [9u32, 8].map(u32::to_le_bytes).concat()].concat());
    bytes.extend(words.to_le_bytes());
    bytes.extend((0..words).flat_map(|word| text(&format!("word {word}"))));
    for &(key, value) in keys {
        bytes.extend([text(key), [4, value].map(u32::to_le_bytes).concat()].concat());
    }
    for (offset, name) in (0u64..).step_by(64).zip(tensors) {
        bytes.extend([text(name), 2u32.to_le_bytes().into()].concat());
        bytes.extend([8u64, 2].map(u64::to_le_bytes).concat());
        bytes.extend([&0u32.to_le_bytes()[..], &offset.to_le_bytes()].concat());
    }
    bytes.resize(bytes.len().next_multiple_of(32) + 64 * tensors.len(), 1);
    bytes
}

pub fn split(number: u32, count: u32, tensor: &str) -> Vec<u8> {
    let keys = [("split.no", number), ("split.count", count), ("split.tensors.count", count)];
    file(0, &keys, &[tensor])
}

/// Opens the first of `files`.
fn open(files: &[(&str, Vec<u8>)]) -> Result<Gguf> {
    let dir = TempDir::new()?;
    for (name, bytes) in files {
        fs::write(dir.path().join(name), bytes)?;
    }
    Gguf::open(&dir.path().join(files[0].0))
}

fn error(files: &[(&str, Vec<u8>)]) -> String {
    format!("{:#}", open(files).err().unwrap())
}

#[test]
fn a_file_gives_its_keys_and_the_place_of_each_tensor() -> Result<()> {
    let bytes = file(2, &[("layers", 7)], &["a", "b"]);
    let size = bytes.len() as u64;
    let only_header = header_only(&bytes[..bytes.len() - 128], size);
    for (bytes, has_weights) in [(bytes, true), (only_header, false)] {
        let gguf = open(&[("m.gguf", bytes)])?;
        assert_eq!(gguf.has_weights, has_weights);
        assert_eq!(gguf.metadata.require::<u8>("layers")?, 7);
        assert_eq!(gguf.metadata.texts("words").unwrap(), ["word 0", "word 1"]);
        assert!(gguf.metadata.get::<u8>("words").is_err());
        let GgufTensor { shape, offset, room, .. } = &gguf.tensors["a"];
        assert_eq!((&shape[..], *offset, *room), (&[2, 8][..], size - 128, 64));
    }
    Ok(())
}

#[test]
fn any_split_opens_them_all() -> Result<()> {
    let (one, two) = ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf");
    let mut files = [(one, split(0, 2, "a")), (two, split(1, 2, "b"))];
    for _ in 0..2 {
        assert_eq!(Vec::from_iter(open(&files)?.tensors.into_keys()), ["a", "b"]);
        files.reverse();
    }
    assert!(error(&files[..1]).contains(two));
    assert!(error(&[("m.gguf", split(0, 2, "a"))]).contains("-00001-of-00002.gguf"));
    assert!(error(&[files[0].clone(), (two, split(0, 2, "b"))]).contains("not split 2"));
    assert!(error(&[files[0].clone(), (two, split(1, 2, "a"))]).contains("two splits"));
    Ok(())
}

#[test]
fn a_cut_file_is_refused_or_leaves_a_tensor_short_of_room() {
    let bytes = file(3, &[("layers", 7)], &["a", "b"]);
    for length in 0..bytes.len() {
        match open(&[("m.gguf", bytes[..length].to_vec())]) {
            Ok(gguf) => assert!(gguf.tensors["b"].room < 64),
            Err(error) => assert!(format!("{error:#}").contains("download it again"), "{error:#}"),
        }
    }
}

#[test]
fn a_lying_count_is_refused_by_name() {
    let huge = (1u64 << 60).to_le_bytes();
    for (at, lie, cause) in [
        (0, &b"ggjt"[..], "letters GGUF"),
        (4, &[0, 0, 0, 3], "big-endian"),
        (4, &[1], "version 1"),
        (8, &huge, "tensors"),
        (16, &huge, "keys"),
        (24, &huge, "passes the limit"),
        (41, &[9], "type 9"),
        (45, &huge, "items"),
    ] {
        let mut bytes = file(3, &[], &["a"]);
        bytes[at..][..lie.len()].copy_from_slice(lie);
        let error = error(&[("m.gguf", bytes)]);
        assert!(error.contains(cause), "{error}");
    }
    assert!(error(&[("m.gguf", file(0, &[("general.alignment", 0)], &[]))]).contains("alignment"));
    assert!(error(&[("m.gguf", file(0, &[], &["a", "a"]))]).contains("twice"));
}

#[test]
fn a_damaged_header_never_panics_or_places_a_tensor_outside_the_file() {
    let whole = file(3, &[("general.alignment", 32)], &["a", "b"]);
    let (mut rng, mut accepted) = (SmallRng::seed_from_u64(1), 0);
    for _ in 0..20_000 {
        let mut bytes = whole.clone();
        for _ in 0..rng.random_range(1..4) {
            let value = [0, 1, 0xff, 0x7f, rng.random()][rng.random_range(0..5)];
            let length = [1, 1, 4, 8][rng.random_range(0..4)];
            bytes[rng.random_range(0..whole.len() - 128)..][..length].fill(value);
        }
        let Ok(header) = Header::read(&bytes[..], bytes.len() as u64) else { continue };
        let is_inside = |offset| (header.bytes..bytes.len() as u64).contains(&offset);
        assert!(header.tensors.iter().all(|tensor| is_inside(tensor.offset)));
        accepted += 1;
    }
    assert!((100..19_000).contains(&accepted), "{accepted}");
}

#[test]
fn a_tag_picks_a_whole_word_and_never_a_side_file() {
    let big = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"];
    let others = ["m-BF16.gguf", "m-F16.gguf", "m-UD-Q8_0.gguf", "m.Q8_0.gguf", "m-q4_k_m.gguf"];
    let sides = ["mmproj-F16.gguf", "mtp-Q4_K_M.gguf", "imatrix.gguf", "README.md"];
    let mut all =
        Vec::from_iter([&sides[..], &big, &others].concat().into_iter().map(String::from));
    for (tag, expected) in [
        (None, &["m-q4_k_m.gguf"][..]),
        (Some("latest"), &["m-q4_k_m.gguf"]),
        (Some("f16"), &["m-F16.gguf"]),
        (Some("Q8_0"), &["m.Q8_0.gguf"]),
        (Some("UD-Q8_0"), &["m-UD-Q8_0.gguf"]),
        (Some("Q6_K"), &big),
        (Some(big[1]), &big),
    ] {
        assert_eq!(choose(&all, tag).unwrap(), expected);
    }
    let error = choose(&all, Some("Q4_K")).unwrap_err().to_string();
    assert!(error.contains(big[0]) && !error.contains(big[1]) && !error.contains("mmproj"));

    all.pop();
    assert_eq!(choose(&all, None).unwrap(), ["m.Q8_0.gguf"]);
    assert_eq!(choose(&all[..6], None).unwrap(), big);
    assert!(choose(&all[..4], None).is_err());
}
