//! The disk tier's files, whose format docs/prefix-cache.md describes.

use std::fs::{self, DirBuilder, DirEntry, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use slabserve_scheduler::TierKey;

use super::disk::Files;

pub const FORMAT_VERSION: u32 = 1;
const MAGIC: &[u8; 12] = b"slabserve-kv";
const HEADER_BYTES: usize = MAGIC.len() + size_of::<u32>() + blake3::OUT_LEN;
/// File systems give a file whole blocks of this size.
const DISK_BLOCK: u64 = 4096;

const SUBFOLDER: &str = "prefix-cache";
const EXTENSION: &str = ".kv";
const UNFINISHED_PREFIX: &str = ".unfinished-";
const PRIVATE_FOLDER: u32 = 0o700;
const PRIVATE_FILE: u32 = 0o600;

pub struct Folder {
    root: PathBuf,
    lock: File,
}

/// What an entry of this size counts for against the limit.
pub fn bytes_on_disk(entry_bytes: usize) -> u64 {
    ((HEADER_BYTES + entry_bytes) as u64).next_multiple_of(DISK_BLOCK)
}

impl Folder {
    /// Everything goes into a private subfolder, so `dir` may be one that others use too.
    pub fn open(dir: &Path) -> io::Result<Self> {
        let root = dir.join(SUBFOLDER);
        create_private(&root)?;
        fs::set_permissions(&root, Permissions::from_mode(PRIVATE_FOLDER))?;
        let mut options = OpenOptions::new();
        let lock = options.append(true).create(true).mode(PRIVATE_FILE).open(root.join("lock"))?;
        Ok(Self { root, lock })
    }

    pub fn path(&self, key: &TierKey) -> PathBuf {
        let TierKey { tenant, namespace, parent, digest, part } = key;
        let digest = const_hex::encode(digest);
        let name = format!("{namespace:016x}-{parent:016x}-{digest}-{part:02x}{EXTENSION}");
        self.root.join(format!("{tenant:016x}")).join(name)
    }

    /// Returns `None` for any file whose path is not that of an entry.
    fn key_of(&self, path: &Path) -> Option<TierKey> {
        let number = |text: &str| u64::from_str_radix(text, 16).ok();
        let mut fields = path.file_name()?.to_str()?.strip_suffix(EXTENSION)?.split('-');
        let key = TierKey {
            tenant: number(path.parent()?.file_name()?.to_str()?)?,
            namespace: number(fields.next()?)?,
            parent: number(fields.next()?)?,
            digest: const_hex::decode_to_array(fields.next()?).ok()?,
            part: number(fields.next()?)?.try_into().ok()?,
        };
        (self.path(&key) == path).then_some(key)
    }

    /// The plain files in the tenants' folders.
    fn files(&self) -> impl Iterator<Item = DirEntry> {
        let inside = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
        let folders = inside(&self.root).filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
        let files = folders.flat_map(move |folder| inside(&folder.path()));
        files.filter(|it| it.file_type().is_ok_and(|it| it.is_file()))
    }
}

impl Files for Folder {
    /// The system lets go of the lock however the process ends.
    fn try_lock(&self) -> bool {
        if self.lock.try_lock().is_err() {
            return false;
        }
        let is_unfinished =
            |it: &DirEntry| it.file_name().to_string_lossy().starts_with(UNFINISHED_PREFIX);
        self.files().filter(is_unfinished).for_each(|file| _ = fs::remove_file(file.path()));
        true
    }

    fn list(&self) -> Vec<(TierKey, u64)> {
        let mut entries = Vec::from_iter(self.files().filter_map(|file| {
            let (key, metadata) = (self.key_of(&file.path())?, file.metadata().ok()?);
            Some((
                metadata.modified().ok()?,
                key,
                metadata.len().max(1).next_multiple_of(DISK_BLOCK),
            ))
        }));
        entries.sort_unstable();
        entries.into_iter().map(|(_, key, bytes)| (key, bytes)).collect()
    }

    fn read(&self, key: &TierKey, buffer: &mut [u8]) -> io::Result<()> {
        let (mut file, mut stored) = (File::open(self.path(key))?, [0; HEADER_BYTES]);
        file.read_exact(&mut stored)?;
        file.read_exact(buffer)?;
        let is_intact = file.read(&mut [0])? == 0 && header(key, buffer) == stored;
        if is_intact { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    /// There is no `fsync`: the checksum finds what a power cut leaves.
    fn write(&self, key: &TierKey, bytes: &[u8]) -> io::Result<()> {
        let path = self.path(key);
        let folder = path.parent().expect("an entry is in its tenant's folder");
        create_private(folder)?;
        let mut file = tempfile::Builder::new().prefix(UNFINISHED_PREFIX).tempfile_in(folder)?;
        file.write_all(&header(key, bytes))?;
        file.write_all(bytes)?;
        // The system's own stamps are too coarse to keep the order of use.
        _ = file.as_file().set_modified(SystemTime::now());
        file.persist(&path)?;
        Ok(())
    }

    fn touch(&self, key: &TierKey) {
        _ = File::open(self.path(key)).and_then(|file| file.set_modified(SystemTime::now()));
    }

    fn remove(&self, key: &TierKey) {
        _ = fs::remove_file(self.path(key));
    }
}

/// The checksum covers the key too, so an entry under another's name is damaged.
fn header(key: &TierKey, bytes: &[u8]) -> Vec<u8> {
    let checksum =
        blake3::keyed_hash(blake3::keyed_hash(&key.digest, &[key.part]).as_bytes(), bytes);
    [&MAGIC[..], &FORMAT_VERSION.to_le_bytes(), checksum.as_bytes()].concat()
}

fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(PRIVATE_FOLDER).create(folder)
}
