//! A cluster of whole nodes, its clients, and what must hold of them.

use super::engine::{Lab, StandIns, next_token};
use super::executor::{Executor, Process};
use super::network::{Nic, address};
use crate::config::NodeConfig;
use crate::devices::{Hardware, Rendezvous};
use crate::error::Error;
use crate::instances::{InstanceState, NodeState, Record};
use crate::node::{Machine, Node};
use pyrosome_engine::{Request, Sampling};
use pyrosome_mesh::{Mesh, Profile, Simulation, lock};
use pyrosome_store::{ModelName, Progress, Store, StoreConfig};
use pyrosome_vocab::Tokenizer;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{Instant, sleep};

pub const MODELS: [&str; 3] = ["llama-8x2", "granite", "llama-9x3"];
/// How long a cluster may take to settle once every fault has ended.
const SETTLE_DEADLINE: Duration = Duration::from_secs(120);

/// The real files of three tiny models, which every node has. Only their headers and tokenizer are read.
pub struct Models {
    store: Store,
    tokenizer: Arc<Tokenizer>,
    _home: tempfile::TempDir,
}

impl Models {
    pub fn open() -> Self {
        let (home, folder) =
            (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/models"));
        let (model_dirs, endpoint) = (vec![folder.clone()], String::new());
        let config =
            StoreConfig { home: home.path().into(), model_dirs, offline: true, endpoint, token: None, hub_cache: None };
        let store = Store::new(config).unwrap();
        // So that the first seed finds the store as later ones do.
        MODELS.iter().for_each(|model| drop(store.examine(&name(model), true, &Progress::default()).unwrap().unwrap()));
        let tokenizer = Arc::new(Tokenizer::open(&folder.join(MODELS[0]), || unreachable!()).unwrap());
        Self { store, tokenizer, _home: home }
    }
}

pub fn name(model: &str) -> ModelName {
    ModelName::parse(model).unwrap()
}

fn nodes_of(plan: &pyrosome_planner::Plan) -> Vec<&String> {
    plan.ranks.iter().map(|rank| &rank.id).collect()
}

pub struct Computer {
    id: String,
    pub process: Arc<Process>,
    pub node: Option<Node>,
    /// Its `state.json`.
    disk: Arc<Mutex<String>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub faults: usize,
    pub answers: usize,
    /// The answers that went on in another run.
    pub failovers: usize,
    /// Those that ended with an error, at one of the documented limits on tries.
    pub given_up: usize,
}

#[derive(Default)]
pub struct Clients {
    pub tally: Tally,
    /// By number: the process that each open request was sent to.
    open: BTreeMap<usize, Arc<Process>>,
    sent: usize,
}

pub struct World {
    pub lab: Arc<Lab>,
    store: Store,
    pub computers: Vec<Computer>,
    pub clients: Arc<Mutex<Clients>>,
    /// Whether a model is pinned or else gone, as far as the users' last words decide that.
    pub expected: BTreeMap<&'static str, bool>,
}

impl World {
    pub async fn start(executor: Arc<Executor>, models: &Models, size: usize) -> Self {
        let computer = |_| {
            let process = executor.process(String::new());
            process.kill();
            Computer { id: format!("{:016x}", process.random()), process, node: None, disk: Arc::default() }
        };
        let (computers, tokenizer) = ((0..size).map(computer).collect(), models.tokenizer.clone());
        let lab = Arc::new(Lab { executor, network: Arc::default(), tokenizer, ranks: Mutex::default() });
        let mut world =
            Self { lab, store: models.store.clone(), computers, clients: Arc::default(), expected: BTreeMap::new() };
        for index in 0..size {
            world.boot(index).await;
        }
        world
    }

    /// Starts a node from what its disk holds, unless it runs.
    pub async fn boot(&mut self, index: usize) {
        let (size, lab) = (self.computers.len(), &self.lab);
        let Computer { id, process, node, disk } = &mut self.computers[index];
        if !process.is_dead() {
            return;
        }
        let (name, clock_error) = (index.to_string(), lock(&process.state).clock_error);
        *process = lab.executor.process(format!("node {name}"));
        lock(&process.state).clock_error = clock_error;
        let stored: NodeState = serde_json::from_str(&lock(disk)).unwrap_or_default();
        let (id, incarnation, listen) = (id.clone(), stored.next_incarnation(process.clock()), address(index));
        let profile = Profile {
            id,
            incarnation,
            name: name.clone(),
            host: name.clone(),
            listen,
            network: name.clone(),
            has_rdma: false,
        };
        let mesh = Mesh::new(profile, Arc::new(Nic(lab.network.clone(), index)));
        let mut config = NodeConfig::new("".into(), "0".repeat(64).parse().unwrap(), listen);
        config.peers = [0, (index + 1) % size].map(|peer| address(peer).to_string()).into();
        let (stand_ins, disk) = (Arc::new(StandIns(lab.clone(), index)), disk.clone());
        let machine = Machine {
            rendezvous: Rendezvous::new(mesh.clone(), config.key.clone()),
            hardware: Hardware {
                core_pool: name,
                cores: 1,
                threads: 1,
                worker: true,
                memory_bytes: 1 << 32,
                ..Hardware::default()
            },
            instruments: stand_ins.clone(),
            processes: stand_ins,
            store: self.store.clone(),
            stored,
            write: Arc::new(move |state| {
                *lock(&disk) = serde_json::to_string(state).unwrap();
                Ok(())
            }),
        };
        *node = process.run(async move { Node::on(machine, &config).await.unwrap() }).await;
        lock(&lab.network.listeners).insert(index, (Arc::downgrade(&mesh), process.clone()));
    }

