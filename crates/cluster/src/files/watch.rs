//! Keeping this node's report true as files and disks change: its copies of the loaded models, and its model folders.

use super::blocking;
use crate::Node;
use crate::identity::Signature;
use crate::ledger::key_of;
use crate::state::State;
use pyrosome_store::Stamp;
use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

/// How soon a replaced file or a returning disk is noticed.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// Stamps do not show that a name has come to mean other files, as when a cache gets a new snapshot.
const SEARCH_INTERVAL: Duration = Duration::from_secs(30);
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// The pause before files are read again that could not be.
const READ_RETRY: Duration = Duration::from_secs(600);
const FOLDERS: &str = "its model folders";

impl Node {
    /// Tells the cluster which of the loaded models this node has whole.
    pub(super) async fn note_whole_copies(&self) {
        self.look_at_copies(BTreeMap::new()).await;
    }

    /// A model is not searched for while its stamp among `known` is current. Gives the stamps for the next look.
    async fn look_at_copies(&self, mut known: BTreeMap<String, Stamp>) -> BTreeMap<String, Stamp> {
        let (store, loaded) = (self.0.store.clone(), self.peek(|state| state.loaded_models()));
        let look = move || {
            let stamp = |model| match known.remove(&key_of(model)) {
                Some(stamp) if stamp.is_current()? => Ok(Some(stamp)),
                _ => store.model(model).map(|found| found.map(|found| found.stamp)),
            };
            loaded.iter().map(key_of).zip(loaded.iter().map(stamp)).collect::<Vec<_>>()
        };
        let (found, mut stamps) = (blocking(look).await, BTreeMap::new());
        self.update(|state| {
            let mut before = std::mem::take(&mut state.files.whole);
            for (key, stamp) in found {
                let earlier = before.remove(&key);
                let signature = match stamp {
                    Ok(Some(stamp)) => {
                        let new = Signature { stamp: self.stamp_here(&stamp), content: None };
                        stamps.insert(key.clone(), stamp);
                        Some(earlier.filter(|earlier| earlier.stamp == new.stamp).unwrap_or(new))
                    }
                    Ok(None) => None,
                    Err(_) => earlier,
                };
                state.files.whole.extend(signature.map(|signature| (key, signature)));
            }
        });
        stamps
    }

    async fn look_at_folders(&self) {
        let folders = self.0.config.model_dirs.clone();
        let look = move || {
            let failures = folders.iter().filter_map(|folder| Some((folder.display(), fs::read_dir(folder).err()?)));
            Vec::from_iter(failures.map(|(folder, error)| format!("{folder} cannot be read: {error}")))
        };
        let failures = blocking(look).await;
        self.update(|state| match failures.is_empty() {
            true => state.faults.remove(FOLDERS),
            false => {
                let fix = "connect its disk or correct --models-dir, and its models are found without a restart";
                state.faults.insert(FOLDERS, format!("{}; {fix}", failures.join("; ")))
            }
        });
    }

    /// Does both for as long as the node runs, and removes the shards that have long been idle.
    pub(crate) async fn keep_files(self) {
        tokio::spawn(self.clone().keep_identifying());
        let (mut seen, mut stamps) = (None, BTreeMap::new());
        let (mut next_search, mut next_sweep) = (Instant::now(), Instant::now());
        loop {
            let news =
                self.until(LOOK_INTERVAL, |state| Some(state.ledger.revision).filter(|&now| seen != Some(now))).await;
            seen = news.or(seen);
            if news.is_some() || Instant::now() >= next_search {
                next_search = Instant::now() + SEARCH_INTERVAL;
                stamps.clear();
            }
            stamps = self.look_at_copies(stamps).await;
            self.look_at_folders().await;
            if Instant::now() >= next_sweep {
                next_sweep = Instant::now() + SWEEP_INTERVAL;
                let store = self.0.store.clone();
                if let Err(error) = blocking(move || store.drop_old_shards()).await {
                    tracing::warn!("old shards cannot be removed: {error}");
                }
            }
        }
    }

    /// Reads this node's copies of the loaded models for their content, so that no launch has to wait for that and no
    /// failover finds it unknown. The store remembers it for as long as the files stay the same.
    async fn keep_identifying(self) {
        let mut failed: Vec<String> = Vec::new();
        loop {
            let unread = |state: &State| {
                // A node that lives for one command has nothing to compare with.
                let matters = self.0.config.persistent || state.members.others().next().is_some();
                let mut copies = state
                    .files
                    .whole
                    .iter()
                    .filter(|(_, copy)| matters && copy.content.is_none() && !failed.contains(&copy.stamp));
                copies.find_map(|(key, copy)| Some((state.ledger.get(key)?.spec.model.clone(), copy.stamp.clone())))
            };
            let Some((model, stamp)) = self.until(READ_RETRY, unread).await else {
                failed.clear();
                continue;
            };
            let key = key_of(&model);
            let is_moot =
                |state: &State| state.files.whole.get(&key).is_none_or(|copy| copy.stamp != stamp).then_some(());
            let whole = tokio::select! {
                whole = self.examine(&model, true) => whole.ok().flatten(),
                () = async { while self.until(READ_RETRY, is_moot).await.is_none() {} } => continue,
            };
            match whole.filter(|whole| self.stamp_here(&whole.stamp) == stamp).and_then(|whole| whole.content) {
                Some(content) => self.update(|state| {
                    if let Some(copy) = state.files.whole.get_mut(&key).filter(|copy| copy.stamp == stamp) {
                        copy.content = Some(content);
                    }
                }),
                None => {
                    self.peek(|state| failed.retain(|old| state.files.whole.values().any(|copy| copy.stamp == *old)));
                    failed.push(stamp);
                }
            }
        }
    }
}
