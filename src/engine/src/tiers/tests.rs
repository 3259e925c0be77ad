use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use slabserve_core::HostBuffer;
use slabserve_scheduler::TierKey;

use super::disk::{Disk, Files, READERS};
use super::folder::Folder;
use super::identity::SETTLING_TIME;
use super::lru::FairLru;
use super::speeds::Speeds;
use super::{ModelFiles, TierStore};
use crate::simulation::tiers::FakeMemory;

const FILE_BYTES: u64 = 4096;

fn key(tenant: u64, number: u8) -> TierKey {
    TierKey { tenant, namespace: 1 << 60, parent: 2, digest: [number; 32], part: 0 }
}

fn buffer(byte: u8) -> Arc<HostBuffer> {
    Arc::new(Box::new(vec![byte; 100]))
}

fn disk(dir: &Path, files: u64) -> Disk {
    Disk::new(Box::new(Folder::open(dir).unwrap()), files * FILE_BYTES, Arc::new(drop))
}

fn flush(disk: &Disk) {
    while disk.change_one() {}
}

/// The numbers of the entries that the files have, least recently used first.
fn listed(disk: &Disk) -> Vec<u8> {
    flush(disk);
    disk.files.list().iter().map(|(key, _)| key.digest[0]).collect()
}

#[test]
fn any_change_to_a_file_makes_its_entry_unreadable() {
    let (dir, mut rng) = (tempfile::tempdir().unwrap(), Xoshiro256PlusPlus::seed_from_u64(1));
    let (folder, own, mut read) = (Folder::open(dir.path()).unwrap(), key(1, 1), [0; 100]);
    folder.write(&own, &[7; 100]).unwrap();
    folder.read(&own, &mut read).unwrap();
    assert_eq!(read, [7; 100]);

    let intact = fs::read(folder.path(&own)).unwrap();
    for at in 0..intact.len() {
        let mut flipped = intact.clone();
        flipped[at] ^= 1 << rng.random_range(0..8);
        for damaged in [flipped, intact[..at].to_vec(), [&intact, &intact[..=at]].concat()] {
            fs::write(folder.path(&own), damaged).unwrap();
            assert!(folder.read(&own, &mut read).is_err(), "byte {at}");
        }
    }
    for other in [key(1, 2), TierKey { part: 1, ..own }] {
        fs::write(folder.path(&other), &intact).unwrap();
        assert!(folder.read(&other, &mut read).is_err());
    }
}

#[test]
fn files_are_private_and_those_of_others_are_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    let folder = Folder::open(dir.path()).unwrap();
    folder.write(&key(1, 1), &[7; 100]).unwrap();
    let entry = folder.path(&key(1, 1));
    let modes = entry.ancestors().take(3).map(|it| it.metadata().unwrap().permissions().mode());
    assert_eq!(Vec::from_iter(modes.map(|mode| mode & 0o777)), [0o600, 0o700, 0o700]);

    let [foreign, odd, unfinished] =
        ["notes.txt", "1-2-3-4.kv", ".unfinished-abc"].map(|name| entry.with_file_name(name));
    [&foreign, &odd, &unfinished].iter().for_each(|path| fs::write(path, "text").unwrap());
    assert_eq!(listed(&disk(dir.path(), 5)), [1]);
    assert_eq!(listed(&disk(dir.path(), 0)), [0; 0]);
    assert!(foreign.exists() && odd.exists() && !unfinished.exists());
}

#[test]
fn the_limit_and_the_order_of_use_outlast_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let first = disk(dir.path(), 3);
    (1..=4).for_each(|number| first.write(key(1, number), buffer(number)));
    assert_eq!(first.touch(&key(1, 2)).unwrap()[0], 2, "an unwritten entry is served");
    assert_eq!(listed(&first), [3, 4, 2]);
    drop(first);
    assert_eq!(listed(&disk(dir.path(), 2)), [4, 2]);
}

#[test]
fn writes_that_wait_for_a_slow_disk_give_way_before_the_host_tier_does() {
    let dir = tempfile::tempdir().unwrap();
    let (disk, memory) = (Arc::new(disk(dir.path(), 10)), FakeMemory(Arc::new(300.into())));
    let store = TierStore::new(200, Some(disk.clone()), Box::new(memory), Arc::new(drop));
    (1..=3).for_each(|number| store.insert(key(1, number), store.allocate(100).unwrap().into()));
    assert!(store.allocate(100).is_some());
    assert_eq!([1, 2, 3].map(|number| store.is_in_host(&key(1, number))), [false, true, true]);
    assert_eq!(listed(&disk), [2, 3]);
}

