//! What rank 0 needs beside its shard: the tokenizer, the chat templates and the settings.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::entries::StoreEntry;
use crate::hash::{CHUNK, fingerprint, of_chunk};
use crate::peer::{Item, Receiver};
use crate::variant::{self, Variant};
use crate::{Content, Error, LocalModel, ModelName, RankFiles, Stamp, Store, disk};

const GGUF_VOCABULARY: &str = "vocabulary.gguf";

/// By file name.
type Fingerprints = BTreeMap<String, String>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Condition {
    Sound,
    /// No hashes say what the files should be.
    Unchecked,
    Damaged,
}

impl StoreEntry {
    fn vocabulary(&self) -> PathBuf {
        self.shards().join("vocabulary")
    }

    fn fingerprints_path(&self) -> PathBuf {
        self.shards().join("vocabulary.json")
    }

    /// Of the model that the shards and the vocabulary were taken from.
    pub(crate) fn shard_content(&self) -> Result<Option<Content>, Error> {
        disk::read_json(&self.shards().join("content.json"))
    }

    /// The files are small, so they are read every time.
    pub(crate) fn vocabulary_condition(&self) -> Result<Condition, Error> {
        let (folder, mut found) = (self.vocabulary(), Fingerprints::new());
        for file in disk::files_and_subfolders(&folder)? {
            found.extend(disk::read(&folder.join(&file))?.map(|bytes| (file, fingerprint(bytes))));
        }
        Ok(match disk::read_json::<Fingerprints>(&self.fingerprints_path())? {
            Some(expected) if expected == found => Condition::Sound,
            None if !found.is_empty() => Condition::Unchecked,
            _ => Condition::Damaged,
        })
    }

    /// Fetches the vocabulary, and notes whose shards the entry holds. Those of other weights go.
    pub(crate) fn take_vocabulary(
        &self,
        name: &ModelName,
        content: &Content,
        receiver: &mut Receiver,
    ) -> Result<(), Error> {
        let changed = || Error::Peer { model: name.to_string(), cause: "its files have changed".to_owned() };
        let index = Some(receiver.index()?).filter(|index| index.content().is_same(content)).ok_or_else(changed)?;
        if self.shard_content()?.is_none_or(|own| own.weights != content.weights) {
            disk::remove(&self.shards())?;
        }
        disk::write_json(&self.shards_manifest_path(), &index.manifest.clone().for_copy_of(name))?;
        let (draft, mut fingerprints) = (disk::with_suffix(&self.vocabulary(), ".draft"), Fingerprints::new());
        disk::remove(&draft)?;
        let mut keep = |file: &str, bytes: Vec<u8>| {
            fingerprints.insert(file.to_owned(), fingerprint(&bytes));
            disk::write_safely(&draft.join(file), &bytes)
        };
        match index.manifest.variant() {
            Variant::Gguf(_) => keep(GGUF_VOCABULARY, receiver.bytes(&Item::Vocabulary)?)?,
            Variant::Checkpoint => {
                let is_needed = |file: &&String| !variant::is_weights(file) && *file != variant::WEIGHT_INDEX;
                for file in index.manifest.files.keys().filter(is_needed) {
                    let bytes = receiver.bytes(&Item::File(file.clone()))?;
                    if !bytes.chunks(CHUNK as usize).map(of_chunk).eq(index.chunks[file].iter().copied()) {
                        return Err(changed());
                    }
                    keep(file, bytes)?;
                }
            }
        }
        // Wherever this is interrupted, what is left counts as damaged or as another model's.
        disk::remove(&self.vocabulary())?;
        disk::write_json(&self.shards().join("content.json"), content)?;
        disk::write_json(&self.fingerprints_path(), &fingerprints)?;
        disk::move_file(&draft, &self.vocabulary())
    }
}

impl Store {
    /// What the tokenizer of a rank with a shard opens. `None` if it is gone, damaged or another model's.
    pub fn hold_vocabulary(&self, name: &ModelName, content: &Content) -> Result<Option<RankFiles>, Error> {
        let Some(entry) = self.entry_with_shards(name)? else { return Ok(None) };
        let (in_use, folder) = (entry.hold()?, entry.vocabulary());
        let stamp = Stamp::of(disk::files_and_subfolders(&folder)?.iter().map(|file| folder.join(file)).collect())?;
        let is_right = entry.shard_content()?.is_some_and(|own| own.is_same(content))
            && entry.vocabulary_condition()? != Condition::Damaged;
        let path = if entry.is_checkpoint() { folder } else { folder.join(GGUF_VOCABULARY) };
        Ok(is_right.then_some(RankFiles { weights: LocalModel { path, quantize: None }, stamp, _in_use: in_use }))
    }
}
