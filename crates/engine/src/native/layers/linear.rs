use crate::Error;
use crate::native::loader::Loader;
use crate::native::pass::Pass;
use pyrosome_checkpoint::{Part, Weight};
use pyrosome_ggml::{Builder, Indices, Node, Pairs, Tensor, Usage};
use std::ops::Range;

const BRANCH_ENDS: [Part; 3] = [Part::AttentionOut, Part::Down, Part::SharedDown];

/// Which of a stack of matrices, and of their biases, the rows of an input take.
#[derive(Clone, Copy)]
pub(super) enum Choice<'g> {
    Only,
    Expert(usize),
    ByRow(Indices<'g>),
    /// For a layer that takes pairs: from a row per token to one per pair, and back to each token's weighted sum.
    ToPairs(Pairs<'g>),
    FromPairs(Pairs<'g>, Node<'g>),
}

struct Projection {
    /// Which of the fused matrices holds it, and at which of its rows.
    matrix: usize,
    rows: Range<usize>,
    bias: Option<Tensor>,
}

/// This rank's slices of `N` projections of one input. Neighbours of one type are fused into one matrix.
///
/// A slice of rows gives some of the outputs. A slice of columns gives a part of each, to be summed over ranks.
pub(super) struct Linear<const N: usize> {
    matrices: Vec<Tensor>,
    projections: Vec<Projection>,
    sums_in_f32: bool,
}

impl Linear<2> {
    /// A GPU runs gate, up and their activation as one kernel, but only if they are two matrices.
    pub fn load_gate_up(
        loader: &mut Loader,
        layer: usize,
        parts: [Part; 2],
        usage: Usage,
    ) -> Result<Option<Self>, Error> {
        Self::load_fusing(loader, layer, parts, usage, !loader.device.is_gpu())
    }

    /// `silu(gate) * up` in one operation, if the device has one for these matrices.
    pub fn swiglu<'g>(&self, input: Node<'g>, choice: Choice<'g>) -> Option<Node<'g>> {
        let pairs = match choice {
            Choice::Only => None,
            Choice::ToPairs(pairs) => Some(pairs),
            _ => return None,
        };
        (self.tensors().count() == 1).then(|| input.project_gated(&self.matrices[0], pairs))?
    }
}

impl Linear<1> {
    /// For a matrix that this rank must have.
    pub fn one(loader: &mut Loader, layer: usize, part: Part) -> Result<Self, Error> {
        Self::all(loader, layer, [part])
    }

    pub fn of<'g>(&self, pass: &Pass<'g>, input: Node<'g>) -> Node<'g> {
        self.forward(pass.graph, input)[0]
    }
}

impl<const N: usize> Linear<N> {
    /// For matrices that this rank must have.
    pub fn all(loader: &mut Loader, layer: usize, parts: [Part; N]) -> Result<Self, Error> {
        Self::load(loader, layer, parts, Usage::Matrix)?.ok_or(Error::Plan)
    }

    /// `None` if this rank's share is empty.
    pub fn load(loader: &mut Loader, layer: usize, parts: [Part; N], usage: Usage) -> Result<Option<Self>, Error> {
        Self::load_fusing(loader, layer, parts, usage, true)
    }

    fn load_fusing(
        loader: &mut Loader,
        layer: usize,
        parts: [Part; N],
        usage: Usage,
        fuses: bool,
    ) -> Result<Option<Self>, Error> {
        let held = |part| loader.held(Weight::Layer(layer, part)).map(|(data_type, rows)| (part, data_type, rows));
        let Some(held) = parts.into_iter().map(held).collect::<Option<Vec<_>>>() else { return Ok(None) };
        let (mut matrices, mut projections) = (Vec::new(), Vec::new());
        for run in held.chunk_by(|a, b| fuses && a.1 == b.1) {
            let mut start = 0;
            for &(part, _, rows) in run {
                let bias = loader.load(Weight::Bias(layer, part), Usage::Plain)?;
                projections.push(Projection { matrix: matrices.len(), rows: start..start + rows, bias });
                start += rows;
            }
            let weights: Vec<_> = run.iter().map(|&(part, ..)| Weight::Layer(layer, part)).collect();
            matrices.push(loader.fuse(&weights, usage)?);
        }
        let sums_in_f32 = loader.config.has_large_sums && parts.iter().any(|part| BRANCH_ENDS.contains(part));
        Ok(Some(Self { matrices, projections, sums_in_f32 }))
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.matrices.iter().chain(self.projections.iter().filter_map(|projection| projection.bias.as_ref()))
    }

    /// The same projections, with what `replace` gives for each of `tensors` in turn.
    pub fn map(&self, replace: &mut impl FnMut(&Tensor) -> Tensor) -> Self {
        let matrices = self.matrices.iter().map(&mut *replace).collect();
        let projection = |own: &Projection| Projection {
            rows: own.rows.clone(),
            bias: own.bias.as_ref().map(&mut *replace),
            ..*own
        };
        Self { matrices, projections: self.projections.iter().map(projection).collect(), ..*self }
    }

    pub fn forward<'g>(&self, graph: &'g Builder, input: Node<'g>) -> [Node<'g>; N] {
        self.apply(graph, input, Choice::Only)
    }

    pub fn apply<'g>(&self, graph: &'g Builder, input: Node<'g>, choice: Choice<'g>) -> [Node<'g>; N] {
        let multiply = |matrices| match choice {
            Choice::Only => input.project(matrices),
            Choice::Expert(expert) => input.project_by(matrices, expert),
            Choice::ByRow(experts) => input.project_experts(matrices, experts),
            Choice::ToPairs(pairs) => input.project_to_pairs(matrices, pairs),
            Choice::FromPairs(pairs, weights) => input.project_from_pairs(matrices, pairs, weights),
        };
        let widen = |product: Node<'g>| if self.sums_in_f32 { product.summed_in_f32() } else { product };
        let products: Vec<_> = self.matrices.iter().map(multiply).map(widen).collect();
        std::array::from_fn(|index| {
            let Projection { matrix, rows, bias } = &self.projections[index];
            let output = products[*matrix].slice(0, rows.clone());
            bias.as_ref().map_or(output, |bias| match choice {
                Choice::Only => output + graph.node(bias),
                Choice::Expert(expert) => output + graph.node(bias).slice(2, expert..expert + 1),
                Choice::ByRow(experts) => output.add_expert_biases(bias, experts),
                Choice::ToPairs(_) | Choice::FromPairs(..) => unreachable!("a layer with biases takes no pairs"),
            })
        })
    }
}
