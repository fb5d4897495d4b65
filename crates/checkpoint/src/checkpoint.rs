//! An opened model: its description, and reads of any slice of any weight.

use crate::error::quoted;
use crate::quantize::Recipe;
use crate::source::{Entry, Source};
use crate::{Error, Model, Problem, Slice, TensorInfo, Weight, gguf, safetensors};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

const PIECE_BYTES: usize = 1 << 20;

struct Place {
    entry: Entry,
    /// The weight's first row within each matrix of the entry.
    first_row: usize,
}

pub struct Checkpoint {
    model: Model,
    files: Vec<(PathBuf, File)>,
    places: BTreeMap<Weight, Place>,
    bytes_read: AtomicU64,
}

impl Checkpoint {
    /// Reads the headers of a GGUF file or a safetensors folder. `quantize` names a type for the latter.
    pub fn open(path: &Path, quantize: Option<&str>) -> Result<Self, Error> {
        let recipe = quantize.map(Recipe::parse).transpose().map_err(|problem| problem.at(path))?;
        let source = if path.is_dir() {
            safetensors::open(path)?
        } else if recipe.is_some() {
            return Err(Problem::Unsupported("only safetensors can be quantized while loading".into()).at(path));
        } else {
            gguf::open(path).map_err(|problem| problem.at(path))?
        };
        Self::bind(source, recipe.as_ref()).map_err(|problem| problem.at(path))
    }

    /// Finds every weight that the config implies, and refuses tensors that it does not explain.
    fn bind(source: Source, recipe: Option<&Recipe>) -> Result<Self, Problem> {
        let Source { config, files, entries, name } = source;
        config.validate()?;
        let (mut tensors, mut places, mut explained) = (BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
        for weight in Weight::all(&config) {
            let name = name(&config, weight);
            let Some(entry) = entries.get(&name.tensor) else {
                if weight.is_optional() {
                    continue;
                }
                return Err(Problem::Corrupt(format!("it has no tensor {}", name.tensor)));
            };
            let [columns, rows, matrices] = weight.shape(&config);
            let expected = [columns, rows * name.run.1, matrices];
            if entry.shape != expected {
                let (tensor, shape) = (name.tensor, entry.shape);
                return Err(Problem::Corrupt(format!(
                    "tensor {tensor} is {shape:?}, but its config implies {expected:?}"
                )));
            }
            tensors.insert(weight, TensorInfo::new(weight, columns, entry.data_type, recipe));
            places.insert(weight, Place { entry: entry.clone(), first_row: rows * name.run.0 });
            explained.insert(name.tensor);
        }
        if let Some(extra) = entries.keys().find(|name| !explained.contains(*name)) {
            return Err(Problem::Unsupported(format!(
                "it has a tensor {} that its family does not use",
                quoted(extra)
            )));
        }
        Ok(Self { model: Model { config, tensors }, files, places, bytes_read: AtomicU64::new(0) })
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    /// How many bytes of weights have been read from the files.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }

    /// Hands `sink` the stored bytes of `slice`, in order and in whole rows. Nothing else is read.
    ///
    /// The weight must exist, and the slice lie within it and on block boundaries, as those of a `Shard` do.
    pub fn read(&self, weight: Weight, slice: &Slice, mut sink: impl FnMut(&[u8])) -> Result<(), Error> {
        let Place { entry, first_row } = &self.places[&weight];
        let (path, file) = &self.files[entry.file];
        let [columns, rows, matrices] = &slice.0;
        let (stride, width) = (entry.data_type.bytes(entry.shape[0]), entry.data_type.bytes(columns.len()));
        let rows_per_piece = (PIECE_BYTES / width.max(1)).max(1);
        let mut piece = Vec::new();
        for matrix in matrices.clone() {
            for row in rows.clone().step_by(rows_per_piece) {
                piece.resize(rows_per_piece.min(rows.end - row) * width, 0);
                let start = (matrix * entry.shape[1] + first_row + row) * stride + entry.data_type.bytes(columns.start);
                // Whole rows lie together, and partial ones take a read each.
                let run = if width == stride { piece.len() } else { width };
                for (index, bytes) in piece.chunks_mut(run.max(1)).enumerate() {
                    file.read_exact_at(bytes, entry.offset + (start + index * stride) as u64)
                        .map_err(|error| Problem::from(error).at(path))?;
                }
                self.bytes_read.fetch_add(piece.len() as u64, Ordering::Relaxed);
                sink(&piece);
            }
        }
        Ok(())
    }
}
