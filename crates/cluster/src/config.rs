//! A node's settings.

use crate::keep_alive::KeepAlive;
use crate::log::Log;
use crate::named::NamedModel;
use pyrosome_comm::ClusterKey;
use std::net::SocketAddr;
use std::path::PathBuf;

#[non_exhaustive]
pub struct NodeConfig {
    pub home: PathBuf,
    pub key: ClusterKey,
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
    /// Room for prompts on disk. `None` takes a tenth of the free space, and 0 saves none.
    pub cache_disk_bytes: Option<u64>,
    /// Every node of the cluster gets to know them.
    pub named_models: Vec<NamedModel>,
    /// For the models that it loads on demand. `None` keeps them until their memory is needed.
    pub keep_alive: Option<KeepAlive>,
    pub offline: bool,
    pub worker: bool,
    /// Whether its id and pinned instances outlast it.
    pub persistent: bool,
    /// What `logs` shows. The program writes to it.
    pub log: Log,
}

impl NodeConfig {
    /// A node that offers all of this machine.
    pub fn new(home: PathBuf, key: ClusterKey, listen: SocketAddr) -> Self {
        Self {
            home,
            key,
            name: pyrosome_probe::host_name(),
            listen,
            peers: Vec::new(),
            discovery: true,
            threads: pyrosome_probe::cores().count,
            memory_bytes: None,
            gpu_memory_bytes: None,
            devices: Vec::new(),
            model_dirs: Vec::new(),
            cache_disk_bytes: None,
            named_models: Vec::new(),
            keep_alive: None,
            offline: false,
            worker: true,
            persistent: true,
            log: Log::default(),
        }
    }
}
