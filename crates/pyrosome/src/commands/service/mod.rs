//! `service`: a node that this user's service manager starts, and keeps running.

mod launchd;
mod manager;
mod systemd;

use super::{note, print};
use crate::client::Client;
use crate::config::{self, Config};
use crate::environment;
use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand, ValueEnum};
use manager::{Manager, NOTICE, Service};
use std::fs;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;
use tokio::time::{Instant, sleep};

const START_DEADLINE: Duration = Duration::from_secs(60);
/// A service that has not been running for this long in all is failing at its start.
const MOST_DOWNTIME: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(100);
/// A service has no shell profile, so it gets these as they are now. Those of the first list are paths.
const PATH_VARIABLES: [&str; 12] = [
    "HF_HOME",
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_TOKEN_PATH",
    "XDG_CACHE_HOME",
    "XDG_DATA_HOME",
    "LLAMA_CACHE",
    "OLLAMA_MODELS",
    "EXO_DEFAULT_MODELS_DIR",
    "GGML_BACKEND_PATH",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];
const TEXT_VARIABLES: [&str; 20] = [
    "HF_ENDPOINT",
    "HF_HUB_OFFLINE",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HTTPS_PROXY",
    "https_proxy",
    "ALL_PROXY",
    "all_proxy",
    "NO_PROXY",
    "no_proxy",
    "EXO_HOME",
    "EXO_MODELS_DIRS",
    "EXO_MODELS_READ_ONLY_DIRS",
    "PYROSOME_OTHER_APPS",
    "PYROSOME_CPU",
    "PYROSOME_RDMA_UC",
    "PYROSOME_RDMA_DEVICES",
    "LD_LIBRARY_PATH",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GGML_VK_VISIBLE_DEVICES",
];

#[derive(Args)]
pub struct ServiceArgs {
    #[command(subcommand)]
    action: Action,
    /// [default: launchd on a Mac, and systemd elsewhere]
    #[arg(long, global = true, ignore_case = true)]
    manager: Option<Kind>,
}

#[derive(Subcommand)]
enum Action {
    /// Run a node now and from every start of this machine, with the settings of config.toml. Run it again to restart
    Install {
        /// Write the unit to standard output, and change nothing
        #[arg(long)]
        print: bool,
    },
    /// Stop the node and remove its unit. Models and settings stay
    Uninstall,
    /// Say whether it is installed, runs and answers. Exits 1 unless all three hold
    Status,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Systemd,
    Launchd,
}

pub async fn main(ServiceArgs { action, manager }: ServiceArgs) -> Result<()> {
    match manager.unwrap_or(if cfg!(target_os = "macos") { Kind::Launchd } else { Kind::Systemd }) {
        Kind::Systemd => act(action, systemd::Systemd::new()?).await,
        Kind::Launchd => act(action, launchd::Launchd::new()?).await,
    }
}

async fn act(action: Action, manager: impl Manager) -> Result<()> {
    match action {
        Action::Install { print: true } => print(manager.unit(&service(&config::read()?)?)?.trim_end()),
        Action::Install { print: false } => install(&manager).await,
        Action::Uninstall => uninstall(&manager).await,
        Action::Status => status(&manager).await,
    }
}

/// As in `http://user:password@host`, whose scheme may be left out.
fn has_login(name: &str, value: &str) -> bool {
    (name == "HF_ENDPOINT" || name.to_uppercase().ends_with("_PROXY")) && value.contains('@')
}

/// A unit can be read by others, so no secret goes into it.
fn service(config: &Config) -> Result<Service> {
    let (home, settings) = (environment::home()?, config::default_path()?);
    let key = environment::key_from_variable()?.map(|key| key.to_hex());
    ensure!(
        key.is_none() || key == pyrosome_cluster::stored_key(&home)?.map(|key| key.to_hex()),
        "a service does not get {0}, and would be left out of its cluster; store it with `pyrosome key --set \"${0}\"`",
        environment::CLUSTER_KEY
    );
    ensure!(
        environment::api_key()?.is_none() || !config.serve.api_key.is_empty() || config.serve.no_auth,
        "a service does not get {}; set api-key in {}, or unset the variable to go without a key",
        environment::API_KEY,
        settings.display()
    );
    super::serve::check_access(&config.serve, !config.serve.api_key.is_empty())
        .with_context(|| format!("a node cannot start with {}, whose keys are the flags", settings.display()))?;
    let is_set = |name: &&str| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    for name in ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"].into_iter().filter(is_set) {
        note(format!("warning: a service does not get {name}; for gated models, store it with `hf auth login`"));
    }
    let mut variables = vec![("PYROSOME_HOME", manager::text(&home)?)];
    for name in PATH_VARIABLES {
        if let Some(path) = pyrosome_store::path_variable(name) {
            variables.push((name, manager::text(std::path::absolute(path)?)?));
        }
    }
    for name in TEXT_VARIABLES.into_iter().filter(is_set) {
        let value = manager::text(std::env::var_os(name).unwrap_or_default())?;
        if has_login(name, &value) {
            note(format!(
                "warning: a service does not get {name}, which holds a login; set it for the service manager itself"
            ));
        } else {
            variables.push((name, value));
        }
    }
    Ok(Service { program: manager::text(std::env::current_exe()?)?, variables })
}

