//! What users type.

use crate::commands::check::CheckArgs;
use crate::commands::files::{ModelsArgs, PullArgs, RemoveArgs};
use crate::commands::list::ListArgs;
use crate::commands::run::RunArgs;
use crate::commands::search::SearchArgs;
use crate::commands::service::ServiceArgs;
use crate::commands::show::ShowArgs;
use crate::units;
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, Subcommand};
use pyrosome_checkpoint::capacity::MAX_SEQUENCES;
use pyrosome_cluster::{
    EngineChoice, KeepAlive, LIST_GPUS_COMMAND, MEASURE_COMMAND, Options, RUNNER_COMMAND, Split, TOKENIZER_COMMAND,
    TransportChoice,
};
use pyrosome_engine::KvType;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;

/// Joins the machines you own into one LLM server.
#[derive(Parser)]
#[command(name = "pyrosome", version = concat!(env!("CARGO_PKG_VERSION"), " (", env!("COMMIT"), ")"))]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Answer a prompt, or open a chat
    Run(RunArgs),
    /// Run a node
    Serve(ServeArgs),
    /// Run a node in the background, under systemd or launchd
    Service(ServiceArgs),
    /// Print or store the cluster key
    Key(KeyArgs),
    /// Show nodes, links and instances
    Status(StatusArgs),
    /// Rank the ways to place a model, and explain those that cannot work
    Plan(PlanArgs),
    /// Check this host, and the cluster if a node answers, and say how to fix what is wrong
    Doctor(DoctorArgs),
    /// Prove this machine's devices on built-in tiny models, and print a report to paste into a bug
    Check(CheckArgs),
    /// Print a node's log, with its runners' error output
    Logs(LogsArgs),
    /// Load and pin a model, and return once it is ready or has failed
    Load(LoadArgs),
    /// List the loaded models, and how long each stays
    Ps(StatusArgs),
    /// Remove a model's instance
    Unload(UnloadArgs),
    /// Free a model's memory, as `unload` does
    Stop(UnloadArgs),
    /// Download a model, from other nodes if they have it. Run it again to resume
    Pull(PullArgs),
    /// List the models that are here, whether each fits, and how fast it would run
    #[command(visible_alias = "ls")]
    List(ListArgs),
    /// Find models by short name and on the hub, and say which fit
    Search(SearchArgs),
    /// Describe a model, which need not be downloaded
    Show(ShowArgs),
    /// List the model files of the cluster, or of this machine if no node answers
    Models(ModelsArgs),
    /// Delete what Pyrosome has downloaded of a model
    Rm(RemoveArgs),
    /// Measure a model's prefill and decode speed, or with `comm` as the model, collectives and dispatch
    Bench(BenchArgs),
    /// Print a shell's script for completing these commands
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    #[command(name = RUNNER_COMMAND, hide = true)]
    Runner,
    #[command(name = TOKENIZER_COMMAND, hide = true)]
    Tokenizer { model: PathBuf },
    #[command(name = pyrosome_chat::WORKER_COMMAND, hide = true)]
    Template,
    #[command(name = pyrosome_images::WORKER_COMMAND, hide = true)]
    Image,
    #[command(name = MEASURE_COMMAND, hide = true)]
    Measure {
        threads: usize,
        memory: u64,
        #[arg(long)]
        gpu: Option<String>,
    },
    #[command(name = LIST_GPUS_COMMAND, hide = true)]
    ListGpus,
    #[command(name = pyrosome_cluster::CHECK_COMMAND, hide = true)]
    AnswerCases {
        #[arg(long)]
        gpu: Option<String>,
        cases: Vec<String>,
    },
    #[command(name = pyrosome_cluster::TIME_COMMAND, hide = true)]
    TimeEngine {
        #[arg(long)]
        gpu: Option<String>,
        model: String,
        engine: String,
    },
}

