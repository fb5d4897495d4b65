//! A node: its settings, its shared state, and how it starts, reports and stops.

use crate::instance::Instance;
use crate::membership::{Member, Membership, Report};
use crate::network::Network;
use crate::{DownloadStatus, Error, NodeStatus, Status, lock};
use pyrosome_comm::ClusterKey;
use pyrosome_store::{Progress, Store, StoreConfig};
use pyrosome_vocab::Vocabulary;
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use sysinfo::System;
use tokio::net::TcpListener;
use tokio::sync::watch;

const STOP_DEADLINE: Duration = Duration::from_secs(5);

#[non_exhaustive]
pub struct NodeConfig {
    pub home: PathBuf,
    pub key: ClusterKey,
    /// Started with `RUNNER_COMMAND` and `TOKENIZER_COMMAND`.
    pub executable: PathBuf,
    pub name: String,
    pub listen: SocketAddr,
    pub peers: Vec<String>,
    pub threads: usize,
    pub memory_bytes: u64,
    pub model_dirs: Vec<PathBuf>,
    pub offline: bool,
    pub worker: bool,
}

impl NodeConfig {
    /// A node that offers all of this machine.
    pub fn new(home: PathBuf, key: ClusterKey, executable: PathBuf, listen: SocketAddr) -> Self {
        Self {
            home,
            key,
            executable,
            name: host_name(),
            listen,
            peers: Vec::new(),
            threads: detect_threads(),
            memory_bytes: detect_memory(),
            model_dirs: Vec::new(),
            offline: false,
            worker: true,
        }
    }
}

fn host_name() -> String {
    System::host_name().unwrap_or_else(|| "localhost".to_owned())
}

/// The physical cores that this process may use. A second thread on a core only slows ggml down.
pub fn detect_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    System::physical_core_count().unwrap_or(allowed).clamp(1, allowed)
}

/// The memory that is available now, within any cgroup limit.
pub fn detect_memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    system.available_memory().min(system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory))
}

pub(crate) fn random() -> Result<u64, Error> {
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new());
    Ok(u64::from_le_bytes(bytes.map_err(|_| Error::Start("the system gives no random numbers".into()))?.expose()))
}

pub(crate) struct Shared {
    pub config: NodeConfig,
    pub id: String,
    /// The bound address, with its real port.
    pub listen: SocketAddr,
    pub network: Network,
    pub store: Store,
    pub membership: Mutex<Membership>,
    pub instances: Mutex<BTreeMap<String, Arc<Instance>>>,
    pub downloads: Mutex<BTreeMap<String, Progress>>,
    /// By instance id, the most recent first.
    pub vocabularies: Mutex<Vec<(String, Arc<Vocabulary>)>>,
    /// How many runners live here, and the memory set aside for them.
    pub hosted: watch::Sender<(usize, u64)>,
    pub placing: tokio::sync::Mutex<()>,
    pub stopping: watch::Sender<bool>,
    host: String,
    reports: AtomicU64,
}

/// A handle to a running node.
#[derive(Clone)]
pub struct Node(pub(crate) Arc<Shared>);

impl Node {
    /// Listens for other nodes and starts dialing peers, on the current Tokio runtime.
    pub async fn start(config: NodeConfig) -> Result<Self, Error> {
        let unusable = |error: std::io::Error| Error::Listen { address: config.listen, cause: error.to_string() };
        let listener = TcpListener::bind(config.listen).await.map_err(unusable)?;
        let store = StoreConfig::from_env(config.home.clone(), config.model_dirs.clone(), config.offline);
        let node = Self(Arc::new(Shared {
            id: format!("{:016x}", random()?),
            listen: listener.local_addr().map_err(unusable)?,
            network: Network::new(&config.key).map_err(|error| Error::Start(error.to_string()))?,
            store: Store::new(store).map_err(|error| Error::Start(error.to_string()))?,
            config,
            membership: Mutex::default(),
            instances: Mutex::default(),
            downloads: Mutex::default(),
            vocabularies: Mutex::default(),
            hosted: watch::Sender::default(),
            placing: tokio::sync::Mutex::default(),
            stopping: watch::Sender::default(),
            host: host_name(),
            reports: AtomicU64::new(0),
        }));
        tokio::spawn(node.clone().accept_calls(listener));
        tokio::spawn(node.clone().keep_in_touch());
        Ok(node)
    }

