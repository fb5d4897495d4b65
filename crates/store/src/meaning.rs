//! Which of the files that are here already a short name means.

use std::path::PathBuf;

use pyrosome_checkpoint::{Checkpoint, Problem};
use serde::{Deserialize, Serialize};

use crate::found::Origin;
use crate::hash::fingerprint;
use crate::{Error, Location, ModelName, Shorthand, Store, choice, disk, variant};

/// The record that a short name was resolved. It holds for as long as some node has files of its model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    pub name: String,
    pub model: ModelName,
    /// On any clock that the nodes share. Of two that hold, the earlier counts.
    pub since: u64,
}

/// What one machine has that a short name could mean.
#[derive(Default, Serialize, Deserialize)]
pub struct Candidates {
    pub binding: Option<Binding>,
    /// A folder has a model of that very name.
    pub has_own: bool,
    /// Why Ollama's model of that name does not count.
    pub passed_over: Option<String>,
    /// The whole variants of its repository.
    pub variants: Vec<ModelName>,
}

impl Candidates {
    /// `None` if the hub has to be asked. Bindings that no longer hold have been taken out.
    pub fn meaning(name: &ModelName, all: &[Self]) -> Option<ModelName> {
        let bound = all.iter().filter_map(|one| one.binding.as_ref()).min_by_key(|binding| binding.since);
        let variants = all.iter().flat_map(|one| &one.variants);
        let own = all.iter().any(|one| one.has_own).then_some(name);
        let best = variants.min_by_key(|variant| (choice::rank_of(variant), variant.to_string()));
        bound.map(|binding| &binding.model).or(own).or(best).cloned()
    }
}

impl Store {
    fn binding_path(&self, name: &str) -> PathBuf {
        self.0.entries.root.join("names").join(format!("{}.json", fingerprint(name)))
    }

    pub fn bind(&self, binding: &Binding) -> Result<(), Error> {
        self.0.entries.mark_format()?;
        disk::write_json(&self.binding_path(&binding.name), binding)
    }

    /// Also those that no longer hold.
    pub fn bindings(&self) -> Result<Vec<Binding>, Error> {
        let folder = self.0.entries.root.join("names");
        let files = disk::list(&folder)?.files.into_iter().filter(|file| file.ends_with(".json"));
        files.filter_map(|file| disk::read_json(&folder.join(file)).transpose()).collect()
    }

    /// Whether any of the model is here: all of it, shards, or an unfinished download.
    pub fn has_any(&self, model: &ModelName) -> Result<bool, Error> {
        Ok(self.locate(model)?.is_some() || self.bytes_begun(model) > 0 || self.shards(model)?.is_some())
    }

    pub fn candidates(&self, name: &ModelName) -> Result<Candidates, Error> {
        let Some(Shorthand { name: key, repo, tag }) = Shorthand::of(name) else { return Ok(Candidates::default()) };
        let mut candidates = Candidates { binding: disk::read_json(&self.binding_path(&key))?, ..Default::default() };
        let own = if matches!(name, ModelName::Named { .. }) { self.locate(name) } else { Ok(None) };
        match own {
            Ok(Some(found)) if matches!(found.origin, Origin::App(Location::Ollama)) => {
                match Checkpoint::open(&found.local.path, None).map_err(|error| error.problem) {
                    Err(Problem::Unsupported(reason)) => candidates.passed_over = Some(reason),
                    _ => candidates.has_own = true,
                }
            }
            // A checkpoint folder takes any tag for a type to quantize to.
            Ok(Some(found)) => {
                candidates.has_own = found.local.quantize.is_none_or(|tag| variant::is_quantization(&tag))
            }
            Ok(None) | Err(Error::UnknownTag { .. } | Error::TagOnGguf { .. }) => {}
            Err(Error::NotAModel { .. }) => {}
            Err(error @ Error::Disk { .. }) => return Err(error),
            // It is the user's to say which of the folder's models is meant.
            Err(_) => candidates.has_own = true,
        }
        candidates.variants = if tag.is_some() {
            let exact = ModelName::Hub { repo, tag };
            Vec::from_iter(self.locate(&exact)?.map(|_| exact))
        } else {
            let listed = self.list().into_iter().filter_map(|listed| ModelName::parse(&listed).ok());
            listed.filter(|listed| listed.untagged().eq_ignore_ascii_case(&repo)).collect()
        };
        Ok(candidates)
    }

    /// What a name means on this machine alone. Any but a short name with files here means itself.
    pub fn meaning(&self, name: &ModelName) -> Result<ModelName, Error> {
        let mut own = self.candidates(name)?;
        if let Some(binding) = &own.binding
            && !self.has_any(&binding.model)?
        {
            own.binding = None;
        }
        Ok(Candidates::meaning(name, &[own]).unwrap_or_else(|| name.clone()))
    }
}
