//! What a user may choose about an instance. An explicit choice is obeyed or refused, never swapped.

use crate::EngineKind;
use pyrosome_checkpoint::KvType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// An enum of lower-case words, which reads them in any case.
macro_rules! choice {
    ($name:ident { $first:ident = $first_word:literal $(, $variant:ident = $word:literal)* }) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "lowercase")]
        pub enum $name {
            #[default]
            $first,
            $($variant),*
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self {
                    Self::$first => $first_word,
                    $(Self::$variant => $word),*
                })
            }
        }

        impl FromStr for $name {
            type Err = &'static str;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let named = |choice: &Self| choice.to_string().eq_ignore_ascii_case(text.trim());
                let choices = [Self::$first, $(Self::$variant),*];
                choices.into_iter().find(named).ok_or(concat!("choose one of ", $first_word $(, ", ", $word)*))
            }
        }
    };
}

choice!(EngineChoice { Auto = "auto", Native = "native", Libllama = "libllama" });
choice!(Split { Auto = "auto", Pipeline = "pipeline", Tensor = "tensor", Expert = "expert" });
choice!(TransportChoice { Auto = "auto", Shm = "shm", Tcp = "tcp", Rdma = "rdma" });

impl EngineChoice {
    pub fn allows(self, engine: EngineKind) -> bool {
        match self {
            Self::Auto => true,
            Self::Native => engine == EngineKind::Native,
            Self::Libllama => engine == EngineKind::Libllama,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Options {
    // For `Libllama`, whoever plans describes the model with `Model::for_libllama`.
    pub engine: EngineChoice,
    pub split: Split,
    /// Exactly this many nodes.
    pub nodes: Option<usize>,
    /// The names or ids of the nodes to use.
    pub on: Vec<String>,
    /// Those of the nodes that read long prompts for them.
    pub prefill_on: Vec<String>,
    pub transport: TransportChoice,
    pub kv_type: Option<KvType>,
    pub context: Option<usize>,
    /// The tokens of the KV pool, which all sequences share.
    pub pool: Option<usize>,
    /// The name of a small model that drafts tokens.
    pub draft: Option<String>,
    /// The tokens of context at which speeds are predicted.
    pub depth: Option<usize>,
}

impl Options {
    /// These, with what they leave open taken from `others`. Nodes are chosen by count or by name, so one overrules both.
    pub fn or(self, others: &Self) -> Self {
        fn chosen<T: Clone + Default + PartialEq>(own: T, other: &T) -> T {
            if own == T::default() { other.clone() } else { own }
        }
        let (nodes, on) = chosen((self.nodes, self.on), &(others.nodes, others.on.clone()));
        Self {
            engine: chosen(self.engine, &others.engine),
            split: chosen(self.split, &others.split),
            nodes,
            on,
            prefill_on: chosen(self.prefill_on, &others.prefill_on),
            transport: chosen(self.transport, &others.transport),
            kv_type: self.kv_type.or(others.kv_type),
            context: self.context.or(others.context),
            pool: self.pool.or(others.pool),
            draft: chosen(self.draft, &others.draft),
            depth: self.depth.or(others.depth),
        }
    }

    /// Whether they say which nodes do what.
    pub fn name_a_placement(&self) -> bool {
        self.split != Split::Auto || self.nodes.is_some() || !self.on.is_empty() || !self.prefill_on.is_empty()
    }
}
