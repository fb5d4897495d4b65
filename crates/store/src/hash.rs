//! The hub's hashes of whole files, and our own of each chunk.

use ring::digest::{self, Context};
use twox_hash::XxHash3_64;

/// The unit in which files are checked, repaired and sent between nodes.
pub(crate) const CHUNK: u64 = 1 << 20;

/// It guards against accidents, at many times the speed of any link. TLS and the hub's hash guard against strangers.
pub(crate) fn of_chunk(bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot(bytes)
}

/// 32 hexadecimal digits that stand for `bytes`.
pub(crate) fn fingerprint(bytes: impl AsRef<[u8]>) -> String {
    hex(&digest::digest(&digest::SHA256, bytes.as_ref()).as_ref()[..16])
}

/// The hash of a file that no hub has vouched for.
pub(crate) fn of_chunks(size: u64, chunks: &[u64]) -> String {
    fingerprint([size].iter().chain(chunks).flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>())
}

/// The state before a file's first byte, if `hash` is a hub's: the SHA-256 of a large file, or Git's id of a small one.
pub(crate) fn start_as_hub(hash: &str, size: u64) -> Option<Context> {
    match hash.len() {
        64 => Some(Context::new(&digest::SHA256)),
        40 => {
            let mut context = Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
            context.update(format!("blob {size}\0").as_bytes());
            Some(context)
        }
        _ => None,
    }
}

pub(crate) fn finish(context: Context) -> String {
    hex(context.finish().as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn is_hex(text: &str, lengths: &[usize]) -> bool {
    lengths.contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
