//! `pull`, `models` and `rm`: through a node if one answers, and else on this machine's store.

use crate::args::{NodeUrl, PrivateArgs};
use crate::client::{Client, Refusal};
use crate::private::with_nodes;
use crate::table::{sections, table};
use crate::{config, environment, progress, units};
use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use pyrosome_cluster::{
    Catalog, CatalogModel, DiskStatus, DownloadStatus, ModelCopy, Options, Removal, Status, remove_saved_prompts, size,
};
use pyrosome_store::{Extent, Location, ModelName, Progress, Shorthand, Store, suggestion_among};
use reqwest::StatusCode;
use serde_json::{Value, json};
use std::path::PathBuf;

#[derive(Args)]
pub struct Source {
    #[command(flatten)]
    node: NodeUrl,
    /// A folder of models; repeatable. No node is asked then
    #[arg(long, value_name = "DIR", value_parser = units::folder, conflicts_with = "url")]
    models_dir: Vec<PathBuf>,
    /// Contact neither a hub nor a node
    #[arg(long, conflicts_with = "url")]
    offline: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct PullArgs {
    /// A short name such as qwen3:8b, org/repo, org/repo:Q8_0, a hub's address, or a model that another node has
    model: String,
    /// Put a whole copy on each of these nodes [default: the one at --url]
    #[arg(long, value_name = "A,B", value_delimiter = ',', conflicts_with_all = ["models_dir", "offline"])]
    on: Vec<String>,
    /// Leave the download to the node, and return at once
    #[arg(long, conflicts_with_all = ["models_dir", "offline"])]
    background: bool,
    /// Stop the nodes' downloads of the model, and keep what has arrived
    #[arg(long, conflicts_with_all = ["models_dir", "offline", "background"])]
    cancel: bool,
    #[command(flatten)]
    source: Source,
}

#[derive(Args)]
pub struct ModelsArgs {
    #[command(flatten)]
    source: Source,
}

#[derive(Args)]
pub struct RemoveArgs {
    /// As `pyrosome list` shows it
    model: String,
    /// Only from these nodes [default: from all]
    #[arg(long, value_name = "A,B", value_delimiter = ',', conflicts_with_all = ["models_dir", "offline"])]
    on: Vec<String>,
    #[command(flatten)]
    source: Source,
}

impl Source {
    /// `None` if this machine's store is meant.
    async fn client(&self, needs_node: bool) -> Result<Option<Client>> {
        if self.offline || !self.models_dir.is_empty() {
            return Ok(None);
        }
        let client = self.node.client()?;
        Ok((needs_node || self.node.given()?.is_some() || client.is_alive().await).then_some(client))
    }

    fn store(&self) -> Result<Store> {
        config::store(&self.models_dir, self.offline)
    }

    async fn catalog(&self, client: Option<&Client>) -> Result<Catalog> {
        match client {
            Some(client) => client.catalog().await,
            None => Ok(Catalog::of_store(pyrosome_probe::host_name(), &self.store()?)),
        }
    }

    /// Where no node answers, one is started for the work, since only a node knows what fits.
    pub async fn with_client<T>(&self, work: impl AsyncFnOnce(&Client) -> Result<T>) -> Result<T> {
        let private = PrivateArgs {
            local_nodes: None,
            threads: None,
            models_dir: self.models_dir.clone(),
            offline: self.offline,
        };
        with_nodes(&self.node, &private, 1, work).await
    }

