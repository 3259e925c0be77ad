//! What the cache holds, and deleting it. Nothing here uses the network.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::HubOptions;
use super::cache::{RepoCache, files_under};
use super::settings::HubSettings;
use super::source::RepoId;
use crate::gguf;

/// How deep in a snapshot files are looked for.
const DEPTH: usize = 4;

pub struct Inventory {
    cache_dir: PathBuf,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Download {
    /// As MODEL spells it.
    pub name: String,
    pub bytes: u64,
    pub is_complete: bool,
}

/// One repository in the cache.
struct Repo {
    cache: RepoCache,
    /// Each file's name, and its path in each snapshot that has it.
    files: BTreeMap<String, Vec<PathBuf>>,
}

impl Inventory {
    pub fn open(models_dir: Option<PathBuf>) -> Result<Self> {
        let options = HubOptions { models_dir, ..HubOptions::default() };
        let HubSettings { cache_dir, .. } =
            HubSettings::new(&options, |name| std::env::var(name).ok())?;
        Ok(Self { cache_dir })
    }

    /// Each GGUF model is listed apart from the rest of its repository.
    pub fn list(&self) -> Result<Vec<Download>> {
        if let Err(error) = fs::read_dir(&self.cache_dir) {
            ensure!(
                error.kind() == ErrorKind::NotFound,
                "cannot read {}: {error}",
                self.cache_dir.display()
            );
        }
        let id = |folder: String| {
            RepoId::parse(&folder.strip_prefix("models--")?.replacen("--", "/", 1))
        };
        let repos = files_under(&self.cache_dir, 0).into_iter().filter_map(id);
        let mut all = Vec::from_iter(repos.flat_map(|id| self.repo(&id).downloads(&id)));
        all.sort_by_key(|download| download.name.to_lowercase());
        Ok(all)
    }

    /// Returns the bytes that were freed.
    pub fn remove(&self, model: &str) -> Result<u64> {
        let (id, tag) = model.split_once(':').map_or((model, None), |(id, tag)| (id, Some(tag)));
        let id = RepoId::parse(id)
            .with_context(|| format!("`{model}` is not a hub id: see `slabserve list`"))?;
        let repo = self.repo(&id);
        let root = &repo.cache.root;
        ensure!(root.is_dir(), "{id} is not in {}: see `slabserve list`", self.cache_dir.display());
        let (_locks, before) = (repo.lock(&id)?, disk_use(root));
        if let Some(tag) = tag {
            let chosen = gguf::choose(&repo.names(), Some(tag))
                .with_context(|| format!("cannot remove {model}"))?;
            repo.remove_files(&chosen).with_context(|| format!("cannot remove {model}"))?;
        }
        if tag.is_none() || self.repo(&id).files.is_empty() {
            fs::remove_dir_all(root)
                .with_context(|| format!("cannot remove {}", root.display()))?;
        }
        Ok(before.saturating_sub(disk_use(root)))
    }

    fn repo(&self, id: &RepoId) -> Repo {
        let (cache, mut files) =
            (RepoCache::new(&self.cache_dir, id), BTreeMap::<_, Vec<_>>::new());
        let snapshots = cache.root.join("snapshots");
        for path in
            files_under(&snapshots, DEPTH).into_iter().filter(|it| snapshots.join(it).is_file())
        {
            if let Some((_, name)) = path.split_once('/') {
                files.entry(name.to_owned()).or_default().push(snapshots.join(&path));
            }
        }
        Repo { cache, files }
    }
}

impl Repo {
    fn names(&self) -> Vec<String> {
        self.files.keys().cloned().collect()
    }

    fn downloads(&self, id: &RepoId) -> Vec<Download> {
        let names = self.names();
        let models =
            names.iter().filter(|name| gguf::choose(std::slice::from_ref(name), None).is_ok());
        let models = BTreeSet::from_iter(models.map(|name| gguf::splits(name)));
        let describe = |splits: &Vec<String>| Download {
            name: format!("{id}:{}", tag(&names, splits)),
            bytes: self.contents(|name| splits.contains(name)).iter().map(|it| disk_use(it)).sum(),
            is_complete: splits.iter().all(|name| names.contains(name)),
        };
        let mut downloads = Vec::from_iter(models.iter().map(describe));
        let has_more = names.iter().any(|name| name.ends_with(".safetensors"))
            || files_under(&self.cache.root.join("blobs"), 0)
                .iter()
                .any(|it| it.ends_with(".incomplete"));
        if downloads.is_empty() || has_more {
            let bytes = disk_use(&self.cache.root)
                .saturating_sub(downloads.iter().map(|it| it.bytes).sum());
            downloads.push(Download {
                name: id.to_string(),
                bytes,
                is_complete: self.has_whole_folder(),
            });
        }
        downloads
    }

    fn has_whole_folder(&self) -> bool {
        files_under(&self.cache.root.join("snapshots"), 0).iter().any(|commit| {
            let missing = self.cache.snapshot(commit).missing_files(None);
            missing.is_ok_and(|it| it.required().is_empty())
        })
    }

    /// The files that these names lead to, each once.
    fn contents(&self, is_wanted: impl Fn(&String) -> bool) -> BTreeSet<PathBuf> {
        let paths =
            self.files.iter().filter(|(name, _)| is_wanted(name)).flat_map(|(_, paths)| paths);
        paths.filter_map(|path| path.canonicalize().ok()).collect()
    }

