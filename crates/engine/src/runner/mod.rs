//! The runner: one rank in a process of its own, because ggml aborts on errors and must not take a node down.

mod libllama;
mod protocol;

pub use protocol::{DraftSetup, FromRunner, Join, Loaded, Setup, ToRunner, body_length, decode, encode};

use crate::device::RankDevice;
use crate::figures::Meter;
use crate::native::{Leader, Rank};
use crate::scheduler::Scheduler;
use crate::step::Engine;
use crate::{Error, Event, Figures};
use libllama::LibllamaRank;
use pyrosome_checkpoint::Checkpoint;
use pyrosome_comm::{ClusterKey, Group, GroupConfig, Listener};
use std::fs::File;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// How long a rank waits for a live one, which may be loading a large shard from a slow disk.
pub const PATIENCE: Duration = Duration::from_secs(3600);
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// How soon rank 0 notices a command while it waits for other ranks.
const BUSY_WAIT: Duration = Duration::from_millis(5);
/// How soon an idle rank 0 notices a lost rank.
const IDLE_WAIT: Duration = Duration::from_millis(250);
const FIGURES_PERIOD: Duration = Duration::from_millis(100);
const QUEUED_COMMANDS: usize = 1024;

#[derive(Clone)]
struct ToNode {
    /// Standard output without its line buffering, which would split frames, and the figures last sent on it.
    output: Arc<Mutex<(File, Figures)>>,
    meter: Meter,
}

impl ToNode {
    fn send(&self, message: &FromRunner) -> io::Result<()> {
        self.output.lock().unwrap_or_else(PoisonError::into_inner).0.write_all(&encode(message)?)
    }

    /// They are read under the lock, so that older ones never follow newer ones.
    fn send_figures(&self) -> io::Result<()> {
        let (file, sent) = &mut *self.output.lock().unwrap_or_else(PoisonError::into_inner);
        let figures = self.meter.update(|figures| *figures);
        if std::mem::replace(sent, figures) == figures {
            return Ok(());
        }
        file.write_all(&encode(&FromRunner::Figures(figures))?)
    }

    /// The figures go first, so that a ready rank never shows as partly loaded.
    fn send_ready(&self, loaded: Loaded) -> io::Result<()> {
        self.send_figures()?;
        self.send(&FromRunner::Ready(loaded))
    }

    fn fail(&self, error: &Error) {
        let _ =
            self.send(&FromRunner::Failed { message: error.to_string(), secondary: matches!(error, Error::Comm(_)) });
    }
}

/// Serves as a runner on standard input and output. The process ends as soon as its input closes.
pub fn main() -> ExitCode {
    let Ok(output) = io::stdout().as_fd().try_clone_to_owned() else { return ExitCode::FAILURE };
    let node = ToNode { output: Arc::new(Mutex::new((output.into(), Figures::default()))), meter: Meter::default() };
    pyrosome_ggml::exit(run(&node).inspect_err(|error| node.fail(error)).is_err().into())
}

fn run(node: &ToNode) -> Result<(), Error> {
    let setup: Setup = protocol::read(&mut io::stdin())?;
    let commands = watch_node(node.clone());
    let has_files = !setup.path.as_os_str().is_empty();
    let checkpoint = has_files.then(|| Checkpoint::open(&setup.path, setup.quantize.as_deref())).transpose()?;
    let mut listener = Listener::bind(setup.listen)?;
    setup.interfaces.into_iter().try_for_each(|interface| listener.add_interface(interface))?;
    node.send(&FromRunner::Listening { port: listener.port(), pid: std::process::id() })?;

    let Ok(ToRunner::Join(join)) = commands.recv() else { return Err(Error::Plan) };
    let Join { rank, addresses, interfaces, names, epoch, transport, neighbours, no_rdma, config } = *join;
    let mut group = GroupConfig::new(rank, addresses, setup.key.clone(), epoch);
    (group.interfaces, group.names, group.transport, group.timeout) = (interfaces, names, transport, PATIENCE);
    group.neighbours = neighbours;
    if no_rdma.is_some() {
        group.rdma_devices = Some(Vec::new());
    }
    let group = Group::connect(listener, group)?;
    let links = group
        .links()
        .into_iter()
        .map(|link| (link.transport, link.fallback_reason.map(|own| no_rdma.clone().unwrap_or(own))))
        .collect();

    let device = RankDevice::open(setup.gpu.as_ref(), setup.threads)?;
    let draft = setup.draft.map(|draft| load_draft(draft, &device, setup.key)).transpose()?;
    if config.model.libllama.is_some() {
        let (checkpoint, device, threads) = (checkpoint.as_ref(), device.handle, setup.threads);
        return LibllamaRank { checkpoint, config, group, device, threads, links, draft }.run(&commands, node);
    }
    let checkpoint = checkpoint.ok_or(Error::Plan)?;
    let mut shard = Rank::load(&checkpoint, config, group, RankDevice { meter: node.meter.clone(), ..device })?;
    let (weight_bytes, gpu_bytes) = (shard.weight_bytes, shard.gpu_bytes());
    let loaded = Loaded { weight_bytes, gpu_bytes, read_bytes: checkpoint.bytes_read(), links };
    if rank > 0 {
        node.send_ready(loaded)?;
        return shard.follow();
    }
    let mut leader = Leader::new(shard);
    leader.warm_up()?;
    lead(leader, draft, loaded, &commands, node)
}

