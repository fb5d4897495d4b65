//! The planner's best plan for each of exo's combinations of sharding, transport and node count.

use super::card::Card;
use super::shapes::{Instance, METAS, SHARDINGS, choice};
use super::{Pairs, instances, model_name, new_id, query_as_body, refusal};
use crate::body::Body;
use crate::fields::{Field, quoted};
use crate::{ApiError, App};
use axum::Json;
use axum::extract::State;
use pyrosome_cluster::{NodeStatus, Options, Split, TransportChoice};
use pyrosome_planner::Plan;
use serde_json::{Map, Value, json};
use std::cmp::Reverse;

fn options(split: Split, transport: TransportChoice, count: usize) -> Options {
    let mut options = Options::default();
    (options.split, options.transport, options.nodes) = (split, transport, Some(count));
    options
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
        model: &Field<'_>,
        wishes: &[Options],
    ) -> Result<(Card, Vec<Result<Plan, String>>), ApiError> {
        let name = model_name(model.required_text()?)?;
        let (model, rankings) = self.node.plan_each(&name, wishes.to_vec()).await.map_err(refusal)?;
        let best = rankings.iter().map(|ranking| ranking.plans.first().cloned().ok_or_else(|| ranking.refusal()));
        Ok((self.exo.cards.keep(Card::new(name.to_string(), &model)), best.collect()))
    }

    /// On the fewest nodes that will do, as exo chooses.
    async fn smallest_plan(&self, request: &Field<'_>) -> Result<(Card, Plan, Options), ApiError> {
        let split = choice(&request.get("sharding"), SHARDINGS)?;
        let transport = choice(&request.get("instance_meta"), METAS)?;
        let least = request.get("min_nodes").integer(1..=i64::from(u16::MAX))?.unwrap_or(1) as usize;
        let most = self.workers().await.len().max(least);
        let wishes: Vec<_> = (least..=most).map(|count| options(split, transport, count)).collect();
        let (card, plans) = self.best_plans(&request.get("model_id"), &wishes).await?;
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
    let (card, plans) = app.best_plans(&query.get("model_id"), &wishes).await?;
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
    let query = query_as_body(query, &["min_nodes"])?;
    let (card, plan, options) = app.smallest_plan(&Field::root(&query)?).await?;
    Ok(Json(Instance::planned(new_id(), &plan, &options).json(&card)))
}

pub(super) async fn place(State(app): State<App>, Body(body): Body<Value>) -> Result<Json<Value>, ApiError> {
    let (card, _, options) = app.smallest_plan(&Field::root(&body)?).await?;
    instances::start(&app, &card.id, options, new_id()).await
}
