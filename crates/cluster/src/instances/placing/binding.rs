//! An instance that has served stays with its files. Only the user's own act binds it to others: replacing them on a
//! node that held them, or loading it again after it has failed.

use super::Placer;
use super::survey::Survey;
use crate::error::Error;
use crate::files::{Depth, Identity, WholeCopy, key_of};
use crate::instances::ledger::Record;
use crate::instances::snapshot::Snapshot;
use crate::instances::status::InstanceState;
use pyrosome_store::ModelName;
use std::time::Duration;

/// How long `load` waits for an instance's coordinator to notice a replacement too.
const NOTICE_DEADLINE: Duration = Duration::from_secs(10);

impl WholeCopy {
    fn identity(&self) -> Identity {
        Identity::default().with_copy(&self.signature, &self.place)
    }
}

impl Survey {
    /// The originals that are not, or not known to be, the files of `identity`.
    fn strangers(&self, identity: &Identity) -> impl Iterator<Item = (&String, &WholeCopy)> {
        self.all_wholes().filter(|(_, whole)| whole.is_original && !identity.matches(&whole.signature))
    }

    fn has_copy_of(&self, identity: &Identity) -> bool {
        self.all_wholes().any(|(_, whole)| identity.matches(&whole.signature))
    }

    /// Whether a copy has to be read before `bind` can decide.
    fn is_in_doubt(&self, identity: &Identity) -> bool {
        let is_unread = |whole: &WholeCopy| whole.signature.content.is_none() && !identity.matches(&whole.signature);
        let mut unread = self.all_wholes().filter(|(_, whole)| is_unread(whole));
        identity.content.is_some()
            && unread.any(|(node, _)| identity.holders.contains(node) || !self.has_copy_of(identity))
    }

    /// From here on only copies and shards of `identity` count. Says whether there are any.
    pub fn keep_to(&mut self, mut identity: Identity) -> bool {
        identity.learn(self.all_wholes().map(|(_, whole)| &whole.signature));
        let whole =
            self.all_wholes().find(|(_, whole)| identity.matches(&whole.signature)).map(|(_, whole)| &whole.model);
        let shards = self.all_shard_sets().find(|(_, shards)| identity.has_content(Some(&shards.content)));
        let model = whole.or(shards.map(|(_, shards)| &shards.model)).cloned();
        (self.content, self.bound) = (identity.content.clone(), Some(identity));
        model.map(|model| self.model = model).is_some()
    }

    /// Settles whether the instance stays with `identity`, follows a replacement, or is free to take any copy.
    fn bind(&mut self, name: &ModelName, identity: Identity) -> Result<(), Error> {
        let replacement = self.strangers(&identity).find(|(node, _)| identity.holders.contains(*node));
        if let Some(replacement) = replacement.map(|(_, whole)| whole.identity()) {
            self.keep_to(replacement);
            self.is_replaced = true;
            return Ok(());
        }
        if !self.has_copy_of(&identity) {
            if let Some(error) = self.failure_among(&identity.holders) {
                return Err(error.clone());
            }
            // A hub's other revision is still that model. So may be a copy that nothing can be compared with.
            if self.all_wholes().next().is_some() && (self.has_revisions || identity.content.is_none()) {
                return Ok(());
            }
        }
        if self.keep_to(identity) {
            return Ok(());
        }
        let refusal = self.other_files().map(|reason| Error::Placement { model: name.to_string(), reason });
        Err(refusal.unwrap_or_else(|| Error::UnknownModel(name.to_string())))
    }

    /// Adds to a refusal what `other_files` says.
    pub fn explain(&self, mut error: Error) -> Error {
        if let (Error::Placement { reason, .. }, Some(more)) = (&mut error, self.other_files()) {
            *reason += &format!("; {more}");
        }
        error
    }

    /// Names both copies, if a node is left out for having other files.
    fn other_files(&self) -> Option<String> {
        let identity = self.bound.as_ref().filter(|_| !self.has_revisions)?;
        let other = self.strangers(identity).find(|(_, whole)| whole.signature.content.is_some())?.1.identity();
        Some(format!(
            "it runs on {identity}, and {other} is another model; bring the first back, or name the model in \
             `pyrosome load` to take what is there now"
        ))
    }
}

impl Placer {
    /// The nodes' files as they matter to this instance.
    pub(super) async fn survey_for(&self, Record { spec, assignment, .. }: &Record) -> Result<Survey, Error> {
        let mut survey = Survey::take(&self.mesh, &spec.model, Depth::Weights, spec.options.engine).await?;
        let Some(mut identity) = assignment.identity.clone().filter(|_| assignment.served) else { return Ok(survey) };
        identity.learn(survey.all_wholes().map(|(_, whole)| &whole.signature));
        if survey.is_in_doubt(&identity) {
            survey = Survey::take(&self.mesh, &spec.model, Depth::Content, spec.options.engine).await?;
        }
        survey.bind(&spec.model, identity)?;
        Ok(survey)
    }

    /// If the files of a ready instance have just been replaced, waits until it takes no more requests on the old ones.
    pub async fn await_replacement(&self, model: &ModelName) {
        let key = key_of(model);
        let ready_run = |cluster: &Snapshot| {
            cluster.epoch_of(&key).filter(|_| cluster.state_of(&key) == Some(InstanceState::Ready))
        };
        let ready = |cluster: Snapshot| ready_run(&cluster).zip(cluster.ledger.get(&key).cloned());
        let Some((epoch, record)) = ready(self.registry.snapshot()) else { return };
        if self.survey_for(&record).await.is_ok_and(|survey| survey.is_replaced) {
            self.registry.until(NOTICE_DEADLINE, |cluster| (ready_run(cluster) != Some(epoch)).then_some(())).await;
        }
    }
}
