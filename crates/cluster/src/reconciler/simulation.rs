//! A hundred nodes' ledgers and reconcilers under crashes, restarts, partitions, late views and skewed clocks.

use super::tests::{crash, on, spec};
use super::*;
use crate::stored::StoredInstance;

const NODES: usize = 100;
const MODELS: usize = 8;
const STEP: Duration = Duration::from_millis(250);

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }
}

struct Machine {
    id: String,
    up: bool,
    side: usize,
    starts: u64,
    ledger: Ledger,
    reconciler: Reconciler,
    view: View,
    orders: Vec<Order>,
    /// By epoch.
    runs: BTreeMap<u64, String>,
    /// The latest tombstone of each model that it has ever seen.
    buried: BTreeMap<String, Version>,
}

impl Machine {
    fn restart(&mut self) {
        let disk: Vec<StoredInstance> = self.ledger.all().values().map(Into::into).collect();
        let disk: Vec<StoredInstance> = serde_json::from_str(&serde_json::to_string(&disk).unwrap()).unwrap();
        self.ledger = Ledger::new(self.id.clone(), disk.into_iter().map(Into::into).collect());
        self.reconciler = Reconciler::new(self.id.clone(), &self.ledger);
        self.view = View { nodes: [self.id.clone()].into(), clock: self.view.clock, ..View::default() };
        (self.up, self.starts) = (true, self.starts + 1);
    }
}

