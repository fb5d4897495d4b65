//! A file with only the slices that one rank needs, as a peer sends it.
//!
//! It holds `MAGIC`, the version and the length of the header as little-endian `u32`s, the header in JSON, and then
//! each slice's rows in its stored type, without padding.

use crate::files::{Disk, Window};
use crate::read::{Place, Position};
use crate::{Checkpoint, Error, Model, Problem, Slice, Weight, shard_file_v1};
use serde::{Deserialize, Serialize};
use std::path::Path;

const MAGIC: &[u8; 8] = b"PYRSHARD";
const VERSION: u32 = 2;
const PREFIX_BYTES: usize = 16;
const MAX_HEADER_BYTES: usize = 64 << 20;
const MAX_SLICES: usize = 1 << 18;

#[derive(Serialize, Deserialize)]
struct Header {
    model: Model,
    slices: Vec<(Weight, Slice)>,
}

impl Header {
    fn parse(json: &[u8], version: u32) -> Result<Self, Problem> {
        if version == VERSION {
            return serde_json::from_slice(json).map_err(Problem::malformed);
        }
        let mut header: serde_json::Value = serde_json::from_slice(json).map_err(Problem::malformed)?;
        if let Some(config) = header.pointer_mut("/model/config") {
            *config = serde_json::to_value(shard_file_v1::config(config)?).map_err(Problem::malformed)?;
        }
        Self::deserialize(header).map_err(Problem::malformed)
    }

    /// Where each slice starts if the first does at `start`, and then where the last ends.
    fn offsets(&self, start: usize) -> Result<Vec<u64>, String> {
        if self.slices.len() > MAX_SLICES {
            return Err(format!("{} slices, where the limit is {MAX_SLICES}", self.slices.len()));
        }
        let mut offsets = vec![start as u64];
        for (weight, slice) in &self.slices {
            let stored = self.model.stored(*weight, slice).filter(|_| !slice.is_empty());
            let bytes = slice.bytes(stored.ok_or_else(|| format!("{slice} of {weight:?}, which the model lacks"))?);
            offsets.push(offsets[offsets.len() - 1].saturating_add(bytes as u64));
        }
        Ok(offsets)
    }
}

/// The bytes of a shard file, which depend only on the model's values and the list of slices.
pub struct ShardFile {
    prefix: Vec<u8>,
    header: Header,
    offsets: Vec<u64>,
}

impl ShardFile {
    /// Needs no files, so that a receiver knows the length too. The slices may come from a peer.
    pub fn new(model: &Model, slices: &[(Weight, Slice)]) -> Result<Self, Problem> {
        let header = Header { model: model.clone(), slices: slices.to_vec() };
        let json = serde_json::to_vec(&header).map_err(|error| Problem::Unsupported(error.to_string()))?;
        let prefix = [MAGIC, &VERSION.to_le_bytes()[..], &(json.len() as u32).to_le_bytes(), &json].concat();
        Ok(Self { offsets: header.offsets(prefix.len()).map_err(Problem::Absent)?, prefix, header })
    }

    /// A name for the description and the slices: FNV-1a of the header. Fine-tunes of one model share it.
    pub fn key(&self) -> u64 {
        self.prefix
            .iter()
            .fold(0xCBF2_9CE4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3))
    }

    /// The length of the whole file.
    pub fn bytes(&self) -> u64 {
        self.offsets[self.offsets.len() - 1]
    }

    /// Fills `buffer` from `offset`, as far as the file goes, and says how far that was. Buffers of some MiB suit it.
    ///
    /// `checkpoint` is the whole model, or another shard file that covers the slices.
    pub fn read_at(&self, checkpoint: &Checkpoint, offset: u64, buffer: &mut [u8]) -> Result<usize, Error> {
        if *checkpoint.model() != self.header.model {
            return Err(Problem::Absent("the model that was asked for, but another".into()).at(checkpoint.path()));
        }
        let length = self.bytes().saturating_sub(offset).min(buffer.len() as u64) as usize;
        let prefix = usize::try_from(offset).ok().and_then(|offset| self.prefix.get(offset..)).unwrap_or_default();
        let mut filled = prefix.len().min(length);
        buffer[..filled].copy_from_slice(&prefix[..filled]);
        while filled < length {
            let position = offset + filled as u64;
            let index = self.offsets.partition_point(|&start| start <= position) - 1;
            let (weight, Slice([columns, rows, matrices])) = &self.header.slices[index];
            let row_bytes = self.header.model.tensors[weight].stored.bytes(columns.len());
            let within = (position - self.offsets[index]) as usize;
            let (row, skipped) = (within / row_bytes, within % row_bytes);
            let (matrix, first) = (matrices.start + row / rows.len(), rows.start + row % rows.len());
            let end = rows.end.min(first + (skipped + length - filled).div_ceil(row_bytes));
            let count = ((end - first) * row_bytes - skipped).min(length - filled);
            let slice = Slice([columns.clone(), first..end, matrix..matrix + 1]);
            checkpoint.read_into(*weight, &slice, skipped, &mut buffer[filled..][..count])?;
            filled += count;
        }
        Ok(length)
    }
}

/// A slice that a checkpoint holds. Its place counts from the slice's first column, row and matrix.
pub(crate) struct Held {
    pub weight: Weight,
    pub slice: Slice,
    pub place: Place,
}

/// `None` for a file of another kind.
pub(crate) fn open(path: &Path) -> Result<Option<(Model, Vec<Held>)>, Problem> {
    let mut window = Window::new(&Disk, path)?;
    let start = window.get(0, window.file_bytes.min(MAGIC.len() as u64) as usize)?;
    if start.is_empty() || !MAGIC.starts_with(start) {
        return Ok(None);
    }
    let (words, _) = window.get(MAGIC.len() as u64, 8)?.as_chunks();
    let (version, length) = (u32::from_le_bytes(words[0]), u32::from_le_bytes(words[1]) as usize);
    if !(1..=VERSION).contains(&version) {
        return Err(Problem::Unsupported(format!("it is a shard file of version {version}, not {VERSION}")));
    }
    if length > MAX_HEADER_BYTES {
        return Err(Problem::Corrupt(format!("its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}")));
    }
    let header = Header::parse(window.get(PREFIX_BYTES as u64, length)?, version)?;
    if !header.model.is_valid() {
        return Err(Problem::Corrupt("its header describes an impossible model".into()));
    }
    let offsets = header.offsets(PREFIX_BYTES + length).map_err(|what| Problem::Corrupt(format!("it lists {what}")))?;
    let (end, file_bytes) = (offsets[offsets.len() - 1], window.file_bytes);
    if end != file_bytes {
        let reason = format!("its header describes {end} bytes, but it has {file_bytes}");
        return Err(if end > file_bytes { Problem::Truncated(reason) } else { Problem::Corrupt(reason) });
    }
    let Header { model, slices } = header;
    let held = |((weight, slice), offset): ((Weight, Slice), u64)| {
        let place = Place::plain(Position { file: 0, offset }, model.tensors[&weight].stored, slice.shape());
        Held { weight, slice, place }
    };
    let held = slices.into_iter().zip(offsets).map(held).collect();
    Ok(Some((model, held)))
}
