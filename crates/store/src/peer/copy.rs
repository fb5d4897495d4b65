//! Taking a whole model from other nodes.

use super::{Item, Peer, Receiver};
use crate::writer::EntryWriter;
use crate::{Error, ModelName, Progress, Store};

impl Store {
    /// Makes the store's copy equal to that of the first of `peers` that answers, or to the one with these `weights`.
    /// It goes on from whatever an earlier copy or download has left.
    pub async fn copy(
        &self,
        name: &ModelName,
        weights: Option<&str>,
        peers: Vec<Peer>,
        progress: &Progress,
    ) -> Result<(), Error> {
        name.check()?;
        let (store, name, weights) = (self.clone(), name.clone(), weights.map(str::to_owned));
        let work = move |progress: &Progress| {
            let mut receiver = Receiver::new(&store, &name, weights, peers, progress);
            let index = receiver.index()?;
            let manifest = index.manifest.for_copy_of(&name);
            EntryWriter::begin(&store, &name, &manifest, progress)?.run(&manifest, |file, partial, recount| {
                let hashes = &index.chunks[file];
                partial.retain(|chunk, hash| hashes[chunk] == hash)?;
                recount(partial);
                receiver.fill(&Item::File(file.to_owned()), partial, Some(hashes))
            })
        };
        progress.apart(work).await
    }
}
