//! An opened model: its description, and reads of any slice of any weight.

use crate::files::{Disk, is_json};
use crate::quantize::Recipe;
use crate::read::{Place, Reader, Storage};
use crate::shard_file::{self, Held};
use crate::source::Source;
use crate::{Error, Files, Model, Problem, Slice, Weight, gguf, safetensors};
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub struct Checkpoint {
    path: PathBuf,
    model: Model,
    storage: Storage,
    held: BTreeMap<Weight, Vec<Held>>,
}

impl Checkpoint {
    /// Reads the headers of a safetensors folder, a GGUF file or any part of one, or a shard file.
    ///
    /// `quantize` names a type for safetensors. A shard file keeps the description that it was made with.
    pub fn open(path: &Path, quantize: Option<&str>) -> Result<Self, Error> {
        let recipe = Recipe::of(quantize).map_err(|problem| problem.at(path))?;
        let source = if path.is_dir() {
            safetensors::open(&Disk, path)?
        } else if let Some((model, held)) = shard_file::open(path).map_err(|problem| problem.at(path))? {
            return Ok(Self::new(path, model, Storage::new(vec![path.to_owned()], None), held));
        } else {
            gguf::open(&Disk, path, recipe.as_ref())?
        };
        Ok(Self::whole(path, source, recipe.as_ref(), None))
    }

    /// The same through `files`, for headers and weights alike. `path` is a `config.json`, or GGUF.
    ///
    /// A slice that is narrower than its weight may take a read for each row.
    pub fn open_files(files: Arc<dyn Files + Send + Sync>, path: &Path, quantize: Option<&str>) -> Result<Self, Error> {
        let recipe = Recipe::of(quantize).map_err(|problem| problem.at(path))?;
        let source = match path.parent().filter(|_| is_json(path)) {
            Some(folder) => safetensors::open(&*files, folder)?,
            None => gguf::open(&*files, path, recipe.as_ref())?,
        };
        Ok(Self::whole(path, source, recipe.as_ref(), Some(files)))
    }

    fn whole(
        path: &Path,
        source: Source,
        recipe: Option<&Recipe>,
        files: Option<Arc<dyn Files + Send + Sync>>,
    ) -> Self {
        let (model, Source { paths, places, .. }) = (source.model(recipe), source);
        let hold = |(weight, place)| {
            let place = Place { stored: model.tensors[&weight].stored, ..place };
            Held { weight, slice: model.whole(weight), place }
        };
        let held = places.into_iter().map(hold).collect();
        Self::new(path, model, Storage::new(paths, files), held)
    }

    fn new(path: &Path, model: Model, storage: Storage, slices: Vec<Held>) -> Self {
        let mut held = BTreeMap::<_, Vec<_>>::new();
        slices.into_iter().for_each(|slice| held.entry(slice.weight).or_default().push(slice));
        Self { path: path.to_owned(), model, storage, held }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    /// How many bytes of weights have been taken from the files.
    pub fn bytes_read(&self) -> u64 {
        self.storage.bytes_read()
    }

    /// Whether this is `model`, and `read` serves all of `slices`. It reads nothing.
    pub fn covers(&self, model: &Model, slices: &[(Weight, Slice)]) -> bool {
        self.model == *model && slices.iter().all(|(weight, slice)| self.find(*weight, slice).is_some())
    }

    /// Every slice that it holds, in the order of `Layout::slices`.
    pub fn slices(&self) -> Vec<(Weight, Slice)> {
        self.held.values().flatten().map(|held| (held.weight, held.slice.clone())).collect()
    }

    /// Hands `sink` `slice` in the weight's stored type, in order and in whole rows, about a MiB at a time.
    ///
    /// The slice must lie within the weight and on block boundaries, as those of a `Shard` do.
    pub fn read(&self, weight: Weight, slice: &Slice, mut sink: impl FnMut(&[u8])) -> Result<(), Error> {
        let absent = || Problem::Absent(format!("{slice} of {weight:?}")).at(&self.path);
        let found = self.find(weight, slice).ok_or_else(absent)?;
        found.iter().try_for_each(|(held, within)| held.place.read(&self.storage, within, &mut sink))
    }

    /// Fills `bytes` from `skipped` bytes into a slice that is not empty, with no copy in between if its file allows.
    pub(crate) fn read_into(
        &self,
        weight: Weight,
        slice: &Slice,
        mut skipped: usize,
        bytes: &mut [u8],
    ) -> Result<(), Error> {
        if let Some([(held, within)]) = self.find(weight, slice).as_deref()
            && let Some(start) = held.place.run_of(within)
        {
            return Reader::new(&self.storage).fill(start.file, start.offset + skipped as u64, bytes);
        }
        let mut filled = 0;
        self.read(weight, slice, |piece| {
            let piece = &piece[std::mem::take(&mut skipped)..];
            let taken = piece.len().min(bytes.len() - filled);
            bytes[filled..][..taken].copy_from_slice(&piece[..taken]);
            filled += taken;
        })
    }

    /// The held slices that make up `slice`, with the part of each. They may divide it only between matrices.
    fn find(&self, weight: Weight, slice: &Slice) -> Option<Vec<(&Held, Slice)>> {
        self.model.stored(weight, slice)?;
        let (Slice([columns, rows, matrices]), mut found) = (slice, Vec::new());
        let mut next = if slice.is_empty() { matrices.end } else { matrices.start };
        while next < matrices.end {
            let first = Slice([columns.clone(), rows.clone(), next..next + 1]);
            let held = self.held.get(&weight)?.iter().find(|held| held.slice.contains(&first))?;
            let end = matrices.end.min(held.slice.0[2].end);
            let within = |axis: usize, range: &Range<usize>| {
                range.start - held.slice.0[axis].start..range.end - held.slice.0[axis].start
            };
            found.push((held, Slice([within(0, columns), within(1, rows), within(2, &(next..end))])));
            next = end;
        }
        Some(found)
    }
}