    /// Ends this node's runners, and waits until they are gone.
    pub async fn stop(&self) {
        self.0.stopping.send_replace(true);
        let mut hosted = self.0.hosted.subscribe();
        let _ = tokio::time::timeout(STOP_DEADLINE, hosted.wait_for(|&(runners, _)| runners == 0)).await;
    }

    pub fn listen_address(&self) -> SocketAddr {
        self.0.listen
    }

    /// The cluster as its nodes report it now.
    pub async fn status(&self) -> Status {
        self.refresh().await;
        let mut status = Status::default();
        for member in self.members() {
            let (up, mut report) = (member.is_up(), member.report);
            report.node.address = member.address.to_string();
            if up {
                status.links.extend(report.links);
                status.downloads.extend(report.downloads);
                status.problems.extend(report.problems);
            } else {
                "down".clone_into(&mut report.node.state);
            }
            let owner = &report.node.name;
            status.instances.extend(report.instances.into_iter().map(|record| record.status).map(|mut instance| {
                if !up {
                    instance.state = crate::InstanceState::Failed;
                    instance.error.get_or_insert_with(|| format!("node {owner}, which held rank 0, is down"));
                    instance.ranks.iter_mut().for_each(|rank| rank.pid = None);
                }
                instance
            }));
            status.nodes.push(report.node);
        }
        // What a lost node held is news only until the model runs again.
        let running: Vec<_> =
            status.instances.iter().filter(|one| one.error.is_none()).map(|one| one.model.clone()).collect();
        status.instances.retain(|instance| instance.error.is_none() || !running.contains(&instance.model));
        status
    }

    pub(crate) fn free_bytes(&self) -> u64 {
        self.0.config.memory_bytes.saturating_sub(self.0.hosted.borrow().1)
    }

    /// Where this node reaches the node with this id.
    pub(crate) fn address_of(&self, node: &str) -> Option<SocketAddr> {
        match self.0.listen {
            _ if node != self.0.id => lock(&self.0.membership).members.get(node).map(|member| member.address),
            own if own.ip().is_unspecified() => Some((Ipv4Addr::LOCALHOST, own.port()).into()),
            own => Some(own),
        }
    }

    /// Every node that is known, this one included, by name.
    fn members(&self) -> Vec<Member> {
        let mut own = Member::new(self.report(), self.0.listen);
        own.round_trip = Some(Duration::ZERO);
        let mut members: Vec<_> = lock(&self.0.membership).members.values().cloned().chain([own]).collect();
        members.sort_by_key(|member| (member.report.node.name.clone(), member.report.node.id.clone()));
        members
    }

    pub(crate) fn members_up(&self) -> Vec<Member> {
        self.members().into_iter().filter(Member::is_up).collect()
    }

    pub(crate) fn report(&self) -> Report {
        let Shared { config, id, listen, host, .. } = &*self.0;
        let download = |(model, progress): (&String, &Progress)| DownloadStatus {
            node: config.name.clone(),
            model: model.clone(),
            done_bytes: progress.done,
            total_bytes: progress.total,
        };
        let downloads = lock(&self.0.downloads).iter().map(download).collect();
        let instances = lock(&self.0.instances).values().map(|instance| instance.record()).collect();
        let membership = lock(&self.0.membership);
        Report {
            sequence: self.0.reports.fetch_add(1, Ordering::Relaxed),
            node: NodeStatus {
                id: id.clone(),
                name: config.name.clone(),
                state: "up".to_owned(),
                host: host.clone(),
                address: listen.to_string(),
                threads: config.threads,
                kernels: pyrosome_engine::kernels(),
                worker: config.worker,
                memory_bytes: config.memory_bytes,
                free_bytes: self.free_bytes(),
            },
            listen: *listen,
            neighbours: membership.neighbours(),
            links: membership.links(&config.name),
            problems: membership.problems(&config.name),
            downloads,
            instances,
        }
    }
}
