//! Keeps responses in memory, apart for each tenant and key, within a size and an age.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use axum::body::Bytes;
use tokio::time::Instant;

use crate::service::KeyScope;

/// An upper estimate of the maps' own memory for an entry or an item.
const OVERHEAD_BYTES: usize = 384;

pub struct ResponseStore {
    max_bytes: usize,
    max_age: Duration,
    partitions: Mutex<HashMap<KeyScope, Partition>>,
}

/// An input or output item. The turns of a conversation share one copy of it.
pub struct Item {
    /// Unique, and the same as `id` unless the client chose that.
    pub key: String,
    pub id: String,
    pub json: Bytes,
}

#[derive(Clone, Default)]
pub struct Entry {
    /// The whole conversation before the output, so that an entry needs no other.
    pub input: Vec<Arc<Item>>,
    pub output: Vec<Arc<Item>>,
    /// The response as JSON, once it has ended.
    pub response: Option<Bytes>,
}

/// The entry of a response that is being generated, which is removed unless that ends. The store
/// holds the input meanwhile, so that open requests stay within its size too.
pub struct PendingEntry {
    store: Arc<ResponseStore>,
    scope: KeyScope,
    id: Option<String>,
}

#[derive(Default)]
struct Partition {
    entries: HashMap<String, (Arc<Entry>, Age)>,
    oldest_first: BTreeMap<Age, String>,
    /// Each item by its key.
    items: HashMap<String, HeldItem>,
    /// The items whose ids the client chose, by id and then oldest first, since ids may repeat.
    by_chosen_id: BTreeMap<(String, u64), Arc<Item>>,
    insertions: u64,
    bytes: usize,
}

struct HeldItem {
    item: Arc<Item>,
    /// How many times the entries list it.
    uses: usize,
    insertion: u64,
}

/// When an entry was inserted, and a count that breaks ties.
type Age = (Instant, u64);

impl ResponseStore {
    pub fn start(max_bytes: usize, max_age: Duration) -> Arc<Self> {
        let store = Arc::new(Self { max_bytes, max_age, partitions: Mutex::default() });
        tokio::spawn(expire(Arc::downgrade(&store)));
        store
    }

    /// Returns `None` if the input does not fit.
    pub fn begin(
        self: &Arc<Self>,
        scope: KeyScope,
        id: &str,
        input: Vec<Arc<Item>>,
    ) -> Option<PendingEntry> {
        let is_kept = self.insert(scope, id, Entry { input, ..Entry::default() });
        is_kept.then(|| PendingEntry { store: self.clone(), scope, id: Some(id.into()) })
    }

    /// Finds a response that has ended.
    pub fn get(&self, scope: KeyScope, id: &str) -> Option<Arc<Entry>> {
        let entry = self.lock().get(&scope)?.entries.get(id)?.0.clone();
        entry.response.is_some().then_some(entry)
    }

    pub fn item(&self, scope: KeyScope, id: &str) -> Option<Arc<Item>> {
        self.lock().get(&scope)?.item(id).cloned()
    }

    pub fn remove(&self, scope: KeyScope, id: &str) -> Option<Arc<Entry>> {
        self.lock().get_mut(&scope)?.remove(id)
    }

    /// Makes room at the cost of whoever holds the most. Returns whether the entry was kept.
    fn insert(&self, scope: KeyScope, id: &str, entry: Entry) -> bool {
        if entry.own_bytes() + entry.items().map(|item| item.bytes()).sum::<usize>()
            > self.max_bytes
        {
            return false;
        }
        let mut partitions = self.lock();
        partitions.entry(scope).or_default().insert(id, entry);
        while partitions.values().map(|it| it.bytes).sum::<usize>() > self.max_bytes
            && let Some(largest) = partitions.values_mut().max_by_key(|it| it.bytes)
        {
            largest.remove_oldest();
        }
        partitions[&scope].entries.contains_key(id)
    }

    /// Returns when the next entry can be due.
    fn remove_expired(&self) -> Instant {
        let (now, mut partitions) = (Instant::now(), self.lock());
        for partition in partitions.values_mut() {
            while partition.oldest().is_some_and(|inserted| inserted + self.max_age <= now) {
                partition.remove_oldest();
            }
        }
        partitions.retain(|_, partition| !partition.entries.is_empty());
        partitions.values().filter_map(Partition::oldest).min().unwrap_or(now) + self.max_age
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<KeyScope, Partition>> {
        self.partitions.lock().expect("nothing panics under this lock")
    }
}

async fn expire(store: Weak<ResponseStore>) {
    while let Some(due) = store.upgrade().map(|store| store.remove_expired()) {
        tokio::time::sleep_until(due).await;
    }
}

impl PendingEntry {
    /// Returns whether the response was kept.
    pub fn finish(mut self, output: Vec<Arc<Item>>, response: Bytes) -> bool {
        let Some(id) = self.id.take() else { return false };
        let Some(entry) = self.store.remove(self.scope, &id) else { return false };
        let entry = Entry { output, response: Some(response), ..Arc::unwrap_or_clone(entry) };
        self.store.insert(self.scope, &id, entry)
    }
}

impl Drop for PendingEntry {
    fn drop(&mut self) {
        if let Some(id) = &self.id {
            self.store.remove(self.scope, id);
        }
    }
}

impl Partition {
    /// An id that the server made outranks those that a client chose, of which the newest wins.
    fn item(&self, id: &str) -> Option<&Arc<Item>> {
        self.items.get(id).map(|held| &held.item).or_else(|| {
            let mut chosen =
                self.by_chosen_id.range((id.to_owned(), 0)..=(id.to_owned(), u64::MAX));
            chosen.next_back().map(|(_, item)| item)
        })
    }

