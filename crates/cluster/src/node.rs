//! A node: its parts wired together, and each of its methods handed to the part that does the work.

use crate::config::NodeConfig;
use crate::devices::{self, Benchmarks, CommBench, Devices, Hardware, Instruments, Inventories, LinkMonitor};
use crate::devices::{Rendezvous, Reserved};
use crate::error::Error;
use crate::files::{Catalog, DownloadStatus, Files, PendingRemovals, Removal};
use crate::instances::{Coordinator, Host, InstanceStatus, Loader, ModelCard, NodeState, Placer, Registry};
use crate::instances::{Demand, Reservations, Saver, Snapshot, WriteState};
use crate::instances::{ModelDetails, ModelList, Resolution, SearchResults};
use crate::log::{Log, ReadLog};
use crate::named::{NamedModel, NamedModels, named_model, named_models};
use crate::processes::{Executable, Processes};
use crate::prompts::Prompts;
use crate::requests::{ModelTokenizer, Requests, Session};
use crate::status::{Deployment, Status, downloads};
use crate::stored::{Slot, write};
use pyrosome_checkpoint::Model;
use pyrosome_mesh::{Discovery, Mesh, Profile, Tcp, clock, random, spawn};
use pyrosome_planner::{EngineChoice, Options, Ranking};
use pyrosome_store::{Listing, ModelName, Store, StoreConfig};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio::net::TcpListener;

/// How long a stopping node goes on relaying answers to its own clients.
const DRAIN: Duration = Duration::from_secs(8);

/// All that a node gets from its machine. A simulation gives its own.
pub(crate) struct Machine {
    /// With the mesh, which has the transport.
    pub rendezvous: Arc<Rendezvous>,
    pub hardware: Hardware,
    pub instruments: Arc<dyn Instruments>,
    pub processes: Arc<dyn Processes>,
    pub store: Store,
    /// At which a rank is taken to load.
    pub loaded_bytes_per_s: u64,
    pub stored: NodeState,
    pub write: WriteState,
}

struct Parts {
    mesh: Arc<Mesh>,
    files: Arc<Files>,
    placer: Arc<Placer>,
    host: Arc<Host>,
    loader: Arc<Loader>,
    requests: Requests,
    log: Log,
    discovery: OnceLock<Discovery>,
}

/// A handle to a running node.
#[derive(Clone)]
pub struct Node(Arc<Parts>);

