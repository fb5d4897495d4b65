//! Getting a model from the hub.

use crate::hub::Repository;
use crate::transfer::Transfer;
use crate::writer::EntryWriter;
use crate::{Error, LocalModel, ModelName, Progress, Store};

impl Store {
    /// Finds the model, or else downloads it: at `revision` if that is given and the hub still has it, else at the one
    /// at which an earlier attempt began, else at the head of the main branch.
    pub async fn fetch(
        &self,
        name: &ModelName,
        revision: Option<&str>,
        progress: &Progress,
    ) -> Result<LocalModel, Error> {
        let (store, name, revision) = (self.clone(), name.clone(), revision.map(str::to_owned));
        let work = move |progress: &Progress| {
            if let Some(whole) = store.examine(&name, false, progress)? {
                return Ok(whole.local);
            }
            store.download(&name, revision, progress)?;
            store.find(&name)?.ok_or_else(|| Error::Vanished { model: name.to_string() })
        };
        progress.apart(work).await
    }

    fn download(&self, name: &ModelName, revision: Option<String>, progress: &Progress) -> Result<(), Error> {
        let repo = self.repository_of(name)?;
        let (repository, runtime) = (Repository::new(&self.0.config, repo)?, progress.runtime()?);
        let latest = runtime.block_on(repository.latest(name.tag()))?;
        let writer = EntryWriter::begin(self, name, &latest, progress)?;
        if writer.entry.whole()?.is_some() {
            return Ok(());
        }
        let pinned = revision.or(writer.entry.begun()?.into_iter().next().map(|begun| begun.revision));
        let earlier = match pinned.filter(|pinned| *pinned != latest.revision) {
            Some(pinned) => runtime.block_on(repository.at(&pinned, name.tag()))?,
            None => None,
        };
        let manifest = earlier.filter(|earlier| earlier.variant() == latest.variant()).unwrap_or(latest);
        writer.run(&manifest, |name, partial, recount| {
            let (revision, file, received) = (&manifest.revision, &manifest.files[name], &self.0.from_hub);
            let transfer = Transfer { repository: &repository, revision, name, file, progress, received };
            runtime.block_on(transfer.complete(partial, recount))
        })
    }
}
