//! Instances with the plans and options behind them.

use crate::ledger::Record;
use crate::{InstanceStatus, Node, Options};
use pyrosome_planner::Plan;

#[non_exhaustive]
pub struct Deployment {
    pub status: InstanceStatus,
    pub options: Options,
    /// The one that it runs on now.
    pub plan: Option<Plan>,
    /// The id of the node that leads it, or that took the request while it has no plan.
    pub owner: String,
}

impl Node {
    pub async fn deployments(&self) -> Vec<Deployment> {
        self.refresh(None).await;
        let deployment = |(Record { spec, placement, version, .. }, status): (&Record, _)| Deployment {
            status,
            options: spec.options.clone(),
            plan: placement.plan().cloned(),
            owner: if placement.owner.is_empty() { &version.author } else { &placement.owner }.clone(),
        };
        self.peek(|state| state.instances().map(deployment).collect())
    }
}