/// Methods that a part has under the same name, and describes.
macro_rules! delegate {
    ($($part:ident.$name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(pub async fn $name(&self, $($argument: $type),*) -> $result {
            self.0.$part.$name($($argument),*).await
        })*
    };
}

impl Node {
    /// Listens for other nodes and starts looking for them, on the current Tokio runtime.
    pub async fn start(config: NodeConfig) -> Result<Self, Error> {
        let unusable = |error: std::io::Error| Error::Listen { address: config.listen, cause: error.to_string() };
        let listener = TcpListener::bind(config.listen).await.map_err(unusable)?;
        let store = StoreConfig::from_env(config.home.clone(), config.model_dirs.clone(), config.offline);
        let store = Store::new(store).map_err(|error| Error::Start(error.to_string()))?;
        let (slot, stored) = config.persistent.then(|| Slot::take(&config.home, &config.name)).transpose()?.unzip();
        let stored: NodeState = stored.flatten().unwrap_or_default();
        let hardware = devices::find_hardware(&config).await.map_err(Error::Start)?;
        let profile = Profile {
            id: if stored.id.is_empty() { format!("{:016x}", random()) } else { stored.id.clone() },
            incarnation: stored.next_incarnation(clock()),
            name: config.name.clone(),
            host: pyrosome_probe::host_name(),
            listen: listener.local_addr().map_err(unusable)?,
            network: pyrosome_probe::network_id(),
            has_rdma: !pyrosome_comm::rdma_survey().devices.is_empty(),
        };
        let tcp = Arc::new(Tcp::new(&config.key).map_err(|error| Error::Start(error.to_string()))?);
        let mesh = Mesh::new(profile, tcp.clone());
        let rendezvous = Rendezvous::new(mesh.clone(), config.key.clone());
        let instruments = Arc::new(Benchmarks::new(&config.home, hardware.clone(), rendezvous.clone()));
        let processes = Arc::new(Executable);
        let write = Arc::new(move |state: &NodeState| slot.iter().try_for_each(|slot| write(&slot.path, state)));
        let machine =
            Machine { rendezvous, hardware, instruments, processes, store, loaded_bytes_per_s: 1 << 30, stored, write };
        let node = Self::on(machine, &config).await?;

        tcp.listen(listener, mesh.clone());
        if config.discovery {
            let error =
                Discovery::start(mesh.clone(), &config.key).map(|found| node.0.discovery.get_or_init(|| found)).err();
            let fault = error.map(|error| format!("multicast does not work ({error}); name another node with --peer"));
            mesh.set_problem("discovery", fault);
        }
        Ok(node)
    }

    pub(crate) async fn on(machine: Machine, config: &NodeConfig) -> Result<Self, Error> {
        let Machine { rendezvous, hardware, instruments, processes, store, loaded_bytes_per_s, stored, write } =
            machine;
        let mesh = rendezvous.mesh.clone();
        let links = LinkMonitor::start(mesh.clone(), instruments.clone(), stored.links.clone());
        let files = Files::new(mesh.clone(), store, processes.clone());
        mesh.publish(PendingRemovals(stored.removals.clone()));
        let registry = Registry::new(mesh.clone(), files.clone(), stored.records());
        let saver =
            Arc::new(Saver { registry: registry.clone(), links: links.clone(), write, saved: Arc::new(stored.into()) });
        saver.save().await?;
        spawn(saver.clone().keep_saving());
        files.start(config.model_dirs.clone(), config.persistent);
        let devices = Devices::start(mesh.clone(), instruments, hardware);
        let reservations = Reservations::new(registry.clone());
        // A node that lives for one command has a key of its own, so nobody could use what it saved.
        let cache_disk_bytes = if config.persistent { config.cache_disk_bytes } else { Some(0) };
        let prompts = Prompts::start(mesh.clone(), files.clone(), config.home.clone(), cache_disk_bytes);
        let host =
            Host { mesh: mesh.clone(), files: files.clone(), prompts, devices, rendezvous, processes, reservations };
        let host = Arc::new(host);
        mesh.serve_stream(&host, Host::answer);
        let placer = Placer::new(registry.clone(), loaded_bytes_per_s);
        Coordinator::start(registry.clone(), placer.clone(), links);
        mesh.publish(NamedModels(config.named_models.clone()));
        mesh.start(&config.peers, Arc::downgrade(&registry) as _);
        let ((placing, reshaping), keep_alive) = (Default::default(), config.keep_alive);
        let loader =
            Loader { registry, placer: placer.clone(), files: files.clone(), saver, placing, reshaping, keep_alive };
        let (loader, log) = (Arc::new(loader), config.log.clone());
        let (requests, discovery) = (Requests::new(loader.clone()), OnceLock::new());
        let parts = Arc::new(Parts { mesh, files, placer, host, loader, requests, log, discovery });
        parts.mesh.serve(&parts, async |parts, ReadLog| Ok(parts.log.lines()));
        Ok(Self(parts))
    }

    /// Hands this node's instances and shards to the others, lets its own clients' answers finish if they do so soon,
    /// and waits until its runners are gone.
    pub async fn stop(&self) {
        tracing::info!("stopping");
        self.0.host.prompts.flush().await;
        self.0.mesh.leave();
        self.0.requests.close(DRAIN).await;
        let is_empty = |cluster: &Snapshot| cluster.members.own.section::<Reserved>().0.is_empty().then_some(());
        self.0.loader.registry.until(DRAIN, is_empty).await;
        if let Some(discovery) = self.0.discovery.get() {
            discovery.stop().await;
        }
        if let Err(error) = self.0.loader.saver.save().await {
            tracing::error!("{error}");
        }
        // The last events of answers are still on their way out.
        tokio::time::sleep(Duration::from_millis(20)).await;
    }

    pub fn listen_address(&self) -> SocketAddr {
        self.0.mesh.profile.listen
    }

    pub fn id(&self) -> &str {
        self.0.mesh.id()
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        self.0.loader.registry.snapshot()
    }

    /// The model that a request means by this name, alias or instance id.
    pub async fn model_named(&self, name: &str) -> Result<ModelName, Error> {
        self.0.loader.registry.model_named(name).await
    }

    /// Has some node download a model, unless one has it.
    pub async fn download(&self, model: &ModelName) -> Result<(), Error> {
        self.0.files.bring(model, None).await
    }

    /// As the nodes have last reported them.
    pub fn downloads(&self) -> Vec<DownloadStatus> {
        downloads(&self.0.mesh.members())
    }

    /// As any node's `config.toml` defines it.
    pub fn named_model(&self, name: &str) -> Option<NamedModel> {
        named_model(&self.0.mesh.members(), name).cloned()
    }

    pub fn named_models(&self) -> Vec<NamedModel> {
        named_models(&self.0.mesh.members()).into_iter().cloned().collect()
    }

    delegate! {
        requests.open(name: &str) -> Result<Session, Error>;
        requests.open_for(name: &str, demand: Demand) -> Result<Session, Error>;
        requests.tokenizer(name: &str) -> Result<ModelTokenizer, Error>;
        loader.load(model: ModelName, options: Options, aliases: Vec<String>) -> Result<InstanceStatus, Error>;
        loader.load_unpinned(model: ModelName, options: Options) -> Result<InstanceStatus, Error>;
        loader.start_load(model: ModelName, options: Options, id: Option<String>) -> Result<InstanceStatus, Error>;
        loader.unload(name: &str) -> Result<(), Error>;
        loader.cancel_download(model: &ModelName, nodes: &[String]) -> Result<Vec<String>, Error>;
        placer.plan(model: &ModelName, description: Option<Model>, options: &Options) -> Result<Ranking, Error>;
        placer.plan_each(model: &ModelName, wishes: Vec<Options>) -> Result<(Model, Vec<Ranking>), Error>;
        placer.card(name: &str) -> Result<ModelCard, Error>;
        placer.cards() -> Vec<ModelCard>;
        placer.resolve(name: &ModelName, options: &Options, keep: bool) -> Result<Resolution, Error>;
        placer.list_models() -> ModelList;
        placer.search_models(words: &str, limit: usize) -> SearchResults;
        placer.show_model(name: &ModelName, options: &Options) -> Result<ModelDetails, Error>;
        files.describe_on_hub(model: &ModelName, engine: EngineChoice) -> Result<(Model, u64), Error>;
        files.catalog() -> Catalog;
        files.search_hub(query: &str, limit: usize) -> Result<Vec<Listing>, Error>;
    }

    pub async fn pull(&self, model: &ModelName, nodes: &[String]) -> Result<(), Error> {
        self.0.files.pull(&self.resolve(model, &Options::default(), true).await?.model, nodes).await
    }

    pub async fn start_pull(&self, model: &ModelName, nodes: &[String]) -> Result<(), Error> {
        self.0.files.start_pull(&self.resolve(model, &Options::default(), true).await?.model, nodes).await
    }

    pub async fn remove_model(&self, model: &ModelName, nodes: &[String]) -> Result<Removal, Error> {
        let model = &self.0.files.meaning(model).await;
        self.0.loader.registry.refresh(None).await;
        let removal = self.0.host.prompts.remove_model(model, nodes).await?;
        if !removal.absent.is_empty() {
            self.0.loader.saver.save().await?;
        }
        Ok(removal)
    }

    pub async fn bench_comm(&self, options: &Options, tokens: Option<Vec<usize>>) -> Result<CommBench, Error> {
        self.0.placer.await_measurements().await;
        self.0.host.rendezvous.bench_comm(options, tokens).await
    }

    /// The cluster as its nodes report it now.
    pub async fn status(&self) -> Status {
        self.0.loader.registry.refresh(None).await;
        Status::of(&self.snapshot())
    }

    pub async fn deployments(&self) -> Vec<Deployment> {
        self.0.loader.registry.refresh(None).await;
        Deployment::all(&self.snapshot())
    }

    pub async fn inventories(&self) -> Inventories {
        Inventories::gather(&self.0.mesh).await
    }

    /// The last lines of a node's log, by its name or id. `None` is this node.
    pub async fn log(&self, node: Option<&str>) -> Result<Vec<String>, Error> {
        let node = self.0.mesh.members().named(node.unwrap_or(self.id())).map_err(Error::UnknownNode)?;
        self.0.mesh.ask(&node, &ReadLog).await
    }
}
