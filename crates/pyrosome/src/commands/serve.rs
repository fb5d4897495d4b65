use crate::args::ServeArgs;
use crate::config::Config;
use crate::environment;
use crate::stderr::{self, Stderr};
use anyhow::{Context, Result, anyhow, bail};
use pyrosome_api::{Access, REQUEST_LOG};
use pyrosome_cluster::{Node, NodeConfig, owner_proof};
use std::net::SocketAddr;
use std::time::Duration;
use tokio::sync::oneshot;
use tracing_subscriber::fmt::writer::MakeWriterExt;

const TRIM_INTERVAL: Duration = Duration::from_secs(5);

/// Refuses settings that would open the node to more than their user knows.
pub fn check_access(args: &ServeArgs, has_api_key: bool) -> Result<()> {
    let is_guarded = has_api_key || args.no_auth;
    if !args.host.is_loopback() && !is_guarded {
        bail!(
            "--host {} lets other machines use this node; pass --api-key KEY, or --no-auth to allow anyone",
            args.host
        );
    }
    if args.allow_origin.iter().any(|origin| origin == "*") && !is_guarded {
        bail!("--allow-origin '*' lets every web page use this node; pass --api-key KEY, or --no-auth to allow that");
    }
    Ok(())
}

pub async fn main(Config { serve: args, named_models }: Config) -> Result<()> {
    for name in args.allow_host.iter().filter(|name| name.contains(['*', ' ', '/'])) {
        super::note(format!(
            "warning: --allow-host {name:?} matches no client; give each name whole, or use --api-key"
        ));
    }
    stderr::detach().context("the thread that writes the log cannot be started")?;
    pyrosome_probe::hold_own_program(pyrosome_engine::hold_modules());
    pyrosome_probe::raise_open_file_limit();
    pyrosome_probe::return_freed_memory();
    let mut termination = std::pin::pin!(environment::termination()?);
    let mut access = Access::default();
    access.api_keys.clone_from(&args.api_key);
    if access.api_keys.is_empty() && !args.no_auth {
        access.api_keys.extend(environment::api_key()?);
    }
    check_access(&args, !access.api_keys.is_empty())?;
    (access.origins, access.fetches_images) = (args.allow_origin, args.allow_image_urls);
    let mut config = NodeConfig::new(environment::home()?, environment::cluster_key()?, args.listen);
    let host_name = config.name.clone();
    access.host_names = [format!("{host_name}.local"), host_name].into_iter().chain(args.allow_host).collect();
    access.owner_proof = Some(owner_proof(&config.key));
    config.name = args.name.unwrap_or(config.name);
    config.threads = args.threads.unwrap_or(config.threads);
    (config.memory_bytes, config.discovery, config.persistent) = (args.memory, !args.no_discovery, !args.private);
    (config.peers, config.model_dirs) = (args.peer, args.models_dir);
    (config.devices, config.gpu_memory_bytes) = (args.device, args.gpu_memory);
    (config.offline, config.worker, config.cache_disk_bytes) = (args.offline, !args.no_worker, args.cache_disk);
    (config.named_models, config.keep_alive) = (named_models, args.keep_alive);

    let address = SocketAddr::new(args.host, args.port);
    let listener = pyrosome_api::listen(address).map_err(|error| {
        anyhow!("cannot serve the API on {address}: {error}; stop what uses it, or pass another --port")
    })?;
    if !args.private {
        let (log, of_requests) = (config.log.clone(), config.log.for_requests());
        let kept = (move || of_requests.clone()).with_filter(|event| event.target() == REQUEST_LOG);
        let writer = (|| Stderr).and(kept.or_else(move || log.clone()));
        tracing_subscriber::fmt().with_writer(writer).with_target(false).log_internal_errors(false).init();
    }
    // A GPU's driver can hold the start up.
    let node = tokio::select! {
        node = Node::start(config) => node?,
        () = &mut termination => return Ok(()),
    };
    let address = listener.local_addr()?;
    let (orphaned, parent_gone) = oneshot::channel::<()>();
    if args.private {
        super::print(format!("{address} {}", node.listen_address()))?;
        std::thread::spawn(move || {
            let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
            drop(orphaned);
        });
    } else {
        environment::warn_of_unused_simd();
        tracing::info!("API on http://{address} and peers on {}", node.listen_address());
    }

    tokio::spawn(async {
        loop {
            tokio::time::sleep(TRIM_INTERVAL).await;
            pyrosome_probe::trim_heap();
        }
    });
    let life = async {
        tokio::select! {
            () = termination => {}
            _ = parent_gone => {}
        }
        node.stop().await;
    };
    // The API answers until the node has stopped, so that open streams can finish.
    tokio::select! {
        () = pyrosome_api::serve(listener, node.clone(), access, args.default_model) => {}
        () = life => {}
    }
    Ok(())
}
