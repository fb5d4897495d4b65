//! Records one forward pass as a program. Layers describe their maths, and this cuts it where the host must act.
//!
//! At a cut the hidden states stay on the device. Only the layer's branch goes to the host, which sums it over the ranks
//! or adds experts to it, and the next segment adds it to the states.

use super::batch::Batch;
use super::layers::Routing;
use super::program::{Choices, Op, RoutingFields};
use super::workspace::Workspace;
use pyrosome_ggml::{Builder, Field, Kind, Node, Port, Tensor};

/// A rank's place among the others.
#[derive(Clone, Copy)]
pub(super) struct Role {
    pub shares_stage: bool,
    pub leads: bool,
}

pub(super) struct Pass<'g> {
    pub graph: &'g Builder,
    pub batch: &'g Batch,
    pub workspace: &'g Workspace,
    role: Role,
    branch: &'g Field,
    residuals: [Tensor; 2],
    ops: Vec<Op>,
    chosen: Port,
    choices: Vec<Choices>,
    /// Set for the model's last layer, after whose attention only the wanted tokens matter.
    pub last_layer: bool,
    is_narrowed: bool,
}

impl<'g> Pass<'g> {
    pub fn new(graph: &'g Builder, batch: &'g Batch, workspace: &'g Workspace, branch: &'g Field, role: Role) -> Self {
        let (residuals, chosen) = (workspace.residuals.clone(), workspace.chosen.anew());
        let (ops, choices) = (Vec::new(), Vec::new());
        Self {
            graph,
            batch,
            workspace,
            role,
            branch,
            residuals,
            ops,
            chosen,
            choices,
            last_layer: false,
            is_narrowed: false,
        }
    }

    /// As many of the first rows of `tensor` as `like` has.
    fn rows_of(&self, tensor: &Tensor, like: Node<'g>) -> Node<'g> {
        self.graph.node(tensor).slice(1, 0..like.shape()[1])
    }

    fn cut(&mut self, branch: Option<Node<'g>>, routing: Option<RoutingFields>) {
        if let Some(branch) = branch {
            self.graph.store(branch, self.rows_of(self.branch, branch));
        }
        self.ops.push(Op::Compute(self.graph.cut()));
        self.ops.push(Op::Fetch { has_branch: branch.is_some(), routing, is_narrowed: self.is_narrowed });
    }

    fn hand_back(&mut self) {
        self.ops.extend(self.role.shares_stage.then_some(Op::AllReduce));
        self.ops.push(Op::Upload);
    }

    /// The hidden states that enter the stage. The host supplies them, unless this rank's part is `looked_up`.
    pub fn enter(&mut self, looked_up: Option<Node<'g>>, is_first_stage: bool) -> Node<'g> {
        match looked_up {
            Some(states) if !self.role.shares_stage => return states,
            Some(part) => self.cut(Some(part), None),
            None => {}
        }
        self.ops.extend((is_first_stage && self.role.shares_stage).then_some(Op::AllReduce));
        self.ops.push(if looked_up.is_some() { Op::Upload } else { Op::UploadPadded });
        self.graph.node(self.branch)
    }

    /// Ends the segment, has the host work on the branch, and gives `states` plus what it makes of that.
    fn add_on_host(
        &mut self,
        states: Node<'g>,
        branch: Option<Node<'g>>,
        routing: Option<RoutingFields>,
        work: &[Op],
    ) -> Node<'g> {
        let rows = 0..states.shape()[1];
        self.residuals.reverse();
        self.graph.store(states, self.rows_of(&self.residuals[0], states));
        self.cut(branch, routing);
        self.ops.extend_from_slice(work);
        self.hand_back();
        self.graph.node(&self.residuals[0]).slice(1, rows.clone()) + self.graph.node(self.branch).slice(1, rows)
    }

    /// `states` plus the sum of every rank's `branch`. A rank with no share of the layer has none.
    pub fn add(&mut self, states: Node<'g>, branch: Option<Node<'g>>) -> Node<'g> {
        if self.role.shares_stage {
            self.add_on_host(states, branch, None, &[])
        } else {
            branch.map_or(states, |branch| states + branch)
        }
    }

    /// Like `add`, for experts. The routing is read back, so that a rank runs only the pairs whose expert it holds.
    /// `shared` is this rank's part of the shared experts, which joins the same all-reduce.
    pub fn add_routed(
        &mut self,
        states: Node<'g>,
        shared: Option<Node<'g>>,
        input: Node<'g>,
        routing: Routing<'g>,
        work: &[Op],
    ) -> Node<'g> {
        let mut port = self.workspace.routing.anew();
        let nodes = [(Kind::F32, input), (Kind::I32, routing.experts.node()), (Kind::F32, routing.weights)];
        let [input, experts, weights] = nodes.map(|(kind, node)| {
            let field = port.field(kind, node.shape());
            self.graph.store(node, self.graph.node(&field));
            field
        });
        self.add_on_host(states, shared, Some(RoutingFields { input, experts, weights, all: port.fields() }), work)
    }

    /// `[size, heads, tokens]` of several operations as one. They lie side by side in a lasting tensor, which costs
    /// nothing if they can write there.
    pub fn join(&self, parts: impl ExactSizeIterator<Item = Node<'g>>) -> Node<'g> {
        let mut parts = parts.peekable();
        let (count, first) = (parts.len(), *parts.peek().expect("a step has tokens"));
        if count == 1 {
            return first;
        }
        let ([size, heads, _], all, mut end) = (first.shape(), self.graph.node(&self.workspace.mixed), 0);
        let all = all.reshape([all.shape().iter().product(), 1, 1]);
        for part in parts {
            let start = end;
            end += part.shape().iter().product::<usize>();
            self.graph.store(part, all.slice(0, start..end));
        }
        all.slice(0, 0..end).reshape([size, heads, end / (size * heads)])
    }

    /// Has a routing counted at the end of the step. A lone token is not worth one more operation in each layer.
    pub fn count_later(&mut self, layer: usize, routing: Routing<'g>) {
        if self.role.leads && self.batch.shape.rows > 1 {
            let experts = self.chosen.field(Kind::I32, routing.experts.node().shape());
            self.graph.store(routing.experts.node(), self.graph.node(&experts));
            self.choices.push(Choices { layer, experts, is_narrowed: self.is_narrowed });
        }
    }

    /// Drops the tokens whose output nobody wants, once no later attention needs them.
    pub fn narrow(&mut self, states: Node<'g>) -> Node<'g> {
        let Some(kept_rows) = self.batch.kept_rows.as_ref().filter(|_| self.last_layer && !self.is_narrowed) else {
            return states;
        };
        self.is_narrowed = true;
        states.rows(self.graph.node(kept_rows))
    }

    /// Ends with `states` in `head`, the input of the last stage's head, or else on the host for the next stage.
    pub fn end(mut self, states: Node<'g>, head: Option<&Tensor>) -> (Vec<Op>, Vec<Choices>, Field) {
        self.graph.store(states, self.rows_of(head.unwrap_or(self.branch), states));
        self.ops.push(Op::Compute(self.graph.cut()));
        (self.ops, self.choices, self.chosen.fields())
    }
}
