//! A node: its settings, and how it starts, keeps its state and stops.

use crate::cards::Headers;
use crate::files::blocking;
use crate::gpus::Devices;
use crate::in_flight::InFlight;
use crate::ledger::Ledger;
use crate::lexicon::SpareTokenizers;
use crate::measure::Links;
use crate::membership::Membership;
use crate::mesh::{Discovery, Mesh, Tls};
use crate::reconciler::Reconciler;
use crate::report::Profile;
use crate::state::{State, clock};
use crate::stored::{self, NodeState, Slot};
use crate::{Error, Log, size};
use pyrosome_comm::ClusterKey;
use pyrosome_store::{Store, StoreConfig};
use pyrosome_vocab::Vocabulary;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::timeout;

/// How long a stopping node goes on relaying answers to its own clients.
const DRAIN: Duration = Duration::from_secs(8);
const LAST_WORDS: Duration = Duration::from_secs(1);
const SAVE_RETRY: Duration = Duration::from_secs(10);

#[non_exhaustive]
pub struct NodeConfig {
    pub home: PathBuf,
    pub key: ClusterKey,
    /// Started with `RUNNER_COMMAND`, `TOKENIZER_COMMAND`, `MEASURE_COMMAND`, `LIST_GPUS_COMMAND` and `CHECK_COMMAND`.
    pub executable: PathBuf,
    pub name: String,
    pub listen: SocketAddr,
    pub peers: Vec<String>,
    /// Whether to find nodes by multicast.
    pub discovery: bool,
    pub threads: usize,
    /// `None` offers what is available, divided among the nodes of this host.
    pub memory_bytes: Option<u64>,
    /// The same for each GPU.
    pub gpu_memory_bytes: Option<u64>,
    /// `cpu`, `gpu`, back ends and single GPUs that may take ranks. With none, all may.
    pub devices: Vec<String>,
    pub model_dirs: Vec<PathBuf>,
    pub offline: bool,
    pub worker: bool,
    /// Whether its id and pinned instances outlast it.
    pub persistent: bool,
    /// What `logs` shows. The program writes to it.
    pub log: Log,
}

impl NodeConfig {
    /// A node that offers all of this machine.
    pub fn new(home: PathBuf, key: ClusterKey, executable: PathBuf, listen: SocketAddr) -> Self {
        Self {
            home,
            key,
            executable,
            name: pyrosome_probe::host_name(),
            listen,
            peers: Vec::new(),
            discovery: true,
            threads: pyrosome_probe::cores().count,
            memory_bytes: None,
            gpu_memory_bytes: None,
            devices: Vec::new(),
            model_dirs: Vec::new(),
            offline: false,
            worker: true,
            persistent: true,
            log: Log::default(),
        }
    }

    fn profile(&self, stored: &NodeState, listen: SocketAddr, devices: Devices) -> Profile {
        let (cores, memory) = (pyrosome_probe::cores(), pyrosome_probe::memory());
        let given = self.memory_bytes.filter(|&bytes| bytes <= memory.total_bytes);
        if let (Some(excess), None) = (self.memory_bytes, given) {
            let [excess, total] = [excess, memory.total_bytes].map(size);
            tracing::warn!(
                "--memory is {excess}, but this host has only {total}, so the node offers what is available"
            );
        }
        let wanted = given.unwrap_or(memory.available_bytes);
        let memory_bytes = wanted.min(memory.limit_bytes.unwrap_or(u64::MAX));
        if memory_bytes < wanted {
            tracing::warn!("--memory is past this process's cgroup limit, so the node offers {}", size(memory_bytes));
        }
        Profile {
            id: stored.id.clone(),
            incarnation: clock().max(stored.incarnation.saturating_add(1)),
            name: self.name.clone(),
            host: pyrosome_probe::host_name(),
            listen,
            network: pyrosome_probe::network_id(),
            has_rdma: !pyrosome_comm::rdma_survey().devices.is_empty(),
            core_pool: cores.pool,
            cores: cores.count,
            threads: self.threads,
            kernels: pyrosome_engine::kernels(),
            worker: self.worker,
            memory_bytes,
            memory_pool: given.is_none().then_some(memory.pool),
            devices,
        }
    }
}

