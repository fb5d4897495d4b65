//! Whether a model would run on this cluster, and which quantization a short name should mean.

use super::Placer;
use super::room::Room;
use super::survey::Survey;
use super::topology::topology;
use crate::error::Error;
use crate::files::{Recalled, key_of};
use pyrosome_checkpoint::Model;
use pyrosome_mesh::blocking;
use pyrosome_planner::{EngineChoice, EngineKind, Options, Plan, Topology, rank, size};
use pyrosome_store::{Chosen, ModelName, Shorthand};
use serde::{Deserialize, Serialize};

/// What loading a model would come to, once idle instances have given way.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "verdict", rename_all = "snake_case")]
pub enum Fit {
    Runs {
        /// Predicted, of decoding. `None` for a model that only embeds.
        tokens_per_s: Option<f64>,
        context: usize,
        nodes: Vec<String>,
        engine: EngineKind,
    },
    DoesNotFit {
        reason: String,
    },
    /// Its files are damaged, incomplete or of a kind that does not run.
    Unusable {
        reason: String,
    },
    Unknown {
        reason: String,
    },
}

impl From<Result<Plan, String>> for Fit {
    fn from(plan: Result<Plan, String>) -> Self {
        let runs = |plan: Plan| Self::Runs {
            tokens_per_s: (!plan.only_embeds).then_some(plan.decode_tokens_per_s),
            context: plan.context,
            nodes: plan.nodes().map(|rank| rank.name.clone()).collect(),
            engine: plan.engine,
        };
        plan.map_or_else(|reason| Self::DoesNotFit { reason }, runs)
    }
}

pub struct Resolution {
    pub model: ModelName,
    /// For the user, if the name was a short one.
    pub note: Option<String>,
}

impl Placer {
    /// The plan that a request would get. The memory of the model's own instance counts as free.
    pub(super) async fn best_plan(&self, key: String, model: Model, options: &Options) -> Result<Plan, String> {
        let (survey, cluster, mut options) = (Survey::imagined(model), self.registry.snapshot(), options.clone());
        // The description is that for the engine which the model would get by itself.
        options.engine = EngineChoice::Auto;
        let find = move || {
            let without = |apart: &[String]| topology(&cluster.members, &survey, apart, true, &[]);
            let best = |topology: &Topology| {
                let ranking = rank(&survey.model, topology, &options);
                ranking.plans.first().cloned().ok_or_else(|| ranking.refusal())
            };
            let wanted = options.context.unwrap_or(survey.model.config.context);
            Room::around(&cluster, &key).find(wanted, without, best, |plan| Some(plan)).map(|(plan, ..)| plan)
        };
        blocking(find).await
    }

    /// The hub's variant that the name means, or the best that fits if it has no tag.
    pub(super) async fn choose_variant(&self, name: &ModelName, options: &Options) -> Result<Chosen, Error> {
        let name =
            Shorthand::of(name).map_or(name.clone(), |short| ModelName::Hub { repo: short.repo, tag: short.tag });
        self.await_measurements().await;
        let disk = &self.registry.files.disk;
        let plan = |model| self.best_plan(key_of(&name), model, options);
        disk.store.choose(&name, disk.cluster_memory(), plan).await.map_err(|error| disk.store_error(error))
    }

    /// What a name means. For a short name without files it asks the hub. With `keep` the name goes on meaning that,
    /// and a model of which no quantization fits is refused.
    pub async fn resolve(&self, name: &ModelName, options: &Options, keep: bool) -> Result<Resolution, Error> {
        let Some(shorthand) = Shorthand::of(name) else { return Ok(Resolution { model: name.clone(), note: None }) };
        let aliased = self.registry.snapshot().ledger.named(&name.to_string()).map(|record| record.spec.model.clone());
        let Recalled { model, passed_over } = match aliased {
            None => self.registry.files.recall(name, keep).await?,
            model => Recalled { model, passed_over: None },
        };
        let called = if matches!(name, ModelName::Hub { .. }) { shorthand.repo } else { shorthand.name };
        if let Some(model) = model {
            let is_other = key_of(&model) != key_of(name) && model.to_string() != called;
            return Ok(Resolution { note: is_other.then(|| format!("{called} is {model}")), model });
        }
        let Chosen { variant, plan, is_for_speed, .. } = self.choose_variant(name, options).await?;
        let (model, bytes) = (variant.name, size(variant.bytes));
        let why = match plan {
            _ if shorthand.tag.is_some() => "",
            Ok(_) if is_for_speed => ", since a larger quantization would be slow on this cluster",
            Ok(_) if model.tag().is_none() => "",
            Ok(_) => ", the best quantization that fits this cluster",
            Err(reason) if keep => {
                let advice = "`pyrosome search` finds smaller models, and `pyrosome pull` takes that full name anyway";
                let reason = format!("not even {model} ({bytes}) fits: {reason}. {advice}");
                return Err(Error::Placement { model: called, reason });
            }
            Err(_) => ", since none of its usual quantizations fits and this is the smallest",
        };
        if keep {
            self.registry.files.bind(name, &model).await;
        }
        let instead = passed_over.map(|reason| format!(". Ollama's copy cannot be used: {reason}")).unwrap_or_default();
        Ok(Resolution { note: Some(format!("{called} is {model} ({bytes}){why}{instead}")), model })
    }
}