fn count(range: RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

#[derive(Args)]
pub struct NodeUrl {
    /// The node to talk to [env: PYROSOME_URL] [default: config.toml's, or http://127.0.0.1:52415]
    #[arg(long, value_parser = units::url)]
    pub url: Option<reqwest::Url>,
}

#[derive(Args)]
pub struct PlacementArgs {
    /// What runs the model: auto, native, or libllama for a GGUF file
    #[arg(long, default_value_t)]
    engine: EngineChoice,
    /// How to divide the model: auto, pipeline, tensor or expert
    #[arg(long, default_value_t)]
    split: Split,
    /// Use exactly this many nodes
    #[arg(long, value_name = "N", value_parser = count(1..=64))]
    nodes: Option<usize>,
    /// Use these nodes
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    on: Vec<String>,
    /// Read long prompts on these nodes, which hand the cache to those that decode
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    prefill_on: Vec<String>,
    /// How ranks talk: auto, shm, tcp or rdma
    #[arg(long, default_value_t)]
    transport: TransportChoice,
    /// The type of the KV cache: f16, f32 or q8_0 [default: f16]
    #[arg(long, value_name = "TYPE")]
    kv_type: Option<KvType>,
    /// The longest prompt plus answer [default: the model's limit, or what fits]
    #[arg(long, value_name = "TOKENS", value_parser = units::tokens)]
    context: Option<usize>,
    /// The KV pool that all running requests and the prefix cache share [default: up to half of the free memory, until another model needs it]
    #[arg(long, value_name = "TOKENS", value_parser = units::tokens)]
    pool: Option<usize>,
    /// A small model of the same family, to draft tokens for speculative decoding
    #[arg(long, value_name = "MODEL", value_parser = units::model_or_path)]
    draft: Option<String>,
}

impl PlacementArgs {
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        (options.engine, options.split, options.transport) = (self.engine, self.split, self.transport);
        (options.nodes, options.on, options.prefill_on) = (self.nodes, self.on.clone(), self.prefill_on.clone());
        (options.kv_type, options.context, options.pool) = (self.kv_type, self.context, self.pool);
        options.draft.clone_from(&self.draft);
        options
    }
}

/// Any of these makes the command start nodes of its own.
#[derive(Args)]
#[group(multiple = true, conflicts_with = "url")]
pub struct PrivateArgs {
    /// Split over this many private nodes on this machine
    #[arg(long, value_name = "N", value_parser = count(1..=64))]
    pub local_nodes: Option<usize>,
    /// Threads per private node [default: the cores, divided among them]
    #[arg(long, value_name = "N", value_parser = count(1..=512))]
    pub threads: Option<usize>,
    /// A folder of models for the private nodes; repeatable
    #[arg(long, value_name = "DIR", value_parser = units::folder)]
    pub models_dir: Vec<PathBuf>,
    /// Keep the private nodes from contacting a hub
    #[arg(long)]
    pub offline: bool,
}

/// A model, and where and how it runs.
#[derive(Args)]
pub struct Target {
    /// A short name such as qwen3:8b, org/repo, org/repo:Q8_0, a hub's address, a name that `list` shows, or a path
    pub model: String,
    #[command(flatten)]
    pub placement: PlacementArgs,
    #[command(flatten)]
    pub private: PrivateArgs,
    #[command(flatten)]
    pub node: NodeUrl,
}

