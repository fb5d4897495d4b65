//! Finding out before a download whether the model can run, and what would run in its place.

use crate::hub::Repository;
use crate::search::Listing;
use crate::{Error, ModelName, Progress, Store, variant};
use pyrosome_checkpoint::Problem;

/// Of one repository's variants, and of the repositories with conversions. Each takes a few requests.
const CANDIDATES: usize = 3;
/// Variants of about this size are the usual choice.
const USUAL_TAG: &str = "Q4_K_M";

impl Store {
    /// Reads the headers of a hub model that this machine has nothing of, and refuses one that could not be loaded.
    pub async fn check_remote(&self, name: &ModelName, progress: &Progress) -> Result<(), Error> {
        let (store, name) = (self.clone(), name.clone());
        let work = move |progress: &Progress| {
            if store.locate(&name)?.is_some() || store.bytes_begun(&name) > 0 {
                return Ok(());
            }
            let hub = Repository::new(&store.0.config, store.repository_of(&name)?)?;
            let listed = progress.runtime()?.block_on(hub.latest(name.tag()));
            let cause = match listed.and_then(|_| store.read_headers(&name, progress)) {
                Err(Error::Checkpoint(error)) if !matches!(error.problem, Problem::Unreadable(_)) => error.to_string(),
                Err(error @ Error::NotAModel { .. }) => error.to_string(),
                outcome => return outcome.map(drop),
            };
            // The refusal stands whether or not the hub helps with that.
            Err(Error::CannotRun { cause, instead: store.runnable_form(&name, progress).ok().flatten() })
        };
        progress.apart(work).await
    }

    /// Another variant in the repository, the model that it was quantized from, or a GGUF conversion of that.
    fn runnable_form(&self, name: &ModelName, progress: &Progress) -> Result<Option<String>, Error> {
        let (repo, runtime) = (name.untagged(), progress.runtime()?);
        let first_that_runs = |repo: &str| {
            let (_, sizes) = runtime.block_on(Repository::new(&self.0.config, repo).ok()?.sizes()).ok()?;
            let models = variant::models(repo, &sizes.into_keys().collect::<Vec<_>>());
            let mut names: Vec<_> = models.iter().filter_map(|(name, _)| ModelName::parse(name).ok()).collect();
            names.retain(|other| other != name);
            names.sort_by_key(|name| name.tag() != Some(USUAL_TAG));
            let runs = |name: &ModelName| self.read_headers(name, progress).is_ok();
            names.into_iter().take(CANDIDATES).find(runs).map(|name| name.to_string())
        };
        if let Some(own) = first_that_runs(&repo) {
            return Ok(Some(own));
        }
        let hub = Repository::new(&self.0.config, &repo)?;
        let base = runtime.block_on(hub.quantized_from())?;
        let mut url = hub.url("api/models");
        let (made_from, limit) =
            (format!("base_model:quantized:{}", base.as_ref().unwrap_or(&repo)), CANDIDATES.to_string());
        url.query_pairs_mut().extend_pairs([
            ("filter", &*made_from),
            ("filter", "gguf"),
            ("sort", "downloads"),
            ("limit", &limit),
        ]);
        let (conversions, _) = runtime.block_on(hub.page::<Vec<Listing>>(&url))?;
        let others = base.into_iter().chain(conversions.into_iter().take(CANDIDATES).map(|listing| listing.id));
        Ok(others
            .filter(|other| *other != repo && ModelName::parse(other).is_ok())
            .find_map(|other| first_that_runs(&other)))
    }
}