/// It shares the rank's device, so that two pools of threads do not compete for the cores.
fn load_draft(
    DraftSetup { path, quantize, config }: DraftSetup,
    device: &RankDevice,
    key: ClusterKey,
) -> Result<Leader, Error> {
    let listener = Listener::bind(Ipv4Addr::LOCALHOST.into())?;
    let alone = GroupConfig::new(0, vec![(Ipv4Addr::LOCALHOST, listener.port()).into()], key, 0);
    let (checkpoint, group) = (Checkpoint::open(&path, quantize.as_deref())?, Group::connect(listener, alone)?);
    let mut draft = Leader::new(Rank::load(&checkpoint, config, group, RankDevice::new(device.handle.clone(), 0..0))?);
    draft.warm_up().map(|()| draft)
}

/// Starts the threads that read commands and send heartbeats and figures. Either ends the process when the node is gone.
fn watch_node(node: ToNode) -> Receiver<ToRunner> {
    let (sender, commands) = mpsc::sync_channel(QUEUED_COMMANDS);
    std::thread::spawn(move || {
        while let Ok(command) = protocol::read(&mut io::stdin()) {
            if sender.send(command).is_err() {
                // The main thread is failing, and ends the process once it has said why.
                return;
            }
        }
        pyrosome_ggml::exit(0);
    });
    std::thread::spawn(move || {
        let Err(_) = report(&node);
        pyrosome_ggml::exit(0);
    });
    commands
}

fn report(node: &ToNode) -> io::Result<std::convert::Infallible> {
    let mut next_beat = Instant::now();
    loop {
        node.send_figures()?;
        if Instant::now() >= next_beat {
            next_beat = Instant::now() + HEARTBEAT;
            node.send(&FromRunner::Alive)?;
        }
        std::thread::sleep(FIGURES_PERIOD);
    }
}

fn lead<E: Engine>(
    engine: E,
    draft: Option<Leader>,
    loaded: Loaded,
    commands: &Receiver<ToRunner>,
    node: &ToNode,
) -> Result<(), Error> {
    let (mut scheduler, mut next_load_report) = (Scheduler::new(engine), Instant::now());
    draft.into_iter().for_each(|draft| scheduler.set_draft(Box::new(draft)));
    let publish = |scheduler: &mut Scheduler<E>| {
        let load = (scheduler.running(), scheduler.engine().pool_use(), scheduler.speculation_stats);
        node.meter.update(|figures| (figures.running, figures.pool, figures.speculation) = load);
    };
    publish(&mut scheduler);
    node.send_ready(loaded)?;
    loop {
        let first = if scheduler.is_idle() { commands.recv_timeout(IDLE_WAIT).ok() } else { None };
        for command in first.into_iter().chain(commands.try_iter()) {
            match command {
                ToRunner::Submit(id, task) => {
                    if let Err(failure) = scheduler.add(id, task.unpack()?) {
                        node.send(&FromRunner::Events(vec![(id, Err(failure))]))?;
                    }
                }
                ToRunner::TokenTable(token_table) => scheduler.set_token_table(token_table),
                ToRunner::Cancel(id) => scheduler.cancel(id),
                ToRunner::Join(_) => return Err(Error::Plan),
            }
        }
        // Before a step too, so that a cancellation shows without waiting for it.
        publish(&mut scheduler);
        let events = scheduler.advance(BUSY_WAIT)?;
        publish(&mut scheduler);
        let compiled = scheduler.take_compiled();
        if !compiled.is_empty() {
            node.send(&FromRunner::Compiled(compiled))?;
        }
        if events.iter().any(|(_, event)| event.as_ref().is_ok_and(Event::is_last)) {
            // A client that has its whole answer then finds it counted.
            node.send_figures()?;
            if Instant::now() >= next_load_report {
                next_load_report = Instant::now() + HEARTBEAT;
                node.send(&FromRunner::ExpertLoad(scheduler.engine().take_expert_load()))?;
            }
        }
        if !events.is_empty() {
            node.send(&FromRunner::Events(events))?;
        }
    }
}
