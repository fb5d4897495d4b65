//! One story each, mostly of rules that take too long to show on a real clock.

use super::models::{MODELS, Models, TWIN, name};
use super::simulate;
use super::tally::Tally;
use super::world::{Cluster, World};
use crate::instances::{InstanceState, InstanceStatus};
use pyrosome_mesh::lock;
use pyrosome_planner::{Options, Split};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::sleep;

const MODEL: &str = MODELS[2];

async fn wait(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

impl World {
    /// With a rank on each node. Gives the node of each rank.
    async fn pin_everywhere(&mut self) -> Vec<usize> {
        let mut options = Options::default();
        (options.split, options.nodes) = (Split::Pipeline, Some(self.computers.len()));
        self.pin(MODEL, options).await;
        self.settle().await;
        self.status(0).ranks.iter().map(|rank| rank.node.parse().unwrap()).collect()
    }

    fn status(&self, node: usize) -> InstanceStatus {
        let cluster = self.computers[node].node.as_ref().unwrap().snapshot();
        cluster.status(cluster.record_named(MODEL).unwrap())
    }

    /// Those of the live runners. They count up from 1, so they also tell how many were ever started.
    fn pids(&self) -> Vec<u32> {
        lock(&self.lab.ranks).iter().filter(|(_, rank)| !rank.process.is_dead()).map(|(&pid, _)| pid).collect()
    }

    fn pids_apart_from(&self, node: usize) -> Vec<u32> {
        self.pids().into_iter().filter(|pid| lock(&self.lab.ranks)[pid].node != node).collect()
    }

    fn tally(&self) -> Tally {
        lock(&self.clients).tally
    }
}

#[test]
fn a_first_placement_that_waits_holds_up_no_other_model() {
    simulate(&Models::open(), 0, Cluster::of(2), async |world| {
        let order = Arc::new(Mutex::new(Vec::new()));
        let load = |model: &'static str, draft: Option<&str>| {
            let (mut options, order) = (Options::default(), order.clone());
            options.draft = draft.map(str::to_owned);
            world.on(0, async move |node| {
                node.start_load(name(model), options, Some(model.to_owned())).await.unwrap();
                lock(&order).push(model);
            })
        };
        // With a draft, placing looks at the slow disk twice as often.
        lock(&world.computers[1].process.state).disk_time = Duration::from_secs(2);
        let slow = load(MODELS[0], Some(MODELS[2]));
        sleep(Duration::from_millis(500)).await;
        futures_util::future::join(slow, load(MODELS[1], None)).await;
        assert_eq!(*lock(&order), [MODELS[1], MODELS[0]]);
    });
}

#[test]
fn a_slow_reader_is_not_a_failover_and_holds_up_no_other() {
    simulate(&Models::open(), 0, Cluster::of(2), async |world| {
        let away_from_rank_0 = world.pin_everywhere().await[1];
        // The stream is full after 15 s, and then has room for one token every 8 s.
        world.ask_slowly(away_from_rank_0, MODEL, 80, Duration::from_secs(8));
        wait(20).await;
        world.ask(away_from_rank_0, MODEL);
        wait(10).await;
        assert_eq!(world.tally().answers, 1);
        wait(560).await;
        world.settle().await;
        assert_eq!((world.tally(), world.pids()), (Tally { answers: 2, ..Tally::default() }, vec![1, 2]));
    });
}

#[test]
fn five_pauses_of_seven_seconds_leave_a_pinned_model_ready() {
    let models = Models::open();
    for (size, paused_rank) in [(1, 0), (2, 0), (2, 1)] {
        // The instance waits for the node, so that each pause meets the answer before its first token.
        let cluster = Cluster { loaded_bytes_per_s: 1, prefill: Duration::from_secs(10), ..Cluster::of(size) };
        simulate(&models, 0, cluster, async |world| {
            let paused = world.pin_everywhere().await[paused_rank];
            let (process, client) = (world.computers[paused].process.clone(), (paused + 1) % size);
            world.ask_slowly(client, MODEL, 200, Duration::ZERO);
            for _ in 0..5 {
                wait(8).await;
                process.set_frozen(true);
                wait(7).await;
                process.set_frozen(false);
            }
            world.settle().await;
            assert_eq!((world.status(client).state, world.tally().answers), (InstanceState::Ready, 1));
            // A node that is alone has nobody who could miss it.
            assert!(size > 1 || (world.tally().failovers, world.pids()) == (0, vec![1]));
        });
    }
}

#[test]
fn an_instance_waits_for_a_lost_node_and_when_that_returns_only_its_rank_loads() {
    // Any shard then takes the longest wait, which is a minute.
    let (models, cluster) = (Models::open(), Cluster { loaded_bytes_per_s: 1, ..Cluster::of(3) });
    // Seeds shift the nodes' heartbeats, and so the order in which they notice a silent loss.
    for seed in 0..12 {
        let (lost_rank, is_silent, absence) = (seed as usize % 3, seed >= 3, if seed % 6 == 1 { 70 } else { 50 });
        simulate(&models, seed, cluster, async |world| {
            let lost = world.pin_everywhere().await[lost_rank];
            let (client, survivors) = ((lost + 1) % 3, world.pids_apart_from(lost));
            world.ask_slowly(client, MODEL, 40, Duration::ZERO);
            sleep(world.lab.executor.millis(1000..2000)).await;
            if is_silent {
                lock(&world.lab.network.cut).extend((0..3).flat_map(|other| [(lost, other), (other, lost)]));
            }
            world.computers[lost].process.kill();
            wait(absence).await;
            let status = world.status(client);
            if absence > 60 {
                assert!(status.state == InstanceState::Ready && status.degraded);
                return assert!(world.pids().iter().all(|pid| !survivors.contains(pid)));
            }
            assert_eq!((status.state, &world.pids()), (InstanceState::Recovering, &survivors));
            world.lab.network.heal();
            world.boot(lost).await;
            wait(8).await;
            assert_eq!(world.status(client).state, InstanceState::Ready);
            world.settle().await;
            assert_eq!((world.pids(), world.tally().failovers), ([survivors, vec![4]].concat(), 1));
        });
    }
}

