//! What the hub has said lately. It limits requests, and one search describes dozens of variants.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::lock;

/// Enough for the largest search.
const MAX_ENTRIES: usize = 128;

pub(crate) struct Recent<T> {
    lifetime: Duration,
    /// The newest first.
    entries: Mutex<VecDeque<(String, Instant, T)>>,
}

impl<T: Clone> Recent<T> {
    pub(crate) fn new(lifetime: Duration) -> Self {
        Self { lifetime, entries: Mutex::default() }
    }

    pub(crate) fn get(&self, key: &str) -> Option<T> {
        let mut entries = lock(&self.entries);
        entries.retain(|(_, since, _)| since.elapsed() < self.lifetime);
        entries.iter().find(|(known, ..)| known == key).map(|(.., value)| value.clone())
    }

    pub(crate) fn insert(&self, key: String, value: T) -> T {
        let mut entries = lock(&self.entries);
        entries.push_front((key, Instant::now(), value.clone()));
        entries.truncate(MAX_ENTRIES);
        value
    }
}
