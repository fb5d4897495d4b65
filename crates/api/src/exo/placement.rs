//! The planner's best plan for each of exo's combinations of sharding, transport and node count.

use super::card::Card;
use super::shapes::{Instance, METAS, SHARDINGS};
use super::{Pairs, instances, models, new_id, query_as_body, refusal};
use crate::fields::{Field, quoted};
use crate::{ApiError, App};
use axum::Json;
use axum::extract::State;
use pyrosome_cluster::{NodeStatus, Options, Split, TransportChoice};
use pyrosome_planner::Plan;
use pyrosome_store::ModelName;
use serde_json::{Map, Value, json};
use std::cmp::Reverse;

fn options(split: Split, transport: TransportChoice, count: usize) -> Options {
    let mut options = Options::default();
    (options.split, options.transport, options.nodes) = (split, transport, Some(count));
    options
}

/// A model, with its split and transport on the fewest nodes that are allowed.
pub(super) fn read(app: &App, request: &Field) -> Result<(ModelName, Options), ApiError> {
    let split = request.get("sharding").choice(&SHARDINGS)?.unwrap_or(Split::Pipeline);
    let transport = request.get("instance_meta").choice(&METAS)?.unwrap_or(TransportChoice::Tcp);
    let least = request.get("min_nodes").integer(1..=i64::from(u16::MAX))?.unwrap_or(1) as usize;
    Ok((models::read(app, request)?, options(split, transport, least)))
}

impl App {
    /// Those that are up and take shards, the roomiest first.
    async fn workers(&self) -> Vec<NodeStatus> {
        let mut nodes = self.node.status().await.nodes;
        nodes.retain(|node| node.state == "up" && node.worker);
        nodes.sort_by_key(|node| Reverse(node.free_bytes));
        nodes
    }

    /// For each of `wishes`, the best plan or why there is none.
    async fn best_plans(
        &self,
        name: &ModelName,
        wishes: &[Options],
    ) -> Result<(Card, Vec<Result<Plan, String>>), ApiError> {
        let (model, rankings) = self.node.plan_each(name, wishes.to_vec()).await.map_err(refusal)?;
        let best = rankings.iter().map(|ranking| ranking.plans.first().cloned().ok_or_else(|| ranking.refusal()));
        Ok((self.exo.cards.keep(Card::new(name.to_string(), &model)), best.collect()))
    }

    /// On the fewest nodes that will do, as exo chooses.
    async fn smallest_plan(&self, name: &ModelName, wish: Options) -> Result<(Card, Plan, Options), ApiError> {
        let (split, transport, least) = (wish.split, wish.transport, wish.nodes.unwrap_or(1));
        let most = self.workers().await.len().max(least);
        let wishes: Vec<_> = (least..=most).map(|count| options(split, transport, count)).collect();
        let (card, plans) = self.best_plans(name, &wishes).await?;
        let mut reason = String::new();
        for (plan, options) in plans.into_iter().zip(wishes) {
            match plan {
                Ok(plan) => return Ok((card, plan, options)),
                Err(refused) => reason = refused,
            }
        }
        Err(ApiError::invalid(format!("{} cannot be placed: {reason}", card.id)))
    }
}

pub(super) async fn previews(State(app): State<App>, query: Pairs) -> Result<Json<Value>, ApiError> {
    let query = query_as_body(query, &[])?;
    let (query, workers) = (Field::root(&query)?, app.workers().await);
    let mut required = Vec::new();
    for name in query.get("node_ids").one_or_more() {
        let id = name.required_text()?.trim();
        let unknown = || name.invalid(format!("has {}, which is not a node that is up and takes shards", quoted(id)));
        required.push(&workers.iter().find(|node| node.id == id).ok_or_else(unknown)?.id);
    }
    let mut order: Vec<_> = workers.iter().map(|node| node.id.clone()).collect();
    order.sort_by_key(|id| !required.contains(&id));
    let least = order.iter().filter(|id| required.contains(id)).count().max(1);

    let (mut names, mut wishes) = (Vec::new(), Vec::new());
    for ((sharding, split), (meta, transport)) in SHARDINGS.into_iter().flat_map(|one| METAS.map(|other| (one, other)))
    {
        for count in least..=workers.len().max(1) {
            let mut wish = options(split, transport, count);
            wish.on = order.iter().take(if required.is_empty() { 0 } else { count }).cloned().collect();
            names.push((sharding, meta));
            wishes.push(wish);
        }
    }
    let (card, plans) = app.best_plans(&models::read(&app, &query)?, &wishes).await?;
    let preview = |(((sharding, meta), options), plan): ((_, &Options), Result<Plan, String>)| {
        let instance = plan.as_ref().ok().map(|plan| Instance::planned(new_id(), plan, options).json(&card));
        json!({
            "model_id": card.id, "sharding": sharding, "instance_meta": meta, "instance": instance,
            "memory_delta_by_node": plan.as_ref().ok().map(bytes_by_node), "error": plan.err(),
        })
    };
    Ok(Json(json!({"previews": names.into_iter().zip(&wishes).zip(plans).map(preview).collect::<Value>()})))
}

fn bytes_by_node(plan: &Plan) -> Map<String, Value> {
    let bytes = |id: &str| plan.ranks.iter().filter(|rank| rank.id == id).map(|rank| rank.bytes).sum::<u64>();
    plan.nodes().map(|node| (node.id.clone(), bytes(&node.id).into())).collect()
}

pub(super) async fn one(State(app): State<App>, query: Pairs) -> Result<Json<Value>, ApiError> {
    let (model, wish) = read(&app, &Field::root(&query_as_body(query, &["min_nodes"])?)?)?;
    let (card, plan, options) = app.smallest_plan(&model, wish).await?;
    Ok(Json(Instance::planned(new_id(), &plan, &options).json(&card)))
}

pub(super) async fn place(app: App, (model, wish): (ModelName, Options)) -> Result<Json<Value>, ApiError> {
    let (.., options) = app.smallest_plan(&model, wish).await?;
    instances::create(app, (model, options, new_id())).await
}
