//! Choosing among a repository's quantizations the best that fits.

use pyrosome_checkpoint::{Model, Problem};
use pyrosome_planner::{Plan, size};
use serde::{Deserialize, Serialize};

use crate::variant::{self, Variant};
use crate::{Error, ModelName, Store};

/// From the most bits to the fewest. Of each step, the first that a repository has is tried.
const STEPS: [&[&str]; 7] = [
    &["Q8_0"],
    &["Q6_K", "UD-Q6_K"],
    &["Q5_K_M", "UD-Q5_K_M", "UD-Q5_K_XL"],
    &["MXFP4", "Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "Q4_K_S", "Q4_0"],
    &["IQ4_XS", "UD-IQ4_XS"],
    &["Q3_K_M", "UD-Q3_K_M", "UD-Q3_K_XL"],
    &["UD-Q2_K_XL", "Q2_K"],
];
/// The step of about four bits, which loses little.
const USUAL: usize = 3;
/// Below this many tokens a second, speed is worth more than further bits.
const FAST_ENOUGH: f64 = 20.0;
/// A quantization that leaves room for less context is taken only if no smaller one leaves that much.
const USEFUL_CONTEXT: usize = 8192;
/// For a checkpoint that does not fit as it is stored.
const WHILE_LOADING: [&str; 2] = ["Q8_0", "Q4_K_M"];
/// Of a repository whose files have none of the usual names. Each takes reading a header.
const MAX_UNUSUAL: usize = 4;

/// A variant on the hub.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HubVariant {
    pub name: ModelName,
    /// Of its weights' files.
    pub bytes: u64,
    pub is_gguf: bool,
}

/// The best variant that fits, or else the smallest that was tried.
pub struct Chosen {
    pub variant: HubVariant,
    /// `None` if its size alone rules it out.
    pub model: Option<Model>,
    /// Or why it does not fit.
    pub plan: Result<Plan, String>,
    /// More bits were passed over because they would be slow.
    pub is_for_speed: bool,
}

impl Chosen {
    fn is_roomy(&self) -> bool {
        let limit = self.model.as_ref().map_or(0, |model| model.config.context);
        self.plan.as_ref().is_ok_and(|plan| plan.context >= USEFUL_CONTEXT.min(limit))
    }

    fn is_fast(&self) -> bool {
        self.model.as_ref().is_some_and(Model::only_embeds)
            || self.plan.as_ref().is_ok_and(|plan| plan.decode_tokens_per_s >= FAST_ENOUGH)
    }
}

/// Lower is better, and unusual ones come last.
pub(crate) fn rank_of(name: &ModelName) -> usize {
    let is_it = |tag: &&str| name.tag().is_some_and(|own| own.eq_ignore_ascii_case(tag));
    STEPS.iter().position(|tags| tags.iter().any(is_it)).unwrap_or(STEPS.len())
}

/// Those that are worth trying, the best first, and the place of the one to start with. `all` is sorted by size.
fn ladder(all: &[HubVariant]) -> (Vec<HubVariant>, usize) {
    let with = |tag: &&str| all.iter().find(|one| one.is_gguf && one.name.tag() == Some(tag)).cloned();
    let steps: Vec<_> = STEPS.iter().filter_map(|tags| tags.iter().find_map(with)).collect();
    if !steps.is_empty() {
        let usual = steps.iter().position(|step| rank_of(&step.name) >= USUAL).unwrap_or(steps.len() - 1);
        return (steps, usual);
    }
    let Some(checkpoint) = all.iter().find(|one| !one.is_gguf) else {
        return (all.iter().take(MAX_UNUSUAL).rev().cloned().collect(), 0);
    };
    let quantized = WHILE_LOADING.map(|tag| {
        let name = ModelName::Hub { repo: checkpoint.name.untagged(), tag: Some(tag.to_owned()) };
        HubVariant { name, ..checkpoint.clone() }
    });
    ([checkpoint.clone()].into_iter().chain(quantized).collect(), 0)
}

