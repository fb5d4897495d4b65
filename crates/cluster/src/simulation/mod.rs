//! Whole nodes under faults, on one thread and a paused clock. `scripts/simulate` runs many seeds, or replays one.

mod clients;
mod engine;
mod executor;
mod faults;
mod models;
mod network;
mod scenarios;
mod tally;
mod world;

use executor::{CURRENT, Executor};
use models::Models;
use pyrosome_mesh::lock;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Duration;
use tally::Tally;
use tracing_subscriber::fmt::format::Writer;
use world::{Cluster, World};

/// By seed, in turn. Small clusters are cheap, and each of their nodes matters more.
const SIZES: [usize; 16] = [2, 3, 4, 5, 2, 3, 4, 6, 2, 3, 4, 8, 2, 3, 5, 16];
const FAULTS_PER_SEED: usize = 20;

/// Gives the result and a hash of all that was run.
fn simulate<T>(models: &Models, seed: u64, cluster: Cluster, story: impl AsyncFnOnce(&mut World) -> T) -> (T, u64) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let executor = Executor::new(seed);
        let life = async {
            let mut world = World::start(executor.clone(), models, cluster).await;
            world.settle().await;
            let result = story(&mut world).await;
            lock(&world.lab.network.listeners).clear();
            result
        };
        (executor.run(life).await, executor.trace())
    })
}

fn run_seed(models: &Models, seed: u64) -> (Tally, u64) {
    let mut cluster = Cluster::of(SIZES[seed as usize % SIZES.len()]);
    if seed % 3 == 2 {
        // As with large models, an instance waits some seconds for a lost node, and faults come before a first token.
        (cluster.loaded_bytes_per_s, cluster.prefill) = (16 << 10, Duration::from_secs(4));
    }
    simulate(models, seed, cluster, async |world| {
        world.pin_split_model().await;
        while lock(&world.clients).tally.faults < FAULTS_PER_SEED {
            world.round().await;
        }
        lock(&world.clients).tally
    })
}

fn setting(name: &str) -> Option<u64> {
    Some(std::env::var(name).ok()?.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Prints the nodes' logs, with the simulated time.
fn show_logs() {
    let stamp: fn(&mut Writer<'_>) -> std::fmt::Result = |writer| match CURRENT.with_borrow(Clone::clone) {
        Some(process) => write!(writer, "{:8.3} {}:", process.executor.started.elapsed().as_secs_f64(), process.name),
        None => Ok(()),
    };
    tracing_subscriber::fmt().with_timer(stamp).with_target(false).with_level(false).init();
}

#[test]
fn no_answer_hangs_changes_or_is_lost_and_each_model_settles_on_one_instance() {
    let (models, replay) = (Models::open(), setting("SIMULATION_REPLAY"));
    if let Some(seed) = replay {
        show_logs();
        return println!("{:?}", run_seed(&models, seed));
    }
    let (faults, first) = (setting("SIMULATION_FAULTS").unwrap_or(300), setting("SIMULATION_SEED").unwrap_or(0));
    let seeds = Mutex::new(first..first + faults.div_ceil(FAULTS_PER_SEED as u64));
    let (total, failed) = (Mutex::new(Tally::default()), Mutex::new(Vec::new()));
    let work = || {
        for seed in std::iter::from_fn(|| lock(&seeds).next()) {
            let Ok((tally, _)) = catch_unwind(AssertUnwindSafe(|| run_seed(&models, seed))) else {
                eprintln!("seed {seed} has failed");
                lock(&failed).push(seed);
                continue;
            };
            let mut total = lock(&total);
            (total.faults, total.answers) = (total.faults + tally.faults, total.answers + tally.answers);
            (total.failovers, total.given_up) = (total.failovers + tally.failovers, total.given_up + tally.given_up);
        }
    };
    std::thread::scope(|scope| (0..setting("SIMULATION_THREADS").unwrap_or(1)).for_each(|_| drop(scope.spawn(work))));
    let (total, failed) = (*lock(&total), lock(&failed));
    println!("{total:?}");
    assert!(failed.is_empty(), "seeds {failed:?} have failed; see what happened with `scripts/simulate --replay SEED`");
    assert!(total.failovers > total.faults / 10, "the faults have hardly met an answer");
}

#[test]
fn a_seed_replays_exactly() {
    let models = Models::open();
    let [first, again, other] = [1, 1, 17].map(|seed| run_seed(&models, seed));
    assert_eq!(first, again);
    assert_ne!(first.1, other.1);
}
