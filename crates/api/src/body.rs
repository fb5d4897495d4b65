//! JSON request bodies, bounded in shape.

use crate::intake::MAX_BYTES;
use crate::{ApiError, blocking};
use axum::extract::Request;
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use std::borrow::Cow;

const MAX_DEPTH: usize = 100;
/// A parsed value takes up to 36 times its bytes, so their number has a limit of its own.
const MAX_VALUES: usize = 1 << 20;
/// These take several times as much as other values.
const MAX_FIELDS_AND_LISTS: usize = 1 << 17;
/// Four for each message that a request may have. The smallest takes some 400 bytes once it is parsed.
const MAX_OBJECTS: usize = 1 << 17;

/// Parses a body and gives it to `read`, on another thread, so that neither holds up the tokens of others.
///
/// Any content type will do, since `curl -d` sets none that fits. The Origin check keeps web forms out.
pub(crate) async fn read<B: DeserializeOwned, T: Send + 'static>(
    request: Request,
    read: impl FnOnce(B) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    if request.headers().get("content-encoding").is_some_and(|encoding| encoding != "identity") {
        let message = "the body has a Content-Encoding, which is not supported; send it uncompressed";
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "compressed_body", message));
    }
    let bytes = axum::body::to_bytes(request.into_body(), MAX_BYTES).await.map_err(ApiError::invalid)?;
    blocking(move || {
        let body = parse(&bytes)?;
        drop(bytes);
        read(body)
    })
    .await
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, ApiError> {
    let invalid =
        |error: &dyn std::fmt::Display| ApiError::invalid(format!("the body is not a valid request: {error}"));
    check_shape(bytes).map_err(|problem| invalid(&problem))?;
    let bytes = &*without_lone_surrogates(bytes);
    let mut json = serde_json::Deserializer::from_slice(bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes));
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| invalid(&error))?;
    json.end().map_err(|error| invalid(&error))?;
    Ok(value)
}

/// JavaScript writes half of an emoji where it has cut a string. JSON allows that, and serde_json does not.
fn without_lone_surrogates(bytes: &[u8]) -> Cow<'_, [u8]> {
    const ESCAPE_BYTES: usize = 6;
    let unit = |at: usize| {
        let digits = bytes.get(at..at + ESCAPE_BYTES)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut mended, mut at) = (Cow::from(bytes), 0);
    while let Some(skipped) = bytes.get(at..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        at += skipped;
        at += match unit(at) {
            Some(0xD800..0xDC00) if matches!(unit(at + ESCAPE_BYTES), Some(0xDC00..0xE000)) => 2 * ESCAPE_BYTES,
            Some(0xD800..0xE000) => {
                mended.to_mut()[at..at + ESCAPE_BYTES].copy_from_slice(b"\\ufffd");
                ESCAPE_BYTES
            }
            _ => 2,
        };
    }
    mended
}

/// Counts without building anything. What is not JSON is left to the parser.
fn check_shape(bytes: &[u8]) -> Result<(), String> {
    let (mut depth, mut values, mut objects, mut fields_and_lists, mut in_string) = (0_usize, 0, 0, 0, false);
    let mut rest = bytes.iter();
    while let Some(byte) = rest.next() {
        match (byte, in_string) {
            (b'\\', true) => _ = rest.next(),
            (b'"', _) => in_string = !in_string,
            (b'[', false) => (depth, values, fields_and_lists) = (depth + 1, values + 1, fields_and_lists + 1),
            (b'{', false) => (depth, values, objects) = (depth + 1, values + 1, objects + 1),
            (b':', false) => fields_and_lists += 1,
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            (b',', false) => values += 1,
            _ => {}
        }
        if fields_and_lists > MAX_FIELDS_AND_LISTS {
            return Err(format!("it has more than {MAX_FIELDS_AND_LISTS} fields and lists"));
        }
        if objects > MAX_OBJECTS {
            return Err(format!("it has more than {MAX_OBJECTS} objects"));
        }
        if depth > MAX_DEPTH {
            return Err(format!("it nests deeper than {MAX_DEPTH} levels"));
        }
        if values > MAX_VALUES {
            return Err(format!("it has more than {MAX_VALUES} values"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_and_commas_in_text_count_for_nothing() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(check_shape(nested(MAX_DEPTH).as_bytes()).is_ok());
        assert!(check_shape(nested(MAX_DEPTH + 1).as_bytes()).is_err());
        let text = format!("\\\"{}{}\\", nested(500), ",".repeat(MAX_VALUES + 1));
        assert!(check_shape(serde_json::json!([text, text]).to_string().as_bytes()).is_ok());
        assert!(check_shape(format!("[{}0]", "0,".repeat(MAX_VALUES)).as_bytes()).is_err());
    }
}
