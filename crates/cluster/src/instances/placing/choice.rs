//! Which plan an instance runs on. A chosen plan stands until another is clearly faster, and is swapped for a fallback
//! only once the instance has served.

use crate::instances::ledger::Assignment;
use pyrosome_checkpoint::Model;
use pyrosome_planner::{Options, Plan, Split, Topology, TransportChoice, displaces, rank, reassess};

/// Speed is not worth shrinking the context below this.
const AMPLE_CONTEXT: usize = 8192;

pub(super) struct Chooser<'a> {
    pub model: &'a Model,
    pub options: &'a Options,
    pub standing: &'a Assignment,
}

impl Chooser<'_> {
    fn assignment(&self, chosen: Option<Plan>, fallback: Option<(Plan, TransportChoice)>) -> Assignment {
        let mut assignment =
            Assignment { owner: String::new(), chosen, fallback, served: self.standing.served, identity: None };
        assignment.owner =
            assignment.plan().and_then(|plan| plan.ranks.first()).map(|rank| rank.id.clone()).unwrap_or_default();
        assignment
    }

    /// The user's options with less and less of them left: without the placement, the transport, the pool and the context.
    fn concessions(&self) -> [Options; 4] {
        let mut options = self.options.clone();
        (options.split, options.nodes, options.on) = (Split::Auto, None, Vec::new());
        let anywhere = options.clone();
        options.transport = TransportChoice::Auto;
        let anyhow = options.clone();
        options.pool = None;
        let any_pool = options.clone();
        options.context = None;
        [anywhere, anyhow, any_pool, options]
    }

    /// The standing plan or fallback as it would run now.
    fn current(&self, topology: &Topology) -> Option<Plan> {
        let mut options = Options::default();
        options.transport = self.standing.transport(self.options);
        reassess(self.standing.plan()?, self.model, topology, &options)
    }

    pub fn can_follow(&self, topology: &Topology) -> bool {
        self.current(topology).is_some()
    }

    /// The placement, or why there is none.
    pub fn choose(&self, topology: &Topology) -> Result<Assignment, String> {
        let Assignment { chosen, served, .. } = self.standing;
        let ranking = rank(self.model, topology, self.options);
        if let Some(standing) = chosen.as_ref().and_then(|plan| reassess(plan, self.model, topology, self.options)) {
            let is_roomy = |plan: &&Plan| plan.context >= standing.context.min(AMPLE_CONTEXT);
            let better = ranking.plans.iter().find(is_roomy).filter(|plan| displaces(plan, &standing)).cloned();
            return Ok(self.assignment(better.or(Some(standing)), None));
        }
        if let Some(best) = ranking.plans.first().cloned() {
            let is_explicit =
                self.options.split != Split::Auto || self.options.nodes.is_some() || !self.options.on.is_empty();
            return Ok(match chosen {
                Some(lost) if *served && (is_explicit || displaces(lost, &best)) => {
                    self.assignment(chosen.clone(), Some((best, self.options.transport)))
                }
                _ => self.assignment(Some(best), None),
            });
        }
        let mut refusal = ranking.refusal();
        for options in self.concessions().iter().filter(|_| *served) {
            let ranking = rank(self.model, topology, options);
            match ranking.plans.first() {
                Some(plan) => return Ok(self.assignment(chosen.clone(), Some((plan.clone(), options.transport)))),
                None => refusal = ranking.refusal(),
            }
        }
        Err(refusal)
    }

    /// A placement that is worth restarting a running instance for.
    pub fn improve(&self, topology: &Topology) -> Option<Assignment> {
        let (running, better) = (self.standing.plan()?, self.choose(topology).ok()?);
        let plan = better.plan()?;
        let is_restored = self.standing.fallback.is_some() && better.fallback.is_none();
        // It may beat itself as launched, if a faster cable has come since.
        let is_faster =
            displaces(plan, running) || self.current(topology).is_some_and(|current| displaces(plan, &current));
        let is_roomy = plan.context >= running.context.min(AMPLE_CONTEXT);
        (is_restored || (is_faster && is_roomy)).then_some(better)
    }
}