#[test]
fn a_rank_that_cannot_do_without_a_lost_node_is_kept_for_ten_minutes() {
    let (models, cluster) = (Models::heavy(), Cluster { memory_bytes: 180 << 20, ..Cluster::of(2) });
    for (absence, is_kept) in [(595, true), (605, false)] {
        simulate(&models, 0, cluster, async |world| {
            let [lost, survivor] = world.pin_everywhere().await[..] else { panic!() };
            let kept = if is_kept { world.pids_apart_from(lost) } else { Vec::new() };
            world.computers[lost].process.kill();
            wait(absence).await;
            assert_eq!((world.status(survivor).state, &world.pids()), (InstanceState::Failed, &kept));
            world.boot(lost).await;
            wait(10).await;
            assert_eq!(world.status(survivor).state, InstanceState::Ready);
            assert_eq!(world.pids(), [kept, vec![3, 4]].concat()[..2]);
        });
    }
}

#[test]
fn a_request_gives_up_at_its_fourth_crash_and_the_instance_goes_on() {
    simulate(&Models::open(), 0, Cluster::of(1), async |world| {
        world.pin_everywhere().await;
        *lock(&world.lab.is_poisoned) = true;
        world.ask(0, MODEL);
        world.settle().await;
        assert_eq!((world.tally().given_up, world.status(0).state, world.pids()), (1, InstanceState::Ready, vec![5]));
    });
}

#[test]
fn a_request_gives_up_when_sixteen_launches_have_lost_a_node() {
    let models = Models::open();
    let cluster = Cluster { loaded_bytes_per_s: 1, prefill: Duration::from_secs(10), ..Cluster::of(2) };
    for (restarts, answers_and_errors) in [(15, (1, 0)), (16, (0, 1))] {
        simulate(&models, 0, cluster, async |world| {
            let [client, lost] = world.pin_everywhere().await[..] else { panic!() };
            world.ask(client, MODEL);
            for _ in 0..restarts {
                wait(6).await;
                world.computers[lost].process.kill();
                wait(1).await;
                world.boot(lost).await;
            }
            world.settle().await;
            assert_eq!((world.tally().answers, world.tally().given_up), answers_and_errors);
        });
    }
}

#[test]
fn a_disk_that_hangs_fails_a_request_for_a_tokenizer_in_time() {
    simulate(&Models::open(), 0, Cluster::of(2), async |world| {
        world.computers.iter().for_each(|computer| lock(&computer.process.state).disk_time = Duration::from_secs(3600));
        let asked = world.on(0, async |node| node.tokenizer(MODELS[0]).await.err());
        let error = tokio::time::timeout(Duration::from_secs(90), asked).await.expect("it hangs").flatten().unwrap();
        assert!(error.to_string().contains("gives no answer"), "{error}");
    });
}

#[test]
fn a_disk_that_hangs_once_the_files_are_found_fails_the_opening_of_a_tokenizer_in_time() {
    simulate(&Models::open(), 0, Cluster::of(1), async |world| {
        let set_disk_time = |seconds| lock(&world.computers[0].process.state).disk_time = Duration::from_secs(seconds);
        set_disk_time(20);
        let asked = world.on(0, async |node| node.tokenizer(MODELS[0]).await.err());
        sleep(Duration::from_millis(1)).await;
        set_disk_time(36_000);
        let error = tokio::time::timeout(Duration::from_secs(150), asked).await.expect("it hangs").flatten().unwrap();
        assert!(error.to_string().contains("gives no answer"), "{error}");
    });
}

#[test]
fn a_disk_that_hangs_fails_a_removal_in_time() {
    simulate(&Models::open(), 0, Cluster::of(2), async |world| {
        lock(&world.computers[1].process.state).disk_time = Duration::from_secs(3600);
        let asked = world.on(0, async |node| node.remove_model(&name(MODEL), &[]).await.err());
        let error = tokio::time::timeout(Duration::from_secs(40), asked).await.expect("it hangs").flatten().unwrap();
        assert!(error.to_string().contains("on node 1, a disk with models gives no answer"), "{error}");
    });
}

#[test]
fn an_idle_model_gives_way_only_when_the_wait_for_a_lost_node_is_over() {
    // Beside the idle model a node has room for half of the other, and not for all of it.
    let cluster = Cluster { memory_bytes: 460 << 20, loaded_bytes_per_s: 1, ..Cluster::of(2) };
    simulate(&Models::heavy(), 0, cluster, async |world| {
        let mut options = Options::default();
        (options.context, options.pool) = (Some(256), Some(256));
        let mut idle = options.clone();
        (idle.on, options.split, options.nodes) = (vec!["0".to_owned()], Split::Pipeline, Some(2));
        world.on(0, async |node| node.load_unpinned(name(TWIN), idle).await.unwrap()).await;
        world.pin(MODEL, options).await;
        let has_twin = || world.computers[0].node.as_ref().unwrap().snapshot().ledger.get(TWIN).is_some();
        world.settle().await;
        assert!(has_twin());
        world.computers[1].process.kill();
        wait(50).await;
        assert_eq!((world.status(0).state, has_twin()), (InstanceState::Recovering, true));
        wait(20).await;
        assert_eq!((world.status(0).state, has_twin()), (InstanceState::Ready, false));
    });
}
