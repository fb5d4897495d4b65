//! This node's copy of the ledger, and how it stays in step with the others'.

use super::ledger::{Ledger, Record, Version};
use super::snapshot::Snapshot;
use crate::error::{Error, call};
use crate::files::Files;
use futures_util::future::join_all;
use pyrosome_mesh::{Mesh, Replica, Report, decode, encode, lock};
use pyrosome_store::ModelName;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use tokio::time::timeout;

/// A node that takes longer to exchange news is left to gossip.
const EXCHANGE_DEADLINE: Duration = Duration::from_millis(500);

/// The sender's report, and records that the receiver may lack.
type News = (Report, Vec<Record>);

// With the versions that the caller has.
call!(struct Exchange(News, BTreeMap<String, Version>) => News);

pub(crate) struct Registry {
    pub mesh: Arc<Mesh>,
    pub files: Arc<Files>,
    ledger: Mutex<Arc<Ledger>>,
    /// Brings up to date what this node publishes only on demand.
    pub(super) on_refresh: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Registry {
    pub fn new(mesh: Arc<Mesh>, files: Arc<Files>, stored: Vec<Record>) -> Arc<Self> {
        let ledger = Mutex::new(Arc::new(Ledger::new(mesh.id().to_owned())));
        let registry = Arc::new(Self { mesh, files, ledger, on_refresh: OnceLock::new() });
        registry.merge_all(stored);
        registry.mesh.serve(&registry, async |registry, Exchange(news, known)| {
            registry.take_in(news);
            registry.on_refresh.get().into_iter().for_each(|refresh| refresh());
            let Snapshot { members, ledger, .. } = registry.snapshot();
            Ok((members.own.clone(), ledger.newer_than(&known)))
        });
        registry
    }

    /// The members are never older than the ledger, so the owner of a new record is among them.
    pub fn snapshot(&self) -> Snapshot {
        let ledger = lock(&self.ledger).clone();
        Snapshot { ledger, members: self.mesh.members(), meanings: self.files.meanings() }
    }

    /// The model that a request means by this name, alias or instance id. Later snapshots know a short name too.
    pub async fn model_named(&self, name: &str) -> Result<ModelName, Error> {
        let model = self.snapshot().model_named(name)?;
        Ok(self.files.meaning(&model).await)
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut ledger = lock(&self.ledger);
        let (before, result) = (ledger.revision, change(Arc::make_mut(&mut ledger)));
        if ledger.revision != before {
            self.files.set_in_use(ledger.live().map(|(_, record)| record.spec.model.clone()).collect());
            self.mesh.wake();
        }
        result
    }

    /// Waits until `look` finds something, or gives `None` after `patience`.
    pub async fn until<T>(&self, patience: Duration, mut look: impl FnMut(&Snapshot) -> Option<T>) -> Option<T> {
        timeout(patience, self.mesh.wait_for(|| look(&self.snapshot()))).await.ok()
    }

    fn merge_all(&self, records: Vec<Record>) {
        self.update(|ledger| records.into_iter().for_each(|record| ledger.merge(record)));
    }

    fn take_in(&self, (report, records): News) {
        self.mesh.hear(vec![report]);
        self.merge_all(records);
    }

    /// Exchanges news with every node that is up, so that what follows does not race with gossip. `changed` is the key
    /// of a record that this node has just written.
    pub async fn refresh(&self, changed: Option<&str>) {
        self.on_refresh.get().into_iter().for_each(|refresh| refresh());
        let (mut others, call) = {
            let Snapshot { members, ledger, .. } = self.snapshot();
            let records = Vec::from_iter(changed.and_then(|key| ledger.all().get(key)).cloned());
            (members.up_ids(), Exchange((members.own.clone(), records), ledger.versions()))
        };
        others.retain(|node| node != self.mesh.id());
        let exchange = async |node: &String| {
            if let Ok(Ok(news)) = timeout(EXCHANGE_DEADLINE, self.mesh.ask(node, &call)).await {
                self.take_in(news);
            }
        };
        join_all(others.iter().map(exchange).collect::<Vec<_>>()).await;
    }
}

impl Replica for Registry {
    fn changes_since(&self, revision: &mut u64) -> Vec<u8> {
        let ledger = lock(&self.ledger);
        match std::mem::replace(revision, ledger.revision) {
            known if known == ledger.revision => Vec::new(),
            known => encode(&ledger.changed_since(known)).unwrap_or_default(),
        }
    }

    fn merge(&self, changes: &[u8]) {
        self.merge_all(decode(changes).unwrap_or_default());
    }
}
