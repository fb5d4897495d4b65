//! The small model that guesses tokens for an instance. It runs whole in the runner of rank 0.

use crate::files::{Look, blocking};
use crate::measure::ASSUMED_SPEED;
use crate::{EngineChoice, Error, Node, Options};
use pyrosome_checkpoint::Model;
use pyrosome_engine::RankConfig;
use pyrosome_engine::runner::DraftSetup;
use pyrosome_planner::{Machine, Plan, Topology, rank};
use pyrosome_store::{LocalModel, ModelName, RankFiles};
use serde::{Deserialize, Serialize};

/// Longer sequences get guesses from their context alone.
const MOST_CONTEXT: usize = 8192;
/// Models of one family pad their vocabularies by less than this part.
const PADDING_DIVISOR: usize = 100;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Draft {
    name: ModelName,
    pub config: RankConfig,
    /// What it adds to its runner.
    pub bytes: u64,
}

/// The API has made sure that only the owner's command line names a path.
fn name_of(options: &Options) -> Option<Result<ModelName, String>> {
    let text = options.draft.as_deref()?;
    let name = if text.starts_with('/') { ModelName::from_command_line(text) } else { ModelName::parse(text) };
    Some(name.map_err(|error| error.to_string()))
}

impl Draft {
    fn new(name: ModelName, draft: Model, model: &Model, options: &Options) -> Result<Self, String> {
        let sizes = [&draft, model].map(|model| model.config.vocabulary);
        if draft.libllama.is_some() {
            return Err("it is of no native family".to_owned());
        } else if sizes[0].abs_diff(sizes[1]) > sizes[1] / PADDING_DIVISOR {
            return Err(format!("it has {} tokens and the model {}", sizes[0], sizes[1]));
        }
        let mut own = Options::default();
        let context = options
            .context
            .or(options.pool)
            .unwrap_or(model.config.context)
            .max(2)
            .min(draft.config.context)
            .min(MOST_CONTEXT);
        (own.context, own.pool) = (Some(context), Some(context));
        let machine = Machine {
            id: String::new(),
            name: String::new(),
            free_bytes: 1 << 40,
            speed: ASSUMED_SPEED,
            threads: 1,
            core_pool: String::new(),
            cores: 1,
            has_files: true,
            unfit: None,
            gpus: Vec::new(),
            gpus_only: false,
        };
        let ranking = rank(&draft, &Topology { machines: vec![machine], links: Vec::new() }, &own);
        let plan = ranking.plans.first().cloned().ok_or_else(|| ranking.refusal())?;
        let capacity = plan.capacity();
        let Plan { layout, kv_type, ranks, .. } = plan;
        let config = RankConfig { model: draft, layout, kv_type, capacity };
        Ok(Self { name, config, bytes: ranks[0].bytes })
    }
}

impl Node {
    /// The draft that `options` name for `model`.
    pub(super) async fn find_draft(
        &self,
        name: &ModelName,
        model: &Model,
        options: &Options,
    ) -> Result<Option<Draft>, Error> {
        let Some(draft) = name_of(options) else { return Ok(None) };
        let find = async {
            let draft = draft?;
            let survey =
                self.survey(&draft, Look::Weights, EngineChoice::Auto).await.map_err(|error| error.to_string())?;
            survey.wholes().next().ok_or("no node has all of it")?;
            let (model, options) = (model.clone(), options.clone());
            blocking(move || Draft::new(draft, survey.model, &model, &options)).await
        };
        find.await.map(Some).map_err(|cause: String| Error::Placement {
            model: name.to_string(),
            reason: format!("its draft cannot be used: {cause}; choose a small model of the same family"),
        })
    }

    /// Downloads the draft that `options` name, unless a node has it.
    pub(crate) async fn bring_draft(&self, options: &Options) -> Result<(), Error> {
        let Some(Ok(draft @ ModelName::Hub { .. })) = name_of(options) else { return Ok(()) };
        match self.bring(&draft, None).await {
            // No node may download. If none has it either, `find_draft` says so.
            Err(Error::UnknownModel(_)) => Ok(()),
            brought => brought,
        }
    }

    /// Copies it from another node if need be. The files must stay held while it runs.
    pub(crate) async fn draft_files(
        &self,
        Draft { name, config, .. }: &Draft,
    ) -> Result<(DraftSetup, RankFiles), Error> {
        self.pull(name, &[]).await?;
        let name = name.clone();
        let files = self.on_disk(move |node| node.hold_whole(&name, None)).await?;
        let LocalModel { path, quantize } = files.weights.clone();
        Ok((DraftSetup { path, quantize, config: config.clone() }, files))
    }
}
