//! What happens to a cluster: rounds of requests and faults, after each of which all is mended and must settle.

use super::models::{MODELS, name};
use super::world::World;
use crate::instances::InstanceState;
use pyrosome_mesh::lock;
use pyrosome_planner::{Options, Split};
use std::time::Duration;
use tokio::time::sleep;

/// Always pinned and split, loaded by requests, and loaded and unloaded by users.
const PINNED: &str = MODELS[0];
const ON_DEMAND: &str = MODELS[1];
const TOGGLED: &str = MODELS[2];

macro_rules! faults {
    ($($(#[$note:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug)]
        enum Fault { $($(#[$note])* $name),* }
        const FAULTS: &[Fault] = &[$(Fault::$name),*];
    };
}

faults! {
    KillNode,
    /// A kill of which no closed socket tells.
    CutPower,
    StopNode,
    RestartNode,
    FreezeNode,
    /// The node and its runners.
    Sleep,
    KillRunner,
    FreezeRunner,
    CutOneWay,
    /// Nothing that the node sends arrives.
    Mute,
    Partition,
    Firewall,
    SlowDisk,
    JumpClock,
}

impl World {
    fn below(&self, bound: usize) -> usize {
        self.lab.executor.below(bound)
    }

    fn any_node(&self) -> usize {
        self.below(self.computers.len())
    }

    /// Two times out of three it is one that has a rank.
    fn victim(&self) -> usize {
        let ranks = self.lab.live_ranks();
        if ranks.is_empty() || self.below(3) == 0 { self.any_node() } else { ranks[self.below(ranks.len())].node }
    }

    /// Says whether there was anything to do it to.
    async fn inflict(&mut self, fault: Fault) -> bool {
        let (victim, size) = (self.victim(), self.computers.len());
        let (process, network) = (self.computers[victim].process.clone(), self.lab.network.clone());
        let (others, other) = ((0..size).filter(|&node| node != victim), (victim + 1 + self.below(size - 1)) % size);
        let ranks: Vec<_> = self.lab.live_ranks().into_iter().filter(|rank| rank.node == victim).collect();
        let runner = (!ranks.is_empty()).then(|| &ranks[self.below(ranks.len())]);
        if process.is_dead() || runner.is_none() && matches!(fault, Fault::KillRunner | Fault::FreezeRunner) {
            return false;
        }
        tracing::warn!("FAULT: {fault:?} of node {victim} (and {other})");
        match fault {
            Fault::KillNode => process.kill(),
            Fault::CutPower => {
                lock(&network.cut).extend(others.flat_map(|node| [(victim, node), (node, victim)]));
                process.kill();
            }
            Fault::StopNode => drop(self.on(victim, async move |node| {
                node.stop().await;
                process.kill();
            })),
            Fault::RestartNode => {
                process.kill();
                sleep(self.lab.executor.millis(0..500)).await;
                self.boot(victim).await;
            }
            Fault::FreezeNode => process.set_frozen(true),
            Fault::Sleep => {
                ranks.iter().map(|rank| &rank.process).chain([&process]).for_each(|one| one.set_frozen(true))
            }
            Fault::KillRunner => self.lab.crash(runner.unwrap(), false),
            Fault::FreezeRunner => self.lab.crash(runner.unwrap(), true),
            Fault::CutOneWay => _ = lock(&network.cut).insert([(victim, other), (other, victim)][self.below(2)]),
            Fault::Mute => lock(&network.cut).extend(others.map(|node| (victim, node))),
            Fault::Partition => {
                let sides: Vec<_> =
                    (0..size).map(|node| node == victim || node != other && self.below(2) == 0).collect();
                let pairs = (0..size).flat_map(|from| (0..size).map(move |to| (from, to)));
                lock(&network.cut).extend(pairs.filter(|&(from, to)| sides[from] != sides[to]));
            }
            Fault::Firewall => lock(&network.walled).extend(others.map(|node| (node, victim))),
            Fault::SlowDisk => lock(&process.state).disk_time = self.lab.executor.millis(50..2000),
            Fault::JumpClock => {
                let jump = 1_000_000 * [2, 90, 86_400][self.below(3)] * [-1, 1][self.below(2)];
                lock(&process.state).clock_error += jump;
            }
        }
        true
    }

    /// Clocks stay wrong.
    async fn mend(&mut self) {
        tracing::warn!("MENDED");
        self.lab.network.heal();
        self.lab.live_ranks().iter().for_each(|rank| rank.process.set_frozen(false));
        for computer in &self.computers {
            computer.process.set_frozen(false);
            lock(&computer.process.state).disk_time = Duration::ZERO;
        }
        for index in 0..self.computers.len() {
            // One that was frozen has only now heard that it is to stop.
            sleep(Duration::from_millis(1)).await;
            let computer = &self.computers[index];
            while computer.node.as_ref().unwrap().snapshot().members.own.leaving && !computer.process.is_dead() {
                sleep(Duration::from_millis(100)).await;
            }
            self.boot(index).await;
        }
    }

    pub async fn pin(&mut self, model: &'static str, options: Options) {
        let loaded = self.on(self.any_node(), async move |node| node.load(name(model), options, Vec::new()).await);
        loaded.await.unwrap().unwrap_or_else(|error| panic!("{model} cannot be loaded: {error}"));
        self.expected.insert(model, true);
    }

    pub async fn pin_split_model(&mut self) {
        let mut options = Options::default();
        options.split = [Split::Tensor, Split::Pipeline][self.below(2)];
        (options.nodes, options.context) = (Some(self.computers.len().min(2 + self.below(2))), Some(256));
        self.pin(PINNED, options).await;
    }

    /// What users do while the cluster is at rest.
    async fn manage(&mut self) {
        let cluster = self.computers[0].node.as_ref().unwrap().snapshot();
        for model in MODELS.into_iter().filter(|model| cluster.state_of(model) == Some(InstanceState::Failed)) {
            let loaded = self.on(0, async move |node| node.load_unpinned(name(model), Options::default()).await);
            loaded.await.unwrap().unwrap_or_else(|error| panic!("{model} cannot be loaded again: {error}"));
        }
        let model = [ON_DEMAND, TOGGLED][self.below(2)];
        match (self.below(3), cluster.ledger.get(model)) {
            (0, Some(_)) => {
                self.on(self.any_node(), async move |node| node.unload(model).await.unwrap()).await;
                self.expected.extend((model == TOGGLED).then_some((model, false)));
            }
            (0, None) if model == TOGGLED => self.pin(model, Options::default()).await,
            _ => {}
        }
    }

    /// Rival commands on the sides of a partition must still end in one ledger.
    fn command_during_faults(&mut self) {
        let is_load = self.below(2) == 0;
        self.expected.remove(TOGGLED);
        drop(self.on(self.any_node(), async move |node| match is_load {
            true => drop(node.load(name(TOGGLED), Options::default(), Vec::new()).await),
            false => drop(node.unload(TOGGLED).await),
        }));
    }

    pub async fn round(&mut self) {
        self.manage().await;
        for _ in 0..=self.below(2 + self.computers.len() / 2) {
            for _ in 0..=self.below(2) {
                self.ask(self.any_node(), [PINNED, PINNED, ON_DEMAND][self.below(3)]);
            }
            if self.below(8) == 0 {
                self.command_during_faults();
            }
            sleep(self.lab.executor.millis(0..1500)).await;
            if self.inflict(FAULTS[self.below(FAULTS.len())]).await {
                lock(&self.clients).tally.faults += 1;
            }
        }
        // Some faults pass before they are noticed, and most do not.
        self.ask(self.any_node(), PINNED);
        sleep(self.lab.executor.millis(0..12_000)).await;
        self.mend().await;
        self.settle().await;
    }
}
