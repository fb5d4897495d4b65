//! A thinking block's signature. Clients send it back unread, and some drop a block that has none.

use crate::fields::Field;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// For a block that shows its text.
pub(super) const BLANK: &str = "unsigned";
const PREFIX: &str = "thinking:";

/// For a block whose text the client does not want to see, and the model will need again.
pub(super) fn carrying(thinking: &str) -> String {
    format!("{PREFIX}{}", BASE64_STANDARD.encode(thinking))
}

pub(super) fn thinking_in(block: &Field) -> String {
    let encoded = block.value["signature"].as_str().and_then(|signature| signature.strip_prefix(PREFIX));
    let carried = encoded.and_then(|text| String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok());
    carried.unwrap_or_else(|| block.value["thinking"].as_str().unwrap_or_default().to_owned())
}
