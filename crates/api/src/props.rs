//! A model's properties, as clients of llama.cpp's server ask for them.

use crate::request::{model_sampling, overlay};
use crate::routes::Routes;
use crate::{ApiError, App};
use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use pyrosome_engine::Sampling;
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
struct Named {
    #[serde(default)]
    model: String,
}

pub(crate) fn routes(routes: &mut Routes) {
    routes.get("/props", props, "The context, template and sampling of the model in ?model=, and loads no weights");
}

async fn props(State(app): State<App>, query: Result<Query<Named>, QueryRejection>) -> Result<Json<Value>, ApiError> {
    let (name, card) = app.named_card(&query.map_err(ApiError::invalid)?.model).await?;
    let tokenizer = app.tokenizer(&name).await?;
    let vocabulary = tokenizer.vocabulary();
    let sampling = overlay(Sampling::default(), model_sampling(vocabulary, card.named.as_ref()));
    let params = json!({
        "temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p, "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty, "frequency_penalty": sampling.frequency_penalty,
        "repeat_penalty": sampling.repetition_penalty, "n_predict": -1,
    });
    Ok(Json(json!({
        "default_generation_settings": {"n_ctx": card.context(), "params": params},
        "total_slots": card.instance.as_ref().map_or(1, |instance| instance.sequences.max(1)),
        "model_alias": name, "model_path": name,
        "modalities": {"vision": card.abilities().tower.is_some(), "audio": false},
        "chat_template": vocabulary.chat_template.as_deref().unwrap_or_default(),
        "bos_token": vocabulary.bos_token.as_deref().unwrap_or_default(),
        "eos_token": vocabulary.eos_token.as_deref().unwrap_or_default(),
        "build_info": concat!("pyrosome ", env!("CARGO_PKG_VERSION")),
    })))
}
