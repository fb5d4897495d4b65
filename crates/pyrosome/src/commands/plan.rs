use crate::args::{PlanArgs, Target};
use crate::client::{Client, Refusal};
use crate::config;
use crate::private::with_client;
use crate::table::{sections, table};
use anyhow::{Context, Result, anyhow};
use pyrosome_api::{PlanRequest, Preview, PreviewNode, PreviewPlan};
use pyrosome_checkpoint::{Disk, Model};
use pyrosome_cluster::{EngineChoice, Options, Status};
use pyrosome_planner::{Description, MAX_DESCRIPTION_BYTES, Machine, Ranking, rank, size};
use pyrosome_store::{ModelName, Shorthand};
use reqwest::StatusCode;
use std::fs::File;
use std::io::Read;
use std::path::Path;

pub async fn main(args: PlanArgs) -> Result<()> {
    let name = ModelName::from_command_line(&args.target.model)?;
    let show = |preview: Preview| {
        super::print(if args.json { serde_json::to_string_pretty(&preview)? } else { describe(&preview) })
    };
    let mut options = args.target.placement.options();
    options.depth = args.depth;
    let (name, options) = match config::named_model(&args.target.model)? {
        Some(named) => (named.model, options.or(&named.options)),
        None => (name, options),
    };
    match &args.cluster {
        Some(file) => {
            let Description { topology, notes } =
                read_cluster(file).with_context(|| format!("{} cannot be used", file.display()))?;
            let of_gpus = |machine: &Machine| {
                machine.gpus.iter().filter(|gpu| !gpu.unified).map(|gpu| gpu.free_bytes).fold(0, u64::saturating_add)
            };
            let memory = topology.machines.iter().map(|machine| machine.free_bytes.saturating_add(of_gpus(machine)));
            let memory = memory.fold(0, u64::saturating_add);
            let (name, note) =
                resolve_for(name, &args.target, memory, |model| rank(model, &topology, &options)).await?;
            let model = description(&name, &args.target, memory).await?;
            let mut preview = Preview::from(rank(&model, &topology, &options));
            preview.model = name.to_string();
            preview.notes.splice(..0, note);
            preview.notes.extend(notes);
            show(preview)
        }
        None => {
            with_client(&args.target, 1, async |client| show(ask(client, &name, &args.target, options.clone()).await?))
                .await
        }
    }
}

/// What a short name would mean on a described cluster, with a note that says so. Offline, it means what is here.
async fn resolve_for(
    name: ModelName,
    Target { private, .. }: &Target,
    memory_bytes: u64,
    rank: impl Fn(&Model) -> Ranking,
) -> Result<(ModelName, Option<String>)> {
    let Some(Shorthand { name: short, repo, tag }) = Shorthand::of(&name) else { return Ok((name, None)) };
    let store = config::store(&private.models_dir, private.offline)?;
    let here = store.meaning(&name)?;
    let meant = if store.is_offline() && here != name || store.candidates(&name)?.has_own {
        here
    } else {
        let best = async |model: Model| {
            let ranking = rank(&model);
            ranking.plans.first().cloned().ok_or_else(|| ranking.refusal())
        };
        store.choose(&ModelName::Hub { repo, tag }, memory_bytes, &best).await?.variant.name
    };
    let note = (meant != name).then(|| format!("{short} is {meant} on this cluster"));
    Ok((meant, note))
}