/// A unit that someone else wrote is kept beside its place.
fn clear(path: &Path) -> Result<()> {
    let cleared = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(unit) if String::from_utf8_lossy(&unit).contains(NOTICE) => fs::remove_file(path),
        _ => {
            let mut names = (1..).map(|number| path.with_added_extension(format!("old{number}")));
            let kept = names.find(|name| !name.exists()).unwrap_or_default();
            fs::rename(path, &kept).inspect(|()| note(format!("The earlier unit is kept as {}", kept.display())))
        }
    };
    cleared.with_context(|| format!("{} cannot be removed", path.display()))
}

fn client(config: &Config) -> Result<Client> {
    Client::new(config.url()?, config.serve.api_key.first().cloned(), None)
}

async fn install(manager: &impl Manager) -> Result<()> {
    let is_sudo = std::env::var_os("SUDO_UID").is_some() && manager::user_id().await? == "0";
    ensure!(!is_sudo, "the service belongs to the user who installs it; run this without sudo");
    let (config, path) = (config::read()?, manager.path());
    let (unit, address) = (manager.unit(&service(&config)?)?, SocketAddr::new(config.serve.host, config.serve.port));
    ensure!(address.port() != 0, "nobody could find a service on port 0; set another port in config.toml");
    if !manager.is_running().await? {
        pyrosome_api::listen(address)
            .with_context(|| format!("stop the node that runs already, or set another port than {address}"))?;
    }
    clear(path)?;
    let written = fs::create_dir_all(path.with_file_name("")).and_then(|()| fs::write(path, unit));
    written.with_context(|| format!("{} cannot be written", path.display()))?;
    manager.start().await?;
    await_answer(manager, &client(&config)?).await?;
    print(format!("The node runs as a service, and answers at {}", config.url()?))?;
    describe(manager)
}

async fn await_answer(manager: &impl Manager, client: &Client) -> Result<()> {
    let (deadline, mut downtime) = (Instant::now() + START_DEADLINE, Duration::ZERO);
    while Instant::now() < deadline && downtime < MOST_DOWNTIME {
        if !manager.is_running().await? {
            downtime += POLL;
        } else if client.is_alive().await {
            return Ok(());
        }
        sleep(POLL).await;
    }
    bail!("the service is installed, but its node does not start; see why with `{}`", manager.log_command())
}

fn describe(manager: &impl Manager) -> Result<()> {
    let (unit, settings) = (manager.path().display(), config::default_path()?);
    print(format!("  Unit      {unit}\n  Settings  {}\n  Log       {}", settings.display(), manager.log_command()))
}

async fn uninstall(manager: &impl Manager) -> Result<()> {
    if !manager.path().exists() {
        return print("No service is installed");
    }
    manager.stop().await?;
    clear(manager.path())?;
    manager.forget().await?;
    print(format!("The service is removed. Models and settings stay in {}", environment::home()?.display()))
}

async fn status(manager: &impl Manager) -> Result<()> {
    ensure!(manager.path().exists(), "no service is installed; set one up with `pyrosome service install`");
    let log = manager.log_command();
    ensure!(
        manager.is_running().await?,
        "the service is installed, but not running; see why with `{log}`, and start it with `pyrosome service install`"
    );
    let config = config::read()?;
    let url = config.url()?;
    ensure!(
        client(&config)?.is_alive().await,
        "the service runs, but nothing answers at {url}; see `{log}`, or restart it with `pyrosome service install`"
    );
    print(format!("The node runs as a service, and answers at {url}"))?;
    describe(manager)
}
