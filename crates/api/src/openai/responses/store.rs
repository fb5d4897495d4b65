//! Recent responses, in this node's memory. Those used least recently are dropped first.

use crate::fields::quoted;
use crate::{ApiError, lock};
use axum::http::StatusCode;
use serde_json::Value;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

const MAX_RESPONSES: usize = 1024;
const MAX_BYTES: usize = 64 << 20;
/// Enough to refer to several items of every stored response.
const MAX_PARSED_BYTES: usize = 4 * MAX_BYTES;

/// Kept as JSON text, whose size is known and several times smaller.
struct Stored {
    id: String,
    /// Every item of the conversation before the response, so that it outlasts the earlier ones.
    input: String,
    response: String,
}

#[derive(Clone, Default)]
pub(crate) struct Store(Arc<Mutex<VecDeque<Arc<Stored>>>>);

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_default()
}

pub(super) fn items(mut list: Value) -> Vec<Value> {
    list.as_array_mut().map(std::mem::take).unwrap_or_default()
}

fn missing(id: &str) -> ApiError {
    let message = format!(
        "this node has no stored {}; it keeps its last {MAX_RESPONSES} responses, up to {} MiB, until it stops. \
         Send the whole conversation as input",
        quoted(id),
        MAX_BYTES >> 20
    );
    ApiError::new(StatusCode::NOT_FOUND, "response_not_found", message)
}

impl Stored {
    fn bytes(&self) -> usize {
        self.input.len() + self.response.len()
    }
}

impl Store {
    pub(super) fn insert(&self, id: String, input: String, response: &Value) {
        let (new, mut stored) = (Stored { id, input, response: response.to_string() }, lock(&self.0));
        if new.bytes() > MAX_BYTES {
            return;
        }
        stored.push_front(Arc::new(new));
        let mut bytes = 0;
        stored.retain(|entry| {
            bytes += entry.bytes();
            bytes <= MAX_BYTES
        });
        stored.truncate(MAX_RESPONSES);
    }

    fn get(&self, id: &str) -> Result<Arc<Stored>, ApiError> {
        let mut stored = lock(&self.0);
        let entry = stored.iter().position(|entry| entry.id == id).and_then(|index| stored.remove(index));
        entry.inspect(|entry| stored.push_front(entry.clone())).ok_or_else(|| missing(id))
    }

    pub(super) fn remove(&self, id: &str) -> Result<(), ApiError> {
        self.get(id)?;
        lock(&self.0).retain(|entry| entry.id != id);
        Ok(())
    }

    pub(super) fn response(&self, id: &str) -> Result<Value, ApiError> {
        Ok(parse(&self.get(id)?.response))
    }

    /// The conversation up to and including this response.
    pub(super) fn history(&self, id: &str) -> Result<Vec<Value>, ApiError> {
        let stored = self.get(id)?;
        Ok([parse(&stored.input), parse(&stored.response)["output"].take()].into_iter().flat_map(items).collect())
    }

    /// An output item. Its id is its response's, between another prefix and its index.
    /// `parsed` counts the bytes that one request's lookups have cost.
    pub(super) fn item(&self, id: &str, parsed: &mut usize) -> Result<Value, ApiError> {
        let stored =
            self.get(&format!("resp_{}", id.split('_').nth(1).unwrap_or_default())).map_err(|_| missing(id))?;
        *parsed += stored.response.len();
        if *parsed > MAX_PARSED_BYTES {
            let message = "the input's references lead to too much; use previous_response_id";
            return Err(ApiError::new(StatusCode::BAD_REQUEST, "invalid_request", message));
        }
        let output = items(parse(&stored.response)["output"].take());
        output.into_iter().find(|item| item["id"] == id).ok_or_else(|| missing(id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_cannot_multiply_a_large_response() {
        let store = Store::default();
        store.insert("resp_a".into(), String::new(), &serde_json::json!({"output": [{"id": "msg_a_0"}]}));
        assert!(store.item("msg_a_0", &mut 0).is_ok());
        assert!(store.item("msg_a_0", &mut (MAX_PARSED_BYTES - 1)).is_err());
    }

    #[test]
    fn the_least_recently_used_responses_go_when_either_bound_is_passed() {
        let store = Store::default();
        let insert = |id: usize, bytes| store.insert(id.to_string(), " ".repeat(bytes), &Value::Null);
        let kept = |ids: &[usize]| ids.iter().map(|id| store.get(&id.to_string()).is_ok()).collect::<Vec<_>>();
        (0..MAX_RESPONSES).for_each(|id| insert(id, 1));
        assert_eq!(kept(&[0]), [true]);
        insert(5000, 1);
        assert_eq!(kept(&[0, 1, 2, 5000]), [true, false, true, true]);
        insert(5001, MAX_BYTES / 2);
        insert(5002, MAX_BYTES / 2);
        insert(5003, MAX_BYTES);
        assert_eq!(kept(&[5000, 5001, 5002, 5003]), [false, false, true, false]);
    }
}
