//! Where `run`, `bench` and `plan` send their work: a node that already answers, or private ones on loopback.

use crate::args::{NodeUrl, PrivateArgs, Target};
use crate::client::Client;
use crate::{config, environment, units};
use anyhow::{Context, Result, anyhow, bail};
use pyrosome_api::LoadRequest;
use pyrosome_cluster::{InstanceStatus, Status};
use pyrosome_comm::ClusterKey;
use pyrosome_store::ModelName;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

const START_DEADLINE: Duration = Duration::from_secs(60);
const STOP_DEADLINE: Duration = Duration::from_secs(10);

/// Loads the target's model without pinning it, and runs `work` on it.
pub async fn with_instance(
    target: &Target,
    work: impl AsyncFnOnce(&Client, InstanceStatus) -> Result<()>,
) -> Result<()> {
    let mut request = LoadRequest::default();
    request.model = ModelName::from_command_line(&target.model)?.to_string();
    (request.options, request.unpinned) = (target.placement.options(), true);
    if request.options.on.is_empty() {
        let decoding =
            target.private.local_nodes.map(|all| all.saturating_sub(request.options.prefill_on.len()).max(1));
        request.options.nodes = request.options.nodes.or(decoding);
    }
    with_client(target, 1, async |client| {
        let mut instance = client.load(&request).await?;
        // Only requests under its name get a named model's settings.
        let named = instance.names.iter().find(|name| name.eq_ignore_ascii_case(&request.model));
        instance.model = named.cloned().unwrap_or(instance.model);
        work(client, instance).await
    })
    .await
}

/// Private nodes, `default_nodes` of them unless the user says, are gone when this returns, even after Ctrl-C.
pub async fn with_client(
    target: &Target,
    default_nodes: usize,
    work: impl AsyncFnOnce(&Client) -> Result<()>,
) -> Result<()> {
    with_nodes(&target.node, &target.private, default_nodes, work).await
}

/// The same for a command that places no model.
pub async fn with_nodes<T>(
    node: &NodeUrl,
    private: &PrivateArgs,
    default_nodes: usize,
    work: impl AsyncFnOnce(&Client) -> Result<T>,
) -> Result<T> {
    let asked =
        private.local_nodes.is_some() || private.threads.is_some() || !private.models_dir.is_empty() || private.offline;
    let termination = environment::termination()?;
    let mut nodes = Vec::new();
    let whole = async {
        let running = if asked { None } else { Some(node.client()?) };
        let client = match running {
            Some(client) if node.given()?.is_some() || client.is_alive().await => client,
            _ => start(private, private.local_nodes.unwrap_or(default_nodes), &mut nodes).await?,
        };
        work(&client).await
    };
    let result = tokio::select! {
        result = whole => result,
        () = termination => Err(anyhow!("interrupted")),
    };
    nodes.iter_mut().for_each(|node| drop(node.stdin.take()));
    for mut node in nodes {
        if timeout(STOP_DEADLINE, node.wait()).await.is_err() {
            node.kill().await?;
        }
    }
    result
}

/// Starts nodes that share this machine, with keys that nobody else has. Gives a client of the first.
async fn start(args: &PrivateArgs, count: usize, nodes: &mut Vec<Child>) -> Result<Client> {
    environment::warn_of_unused_simd();
    let settings = config::read()?.serve;
    let threads = args.threads.unwrap_or((settings.threads.unwrap_or(pyrosome_probe::cores().count) / count).max(1));
    let share = |flag: &str, bytes: Option<u64>| Some(format!("--{flag}={}B", (bytes? / count as u64).max(1)));
    let (key, api_key) = (ClusterKey::generate()?, ClusterKey::generate()?.to_hex());
    let mut addresses: Vec<(String, String)> = Vec::new();
    for index in 0..count {
        let mut command = Command::from(pyrosome_probe::own_command());
        command.args(["serve", "--private", "--no-discovery", "--port=0", "--listen=127.0.0.1:0"]);
        // One that nobody asked for goes by this machine's name.
        let is_numbered = count > 1 || args.local_nodes.is_some();
        command.args(is_numbered.then(|| format!("--name=local-{index}"))).arg(format!("--threads={threads}"));
        command
            .args(addresses.iter().map(|(_, listen)| format!("--peer={listen}")))
            .args(args.offline.then_some("--offline"));
        command.args(share("memory", settings.memory)).args(share("gpu-memory", settings.gpu_memory));
        for folder in &args.models_dir {
            command.arg("--models-dir").arg(folder);
        }
        command.env(environment::CLUSTER_KEY, key.to_hex()).env(environment::API_KEY, &api_key);
        // Ctrl-C reaches this process alone, which then stops the nodes in order.
        let mut node = command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn()?;
        let mut lines = BufReader::new(node.stdout.take().context("a private node has no output")?).lines();
        nodes.push(node);
        let line = timeout(START_DEADLINE, lines.next_line()).await.ok().and_then(Result::ok).flatten();
        let (api, listen) =
            line.as_deref().and_then(|line| line.split_once(' ')).context("a private node did not start")?;
        addresses.push((api.to_owned(), listen.to_owned()));
    }

    let client = Client::new(units::url(&addresses[0].0).map_err(|error| anyhow!(error))?, Some(api_key), Some(key))?;
    let joined = async {
        while client.status::<Status>().await?.nodes.len() < count {
            sleep(Duration::from_millis(10)).await;
        }
        anyhow::Ok(())
    };
    match timeout(START_DEADLINE, joined).await {
        Ok(result) => result.map(|()| client),
        Err(_) => bail!("the private nodes did not find each other; check that a firewall allows loopback traffic"),
    }
}