pub(crate) fn random() -> Result<u64, Error> {
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new());
    Ok(u64::from_le_bytes(bytes.map_err(|_| Error::Start("the system gives no random numbers".into()))?.expose()))
}

pub(crate) struct Shared {
    pub config: NodeConfig,
    pub profile: Profile,
    pub tls: Tls,
    pub store: Store,
    pub state: Mutex<State>,
    pub changed: watch::Sender<()>,
    /// By epoch, the most recent first.
    pub vocabularies: Mutex<Vec<(u64, Arc<Vocabulary>)>>,
    pub vocabulary_fetches: InFlight<u64, Result<Arc<Vocabulary>, Error>>,
    pub headers: Headers,
    pub spare_tokenizers: SpareTokenizers,
    /// Held while a first placement is made, so that requests that arrive together share it.
    pub creating: tokio::sync::Mutex<()>,
    pub answering_probe: tokio::sync::Mutex<()>,
    /// Each open request holds a receiver, and ends when this turns true.
    pub closing: watch::Sender<bool>,
    slot: Option<Slot>,
    /// What the slot holds.
    saved: tokio::sync::Mutex<NodeState>,
    discovery: OnceLock<Discovery>,
}

/// A handle to a running node.
#[derive(Clone)]
pub struct Node(pub(crate) Arc<Shared>);

impl Node {
    /// Listens for other nodes and starts looking for them, on the current Tokio runtime.
    pub async fn start(config: NodeConfig) -> Result<Self, Error> {
        let unusable = |error: std::io::Error| Error::Listen { address: config.listen, cause: error.to_string() };
        let listener = TcpListener::bind(config.listen).await.map_err(unusable)?;
        let store = StoreConfig::from_env(config.home.clone(), config.model_dirs.clone(), config.offline);
        let store = Store::new(store).map_err(|error| Error::Start(error.to_string()))?;
        let (slot, stored) = config.persistent.then(|| Slot::take(&config.home, &config.name)).transpose()?.unzip();
        let stored =
            stored.flatten().unwrap_or(NodeState { id: format!("{:016x}", random()?), ..NodeState::default() });
        let devices = Devices::find(&config).await.map_err(Error::Start)?;
        let profile = config.profile(&stored, listener.local_addr().map_err(unusable)?, devices);

        let node = Self(Arc::new(Shared {
            tls: Tls::new(&config.key).map_err(|error| Error::Start(error.to_string()))?,
            store,
            state: Mutex::new(initial_state(&profile, &stored)),
            changed: watch::Sender::default(),
            vocabularies: Mutex::default(),
            vocabulary_fetches: InFlight::default(),
            headers: Headers::default(),
            spare_tokenizers: SpareTokenizers::default(),
            creating: tokio::sync::Mutex::default(),
            answering_probe: tokio::sync::Mutex::default(),
            closing: watch::Sender::default(),
            slot,
            saved: stored.into(),
            discovery: OnceLock::new(),
            profile,
            config,
        }));
        node.save().await?;
        node.update(|_| ());
        node.spawn_tasks(listener);
        Ok(node)
    }

