//! An encoder's maths. A unit that it lacks passes its input on.

use super::LoadedEncoder;
use super::attention::Sight;
use pyrosome_checkpoint::{EncoderActivation, EncoderWeight, Merging, Role, Span, Tower, Unit};
use pyrosome_ggml::{Builder, Kind, Node};

pub(super) struct Forward<'g> {
    pub encoder: &'g LoadedEncoder,
    pub graph: &'g Builder,
    pub sight: &'g Sight,
    pub turns: Option<(Node<'g>, Node<'g>)>,
}

impl<'g> Forward<'g> {
    fn has(&self, unit: Unit) -> bool {
        self.encoder.own.unit(unit).is_some()
    }

    fn tensor(&self, layer: usize, unit: Unit, role: Role) -> Option<Node<'g>> {
        Some(self.graph.node(self.encoder.tensors.get(&EncoderWeight { layer, unit, role })?))
    }

    fn biased(&self, layer: usize, unit: Unit, output: Node<'g>) -> Node<'g> {
        self.tensor(layer, unit, Role::Bias).map_or(output, |bias| output + bias)
    }

    fn project(&self, layer: usize, unit: Unit, input: Node<'g>) -> Node<'g> {
        let key = |role| EncoderWeight { layer, unit, role };
        let Some(matrix) = self.encoder.tensors.get(&key(Role::Weight)) else { return input };
        let limits =
            |roles: [Role; 2]| self.encoder.limits.get(&key(roles[0])).zip(self.encoder.limits.get(&key(roles[1])));
        // Other matrices read the same input, and ggml clamps in place.
        let input = limits([Role::InputMin, Role::InputMax])
            .map_or(input, |(&least, &most)| input.contiguous().clamp(least, most));
        let output = self.biased(layer, unit, input.project(matrix).summed_in_f32());
        limits([Role::OutputMin, Role::OutputMax]).map_or(output, |(&least, &most)| output.clamp(least, most))
    }

    fn norm(&self, layer: usize, unit: Unit, input: Node<'g>) -> Node<'g> {
        let (Some(weight), epsilon) = (self.tensor(layer, unit, Role::Weight), self.encoder.own.stack.epsilon) else {
            return input;
        };
        match self.tensor(layer, unit, Role::Bias) {
            Some(bias) => input.layer_norm(epsilon) * weight + bias,
            None => input.weighted_norm(weight, epsilon),
        }
    }

    fn activate(&self, activation: EncoderActivation, input: Node<'g>) -> Node<'g> {
        match activation {
            EncoderActivation::Silu => input.silu(),
            gelu => input.gelu(gelu == EncoderActivation::Gelu, self.encoder.is_exact),
        }
    }

    /// `heads` is `[size, heads, rows]`.
    fn rotate(&self, heads: Node<'g>) -> Node<'g> {
        let rotation = self.encoder.own.tower().and_then(|tower| tower.rotation);
        let (Some((rotation, (same, partner))), shape @ [size, count, rows]) =
            (rotation.zip(self.turns), heads.shape())
        else {
            return heads;
        };
        let span = match rotation.span {
            Span::Head => size,
            Span::HalfHead => size / 2,
            Span::Pair => 2,
        };
        let spans = heads.packed().reshape([span, size / span * count, rows]);
        let swapped = spans.slice(0, span / 2..span).concat(spans.slice(0, 0..span / 2), 0).reshape(shape);
        heads * same.reshape([size, 1, rows]) + swapped * partner.reshape([size, 1, rows])
    }

    fn attention(&self, layer: usize, input: Node<'g>) -> Node<'g> {
        let stack = &self.encoder.own.stack;
        let heads = |unit| self.project(layer, unit, input).split_heads(stack.head_size);
        let queries = self.rotate(self.norm(layer, Unit::QueryNorm, heads(Unit::Query)));
        let keys = self.rotate(self.norm(layer, Unit::KeyNorm, heads(Unit::Key)));
        let (values, scale) = match self.has(Unit::QueryNorm) {
            true => (heads(Unit::Value).rms_norm(stack.epsilon), 1.0),
            false => (heads(Unit::Value), (stack.head_size as f32).sqrt().recip()),
        };
        let kind = if self.encoder.is_exact { Kind::F32 } else { Kind::F16 };
        let mixed = self.sight.attend(self.graph, [queries, keys, values], kind, scale);
        self.norm(layer, Unit::PostAttentionNorm, self.project(layer, Unit::Out, mixed.merge_heads()))
    }

    fn feed_forward(&self, layer: usize, input: Node<'g>) -> Node<'g> {
        let (activation, up) = (self.encoder.own.stack.activation, self.project(layer, Unit::Up, input));
        let inner = match self.has(Unit::Gate) {
            true => self.activate(activation, self.project(layer, Unit::Gate, input)) * up,
            false => self.activate(activation, up),
        };
        self.norm(layer, Unit::PostFfnNorm, self.project(layer, Unit::Down, inner))
    }

    /// The patches of each token are neighbours.
    fn merge(&self, tower: &Tower, patches: Node<'g>) -> Node<'g> {
        let ([width, rows, _], each) = (patches.shape(), tower.merge * tower.merge);
        let (squares, side_by_side) = (patches.reshape([width, each, rows / each]), [width * each, rows / each, 1]);
        match tower.merging {
            Merging::ByPatch => squares.reshape(side_by_side),
            Merging::ByChannel => squares.transposed().reshape(side_by_side),
            Merging::Mean(factor, _) => squares.sum_terms().scale(factor / each as f32),
        }
    }

    fn head(&self, tower: &Tower, layer: usize, [up, down]: [Unit; 2], input: Node<'g>) -> Node<'g> {
        let activated = || self.activate(tower.head_activation, self.project(layer, up, input));
        self.project(layer, down, if self.has(up) { activated() } else { input })
    }

    fn of_tile(&self, tower: &Tower, mut states: Node<'g>) -> Node<'g> {
        let mut tapped = Vec::new();
        for layer in 0..self.encoder.own.stack.layers {
            states = states + self.attention(layer, self.norm(layer, Unit::AttentionNorm, states));
            states = states + self.feed_forward(layer, self.norm(layer, Unit::FfnNorm, states));
            if tower.taps.contains(&layer) {
                let tokens = self.norm(layer, Unit::TapNorm, self.merge(tower, states));
                let rows = self.head(tower, layer, [Unit::TapUp, Unit::TapDown], tokens);
                // Now, so that the patches need not be kept.
                self.graph.compute(rows);
                tapped.push(rows);
            }
        }
        let patches = self.norm(0, Unit::PatchNorm, self.norm(0, Unit::LastNorm, states));
        let mut tokens = self.project(0, Unit::Merge, self.merge(tower, patches));
        if let [Some(shift), Some(scale)] = [Unit::Shift, Unit::Scale].map(|unit| self.tensor(0, unit, Role::Weight)) {
            tokens = (tokens + shift.scale(-1.0)) * scale;
        }
        if matches!(tower.merging, Merging::Mean(_, true)) {
            tokens = tokens.rms_norm(self.encoder.own.stack.epsilon);
        }
        let rows = self.head(tower, 0, [Unit::HeadUp, Unit::HeadDown], self.norm(0, Unit::TokenNorm, tokens));
        tapped.into_iter().fold(rows, |all, more| all.concat(more, 0))
    }

    /// Gives each token's state, or with a head each text's score.
    fn of_texts(&self, mut states: Node<'g>, starts: Node<'g>) -> Node<'g> {
        for layer in 0..self.encoder.own.stack.layers {
            states = self.norm(layer, Unit::AttentionNorm, states + self.attention(layer, states));
            states = self.norm(layer, Unit::FfnNorm, states + self.feed_forward(layer, states));
        }
        if !self.has(Unit::HeadDown) {
            return states;
        }
        self.project(0, Unit::HeadDown, self.project(0, Unit::HeadUp, states.rows(starts)).tanh())
    }

    /// `starts` are the rows at which the texts begin.
    pub fn whole(&self, pixels: Option<Node<'g>>, looked_up: Option<Node<'g>>, starts: Node<'g>) -> Node<'g> {
        let units = [Unit::Patches, Unit::MorePatches].into_iter().filter(|&unit| self.has(unit));
        let terms = units.filter_map(|unit| Some(self.project(0, unit, pixels?))).chain(looked_up);
        let states = self.norm(0, Unit::FirstNorm, terms.reduce(|sum, term| sum + term).expect("it has an input"));
        match self.encoder.own.tower() {
            Some(tower) => self.of_tile(tower, states),
            None => self.of_texts(states, starts),
        }
    }
}
