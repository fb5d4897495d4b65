//! The safetensors container: a length, a JSON table of tensors, and their bytes.

use crate::error::quoted;
use crate::source::{self, Entries, Entry};
use crate::{DataType, Problem};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize)]
struct Listed {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

pub(super) fn read(file: &File, file_bytes: u64, file_index: usize) -> Result<Entries, Problem> {
    let mut length = [0; 8];
    file.read_exact_at(&mut length, 0)?;
    if &length == b"version " {
        return Err(Problem::Truncated("it is a Git LFS pointer, not the weights".into()));
    }
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(Problem::Corrupt(format!("its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}")));
    }
    let data_start = 8 + length;
    if data_start > file_bytes {
        return Err(Problem::Truncated(format!("it ends inside its header, after {file_bytes} bytes")));
    }
    let mut json = vec![0; length as usize];
    file.read_exact_at(&mut json, 8)?;
    let malformed = |error: serde_json::Error| Problem::Corrupt(format!("its header is malformed ({error})"));
    let table: BTreeMap<String, &RawValue> = serde_json::from_slice(&json).map_err(malformed)?;

    let mut entries = Entries::new();
    for (name, listed) in table.into_iter().filter(|(name, _)| name != "__metadata__") {
        let Listed { dtype, shape, data_offsets: [start, end] } =
            serde_json::from_str(listed.get()).map_err(malformed)?;
        let data_type =
            DataType::from_name(&dtype).filter(|data_type| data_type.block_values() == 1).ok_or_else(|| {
                Problem::Unsupported(format!("tensor {} is {}, not BF16, F16 or F32", quoted(&name), quoted(&dtype)))
            })?;
        let shape = source::shape(&name, shape.into_iter().rev())?;
        let entry = Entry { file: file_index, offset: data_start.saturating_add(start), data_type, shape };
        if end.checked_sub(start) != Some(entry.bytes()) {
            return Err(Problem::Corrupt(format!("the shape of tensor {} does not match its size", quoted(&name))));
        }
        entries.insert(name, entry);
    }
    source::check_extents(&entries, file_bytes)?;
    Ok(entries)
}