    fn spawn_tasks(&self, listener: TcpListener) {
        let Profile { name, memory_bytes, threads, kernels, .. } = &self.0.profile;
        tracing::info!("node {name} offers {} and {threads} threads ({kernels})", size(*memory_bytes));
        tokio::spawn(self.clone().keep_listening(listener));
        tokio::spawn(self.clone().keep_dialing());
        tokio::spawn(self.clone().watch_interfaces());
        tokio::spawn(self.clone().keep_links_measured());
        tokio::spawn(self.clone().keep_reconciling());
        tokio::spawn(self.clone().drop_idle_tokenizers());
        tokio::spawn(self.clone().keep_saving());
        tokio::spawn(self.clone().keep_files());
        for seed in &self.0.config.peers {
            tokio::spawn(self.clone().resolve_seed(seed.clone()));
        }
        if self.0.config.worker {
            tokio::spawn(self.clone().keep_device_measured());
        }
        match self.0.config.discovery.then(|| Discovery::start(self)) {
            Some(Ok(discovery)) => _ = self.0.discovery.set(discovery),
            Some(Err(error)) => {
                let fault = format!("multicast does not work ({error}); name another node with --peer");
                self.update(|state| state.faults.insert("discovery", fault));
            }
            None => {}
        }
    }

    /// Hands this node's instances and shards to the others, lets its own clients' answers finish if they do so soon,
    /// and waits until its runners are gone.
    pub async fn stop(&self) {
        tracing::info!("stopping");
        self.update(|state| state.leaving = true);
        let _ = timeout(DRAIN, self.0.closing.closed()).await;
        self.0.closing.send_replace(true);
        let _ = timeout(LAST_WORDS, self.0.closing.closed()).await;
        self.until(DRAIN, |state| state.hosted.is_empty().then_some(())).await;
        if let Some(discovery) = self.0.discovery.get() {
            discovery.stop().await;
        }
        if let Err(error) = self.save().await {
            tracing::error!("{error}");
        }
        // The last events of answers are still on their way out.
        tokio::time::sleep(Duration::from_millis(20)).await;
    }

    pub fn listen_address(&self) -> SocketAddr {
        self.0.profile.listen
    }

    pub fn id(&self) -> &str {
        &self.0.profile.id
    }

    /// Writes the node's state to disk, if it has changed.
    pub(crate) async fn save(&self) -> Result<(), Error> {
        let Some(path) = self.0.slot.as_ref().map(|slot| slot.path.clone()) else { return Ok(()) };
        let mut saved = self.0.saved.lock().await;
        let Profile { id, name, incarnation, .. } = self.0.profile.clone();
        let (instances, links) =
            self.peek(|state| (state.ledger.all().values().map(Into::into).collect(), state.links.rates.clone()));
        let current = NodeState { id, name, incarnation, instances, links };
        if current != *saved {
            *saved = blocking(move || stored::write(&path, &current).map(|()| current)).await?;
        }
        Ok(())
    }

    async fn keep_saving(self) {
        let mut seen = None;
        loop {
            let mark = |state: &State| (state.ledger.revision, state.links.revision);
            let news = self.until(SAVE_RETRY, |state| Some(mark(state)).filter(|mark| seen != Some(*mark))).await;
            seen = news.or(seen);
            let result = self.save().await;
            self.update(|state| match result {
                Ok(()) => state.faults.remove("its disk"),
                Err(error) => state.faults.insert("its disk", error.to_string()),
            });
        }
    }
}

fn initial_state(profile: &Profile, stored: &NodeState) -> State {
    let ledger = Ledger::new(profile.id.clone(), stored.instances.iter().cloned().map(Into::into).collect());
    let mut mesh = Mesh::default();
    mesh.interfaces = pyrosome_probe::interfaces();
    State {
        members: Membership::new(profile.clone()),
        reconciler: Reconciler::new(profile.id.clone(), &ledger),
        ledger,
        mesh,
        links: Links::new(profile, stored.links.clone()),
        speed: None,
        gpu_speeds: BTreeMap::new(),
        failed_checks: BTreeMap::new(),
        leaving: false,
        runs: BTreeMap::new(),
        hosted: BTreeMap::new(),
        files: Default::default(),
        faults: BTreeMap::new(),
        unreached_since: BTreeMap::new(),
        expert_loads: Default::default(),
        started: Instant::now(),
    }
}