/// What is no file is a list of names.
fn read_cluster(path: &Path) -> Result<Description> {
    let (file, mut bytes) = match File::open(path) {
        Ok(file) => (file, Vec::new()),
        Err(error) => {
            let listed = Description::from_names(&path.to_string_lossy());
            return listed.map_err(|unlisted| anyhow!("as a file, {error}; as a list of machines, {unlisted}"));
        }
    };
    file.take(MAX_DESCRIPTION_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(Description::from_file(&bytes)?)
}

async fn ask(client: &Client, name: &ModelName, target: &Target, options: Options) -> Result<Preview> {
    let mut request = PlanRequest::default();
    (request.model, request.options) = (name.to_string(), options);
    // This machine may have files, a token or a way to the hub that the node lacks.
    let is_beyond_node = |refusal: &Refusal| {
        refusal.status == StatusCode::NOT_FOUND
            || matches!(name, ModelName::Hub { .. }) && refusal.status == StatusCode::UNPROCESSABLE_ENTITY
    };
    match client.plan(&request).await {
        Err(error) if Shorthand::of(name).is_none() && error.downcast_ref().is_some_and(is_beyond_node) => {
            let nodes = client.status::<Status>().await?.nodes;
            let memory = nodes.iter().filter(|node| node.worker && node.state == "up").map(|node| node.memory_bytes);
            let described = description(name, target, memory.fold(0, u64::saturating_add)).await;
            // Of a name in no folder, the node's error has the nearest ones.
            let is_unknown =
                |own: &anyhow::Error| matches!(own.downcast_ref(), Some(pyrosome_store::Error::NotInFolders { .. }));
            request.description = Some(described.map_err(|own| if is_unknown(&own) { error } else { own })?);
            client.plan(&request).await
        }
        result => result,
    }
}

/// The model as this machine's files describe it, or else as its headers on the hub do.
async fn description(name: &ModelName, Target { private, placement, .. }: &Target, memory_bytes: u64) -> Result<Model> {
    let store = config::store(&private.models_dir, private.offline)?;
    let for_libllama = placement.options().engine == EngineChoice::Libllama;
    if let Some(files) = store.find(name)? {
        let model = Model::describe(&files.path, files.quantize.as_deref())?;
        return Ok(if for_libllama { model.for_libllama(&Disk, &files.path)? } else { model });
    }
    let model =
        if for_libllama { store.describe_remote_for_libllama(name).await } else { store.describe_remote(name).await };
    Ok(model.map_err(|error| error.with_memory(memory_bytes))?)
}

fn memory_of(PreviewNode { name, device, bytes, gpu_bytes, ram_bytes, ram_expert_layers, .. }: &PreviewNode) -> String {
    match (gpu_bytes, ram_expert_layers) {
        (0, _) => format!("{name} {}", size(*bytes)),
        (_, 0) => format!("{name} {} on {device}", size(*gpu_bytes)),
        (_, layers) => {
            format!(
                "{name} {} on {device} + {} of RAM (experts of {layers} layers)",
                size(*gpu_bytes),
                size(*ram_bytes)
            )
        }
    }
}

fn describe(preview: &Preview) -> String {
    let row = |plan: &PreviewPlan| {
        let prefilling = plan.prefill_nodes.iter().map(|node| format!("prefill on {}", memory_of(node)));
        let nodes: Vec<_> = plan.nodes.iter().map(memory_of).chain(prefilling).collect();
        let (decode, prefill) =
            (format!("{:.1}", plan.decode_tokens_per_s), format!("{:.0}", plan.prefill_tokens_per_s));
        let counts = [plan.context, plan.pool_tokens, plan.sequences].map(|count| count.to_string());
        let beside_weights = plan.nodes.iter().map(|node| node.bytes.saturating_sub(node.weight_bytes));
        let rest = [plan.engine.to_string(), size(beside_weights.fold(0, u64::saturating_add)), nodes.join(", ")];
        [&[plan.shape.clone(), decode, prefill, format!("{:.1} s", plan.turn_s)][..], &counts, &rest].concat()
    };
    let header =
        ["Split", "Decode", "Prefill", "Turn", "Context", "Pool", "Sequences", "Engine", "Beside weights", "Memory"];
    let header = header.map(str::to_owned).to_vec();
    let plans = match &preview.plans[..] {
        [] => "none".to_owned(),
        plans => table([header].into_iter().chain(plans.iter().map(row))),
    };
    let rejected = preview.rejected.iter().map(|rejection| match &rejection.nodes[..] {
        [] => rejection.reason.clone(),
        [node] => format!("{node} alone: {}", rejection.reason),
        nodes => format!("{} on {}: {}", rejection.split, nodes.join(", "), rejection.reason),
    });
    let depth = preview.depth.map(|depth| format!(" after {depth} tokens")).unwrap_or_default();
    sections([
        (format!("Plans, best first, in predicted tokens per second{depth}").as_str(), plans),
        ("Notes", preview.notes.join("\n")),
        ("Rejected", rejected.collect::<Vec<_>>().join("\n")),
    ])
}
