//! An answer so far, as blocks of text, reasoning and tool calls.

use super::reader::Piece;
use super::{Ending, Logprob, Usage};
use crate::request::random;
use pyrosome_chat::Delta;
use serde_json::{Map, Value};

#[derive(PartialEq)]
pub(crate) enum Kind {
    Text,
    Reasoning,
    /// `index` counts the calls of this answer. Each dialect puts its own prefix before `id`.
    Call {
        index: usize,
        id: String,
        name: String,
    },
}

pub(crate) struct Block {
    pub kind: Kind,
    /// Of a call, its arguments.
    pub text: String,
}

/// With the index of the block. One block is closed before the next is opened.
pub(crate) enum Change {
    Open(usize),
    Extend(usize, String),
    Close(usize),
}

/// What one token did to the reply.
pub(crate) struct Chunk {
    pub changes: Vec<Change>,
    pub logprob: Option<Logprob>,
    pub ending: Option<Ending>,
}

#[derive(Default)]
pub(crate) struct Reply {
    pub blocks: Vec<Block>,
    pub usage: Usage,
    /// Kept only for an answer that is sent whole.
    pub logprobs: Vec<Logprob>,
}

impl Block {
    /// A call's arguments as an object.
    pub fn arguments(&self) -> Map<String, Value> {
        serde_json::from_str(&self.text).unwrap_or_default()
    }
}

impl Chunk {
    /// What was added to blocks of this kind.
    pub fn added(&self, reply: &Reply, kind: &Kind) -> String {
        let texts = self.changes.iter().filter_map(|change| match change {
            Change::Extend(index, text) if reply.blocks[*index].kind == *kind => Some(text.as_str()),
            _ => None,
        });
        texts.collect()
    }
}

impl Reply {
    /// The blocks of this kind, joined.
    pub fn all(&self, kind: &Kind) -> String {
        self.blocks.iter().filter(|block| block.kind == *kind).map(|block| block.text.as_str()).collect()
    }

    pub fn has_calls(&self) -> bool {
        self.blocks.iter().any(|block| matches!(block.kind, Kind::Call { .. }))
    }

    pub(super) fn apply(&mut self, piece: Piece) -> Chunk {
        self.usage = piece.usage;
        let mut changes = Vec::new();
        for delta in piece.deltas {
            let (kind, text) = match delta {
                Delta::Text(text) => (Some(Kind::Text), text),
                Delta::Reasoning(text) => (Some(Kind::Reasoning), text),
                Delta::Call { index, name } => {
                    (Some(Kind::Call { index, id: format!("{:016x}", random()), name }), String::new())
                }
                // The parser ends one call before it starts anything else.
                Delta::Arguments { text, .. } => (None, text),
            };
            if let Some(kind) = kind.filter(|kind| self.blocks.last().is_none_or(|last| last.kind != *kind)) {
                changes.extend(self.close());
                changes.push(Change::Open(self.blocks.len()));
                self.blocks.push(Block { kind, text: String::new() });
            }
            if let Some(last) = self.blocks.last_mut().filter(|_| !text.is_empty()) {
                last.text += &text;
                changes.push(Change::Extend(self.blocks.len() - 1, text));
            }
        }
        if piece.ending.is_some() {
            changes.extend(self.close());
        }
        Chunk { changes, logprob: piece.logprob, ending: piece.ending }
    }

    fn close(&self) -> Option<Change> {
        self.blocks.len().checked_sub(1).map(Change::Close)
    }
}