    /// A blob stays if another name leads to it, and so does any file outside the cache.
    fn remove_files(&self, names: &[String]) -> Result<()> {
        let unused =
            &self.contents(|it| names.contains(it)) - &self.contents(|it| !names.contains(it));
        let blobs = self.cache.root.canonicalize()?.join("blobs");
        let links = names.iter().filter_map(|name| self.files.get(name)).flatten();
        Ok(links
            .chain(unused.iter().filter(|it| it.starts_with(&blobs)))
            .try_for_each(fs::remove_file)?)
    }

    /// Takes the locks that downloads hold.
    fn lock(&self, id: &RepoId) -> Result<Vec<File>> {
        let names = files_under(&self.cache.locks, 0);
        let locks = Vec::from_iter(
            names.iter().filter_map(|it| File::open(self.cache.locks.join(it)).ok()),
        );
        if locks.iter().any(|lock| matches!(lock.try_lock(), Err(TryLockError::WouldBlock))) {
            bail!("{id} is being downloaded");
        }
        Ok(locks)
    }
}

/// The last word of the file's name, such as `Q4_K_M`, if that picks this model. Otherwise its name.
fn tag<'a>(available: &[String], splits: &'a [String]) -> &'a str {
    let mut words = splits[0].rsplit(['-', '.', '/']).skip(1);
    let word = words.find(|word| *word != "of" && word.parse::<u32>().is_err());
    let picks = |word: &&str| gguf::choose(available, Some(word)).is_ok_and(|it| it == splits);
    word.filter(picks).unwrap_or(&splits[0])
}

/// Links are not followed, and count as nothing.
fn disk_use(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(it) if it.is_dir() => {
            files_under(path, 0).iter().map(|name| disk_use(&path.join(name))).sum()
        }
        Ok(it) if it.is_file() => it.len(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMMIT: &str = "0123456789012345678901234567890123456789";

    /// Files of one size share a blob.
    fn cache(repos: &[(&str, &[(&str, usize)])]) -> (tempfile::TempDir, Inventory) {
        let dir = tempfile::tempdir().unwrap();
        for (id, files) in repos {
            let cache = RepoCache::new(dir.path(), &RepoId::parse(id).unwrap());
            for (name, size) in *files {
                let blob = cache.root.join("blobs").join(size.to_string());
                let link = cache.snapshot(COMMIT).folder().join(name);
                [&blob, &link]
                    .iter()
                    .for_each(|it| fs::create_dir_all(it.parent().unwrap()).unwrap());
                fs::write(&blob, vec![b' '; *size]).unwrap();
                std::os::unix::fs::symlink(blob, link).unwrap();
            }
        }
        let inventory = Inventory::open(Some(dir.path().into())).unwrap();
        (dir, inventory)
    }

    fn listed(inventory: &Inventory) -> Vec<String> {
        let line = |it: Download| {
            format!("{} {}{}", it.name, it.bytes, if it.is_complete { "" } else { "!" })
        };
        inventory.list().unwrap().into_iter().map(line).collect()
    }

    const WHOLE: &[(&str, usize)] =
        &[("config.json", 1), ("tokenizer.json", 2), ("model.safetensors", 40)];
    const QUANTS: &[(&str, usize)] = &[
        ("m.Q4_K_M.gguf", 10),
        ("m-UD-Q4_K_M.gguf", 10),
        ("Q8_0/m-Q8_0-00001-of-00002.gguf", 20),
        ("Q8_0/m-Q8_0-00002-of-00002.gguf", 21),
        ("m-F16-00002-of-00002.gguf", 30),
    ];

    #[test]
    fn each_model_is_listed_under_a_name_that_removes_it_and_no_other() {
        let (dir, inventory) =
            cache(&[("b/whole", WHOLE), ("b/part", &WHOLE[..1]), ("a/gguf", QUANTS)]);
        let mut expected = vec![
            "a/gguf:F16 30!",
            "a/gguf:m-UD-Q4_K_M.gguf 10",
            "a/gguf:Q4_K_M 10",
            "a/gguf:Q8_0 41",
            "b/part 1!",
            "b/whole 43",
        ];
        for freed in [30, 0, 10, 41, 1, 43] {
            assert_eq!(listed(&inventory), expected);
            let (name, _) = expected.remove(0).split_once(' ').unwrap();
            assert_eq!(inventory.remove(name).unwrap(), freed, "{name}");
        }
        assert!(files_under(dir.path(), 0).is_empty());
    }

    #[test]
    fn nothing_is_removed_for_a_path_an_absent_model_or_one_that_is_being_downloaded() {
        let (dir, inventory) = cache(&[("b/whole", WHOLE), ("a/gguf", QUANTS)]);
        let (before, locks) = (listed(&inventory), dir.path().join(".locks/models--b--whole"));
        fs::create_dir_all(&locks).unwrap();
        let download = File::create(locks.join("40.lock")).unwrap();
        download.lock().unwrap();
        for (model, problem) in [
            (dir.path().to_str().unwrap(), "not a hub id"),
            ("b/..", "not a hub id"),
            ("b/absent", "is not in"),
            ("a/gguf:Q2_K", "no GGUF file matches"),
            ("a/gguf:", "cannot remove"),
            ("b/whole", "is being downloaded"),
        ] {
            assert!(
                format!("{:#}", inventory.remove(model).unwrap_err()).contains(problem),
                "{model}"
            );
        }
        assert_eq!(listed(&inventory), before);
    }
}