struct World {
    random: Random,
    machines: Vec<Machine>,
    launches: u64,
    /// By model: the stamp of the last thing that any user said, and whether that was `load`.
    last_words: BTreeMap<String, (u64, bool)>,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Random(seed);
        let machine = |index| {
            let id = format!("{index:03}");
            let ledger = Ledger::new(id.clone(), Vec::new());
            let (reconciler, clock) =
                (Reconciler::new(id.clone(), &ledger), 1_000_000 + random.below(20_000_000) as u64);
            let view = View { nodes: [id.clone()].into(), clock, ..View::default() };
            let (orders, runs, buried) = Default::default();
            Machine { id, up: true, side: 0, starts: 0, ledger, reconciler, view, orders, runs, buried }
        };
        let machines = (0..NODES).map(machine).collect();
        Self { random, machines, launches: 0, last_words: BTreeMap::new() }
    }

    fn disturb(&mut self) {
        let Self { random, machines, .. } = self;
        let owners: Vec<_> = (0..NODES).filter(|&index| !machines[index].runs.is_empty()).collect();
        let victim = match random.below(3) {
            0 if !owners.is_empty() => owners[random.below(owners.len())],
            1 => random.below(4),
            _ => random.below(NODES),
        };
        let machine = &mut machines[victim];
        if !machine.up {
            machine.restart();
        } else if random.one_in(3) {
            (machine.up, machine.orders, machine.runs) = (false, Vec::new(), BTreeMap::new());
        } else if let Some(&epoch) = machine.runs.keys().next() {
            machine.reconciler.failed(epoch, None, crash(), machine.view.now);
        }
        if random.one_in(30) {
            let sides = 1 + random.below(4);
            machines.iter_mut().for_each(|machine| machine.side = random.below(sides));
        }
    }

    fn act_as_user(&mut self) {
        let model = format!("m{}", self.random.below(MODELS));
        let Machine { id, ledger, view, up: true, .. } = &mut self.machines[self.random.below(NODES)] else { return };
        match (self.random.below(4), ledger.get(&model).map(|record| record.spec.pinned)) {
            (0, Some(_)) => ledger.unload(&model, view.clock),
            (1, Some(false)) => ledger.amend(spec(&model, true), view.clock),
            (1, None) => ledger.create(spec(&model, true), on(id), view.clock),
            (_, None) => return ledger.create(spec(&model, false), on(id), view.clock),
            (_, Some(false)) => return ledger.evict(&model, view.clock),
            _ => return,
        }
        let version = &ledger.all()[&model].version;
        let word = self.last_words.entry(model).or_default();
        *word = (version.stamp, !version.deleted).max(*word);
    }

    fn step(&mut self) {
        for index in 0..NODES {
            self.machines[index].view.clock += STEP.as_micros() as u64;
            if self.machines[index].up {
                self.listen(index);
                self.work(index);
            }
        }
    }

    /// Hears one other node's records, and now and then learns who is up.
    fn listen(&mut self, index: usize) {
        let (side, peer) = (self.machines[index].side, self.random.below(NODES));
        let is_reachable = |machine: &&Machine| machine.up && machine.side == side;
        let known = self.machines[index].ledger.versions();
        let news = Some(&self.machines[peer]).filter(is_reachable).map(|peer| peer.ledger.newer_than(&known));
        news.into_iter().flatten().for_each(|record| self.machines[index].ledger.merge(record));
        if self.random.one_in(4) {
            let reachable = || self.machines.iter().filter(is_reachable);
            let nodes = reachable().map(|machine| machine.id.clone()).collect();
            let members = reachable().map(|machine| 1 + 1000 * machine.starts).sum();
            let view = &mut self.machines[index].view;
            (view.nodes, view.members, view.capacity) = (nodes, members, members);
        }
    }

    fn work(&mut self, index: usize) {
        let Self { random, launches, .. } = self;
        let Machine { ledger, reconciler, view, orders, runs, buried, .. } = &mut self.machines[index];
        view.now += STEP;
        orders.extend(reconciler.tick(ledger, view));
        for order in orders.extract_if(.., |_| random.one_in(2)).collect::<Vec<_>>() {
            let owner = &order.record.placement.owner;
            let any = view.nodes.iter().nth(random.below(view.nodes.len())).unwrap();
            let placement = on(if order.purpose == Purpose::Follow && !random.one_in(10) { owner } else { any });
            *launches += 1;
            if reconciler.placed(ledger, view, &order, Ok(Some(placement)), *launches) {
                runs.insert(*launches, order.record.key());
                reconciler.ready(*launches, view.now);
            }
        }
        runs.retain(|&epoch, _| reconciler.runs(epoch));
        for (key, Record { version, .. }) in ledger.all() {
            assert!(version.deleted || buried.get(key) < Some(version), "{key} came back to node {index}");
            if version.deleted && buried.get(key) < Some(version) {
                buried.insert(key.clone(), version.clone());
            }
        }
    }

    /// Everything comes back, and a last restart lets instances that had given up try again.
    fn heal(&mut self) {
        for machine in &mut self.machines {
            machine.side = 0;
            if !machine.up {
                machine.restart();
            }
        }
        (0..80).for_each(|_| self.step());
        self.machines[NODES - 1].starts += 1;
        (0..120).for_each(|_| self.step());
    }

    fn check(&self) {
        let ledger = &self.machines[0].ledger;
        assert!(self.machines.iter().all(|machine| machine.ledger.versions() == ledger.versions()), "views differ");
        for (key, record) in ledger.all() {
            let runners: Vec<_> = self
                .machines
                .iter()
                .flat_map(|one| one.runs.values().filter(|run| *run == key).map(|_| &one.id))
                .collect();
            assert_eq!(runners, Vec::from_iter((!record.version.deleted).then_some(&record.placement.owner)), "{key}");
            let (stamp, loaded) = self.last_words.get(key).copied().unwrap_or_default();
            assert_eq!((record.version.stamp, record.spec.pinned && !record.version.deleted), (stamp, loaded), "{key}");
            assert!(loaded || record.version.deleted || record.version.generation > stamp, "{key} was revived");
        }
    }
}

#[test]
fn a_hundred_nodes_converge_to_one_view_with_no_duplicate_and_nothing_revived() {
    let (mut live, mut duplicates) = (0, 0);
    for seed in 0..6 {
        let mut world = World::new(seed);
        for _ in 0..2 {
            for _ in 0..300 {
                world.disturb();
                world.act_as_user();
                world.step();
                let runs = world.machines.iter().flat_map(|machine| machine.runs.values());
                duplicates += runs.clone().count() - runs.collect::<BTreeSet<_>>().len();
            }
            world.heal();
            world.check();
            let launches = world.launches;
            (0..20).for_each(|_| world.step());
            assert_eq!(world.launches, launches, "seed {seed} does not come to rest");
            live += world.machines[0].ledger.live().count();
        }
    }
    assert!(live > 12 && duplicates > 1000, "too tame a simulation: {live} instances, {duplicates} duplicates");
}