#[derive(Args)]
pub struct BenchArgs {
    #[command(flatten)]
    pub target: Target,
    /// The length of the timed prompt [default: 128]
    #[arg(long, value_name = "TOKENS", value_parser = units::tokens)]
    pub prompt_tokens: Option<usize>,
    /// How many tokens of decoding are timed [default: 32]
    #[arg(long, value_name = "TOKENS", value_parser = units::tokens)]
    pub max_tokens: Option<usize>,
    /// Tokens of context before the prompt, and before decoding
    #[arg(long, value_name = "TOKENS", value_parser = units::tokens)]
    pub depth: Option<usize>,
    /// Sequences at once, with prompts from half to one and a half times --prompt-tokens [default: 1]
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_SEQUENCES as u64))]
    pub streams: Option<usize>,
    /// Timed runs, after one to warm up [default: 5]
    #[arg(long, value_name = "N", value_parser = count(1..=1000))]
    pub repeats: Option<usize>,
    /// For `comm`: each rank's tokens in a dispatch [default: 1,128,4096]
    #[arg(long, value_name = "N,N", value_delimiter = ',', value_parser = units::tokens)]
    pub tokens: Option<Vec<usize>>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct ServeArgs {
    /// The address of the API. Any but loopback needs --api-key or --no-auth
    #[arg(long, default_value = "127.0.0.1", value_parser = units::host)]
    pub host: IpAddr,
    /// The port of the API
    #[arg(long, default_value_t = 52415)]
    pub port: u16,
    /// Where other nodes and their ranks connect
    #[arg(long, value_name = "ADDR:PORT", default_value = "0.0.0.0:52416", value_parser = units::listen)]
    pub listen: SocketAddr,
    /// A node to dial, at its --listen port; repeatable, and retried until it answers
    #[arg(long, value_name = "HOST:PORT", value_parser = units::peer)]
    pub peer: Vec<String>,
    /// Never use multicast, and find nodes by --peer alone
    #[arg(long)]
    pub no_discovery: bool,
    /// Shown everywhere [default: the host name]
    #[arg(long, value_parser = units::name)]
    pub name: Option<String>,
    /// The memory that this node offers [default: what is available]
    #[arg(long, value_name = "SIZE", value_parser = pyrosome_planner::parse_size)]
    pub memory: Option<u64>,
    /// Threads per runner [default: the physical cores]
    #[arg(long, value_name = "N", value_parser = count(1..=512))]
    pub threads: Option<usize>,
    /// The memory that this node offers of each GPU [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = pyrosome_planner::parse_size)]
    pub gpu_memory: Option<u64>,
    /// What may compute: cpu, gpu, a back end such as cuda, or GPUs such as CUDA0,CUDA1 [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub device: Vec<String>,
    /// Another folder of models; repeatable, may be read-only or on a disk that comes and goes
    #[arg(long, value_name = "DIR", value_parser = units::folder_or_absent)]
    pub models_dir: Vec<PathBuf>,
    /// Room on disk for prompts that need not be read again; 0 saves none [default: a tenth of the free space, up to 64G]
    #[arg(long, value_name = "SIZE", value_parser = units::size_or_zero)]
    pub cache_disk: Option<u64>,
    /// Never contact a hub
    #[arg(long)]
    pub offline: bool,
    /// Route requests but hold no shards
    #[arg(long)]
    pub no_worker: bool,
    /// What clients must send as a bearer token; repeatable, and keys share no cache [env: PYROSOME_API_KEY]
    #[arg(long, value_name = "KEY", conflicts_with = "no_auth", value_parser = units::api_key)]
    pub api_key: Vec<String>,
    /// Let anyone who reaches --host use this node
    #[arg(long)]
    pub no_auth: bool,
    /// Another DNS name under which clients without an API key reach this node; repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = units::host_name)]
    pub allow_host: Vec<String>,
    /// Let pages from this origin, such as http://localhost:3000, use the API; repeatable. '*' needs --api-key or
    /// --no-auth
    #[arg(long, value_name = "ORIGIN", value_parser = units::origin)]
    pub allow_origin: Vec<String>,
    /// Fetch the images that clients name by URL, from wherever this node can reach
    #[arg(long)]
    pub allow_image_urls: bool,
    /// The model that answers a request which names none, or one that no node has
    #[arg(long, value_name = "MODEL", value_parser = units::model)]
    pub default_model: Option<String>,
    /// Unload a model that is not pinned after so long without a request, such as 30m [default: when its memory is needed]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub keep_alive: Option<KeepAlive>,
    /// A file that sets any of these flags [default: config.toml in the state folder]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Print the two addresses and no log, and stop when standard input closes
    #[arg(long, hide = true)]
    pub private: bool,
}

#[derive(Args)]
pub struct KeyArgs {
    /// Store this key, which another node printed
    #[arg(long, value_name = "KEY")]
    pub set: Option<String>,
}

#[derive(Args)]
pub struct StatusArgs {
    #[command(flatten)]
    pub node: NodeUrl,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct PlanArgs {
    #[command(flatten)]
    pub target: Target,
    /// Predict speeds with this much context [default: 8192, or half the context]
    #[arg(long, value_name = "TOKENS", value_parser = units::tokens_or_zero)]
    pub depth: Option<usize>,
    /// Plan for the machines that this JSON file describes, or for a list such as "2x M3 Ultra, DGX Spark"
    #[arg(long, value_name = "FILE|LIST", conflicts_with_all = ["url", "local_nodes", "threads", "draft"])]
    pub cluster: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct DoctorArgs {
    /// Write what was read to this folder. It holds no keys or tokens
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,
    /// Judge saved hosts, one folder for each, and not this one
    #[arg(long, value_name = "DIR", num_args = 1.., value_parser = units::folder, conflicts_with = "url")]
    pub from: Vec<PathBuf>,
    /// Print a script of the fixes, with its undo, to read and then run
    #[arg(long, conflicts_with = "json")]
    pub fix_script: bool,
    #[command(flatten)]
    pub node: NodeUrl,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct LogsArgs {
    /// The name or id of the node [default: the one at --url]
    #[arg(long = "node", value_name = "NAME")]
    pub name: Option<String>,
    #[command(flatten)]
    pub node: NodeUrl,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct LoadArgs {
    /// org/repo, org/repo:Q8_0, a name in a --models-dir, or a path
    pub model: String,
    #[command(flatten)]
    pub placement: PlacementArgs,
    /// Another name for requests to use; repeatable
    #[arg(long, value_name = "NAME")]
    pub alias: Vec<String>,
    #[command(flatten)]
    pub node: NodeUrl,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct UnloadArgs {
    /// A model, a name from config.toml, an alias or an instance id
    pub model: String,
    #[command(flatten)]
    pub node: NodeUrl,
}
