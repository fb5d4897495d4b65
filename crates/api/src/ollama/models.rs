//! Models as Ollama lists and shows them.

use crate::fields::Field;
use crate::request::model_sampling;
use crate::time::{now, rfc3339};
use crate::{ApiError, App};
use axum::Json;
use axum::extract::State;
use pyrosome_cluster::{InstanceState, InstanceStatus, ModelCard, NamedModel};
use pyrosome_vocab::SamplingFields;
use ring::digest::{SHA256, digest};
use serde_json::{Map, Value, json};
use std::time::Duration;

/// An instance without a keep-alive stays until it is unloaded or its memory is needed.
const NEVER: &str = "2200-01-01T00:00:00Z";

fn details(card: &ModelCard) -> Value {
    let family = card.architecture();
    let parent = card.named.as_ref().map(|named| named.model.to_string()).unwrap_or_default();
    json!({
        "parent_model": parent, "format": if card.is_gguf { "gguf" } else { "safetensors" },
        "family": family, "families": [family], "parameter_size": "", "quantization_level": "",
    })
}

pub(super) fn digest_of(text: &str) -> String {
    digest(&SHA256, text.as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Clients use the digest as a key and to notice a change, and neither needs the files to be read.
fn entry(card: &ModelCard) -> Value {
    json!({
        "name": card.name, "model": card.name, "modified_at": rfc3339(Duration::from_secs(card.modified)),
        "size": card.held_bytes(), "digest": digest_of(&format!("{} {} {}", card.name, card.bytes, card.modified)),
        "details": details(card),
    })
}

/// A named model that has yet to be downloaded.
fn awaited_entry(NamedModel { name, model, .. }: &NamedModel) -> Value {
    let details = json!({
        "parent_model": model.to_string(), "format": "", "family": "", "families": [], "parameter_size": "",
        "quantization_level": "",
    });
    json!({
        "name": name, "model": name, "modified_at": rfc3339(Duration::ZERO), "size": 0, "digest": digest_of(name),
        "details": details,
    })
}

pub(super) async fn tags(State(app): State<App>) -> Json<Value> {
    let cards = app.node.cards().await;
    let awaited = app.names_without(&cards);
    Json(json!({"models": cards.iter().map(entry).chain(awaited.iter().map(awaited_entry)).collect::<Value>()}))
}

fn expiry(instance: &InstanceStatus) -> String {
    let if_idle_now = instance.keep_alive_s.map(|seconds| now().as_secs_f64() + seconds);
    instance.expires_at.or(if_idle_now).map_or(NEVER.to_owned(), |time| rfc3339(Duration::from_secs_f64(time)))
}

/// An instance is listed under each of its named models too, since clients look for the name that they use.
pub(super) async fn running(State(app): State<App>) -> Json<Value> {
    let instances = app.node.status().await.instances;
    let loaded = |card: &ModelCard| {
        let id = &card.instance.as_ref()?.id;
        let instance = instances.iter().find(|instance| instance.id == *id && instance.state == InstanceState::Ready);
        let instance = instance.filter(|instance| card.named.is_some() || !instance.aliases.contains(&card.name))?;
        let mut entry = entry(card);
        entry["size"] = instance.ranks.iter().map(|rank| rank.reserved_bytes).sum::<u64>().into();
        entry["size_vram"] = instance.ranks.iter().map(|rank| rank.gpu_bytes).sum::<u64>().into();
        (entry["expires_at"], entry["context_length"]) = (expiry(instance).into(), instance.context.into());
        Some(entry)
    };
    Json(json!({"models": app.node.cards().await.iter().filter_map(loaded).collect::<Value>()}))
}

/// What a request gets that sets nothing, as the lines of a Modelfile.
fn parameters(sampling: &SamplingFields, named: Option<&NamedModel>) -> String {
    let defaults = named.map(|named| named.defaults.clone()).unwrap_or_default();
    let number = |value: Option<f32>| value.map(|value| value.to_string());
    let count = |value: Option<usize>| value.map(|value| i64::try_from(value).unwrap_or(-1).to_string());
    let lines = [
        ("temperature", number(sampling.temperature)),
        ("top_k", count(sampling.top_k)),
        ("top_p", number(sampling.top_p)),
        ("min_p", number(sampling.min_p)),
        ("presence_penalty", number(sampling.presence_penalty)),
        ("frequency_penalty", number(sampling.frequency_penalty)),
        ("repeat_penalty", number(sampling.repetition_penalty)),
        ("repeat_last_n", count(sampling.penalty_window)),
        ("num_ctx", count(named.and_then(|named| named.options.context))),
        ("num_predict", count(defaults.max_tokens)),
        ("seed", defaults.seed.map(|seed| seed.to_string())),
    ];
    let stops = defaults.stop.iter().map(|text| ("stop", Some(json!(text).to_string())));
    lines
        .into_iter()
        .chain(stops)
        .filter_map(|(name, value)| Some(format!("{name} {}", value?)))
        .collect::<Vec<_>>()
        .join("\n")
}

pub(super) fn read_name(_: &App, body: &Field) -> Result<String, ApiError> {
    let (model, name) = (body.get("model"), body.get("name"));
    // Ollama's own command line sends both, and leaves one empty.
    let given = if *model.value == "" && name.is_set() { name } else { model.or(name) };
    Ok(given.required_text()?.to_owned())
}

pub(super) async fn show(app: App, name: String) -> Result<Json<Value>, ApiError> {
    let (card, tokenizer) = (app.card(&name).await?, app.tokenizer(&name).await?);
    let reasons = app.templates.with(tokenizer.vocabulary(), false, |template| Ok(template.supports_reasoning())).await;
    let (abilities, generates) = (card.abilities(), !card.model.only_embeds());
    let capabilities = [
        ("embedding", !generates && abilities.reranking.is_none()),
        ("completion", generates),
        ("tools", generates && reasons.is_ok()),
        ("thinking", generates && reasons.is_ok_and(|reasons| reasons)),
        ("insert", generates && crate::infill::is_known(tokenizer.vocabulary())),
        ("vision", abilities.tower.is_some()),
    ];
    let capabilities = Vec::from_iter(capabilities.into_iter().filter_map(|(name, has)| has.then_some(name)));
    let (architecture, config) = (card.architecture(), &card.model.config);
    let sizes = [
        ("context_length", card.context()),
        ("embedding_length", config.hidden),
        ("block_count", config.depth()),
        ("attention.head_count", config.attending().map_or(0, |mixer| mixer.heads())),
        ("vocab_size", config.vocabulary),
    ];
    let mut info: Map<_, _> = sizes.iter().map(|&(key, size)| (format!("{architecture}.{key}"), size.into())).collect();
    info.insert("general.architecture".to_owned(), architecture.into());
    info.insert("general.basename".to_owned(), card.name.as_str().into());
    let named = card.named.as_ref();
    Ok(Json(json!({
        "modelfile": "", "parameters": parameters(&model_sampling(tokenizer.vocabulary(), named), named),
        "system": named.and_then(|named| named.defaults.system.as_deref()).unwrap_or_default(),
        "template": tokenizer.vocabulary().chat_template.as_deref().unwrap_or_default(),
        "details": details(&card), "model_info": info, "capabilities": capabilities,
        "modified_at": rfc3339(Duration::from_secs(card.modified)),
    })))
}
