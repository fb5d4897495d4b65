//! How a request's tokens are drawn. `defaults.rs` fills in what it leaves open.

use super::random;
use crate::ApiError;
use crate::fields::{Field, quoted};
use pyrosome_engine::Sampling;
use pyrosome_vocab::SamplingFields;
use serde_json::json;

const MAX_BIASED_TOKENS: usize = 4096;
const MAX_SAMPLERS: usize = 64;
/// Those of llama.cpp's samplers that can be on here, in the order in which they apply, with their letters.
const SAMPLERS: [(&str, char); 4] = [("penalties", 'e'), ("top_k", 'k'), ("top_p", 'p'), ("min_p", 'm')];

/// The fields that a model's files can set too.
pub(super) fn requested(controls: &Field) -> Result<SamplingFields, ApiError> {
    let number = |name, range| controls.get(name).number(range);
    let repetition = controls.get("repetition_penalty").or(controls.get("repeat_penalty"));
    let window = controls.get("repeat_last_n").integer(-1..=i64::MAX)?;
    let mut fields = SamplingFields {
        temperature: number("temperature", SamplingFields::TEMPERATURES)?,
        top_k: controls.get("top_k").integer(-1..=i64::MAX)?.map(|count| count.max(0) as usize),
        top_p: number("top_p", SamplingFields::PROBABILITIES)?,
        min_p: number("min_p", SamplingFields::PROBABILITIES)?,
        presence_penalty: number("presence_penalty", SamplingFields::ADDED_PENALTIES)?,
        frequency_penalty: number("frequency_penalty", SamplingFields::ADDED_PENALTIES)?,
        repetition_penalty: repetition.number(SamplingFields::REPETITION_PENALTIES)?,
        penalty_window: window.map(|count| usize::try_from(count).unwrap_or(usize::MAX)),
    };
    turn_off_unlisted(&controls.get("samplers").either(["string", "array"])?, &mut fields)?;
    Ok(fields)
}

/// llama.cpp takes a list of names, or a string of letters.
fn turn_off_unlisted(samplers: &Field, fields: &mut SamplingFields) -> Result<(), ApiError> {
    if !samplers.is_used() {
        return Ok(());
    }
    if samplers.value.as_array().is_some_and(|names| names.len() > MAX_SAMPLERS) {
        return Err(samplers.invalid(format!("has over {MAX_SAMPLERS} names; give each once")));
    }
    let (places, has_temperature): (Vec<_>, _) = match samplers.value.as_str() {
        Some(letters) => {
            let place = |letter| SAMPLERS.iter().position(|&(_, own)| own == letter);
            (letters.chars().filter_map(place).collect(), letters.contains('t'))
        }
        None => {
            let name = |item: &Field| Ok(item.required_text()?.trim().to_lowercase().replace('-', "_"));
            let names = samplers.list()?.iter().map(name).collect::<Result<Vec<_>, ApiError>>()?;
            let place = |name: &String| SAMPLERS.iter().position(|&(own, _)| own == name);
            (names.iter().filter_map(place).collect(), names.iter().any(|name| name.starts_with("temp")))
        }
    };
    if !places.is_sorted() {
        return Err(samplers.invalid("has an order that is not supported; use penalties, top_k, top_p, min_p"));
    }
    let [penalties, top_k, top_p, min_p] = [0, 1, 2, 3].map(|place| places.contains(&place));
    fields.penalty_window = if penalties { fields.penalty_window } else { Some(0) };
    fields.top_k = if top_k { fields.top_k } else { Some(0) };
    fields.top_p = if top_p { fields.top_p } else { Some(1.0) };
    fields.min_p = if min_p { fields.min_p } else { Some(0.0) };
    fields.temperature = if has_temperature { fields.temperature } else { Some(1.0) };
    Ok(())
}

/// The dialect's defaults, with the fields that only a request can set.
pub(super) fn base(controls: &Field, mut sampling: Sampling) -> Result<Sampling, ApiError> {
    let fallback = controls.get("fallback_temperature").number(SamplingFields::TEMPERATURES)?;
    sampling.temperature = fallback.unwrap_or(sampling.temperature);
    sampling.seed = seed(controls)?.unwrap_or_else(random);
    sampling.logit_bias = logit_bias(&controls.get("logit_bias"))?;
    sampling.min_tokens = controls.get("min_tokens").integer(0..=i64::MAX)?.unwrap_or(0) as usize;
    Ok(sampling)
}

pub(super) fn seed(controls: &Field) -> Result<Option<u64>, ApiError> {
    let seed = controls.get("seed");
    // Clients of llama.cpp and Ollama send -1 for a random seed.
    let signed = seed.integer(i64::MIN..=i64::MAX)?.filter(|&seed| seed != -1).map(|seed| seed as u64);
    Ok(seed.value.as_u64().or(signed))
}

pub(crate) fn overlay(mut sampling: Sampling, fields: SamplingFields) -> Sampling {
    for (setting, value) in [
        (&mut sampling.temperature, fields.temperature),
        (&mut sampling.top_p, fields.top_p),
        (&mut sampling.min_p, fields.min_p),
        (&mut sampling.presence_penalty, fields.presence_penalty),
        (&mut sampling.frequency_penalty, fields.frequency_penalty),
        (&mut sampling.repetition_penalty, fields.repetition_penalty),
    ] {
        *setting = value.unwrap_or(*setting);
    }
    sampling.top_k = fields.top_k.unwrap_or(sampling.top_k);
    sampling.penalty_window = fields.penalty_window.unwrap_or(sampling.penalty_window);
    sampling
}

fn logit_bias(field: &Field) -> Result<Vec<(u32, f32)>, ApiError> {
    field.note(|| json!({"type": "object"}));
    if !field.is_used() {
        return Ok(Vec::new());
    }
    let entries = field.required_object()?;
    if entries.len() > MAX_BIASED_TOKENS {
        return Err(field.invalid(format!("has {} tokens; send at most {MAX_BIASED_TOKENS}", entries.len())));
    }
    let entry = |key: &String| {
        let token = key.trim().parse().map_err(|_| field.invalid(format!("has {}, not a token id", quoted(key))))?;
        Ok((token, field.get(key).number(-100.0..=100.0)?.unwrap_or(0.0)))
    };
    entries.keys().map(entry).collect()
}
