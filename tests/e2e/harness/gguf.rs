//! The GGUF files that llama.cpp's converter made from the tiny checkpoints. `make_gguf.py` says
//! how they are kept.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use flate2::read::GzDecoder;
use tempfile::TempDir;

use super::WEIGHTS;
use super::folder::fixtures;
use super::reference::{self, Case};

const RUNS: &str = ".runs";

pub struct Gguf {
    /// The only file, or the first split.
    path: PathBuf,
    pub cases: Vec<Case>,
    _folder: TempDir,
}

pub fn fixture(name: &str) -> PathBuf {
    fixtures().join("gguf-files").join(name)
}

/// Returns the name of each model and of each of its files.
fn files() -> Vec<(String, String)> {
    let names = fs::read_dir(fixture("")).unwrap().map(|it| it.unwrap().file_name());
    let mut files = Vec::from_iter(names.filter_map(|name| {
        let file = name.to_str()?.strip_suffix(RUNS)?;
        Some((file.split('.').next()?.split("-0000").next()?.to_owned(), file.to_owned()))
    }));
    files.sort();
    files
}

impl Gguf {
    pub fn names() -> Vec<String> {
        let mut names = Vec::from_iter(files().into_iter().map(|(name, _)| name));
        names.dedup();
        names
    }

    pub fn tiny(name: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let own = files().into_iter().filter(|(model, _)| model == name);
        let mut paths = Vec::from_iter(own.map(|(_, file)| {
            let (source, bytes) = rebuild(&file);
            fs::write(folder.path().join(&file), bytes).unwrap();
            (source, folder.path().join(file))
        }));
        let ((source, path), own_answers) = (paths.remove(0), fixture(&format!("{name}.json")));
        let answers =
            if own_answers.exists() { own_answers } else { source.join("reference.json") };
        Self { path, cases: reference::read(&answers), _folder: folder }
    }

    pub fn bytes(&self) -> Vec<u8> {
        fs::read(self).unwrap()
    }

    pub fn with_bytes(self, edit: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = self.bytes();
        edit(&mut bytes);
        fs::write(&self, bytes).unwrap();
        self
    }

    /// Writes `new` over the bytes that lie `skip` past the end of each `marker`.
    pub fn with_patch(self, marker: &str, skip: isize, new: &[u8]) -> Self {
        self.with_bytes(|bytes| {
            let starts = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(marker.as_bytes()));
            let starts = Vec::from_iter(starts);
            assert!(!starts.is_empty(), "there is no {marker}");
            for start in starts {
                let at = (start + marker.len()).strict_add_signed(skip);
                bytes[at..][..new.len()].copy_from_slice(new);
            }
        })
    }

    pub fn with_renamed(self, old: &str, new: &str) -> Self {
        assert_eq!(old.len(), new.len());
        self.with_patch(old, -(old.len() as isize), new.as_bytes())
    }

    /// Sets a key whose value is a u32.
    pub fn with_key(self, key: &str, value: u32) -> Self {
        self.with_patch(key, 4, &value.to_le_bytes())
    }
}

impl AsRef<Path> for Gguf {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

/// Returns the folder of the checkpoint that the file was made from, and the file's bytes.
fn rebuild(file: &str) -> (PathBuf, Vec<u8>) {
    let mut runs = Vec::new();
    let packed = File::open(fixture(&format!("{file}{RUNS}"))).unwrap();
    GzDecoder::new(packed).read_to_end(&mut runs).unwrap();
    let (folder, runs) = runs.split_at(runs.iter().position(|&byte| byte == b'\n').unwrap());
    let folder = fixtures().join(str::from_utf8(folder).unwrap());
    let source = fs::read(folder.join(WEIGHTS)).unwrap();

    let number = |word: &[u8; 4]| u32::from_le_bytes(*word) as usize;
    let (mut words, mut made) = (runs[1..].as_chunks::<4>().0.iter(), Vec::<[u8; 4]>::new());
    while let Some((step, count)) = words.next().map(number).zip(words.next().map(number)) {
        if step == 0 {
            made.extend(words.by_ref().take(count));
        } else {
            let first = number(words.next().unwrap());
            made.extend(source.as_chunks::<4>().0[first..].iter().step_by(step).take(count));
        }
    }
    (folder, made.into_flattened())
}