    fn insert(&mut self, id: &str, entry: Entry) {
        self.bytes += entry.own_bytes();
        for item in entry.items() {
            let held = self.items.entry(item.key.clone()).or_insert_with(|| {
                self.bytes += item.bytes();
                self.insertions += 1;
                if item.has_chosen_id() {
                    self.by_chosen_id.insert((item.id.clone(), self.insertions), item.clone());
                }
                HeldItem { item: item.clone(), uses: 0, insertion: self.insertions }
            });
            held.uses += 1;
        }
        self.insertions += 1;
        let age = (Instant::now(), self.insertions);
        self.oldest_first.insert(age, id.into());
        self.entries.insert(id.into(), (entry.into(), age));
    }

    fn remove(&mut self, id: &str) -> Option<Arc<Entry>> {
        let (entry, age) = self.entries.remove(id)?;
        self.oldest_first.remove(&age);
        self.bytes -= entry.own_bytes();
        for item in entry.items() {
            let held = self.items.get_mut(&item.key).expect("an entry's items are listed");
            held.uses -= 1;
            if held.uses == 0 {
                self.by_chosen_id.remove(&(item.id.clone(), held.insertion));
                self.items.remove(&item.key);
                self.bytes -= item.bytes();
            }
        }
        Some(entry)
    }

    fn oldest(&self) -> Option<Instant> {
        self.oldest_first.keys().next().map(|&(inserted, _)| inserted)
    }

    fn remove_oldest(&mut self) {
        if let Some((_, id)) = self.oldest_first.pop_first() {
            self.remove(&id);
        }
    }
}

impl Entry {
    pub fn items(&self) -> impl Iterator<Item = &Arc<Item>> {
        self.input.iter().chain(&self.output)
    }

    fn own_bytes(&self) -> usize {
        let lists = size_of::<Arc<Item>>() * (self.input.capacity() + self.output.capacity());
        OVERHEAD_BYTES + lists + self.response.as_ref().map_or(0, Bytes::len)
    }
}

impl Item {
    fn has_chosen_id(&self) -> bool {
        self.id != self.key
    }

    fn bytes(&self) -> usize {
        let maps = 1 + usize::from(self.has_chosen_id());
        maps * (OVERHEAD_BYTES + self.id.len()) + self.json.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::TenantId;

    const HOUR: Duration = Duration::from_secs(3600);

    fn scope(tenant: u32) -> KeyScope {
        KeyScope { tenant: TenantId(tenant), isolated_key: None }
    }

    fn item(id: &str, kilobytes: usize) -> Arc<Item> {
        Item { key: id.into(), id: id.into(), json: vec![0; kilobytes * 1000].into() }.into()
    }

    fn keep(store: &Arc<ResponseStore>, tenant: u32, id: &str, item: Arc<Item>) -> bool {
        let pending = store.begin(scope(tenant), id, vec![item]);
        pending.is_some_and(|pending| pending.finish(Vec::new(), Bytes::new()))
    }

    #[tokio::test]
    async fn whoever_holds_the_most_loses_its_oldest() {
        let store = ResponseStore::start(100_000, HOUR);
        assert!(keep(&store, 1, "quiet", item("quiet", 30)));
        for id in ["a", "b", "c", "d", "e"] {
            assert!(keep(&store, 2, id, item(id, 20)));
        }
        assert!(!keep(&store, 2, "huge", item("huge", 100)));
        let kept = ["a", "b", "c", "d", "e"].map(|id| store.get(scope(2), id).is_some());
        assert_eq!(kept, [false, false, true, true, true]);
        assert!(store.get(scope(1), "quiet").is_some());
    }

    #[tokio::test]
    async fn a_shared_item_counts_once_and_lasts_as_long_as_its_last_response() {
        let (store, shared) = (ResponseStore::start(100_000, HOUR), item("shared", 60));
        for id in ["a", "b", "c"] {
            assert!(keep(&store, 1, id, shared.clone()));
        }
        for id in ["a", "b", "c"] {
            assert!(
                store.item(scope(1), "shared").is_some() && store.remove(scope(1), id).is_some()
            );
        }
        assert_eq!((Arc::strong_count(&shared), store.lock()[&scope(1)].bytes), (1, 0));
    }

    #[tokio::test]
    async fn a_response_that_never_ends_leaves_nothing() {
        let store = ResponseStore::start(100_000, HOUR);
        let pending = store.begin(scope(1), "a", vec![item("a", 1)]).unwrap();
        assert!(store.get(scope(1), "a").is_none());
        drop(pending);
        assert_eq!(store.lock()[&scope(1)].bytes, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn each_response_is_freed_at_its_age_without_being_asked_for() {
        let (store, first) = (ResponseStore::start(100_000, HOUR), item("a", 1));
        tokio::time::sleep(HOUR / 4).await;
        keep(&store, 1, "a", first.clone());
        tokio::time::sleep(HOUR / 2).await;
        keep(&store, 1, "b", item("b", 1));
        tokio::time::sleep(HOUR / 2 + Duration::from_secs(1)).await;
        assert_eq!(Arc::strong_count(&first), 1);
        assert!(store.get(scope(1), "a").is_none() && store.get(scope(1), "b").is_some());
    }
}