    /// Runs `work` on a node, as a user would. `None` if the node is dead or dies first.
    pub fn on<T: Send + 'static, F: Future<Output = T> + Send + 'static, W: FnOnce(Node) -> F>(
        &self,
        index: usize,
        work: W,
    ) -> impl Future<Output = Option<T>> + use<T, F, W> {
        let Computer { process, node, .. } = &self.computers[index];
        process.run(work(node.clone().unwrap()))
    }

    /// Sends a request, whose answer is checked token by token.
    pub fn ask(&self, index: usize, model: &'static str) {
        let (mut clients, shared) = (lock(&self.clients), self.clients.clone());
        clients.sent += 1;
        let (number, length) = (clients.sent, 1 + self.lab.executor.below(40));
        clients.open.insert(number, self.computers[index].process.clone());
        drop(self.on(index, async move |node| {
            let (mut tokens, mut failovers) = (vec![(number % 256) as u32, (number / 256 % 256) as u32], 0);
            let mut in_a_row = 0;
            let answer = async {
                let session = node.open(model).await?;
                let (mut generation, mut causes) = (
                    session.generate(Request::new(tokens.clone(), length, Vec::new(), Sampling::default()))?,
                    session.failovers(),
                );
                loop {
                    let mut next = std::pin::pin!(generation.next());
                    let token = loop {
                        tokio::select! {
                            biased;
                            _ = causes.changed() => (failovers, in_a_row) = (failovers + 1, in_a_row + 1),
                            token = &mut next => break token?,
                        }
                    };
                    in_a_row = 0;
                    assert_eq!(token.id, next_token(model, &tokens), "answer {number} has changed");
                    tokens.push(token.id);
                    if token.finish.is_some() {
                        return Ok(());
                    }
                }
            };
            let (result, mut clients) = (answer.await, lock(&shared));
            clients.open.remove(&number);
            match result {
                Ok(()) => {
                    assert_eq!(tokens.len(), 2 + length, "answer {number} has another length");
                    (clients.tally.answers, clients.tally.failovers) =
                        (clients.tally.answers + 1, clients.tally.failovers + failovers.min(1));
                }
                // Only the loss of the client's own node may end a request.
                Err(Error::Stopping(_)) if node.snapshot().members.own.leaving => {}
                Err(error) if matches!(error, Error::GaveUp { .. }) || in_a_row >= 3 => {
                    tracing::warn!("answer {number} was given up: {error}");
                    clients.tally.given_up += 1;
                }
                Err(error) => panic!("answer {number} of {model} on node {index} was lost: {error}"),
            }
        }));
    }

    /// The first thing that keeps the cluster from being settled.
    fn unrest(&self) -> Result<(), String> {
        let check = |holds: bool, otherwise: &dyn Fn() -> String| if holds { Ok(()) } else { Err(otherwise()) };
        let open = lock(&self.clients).open.iter().find(|(_, process)| !process.is_dead()).map(|(number, _)| *number);
        check(open.is_none(), &|| format!("answer {} hangs", open.unwrap()))?;
        let views: Vec<_> = self.computers.iter().map(|computer| computer.node.as_ref().unwrap().snapshot()).collect();
        let (first, ranks) = (&views[0], self.lab.live_ranks());
        for (index, view) in views.iter().enumerate() {
            check(view.members.up().count() == views.len(), &|| format!("node {index} misses another"))?;
            check(view.members.own.unreached.is_empty(), &|| format!("node {index} cannot dial another"))?;
            let agrees = |(key, record): (_, &Record)| {
                let other = first.ledger.all().get::<String>(key);
                other.is_some_and(|other| {
                    other.version == record.version
                        && other.assignment.plan().map(nodes_of) == record.assignment.plan().map(nodes_of)
                })
            };
            let is_same = view.ledger.all().len() == first.ledger.all().len() && view.ledger.all().iter().all(agrees);
            check(is_same, &|| format!("node {index} has another ledger"))?;
        }
        for model in MODELS {
            let (record, run) =
                (first.ledger.get(model), first.report_of(model).and_then(|(_, report)| report.run.as_ref()));
            if let Some(&is_pinned) = self.expected.get(model) {
                let found = record.map(|record| record.spec.pinned);
                check(found == is_pinned.then_some(true), &|| format!("the last word on {model} is lost"))?;
            }
            let state = first.state_of(model);
            let is_at_rest = record.is_none() || matches!(state, Some(InstanceState::Ready | InstanceState::Failed));
            check(is_at_rest, &|| format!("{model} is {state:?}"))?;
            let running: Vec<_> = ranks.iter().filter(|rank| rank.model == model).map(|rank| rank.group).collect();
            let wanted = run.map_or(Vec::new(), |run| vec![Some((run.epoch, run.ranks.len())); run.ranks.len()]);
            let groups = BTreeSet::from_iter(&running);
            check(running == wanted, &|| {
                format!("{model} has {} runners in {groups:?}, and wants {wanted:?}", running.len())
            })?;
        }
        Ok(())
    }

    /// Waits until every answer has ended, all nodes agree, and each model has one instance or none.
    pub async fn settle(&self) {
        let start = Instant::now();
        while let Err(unrest) = self.unrest() {
            assert!(start.elapsed() < SETTLE_DEADLINE, "the cluster does not settle: {unrest}");
            sleep(Duration::from_millis(500)).await;
        }
    }
}