#[test]
fn an_entry_larger_than_the_host_tier_evicts_nothing() {
    let store =
        TierStore::new(200, None, Box::new(FakeMemory(Arc::new(200.into()))), Arc::new(drop));
    store.insert(key(1, 1), store.allocate(100).unwrap().into());
    assert!(store.allocate(201).is_none() && store.is_in_host(&key(1, 1)));
}

#[test]
fn a_second_process_only_reads_until_the_first_has_gone() {
    let dir = tempfile::tempdir().unwrap();
    let first = disk(dir.path(), 3);
    first.write(key(1, 1), buffer(1));
    flush(&first);
    let second = disk(dir.path(), 3);
    second.retry();
    assert!(second.has_any(key(1, 1)..=key(1, 1)) && !second.wants(&key(1, 3)));
    second.forget(key(1, 1)..=key(1, 1));
    first.write(key(1, 2), buffer(2));
    flush(&first);
    assert_eq!(listed(&second), [1, 2]);

    drop(first);
    second.retry();
    assert!(second.wants(&key(1, 3)) && !second.wants(&key(1, 2)));
}

#[test]
fn tenants_share_the_limit_by_weight_and_may_use_what_others_leave() {
    let mut lru = FairLru::new(80);
    let count = |lru: &FairLru<()>, tenant| lru.keys(key(tenant, 0)..=key(tenant, 255)).count();
    let flood = |lru: &mut FairLru<()>, tenant| {
        (0..200).for_each(|number| _ = lru.insert(key(tenant, number), 1, ()));
    };
    lru.set_weight(3, 3.0);
    (0..10).for_each(|number| _ = lru.insert(key(1, number), 1, ()));
    flood(&mut lru, 2);
    assert_eq!([1, 2].map(|tenant| count(&lru, tenant)), [10, 70]);
    flood(&mut lru, 3);
    assert_eq!([1, 2, 3].map(|tenant| count(&lru, tenant)), [10, 17, 53]);
    assert_eq!(lru.insert(key(1, 99), 81, ()), [key(1, 99)]);
    assert_eq!(lru.bytes, 80);
}

#[test]
fn a_disk_that_is_slower_than_computing_is_passed_over_and_later_tried_again() {
    let (mut speeds, mut now) = (Speeds::default(), Instant::now());
    assert!(speeds.favour_reading(usize::MAX, 1));
    for _ in 0..20 {
        // A token takes a millisecond, and so do 1,000 bytes.
        now += Duration::from_millis(100);
        speeds.note_step(now, 100, 100);
        speeds.note_read(now, 1000, Duration::from_millis(READERS as u64));
    }
    speeds.note_read(now, 1000, Duration::from_secs(100));
    assert!(speeds.favour_reading(900_000, 1000) && !speeds.favour_reading(1_100_000, 1000));
    speeds.note_step(now + Duration::from_mins(2), 0, 100);
    assert!(speeds.favour_reading(1_100_000, 1000));
}

#[test]
fn a_models_identity_follows_its_bytes_and_a_settled_file_is_hashed_once() {
    let dirs = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let [cache, file, copy] = dirs.each_ref().map(|dir| dir.path().join("weights"));
    let disk = Arc::new(disk(&cache, 10));
    let memory = Box::new(FakeMemory(Arc::default()));
    let store = TierStore::new(0, Some(disk.clone()), memory, Arc::new(drop));
    let files = |path: &Path| ModelFiles::new([vec![path.into()]]);
    let identity = |path: &Path| files(path).identity("bf16", &store, &|| ()).unwrap();
    [&file, &copy].iter().for_each(|path| fs::write(path, "one").unwrap());
    let original = identity(&copy);
    assert_ne!(files(&copy).identity("q8", &store, &|| ()).unwrap(), original);

    std::thread::sleep(SETTLING_TIME);
    let before = listed(&disk).len();
    assert_eq!(identity(&file), original);
    assert_eq!(listed(&disk).len(), before + 1);
    // Only the kept hash can explain this identity.
    let (kept, _) = disk.files.list().pop().unwrap();
    disk.files.write(&kept, &[0; 32]).unwrap();
    assert_ne!(identity(&file), original);
    disk.files.write(&kept, blake3::hash(b"one").as_bytes()).unwrap();

    let (stamped, modified) = (files(&file), file.metadata().unwrap().modified().unwrap());
    fs::write(&file, "two").unwrap();
    fs::File::open(&file).unwrap().set_modified(modified).unwrap();
    let changed = identity(&file);
    assert_ne!(changed, original);
    assert!(![original, changed].contains(&stamped.identity("bf16", &store, &|| ()).unwrap()));
}