    pub fn print(&self, value: &impl serde::Serialize, text: String) -> Result<()> {
        super::print(if self.json { serde_json::to_string_pretty(value)? } else { text })
    }
}

/// A path need not exist here for a copy of it to be listed.
fn listed_name(text: &str) -> Result<ModelName> {
    Ok(ModelName::from_command_line(text).or_else(|error| ModelName::as_listed(text).map_err(|_| error))?)
}

/// What a name from `config.toml` stands for. Only this machine's file tells its options.
async fn model_behind(name: &ModelName, client: Option<&Client>) -> Result<Option<(ModelName, Options)>> {
    let name = name.to_string().to_lowercase();
    let own = config::named_model(&name)?.map(|named| (named.model, named.options));
    let Some(client) = client.filter(|_| own.is_none()) else { return Ok(own) };
    let names = client.status::<Status>().await?.named_models;
    let Some(named) = names.iter().find(|named| named.name.to_lowercase() == name) else { return Ok(None) };
    Ok(Some((ModelName::as_listed(&named.model)?, Options::default())))
}

pub async fn pull(args: PullArgs) -> Result<()> {
    let PullArgs { on, background, cancel, source, .. } = &args;
    let name = if *cancel { listed_name(&args.model)? } else { ModelName::from_command_line(&args.model)? };
    let client = source.client(*background || *cancel || !on.is_empty()).await?;
    // The quantization of a short name must leave room for a named model's context.
    let (name, options) = model_behind(&name, client.as_ref()).await?.unwrap_or((name, Options::default()));
    let name = match Shorthand::of(&name).filter(|_| !cancel) {
        Some(_) => {
            let resolve = async |client: &Client| client.resolve(&name.to_string(), &options).await;
            match &client {
                Some(client) => ModelName::parse(&resolve(client).await?)?,
                None => ModelName::parse(&source.with_client(resolve).await?)?,
            }
        }
        None => name,
    };
    let model = name.to_string();
    let Some(client) = client else {
        let path = pull_here(&source.store()?, &name).await?;
        let text = format!("{model} is in {}", path.display());
        return source.print(&json!({"model": model, "state": "whole", "path": path.to_string_lossy()}), text);
    };
    let body = json!({"model": model, "on": on, "background": background});
    if *cancel {
        let answer: Value = client.post("v1/cluster/cancel", &body).await?;
        let nodes: Vec<_> = answer["cancelled"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        ensure!(!nodes.is_empty(), "no node is downloading {model}; `pyrosome status` lists the downloads");
        let text = format!("the download of {model} is cancelled on {}; `pyrosome pull` resumes it", nodes.join(", "));
        return source.print(&answer, text);
    }
    let answer = client.pull(&model, &body).await?;
    let nodes = if on.is_empty() { "the node".to_owned() } else { on.join(", ") };
    let text = match background {
        true => format!("{model} is on its way to {nodes}; `pyrosome status` shows how far"),
        false => format!("{model} is on {nodes}"),
    };
    source.print(&answer, text)
}

async fn pull_here(store: &Store, name: &ModelName) -> Result<PathBuf> {
    let (termination, progress, host) = (environment::termination()?, Progress::default(), pyrosome_probe::host_name());
    let checked_fetch = async {
        store.check_remote(name, &progress).await?;
        store.fetch(name, None, &progress).await
    };
    let fetch = async {
        tokio::select! {
            fetched = checked_fetch => {
                Ok(fetched.map_err(|error| error.with_memory(pyrosome_probe::memory().available_bytes))?.path)
            }
            () = termination => Err(anyhow!("interrupted; what has arrived is kept, so run again to resume")),
        }
    };
    let downloads = async || Ok(vec![DownloadStatus::new(&host, name, progress.sample())]);
    progress::show("Pulling", &name.to_string(), fetch, downloads).await
}

pub async fn models(ModelsArgs { source }: ModelsArgs) -> Result<()> {
    let catalog = source.catalog(source.client(false).await?.as_ref()).await?;
    let models = match &catalog.models[..] {
        [] => "none; get one with `pyrosome pull`, after `pyrosome search`".to_owned(),
        models => table(models.iter().map(model_row)),
    };
    let disks = table(catalog.disks.iter().map(disk_row));
    let (absent, unreadable) = (catalog.absent.join(", "), catalog.unreadable.join("\n"));
    source.print(
        &catalog,
        sections([("Models", models), ("Disks", disks), ("Not answering", absent), ("Not listed", unreadable)]),
    )
}

pub(super) fn place_of(ModelCopy { node, extent, location, bytes, .. }: &ModelCopy) -> String {
    match (extent, location) {
        (Extent::Whole, Location::Ollama) => format!("{node} (Ollama)"),
        (Extent::Whole, Location::LmStudio) => format!("{node} (LM Studio)"),
        (Extent::Whole, Location::LlamaCpp) => format!("{node} (llama.cpp)"),
        (Extent::Whole, Location::Exo) => format!("{node} (exo)"),
        (Extent::Whole, Location::Store) => node.clone(),
        (Extent::Whole, Location::HubCache) => format!("{node} (Hugging Face cache)"),
        (Extent::Whole, Location::Folder) => format!("{node} (folder)"),
        (Extent::Shard, _) => format!("{node} ({} of shards)", size(*bytes)),
        (Extent::Partial, _) => format!("{node} ({} so far)", size(*bytes)),
    }
}

fn model_row(model: &CatalogModel) -> Vec<String> {
    let copies: Vec<_> = model.copies.iter().map(place_of).collect();
    let on_disk = size(model.bytes);
    let sizes = match model.held_bytes.map(size).filter(|held| *held != on_disk) {
        Some(held) => format!("{held} ({on_disk} on disk)"),
        None => on_disk,
    };
    vec![model.name.clone(), sizes, if model.loaded { "loaded" } else { "" }.to_owned(), copies.join(", ")]
}

fn disk_row(disk: &DiskStatus) -> Vec<String> {
    let space = disk.free_bytes.zip(disk.total_bytes);
    let space = space.map(|(free, total)| format!("{} of {} free", size(free), size(total)));
    vec![disk.node.clone(), space.unwrap_or_default()]
}

fn remove_here(store: &Store, name: &ModelName) -> Result<Removal> {
    let (mut removal, here) = (Removal::default(), |bytes| (pyrosome_probe::host_name(), bytes));
    removal.freed_bytes.extend(store.remove(name, false)?.map(here));
    let prompts = remove_saved_prompts(&environment::home()?, name)?;
    removal.prompt_bytes.extend((prompts > 0).then(|| here(prompts)));
    Ok(removal.unless_empty(name)?)
}

fn is_not_downloaded(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(pyrosome_cluster::Error::NotDownloaded(_)))
        || error.downcast_ref().is_some_and(|refusal: &Refusal| refusal.status == StatusCode::NOT_FOUND)
}

/// Empty if the name is spelt right, and its model is only not Pyrosome's to delete.
fn nearest_download(catalog: &Catalog, typed: &str) -> String {
    let names = |removable_only: bool| {
        let models = catalog.models.iter().filter(move |model| model.removable || !removable_only);
        models.flat_map(|model| model.short_names.iter().chain([&model.name])).map(String::as_str)
    };
    match names(false).any(|name| name.eq_ignore_ascii_case(typed)) {
        true => String::new(),
        false => suggestion_among(typed, &Vec::from_iter(names(true))),
    }
}

pub async fn remove(RemoveArgs { model, on, source }: RemoveArgs) -> Result<()> {
    let name = listed_name(&model)?;
    let client = source.client(!on.is_empty()).await?;
    let behind = model_behind(&name, client.as_ref()).await?.map(|(model, _)| model.to_string());
    if let Some(behind) = behind.filter(|behind| !behind.eq_ignore_ascii_case(&name.to_string())) {
        bail!("{name} is a name in config.toml; remove it there, or delete its model, {behind}");
    }
    let name = if client.is_none() { source.store()?.meaning(&name)? } else { name };
    let removal = match &client {
        Some(client) => client.post("v1/cluster/remove", &json!({"model": name.to_string(), "on": on})).await,
        None => remove_here(&source.store()?, &name),
    };
    let removal: Removal = match removal {
        Err(error) if is_not_downloaded(&error) => {
            bail!("{error}{}", nearest_download(&source.catalog(client.as_ref()).await?, &name.to_string()))
        }
        removal => removal?,
    };
    let name = &removal.model;
    let freed =
        removal.freed_bytes.iter().map(|(node, bytes)| format!("removed {} of {name} from {node}", size(*bytes)));
    let prompts = removal
        .prompt_bytes
        .iter()
        .map(|(node, bytes)| format!("removed {} of its saved prompts from {node}", size(*bytes)));
    let absent = removal.absent.iter().map(|node| format!("{node} is down, and deletes what it has when it returns"));
    source.print(&removal, freed.chain(prompts).chain(absent).collect::<Vec<_>>().join("\n"))
}
