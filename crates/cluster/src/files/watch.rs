//! Keeping this node's report true as files and disks change: its copies of the loaded models, and its model folders.

use super::Files;
use super::disk::DISK_DEADLINE;
use super::headers::{ListHeaders, ReadHeader};
use super::identity::{Copies, Signature, key_of};
use pyrosome_mesh::{blocking, spawn};
use pyrosome_store::Stamp;
use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, timeout};

/// How soon a replaced file or a returning disk is noticed.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// Stamps do not show that a name has come to mean other files, as when a cache gets a new snapshot.
const SEARCH_INTERVAL: Duration = Duration::from_secs(30);
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// The pause before files are read again that could not be.
const READ_RETRY: Duration = Duration::from_secs(600);

impl Files {
    /// Answers other nodes and watches the disks. A node that is not `lasting` lives for one command.
    pub fn start(self: &Arc<Self>, folders: Vec<PathBuf>, is_lasting: bool) {
        self.serve_catalog();
        self.serve_names();
        self.serve_pulls();
        self.serve_ranks();
        self.serve_removals();
        self.mesh.serve(self, async |files, ReadHeader(model)| files.headers.clone().find(&files.disk, model).await);
        self.mesh.serve(self, async |files, ListHeaders| Ok(files.headers.list(&files.disk, files.in_use()).await));
        spawn(self.clone().keep_watching(folders));
        spawn(self.clone().keep_identifying(is_lasting));
    }

    /// Tells the cluster which of the loaded models this node has whole. If a disk hangs, the watch does so later.
    pub(super) async fn note_whole_copies(&self) {
        let _ = timeout(DISK_DEADLINE, self.look_at_copies(BTreeMap::new())).await;
    }

    /// A model is not searched for while its stamp among `known` is current. Gives the stamps for the next look.
    async fn look_at_copies(&self, mut known: BTreeMap<String, Stamp>) -> BTreeMap<String, Stamp> {
        let (store, loaded) = (self.disk.store.clone(), self.in_use());
        let look = move || {
            let stamp = |model| match known.remove(&key_of(model)) {
                Some(stamp) if stamp.is_current()? => Ok(Some(stamp)),
                _ => store.model(model).map(|found| found.map(|found| found.stamp)),
            };
            loaded.iter().map(key_of).zip(loaded.iter().map(stamp)).collect::<Vec<_>>()
        };
        let (found, mut stamps) = (blocking(look).await, BTreeMap::new());
        self.mesh.edit(|Copies(copies)| {
            let mut before = std::mem::take(copies);
            for (key, stamp) in found {
                let earlier = before.remove(&key);
                let signature = match stamp {
                    Ok(Some(stamp)) => {
                        let new = Signature { stamp: self.disk.stamp(&stamp), content: None };
                        stamps.insert(key.clone(), stamp);
                        Some(earlier.filter(|earlier| earlier.stamp == new.stamp).unwrap_or(new))
                    }
                    Ok(None) => None,
                    Err(_) => earlier,
                };
                copies.extend(signature.map(|signature| (key, signature)));
            }
        });
        stamps
    }

    async fn look_at_folders(&self, folders: Vec<PathBuf>) {
        let look = move || {
            let failures = folders.iter().filter_map(|folder| Some((folder.display(), fs::read_dir(folder).err()?)));
            Vec::from_iter(failures.map(|(folder, error)| format!("{folder} cannot be read: {error}")))
        };
        let failures = blocking(look).await;
        let fix = "connect its disk or correct --models-dir, and its models are found without a restart";
        let problem = (!failures.is_empty()).then(|| format!("{}; {fix}", failures.join("; ")));
        self.mesh.set_problem("its model folders", problem);
    }

    /// Does both for as long as the node runs, and removes the shards that have long been idle.
    async fn keep_watching(self: Arc<Self>, folders: Vec<PathBuf>) {
        let (mut in_use, mut stamps) = (self.in_use.subscribe(), BTreeMap::new());
        let (mut next_search, mut next_sweep) = (Instant::now(), Instant::now());
        in_use.mark_changed();
        loop {
            if timeout(LOOK_INTERVAL, in_use.changed()).await.is_ok() || Instant::now() >= next_search {
                next_search = Instant::now() + SEARCH_INTERVAL;
                stamps.clear();
            }
            stamps = self.look_at_copies(stamps).await;
            self.look_at_folders(folders.clone()).await;
            if Instant::now() >= next_sweep {
                next_sweep = Instant::now() + SWEEP_INTERVAL;
                let store = self.disk.store.clone();
                if let Err(error) = blocking(move || store.drop_old_shards()).await {
                    tracing::warn!("old shards cannot be removed: {error}");
                }
            }
        }
    }

    /// Reads this node's copies of the loaded models for their content, so that no launch has to wait for that and no
    /// failover finds it unknown. The store remembers it for as long as the files stay the same.
    async fn keep_identifying(self: Arc<Self>, is_lasting: bool) {
        let mut failed: Vec<String> = Vec::new();
        loop {
            let unread = || {
                let members = self.mesh.members();
                let copies = members.own.section::<Copies>().0.iter();
                let mut unread = copies.filter(|(_, copy)| copy.content.is_none() && !failed.contains(&copy.stamp));
                let model = |key: &String| self.in_use().into_iter().find(|model| key_of(model) == *key);
                let found = unread.find_map(|(key, copy)| Some((model(key)?, key.clone(), copy.stamp.clone())));
                // A node that is alone and lives for one command has nothing to compare with.
                found.filter(|_| is_lasting || members.others().next().is_some())
            };
            let Ok((model, key, stamp)) = timeout(READ_RETRY, self.mesh.wait_for(unread)).await else {
                failed.clear();
                continue;
            };
            let current = || Some(self.mesh.members().own.section::<Copies>().0.get(&key)?.stamp.clone());
            let is_moot = || (current().as_ref() != Some(&stamp)).then_some(());
            let whole = tokio::select! {
                biased;
                whole = self.examine(&model, true) => whole.ok().flatten(),
                () = self.mesh.wait_for(is_moot) => continue,
            };
            let content = whole.filter(|whole| self.disk.stamp(&whole.stamp) == stamp).and_then(|whole| whole.content);
            self.mesh.edit(|Copies(copies)| match copies.get_mut(&key).filter(|copy| copy.stamp == stamp) {
                Some(copy) if content.is_some() => copy.content = content,
                _ => {
                    failed.retain(|old| copies.values().any(|copy| copy.stamp == *old));
                    failed.push(stamp);
                }
            });
        }
    }
}
