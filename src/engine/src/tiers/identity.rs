//! The digest of a model, from which all of its keys are derived.
//!
//! It covers every byte of the files, so a copy of a model finds its entries and a changed one does
//! not. Each file's hash is kept in the disk tier, under what the file system says of the file.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use blake3::Hasher;
use slabserve_core::HostBuffer;
use slabserve_scheduler::TierKey;

use super::TierStore;
use super::disk::Disk;
use super::folder::FORMAT_VERSION;

/// A file that has changed this recently could change again and keep its stamp.
pub const SETTLING_TIME: Duration = Duration::from_secs(2);
const HASHING_THREADS: usize = 8;

/// Groups of files, such as a model's and each adapter's, as they were before they were read.
pub struct ModelFiles {
    files: Vec<Source>,
    stamped_at: SystemTime,
}

struct Source {
    group: usize,
    path: PathBuf,
    stamp: Option<Stamp>,
}

/// No program can set `changed`, so any write or replacement alters the stamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Stamp {
    device: u64,
    inode: u64,
    bytes: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl ModelFiles {
    pub fn new(groups: impl IntoIterator<Item = Vec<PathBuf>>) -> Self {
        let (stamped_at, mut files) = (SystemTime::now(), Vec::new());
        for (group, paths) in groups.into_iter().enumerate() {
            files.extend(paths.into_iter().map(|it| Source { group, stamp: stamp(&it), path: it }));
        }
        Self { files, stamped_at }
    }

    /// Call this once the model is loaded. `settings` describes all else that decides its bits.
    /// Other threads do the hashing, and this one calls `meanwhile` until they are done.
    pub fn identity(
        &self,
        settings: &str,
        store: &TierStore,
        meanwhile: &dyn Fn(),
    ) -> Result<[u8; 32]> {
        let hash_all = |files: &[Source]| -> Result<Vec<_>> {
            files.iter().map(|file| self.hash(file, store.disk.as_deref())).collect()
        };
        let hashes = std::thread::scope(|threads| {
            let shares = self.files.chunks(self.files.len().div_ceil(HASHING_THREADS).max(1));
            let running = Vec::from_iter(shares.map(|files| threads.spawn(|| hash_all(files))));
            while !running.iter().all(|thread| thread.is_finished()) {
                meanwhile();
                std::thread::sleep(Duration::from_millis(1));
            }
            let joined = running.into_iter().map(|it| it.join().expect("hashing does not panic"));
            joined.collect::<Result<Vec<_>>>()
        })?;
        if !self.files.iter().all(Source::is_unchanged) {
            tracing::warn!("the model's files changed as it loaded, so it shares no cached prompt");
            return Ok(rand::random());
        }
        let names = Vec::from_iter(self.files.iter().map(|it| (it.group, it.path.file_name())));
        let all = format!("{:?}", (FORMAT_VERSION, settings, names, hashes.concat()));
        Ok(blake3::hash(all.as_bytes()).into())
    }

    /// The host tier ends with the process, so without a disk the stamp is enough.
    fn hash(&self, file: &Source, disk: Option<&Disk>) -> Result<[u8; 32]> {
        let digest = blake3::hash(format!("{:?}", file.stamp).as_bytes()).into();
        let Some(disk) = disk else { return Ok(digest) };
        let (key, mut hash) = (TierKey { digest, ..TierKey::default() }, [0; 32]);
        if disk.files.read(&key, &mut hash).is_ok() {
            disk.touch(&key);
            return Ok(hash);
        }
        let hash = hash_file(&file.path).with_context(|| format!("cannot read {:?}", file.path))?;
        if file.is_unchanged() && file.stamp.is_some_and(|it| it.is_settled_by(self.stamped_at)) {
            disk.write(key, Arc::new(Box::new(hash.to_vec()) as HostBuffer));
        }
        Ok(hash)
    }
}

impl Source {
    fn is_unchanged(&self) -> bool {
        self.stamp.is_some() && stamp(&self.path) == self.stamp
    }
}

impl Stamp {
    fn is_settled_by(self, time: SystemTime) -> bool {
        let changed = Duration::new(self.changed.0.max(0) as u64, self.changed.1 as u32);
        time >= SystemTime::UNIX_EPOCH + changed + SETTLING_TIME
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    let it = path.metadata().ok()?;
    let (modified, changed) = ((it.mtime(), it.mtime_nsec()), (it.ctime(), it.ctime_nsec()));
    Some(Stamp { device: it.dev(), inode: it.ino(), bytes: it.len(), modified, changed })
}

fn hash_file(path: &Path) -> io::Result<[u8; 32]> {
    Ok(Hasher::new().update_reader(File::open(path)?)?.finalize().into())
}
