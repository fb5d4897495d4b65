//! A model's layers, sizes and constants, whatever format they came from.

use crate::layer::{MAX_COUNT, MAX_WIDTH, check_counts, check_positive};
use crate::rope::Yarn;
use crate::{Attention, Clamp, Experts, Family, FeedForward, Latent, Layer, Mixer, Part, Problem, Rope};
use serde::{Deserialize, Serialize};

const MAX_LAYERS: usize = 1024;
/// A layout names a rank for every expert of every layer, and a planner holds many layouts. Kimi K2 has 23,040.
const MAX_EXPERTS_IN_ALL: usize = 1 << 17;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub family: Family,
    pub layers: Vec<Layer>,
    /// The files may hold so many more layers, for next-token prediction. They are not loaded.
    pub skipped_layers: usize,
    pub hidden: usize,
    /// Replaces SwiGLU.
    pub clamp: Option<Clamp>,
    /// The matrices that have a bias, in every layer that has them.
    pub biased: Vec<Part>,
    pub vocabulary: usize,
    pub context: usize,
    pub norm_epsilon: f32,
    pub rope: Rope,
    pub embedding_scale: f32,
    pub residual_scale: f32,
    pub logit_divisor: f32,
}

impl Config {
    /// A Llama of so many equal layers, whose other sizes are still to be set.
    pub(crate) fn plain(
        family: Family,
        hidden: usize,
        layers: usize,
        attention: Attention,
        ffn: usize,
    ) -> Result<Self, Problem> {
        check_counts(&[("layer count", layers, MAX_LAYERS)])?;
        Ok(Self {
            family,
            layers: vec![Layer { mixer: Mixer::Attention(attention), feed_forward: FeedForward::Dense(ffn) }; layers],
            skipped_layers: 0,
            hidden,
            clamp: None,
            biased: Vec::new(),
            vocabulary: 0,
            context: 0,
            norm_epsilon: 0.0,
            rope: Rope::plain(attention.head_size, false),
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_divisor: 1.0,
        })
    }

    pub fn mixers(&self) -> impl Iterator<Item = &Mixer> {
        self.layers.iter().map(|layer| &layer.mixer)
    }

    /// The first mixer that has a KV cache. Other programs describe a whole model by it.
    pub fn attending(&self) -> Option<&Mixer> {
        self.mixers().find(|mixer| mixer.kv_heads() > 0)
    }

    /// The widths of all keys and values that some layer caches.
    pub fn cached_sizes(&self) -> impl Iterator<Item = usize> {
        self.mixers().filter_map(Mixer::attended_sizes).flatten()
    }

    pub fn is_recurrent(&self) -> bool {
        self.mixers().any(|mixer| mixer.state_values() > 0)
    }

    /// That of every layer that has one.
    pub fn window(&self) -> Option<usize> {
        self.mixers().find_map(Mixer::window)
    }

    /// Those of every layer that has any.
    pub fn experts(&self) -> Option<Experts> {
        self.layers.iter().rev().find_map(|layer| layer.feed_forward.experts())
    }

    /// `None` if the layer is dense.
    pub fn experts_at(&self, layer: usize) -> Option<Experts> {
        self.layers.get(layer)?.feed_forward.experts()
    }

    pub(crate) fn is_latent(&self) -> bool {
        matches!(self.attending(), Some(Mixer::Latent(_)))
    }

    pub(crate) fn change_attention(&mut self, mut change: impl FnMut(usize, &mut Attention)) {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            if let Mixer::Attention(attention) = &mut layer.mixer {
                change(index, attention);
            }
        }
    }

    /// Gives `mixer` to the layers for which `has_it` holds.
    pub(crate) fn set_mixer(&mut self, mixer: Mixer, has_it: impl Fn(usize) -> bool) {
        self.layers
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| has_it(*index))
            .for_each(|(_, layer)| layer.mixer = mixer);
    }

    /// Sets the window of the layers for which `slides` holds.
    pub(crate) fn slide(&mut self, tokens: Option<usize>, slides: impl Fn(usize) -> bool) {
        self.change_attention(|layer, attention| attention.window = tokens.filter(|_| slides(layer)));
    }

    /// Gives experts to all layers but so many leading ones.
    pub(crate) fn set_experts(&mut self, experts: Experts, dense_layers: usize) {
        self.layers.iter_mut().skip(dense_layers).for_each(|layer| layer.feed_forward = FeedForward::Experts(experts));
    }

    /// Applies YaRN, which multiplies the rotating channels of queries and keys by one number, and all by another.
    pub(crate) fn stretch(&mut self, yarn: &Yarn, of_rotating: f64, of_all: f64) {
        self.rope.stretch_as_yarn(yarn);
        self.rope.magnitude *= of_rotating as f32;
        for layer in &mut self.layers {
            if let Mixer::Attention(Attention { scale, .. }) | Mixer::Latent(Latent { scale, .. }) = &mut layer.mixer {
                *scale *= (of_all * of_all) as f32;
            }
        }
        self.context = self.context.max(yarn.context());
    }

    pub(crate) fn validate(&self) -> Result<(), Problem> {
        check_counts(&[
            ("layer count", self.layers.len(), MAX_LAYERS),
            ("count of prediction layers", self.skipped_layers.max(1), MAX_LAYERS),
            ("hidden size", self.hidden, MAX_WIDTH),
        ])?;
        let (experts, window) = (self.experts(), self.window());
        for Layer { mixer, feed_forward } in &self.layers {
            mixer.validate(&self.rope)?;
            feed_forward.validate()?;
            let has_other_window = mixer.window().is_some_and(|own| Some(own) != window);
            if has_other_window || feed_forward.experts().is_some_and(|own| Some(own) != experts) {
                return Err(Problem::Unsupported("its layers have different windows or experts".into()));
            }
        }
        let in_all = experts.map_or(1, |experts| experts.count * self.layers.len());
        check_counts(&[
            ("count of experts in all layers", in_all, MAX_EXPERTS_IN_ALL),
            ("vocabulary size", self.vocabulary, MAX_COUNT),
            ("context length", self.context, MAX_COUNT),
        ])?;
        let factors = self.rope.factors.iter().flatten().map(|&factor| ("RoPE scaling", factor));
        let clamp = self.clamp.iter().flat_map(|clamp| [("SwiGLU alpha", clamp.alpha), ("SwiGLU limit", clamp.limit)]);
        let constants = [
            ("norm epsilon", self.norm_epsilon),
            ("RoPE base", self.rope.base),
            ("RoPE scaling", self.rope.position_scale),
            ("RoPE attention factor", self.rope.magnitude),
            ("embedding scale", self.embedding_scale),
            ("residual scale", self.residual_scale),
            ("logit scale", self.logit_divisor),
        ];
        constants.into_iter().chain(factors).chain(clamp).try_for_each(|(name, value)| check_positive(name, value))?;
        let unpaired = || Problem::Corrupt(format!("its {} rotating channels do not form pairs", self.rope.size));
        self.rope.size.is_multiple_of(2).then_some(()).ok_or_else(unpaired)
    }
}
