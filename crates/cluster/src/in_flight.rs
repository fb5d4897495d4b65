//! Work that is done once, or in turn, for all who ask for the same thing meanwhile.

use pyrosome_mesh::lock;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use tokio::sync::OnceCell;

/// A value for each key, such as a lock, for as long as somebody holds it.
pub(crate) struct PerKey<T>(Mutex<BTreeMap<String, Weak<T>>>);

pub(crate) type InFlight<T> = PerKey<OnceCell<T>>;

impl<T> Default for PerKey<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Default> PerKey<T> {
    pub fn get(&self, key: &str) -> Arc<T> {
        let mut held = lock(&self.0);
        held.retain(|_, value| value.strong_count() > 0);
        let value = held.get(key).and_then(Weak::upgrade).unwrap_or_default();
        held.insert(key.to_owned(), Arc::downgrade(&value));
        value
    }
}

impl<T: Clone> InFlight<T> {
    /// If the caller whose `work` runs gives up, that of another takes over.
    pub async fn share(&self, key: &str, work: impl Future<Output = T>) -> T {
        let work = async {
            let result = work.await;
            lock(&self.0).remove(key);
            result
        };
        self.get(key).get_or_init(|| work).await.clone()
    }
}