impl Store {
    /// All those of a repository, by size, and the one that the name's tag means if it has a tag.
    pub async fn hub_variants(&self, name: &ModelName) -> Result<(Vec<HubVariant>, Option<HubVariant>), Error> {
        let repo = self.repository_of(name)?;
        let (_, sizes) = self.file_list(repo).await?;
        let files: Vec<String> = sizes.keys().cloned().collect();
        let describe = |name: ModelName, variant: &Variant| {
            let weights = match variant {
                Variant::Gguf(file) => variant::parts(file),
                Variant::Checkpoint => pyrosome_checkpoint::weight_files(&files, None).unwrap_or_default(),
            };
            let bytes = weights.iter().filter_map(|file| sizes.get(file).copied()).fold(0, u64::saturating_add);
            HubVariant { name, bytes, is_gguf: *variant != Variant::Checkpoint }
        };
        let models = variant::models(repo, &files).into_iter();
        let mut all: Vec<_> =
            models.filter_map(|(listed, variant)| Some(describe(ModelName::parse(&listed).ok()?, &variant))).collect();
        all.sort_by_key(|one| one.bytes);
        if name.tag().is_none() && !all.is_empty() {
            return Ok((all, None));
        }
        let meant = variant::select(repo, &files, name.tag());
        let meant = meant.map_err(|error| error.with_sizes(|file| sizes.get(file).copied()))?;
        Ok((all, Some(describe(name.clone(), &meant))))
    }

    /// The variant that `name` means, or the best of its repository if it has no tag. `plan` places a model, and
    /// nothing larger than `memory_bytes` is put to it.
    pub async fn choose<F: Future<Output = Result<Plan, String>>>(
        &self,
        name: &ModelName,
        memory_bytes: u64,
        plan: impl Fn(Model) -> F,
    ) -> Result<Chosen, Error> {
        let (all, meant) = self.hub_variants(name).await.map_err(|error| error.with_memory(memory_bytes))?;
        let (ladder, usual) = meant.map_or_else(|| ladder(&all), |meant| (vec![meant], 0));
        let (mut tried, mut unsupported) = (Vec::<Chosen>::new(), None);
        for variant in &ladder[usual..] {
            match self.try_variant(variant, memory_bytes, &plan).await {
                Ok(one) if one.is_roomy() => {
                    tried = vec![one];
                    break;
                }
                Ok(one) => tried.push(one),
                // Another variant may have types that this version reads.
                Err(Error::Checkpoint(error)) if !matches!(error.problem, Problem::Unreadable(_)) => {
                    _ = unsupported.get_or_insert(error)
                }
                Err(error) => return Err(error),
            }
        }
        let mut best = match (tried.iter().position(|one| one.plan.is_ok()), unsupported) {
            (Some(first), _) => tried.swap_remove(first),
            (None, Some(error)) => return Err(error.into()),
            (None, None) => {
                let reason = "none of its files is a whole model";
                tried.pop().ok_or_else(|| Error::NotAModel { model: name.untagged(), reason })?
            }
        };
        if !best.is_roomy() || best.variant.name != ladder[usual].name {
            return Ok(best);
        }
        best.is_for_speed = usual > 0 && !best.is_fast();
        for variant in ladder[..usual].iter().filter(|_| !best.is_for_speed).collect::<Vec<_>>() {
            match self.try_variant(variant, memory_bytes, &plan).await {
                Ok(one) if one.is_roomy() && one.is_fast() => {
                    return Ok(Chosen { is_for_speed: best.is_for_speed, ..one });
                }
                Ok(one) => best.is_for_speed |= one.is_roomy(),
                Err(Error::Checkpoint(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(best)
    }

    async fn try_variant<F: Future<Output = Result<Plan, String>>>(
        &self,
        variant: &HubVariant,
        memory_bytes: u64,
        plan: &impl Fn(Model) -> F,
    ) -> Result<Chosen, Error> {
        let (model, plan) = if variant.is_gguf && variant.bytes > memory_bytes {
            (
                None,
                Err(format!("its weights take {}, and there is {} of memory", size(variant.bytes), size(memory_bytes))),
            )
        } else {
            let model = self.describe_remote(&variant.name).await?;
            (Some(model.clone()), plan(model).await)
        };
        Ok(Chosen { variant: variant.clone(), model, plan, is_for_speed: false })
    }
}
