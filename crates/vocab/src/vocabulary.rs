use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::SamplingFields;

/// Tokens that end a turn wherever a template writes them, though some checkpoints name only the end of a document.
const TURN_ENDS: [&str; 4] = ["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>"];

/// All that is needed of a tokenizer, except to encode.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vocabulary {
    pub chat_template: Option<String>,
    /// The template named `tool_use`, which takes the place of the other in a conversation with tools.
    pub tool_template: Option<String>,
    #[serde(default)]
    pub sampling: SamplingFields,
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
    /// Whether a text without a template starts with `bos_token`.
    pub adds_bos: bool,
    /// The tokens around a text without a template: BOS, or CLS and SEP.
    pub text_start: Vec<u32>,
    pub text_end: Vec<u32>,
    /// Every token that ends generation.
    pub end_tokens: Vec<u32>,
    pub(crate) tokens: Vec<Vec<u8>>,
    pub(crate) special: BTreeSet<u32>,
}

impl Vocabulary {
    /// What the token adds to a text, which may be part of a character. Empty for an unknown token.
    pub fn bytes(&self, token: u32) -> &[u8] {
        self.tokens.get(token as usize).map_or(&[], Vec::as_slice)
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.special.contains(&token)
    }

    pub fn special_texts(&self) -> impl Iterator<Item = &str> {
        self.special.iter().filter_map(|&token| str::from_utf8(self.bytes(token)).ok()).filter(|text| !text.is_empty())
    }

    /// The special token with this text.
    pub fn special_token(&self, text: &str) -> Option<u32> {
        self.special.iter().copied().find(|&token| self.bytes(token) == text.as_bytes())
    }

    /// One more than the highest token. A model's output may be padded beyond it.
    pub fn size(&self) -> usize {
        self.tokens.len()
    }

    /// Adds what files leave out, so that a folder and a GGUF file agree.
    pub(crate) fn complete(&mut self) {
        // DeepSeek's files do not mark its role tokens as special, and libllama unmarks gpt-oss's.
        self.special.extend((0..).zip(&self.tokens).filter(|(_, bytes)| looks_special(bytes)).map(|(token, _)| token));
        let template: String = self.chat_template.iter().chain(&self.tool_template).cloned().collect();
        let has = |text| self.special_token(text).is_some();
        let is_harmony = has("<|call|>") && has("<|return|>");
        let mut ends: Vec<&str> = TURN_ENDS.into_iter().filter(|end| template.contains(end)).collect();
        if ends.contains(&"<|eot_id|>") {
            ends.push("<|eom_id|>");
        }
        if is_harmony {
            ends.extend(["<|call|>", "<|return|>"]);
        }
        // GLM ends its turn by starting the next.
        if has("<|observation|>") {
            ends.extend(["<|observation|>", "<|user|>", "<|endoftext|>"]);
        }
        let mut end_tokens: BTreeSet<u32> = ends.into_iter().filter_map(|end| self.special_token(end)).collect();
        end_tokens.extend(&self.end_tokens);
        // In Harmony this ends one message of a turn, such as its reasoning.
        end_tokens.retain(|&token| !(is_harmony && self.bytes(token) == b"<|end|>"));
        self.end_tokens = end_tokens.into_iter().collect();
    }
}

/// What `framed` has before and after `plain`.
pub(crate) fn frame(plain: &[u32], framed: &[u32]) -> (Vec<u32>, Vec<u32>) {
    let start = (0..framed.len()).find(|&start| framed[start..].starts_with(plain));
    start.map(|start| (framed[..start].to_vec(), framed[start + plain.len()..].to_vec())).unwrap_or_default()
}

fn looks_special(token: &[u8]) -> bool {
    let inside = |(open, close): (&str, &str)| token.strip_prefix(open.as_bytes())?.strip_suffix(close.as_bytes());
    [("<|", "|>"), ("<｜", "｜>")].into_iter().filter_map(inside).any(|name| name.iter().any(u8::is_ascii_alphabetic))
}
