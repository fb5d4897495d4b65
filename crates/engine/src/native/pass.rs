//! Records one forward pass as a program. Layers describe their maths, and this cuts it where ranks must meet.
//!
//! Each segment maps the hidden states to new ones. In a shared stage the first rank adds the residual and
//! the others only their part of a branch, so that one all-reduce yields the next hidden states.

use super::batch::Batch;
use super::layers::Routing;
use super::program::Op;
use pyrosome_ggml::{Builder, Input, Node};

/// A rank's place among those that share its stage.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Alone,
    First,
    Other,
}

pub(super) struct Pass<'g> {
    pub graph: &'g Builder,
    pub batch: &'g Batch,
    role: Role,
    input: Input,
    ops: Vec<Op>,
    /// Those that read outputs of the open segment.
    waiting: Vec<Op>,
    /// Set for the model's last layer, after whose attention only the wanted tokens matter.
    pub last_layer: bool,
    narrowed: bool,
}

impl<'g> Pass<'g> {
    /// A new pass, and the hidden states that enter it.
    pub fn begin(graph: &'g Builder, batch: &'g Batch, role: Role, hidden: usize) -> (Self, Node<'g>) {
        let (input, states) = graph.input([hidden, batch.tokens(), 1]);
        (
            Self {
                graph,
                batch,
                role,
                input,
                ops: Vec::new(),
                waiting: Vec::new(),
                last_layer: false,
                narrowed: false,
            },
            states,
        )
    }

    fn resume(&mut self, shape: [usize; 3]) -> Node<'g> {
        let (input, states) = self.graph.input(shape);
        self.input = input;
        states
    }

    fn compute(&mut self, result: Node<'g>) {
        let output = self.graph.output(result);
        self.ops.push(Op::Compute { input: self.input, output, segment: self.graph.cut() });
        self.ops.append(&mut self.waiting);
    }

    /// Counts a routing once its segment has run. A lone token is not worth a copy from the GPU for each layer.
    pub fn count_later(&mut self, layer: usize, routing: Routing<'g>) {
        if self.batch.tokens() > 1 {
            self.waiting.push(Op::CountChosen { layer, experts: self.graph.output(routing.experts.node()) });
        }
    }

    /// What this rank puts into the next hidden states.
    fn addend(&self, states: Node<'g>, branch: Option<Node<'g>>) -> Option<Node<'g>> {
        if self.role == Role::Other { branch } else { Some(branch.map_or(states, |branch| states + branch)) }
    }

    /// `states` plus the sum of every rank's `branch`. A rank with no share of the layer has none.
    pub fn add(&mut self, states: Node<'g>, branch: Option<Node<'g>>) -> Node<'g> {
        let shape = states.shape();
        match self.addend(states, branch) {
            Some(sum) if self.role == Role::Alone => return sum,
            Some(addend) => self.compute(addend),
            None => {
                self.graph.cut();
                self.ops.push(Op::Clear { values: shape[0] * shape[1] });
            }
        }
        self.ops.push(Op::AllReduce);
        self.resume(shape)
    }

    /// Like `add`, for experts. The routing is read back, so that a rank runs only the pairs whose expert it holds.
    /// `shared` is this rank's part of the shared experts, which joins the same all-reduce.
    pub fn add_routed(
        &mut self,
        states: Node<'g>,
        shared: Option<Node<'g>>,
        input: Node<'g>,
        routing: Routing<'g>,
        ops: &[Op],
    ) -> Node<'g> {
        let shape = states.shape();
        let addend = self.addend(states, shared).map(|node| self.graph.output(node));
        let routing = [input, routing.experts.node(), routing.weights].map(|node| self.graph.output(node));
        self.ops.push(Op::Route { input: self.input, addend, routing, segment: self.graph.cut() });
        self.ops.append(&mut self.waiting);
        self.ops.extend_from_slice(ops);
        self.ops.extend((self.role != Role::Alone).then_some(Op::AllReduce));
        self.resume(shape)
    }

    /// Drops the tokens whose output nobody wants, once no later attention needs them.
    pub fn narrow(&mut self, states: Node<'g>) -> Node<'g> {
        if !self.last_layer || self.narrowed || self.batch.wanted() == self.batch.tokens() {
            return states;
        }
        self.narrowed = true;
        states.rows(self.graph.node(&self.batch.wanted_rows))
    }

    /// Ends with `states` as the hidden states, and the logits of this rank's tokens if there are any.
    pub fn end(mut self, states: Node<'g>, logits: Option<Node<'g>>) -> Vec<Op> {
        let logits = logits.map(|logits| self.graph.output(logits));
        self.compute(states);
        self.ops.extend(logits.map(Op::ReadLogits));
        self.ops
    }
}
