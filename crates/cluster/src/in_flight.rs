//! Work that is done once for all who ask for it meanwhile.

use crate::lock;
use std::sync::{Arc, Mutex, Weak};
use tokio::sync::OnceCell;

pub(crate) struct InFlight<Key, T>(Mutex<Vec<(Key, Weak<OnceCell<T>>)>>);

impl<Key, T> Default for InFlight<Key, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Key: PartialEq, T: Clone> InFlight<Key, T> {
    /// If the caller whose `work` runs gives up, that of another takes over.
    pub async fn share(&self, key: Key, work: impl Future<Output = T>) -> T {
        self.result_for(key).get_or_init(|| work).await.clone()
    }

    fn result_for(&self, key: Key) -> Arc<OnceCell<T>> {
        let mut open = lock(&self.0);
        open.retain(|(_, result)| result.upgrade().is_some_and(|result| !result.initialized()));
        let known = open.iter().find(|(other, _)| *other == key).and_then(|(_, result)| result.upgrade());
        known.unwrap_or_else(|| {
            let result = Arc::default();
            open.push((key, Arc::downgrade(&result)));
            result
        })
    }
}
