//! The bytes of single tokens. The `tokenizers` crate decodes only to strings, which lose a part of a character.

use std::collections::HashMap;

use serde_json::Value;

/// The steps of a `tokenizer.json` decoder that act on each token alone.
#[derive(Default)]
pub(crate) struct Decoder {
    /// Byte-level BPE writes each byte as one printable character.
    byte_alphabet: Option<HashMap<char, u8>>,
    /// Whether `<0x0A>` stands for that byte.
    byte_fallback: bool,
    replacements: Vec<(String, String)>,
    /// WordPiece marks the tokens that go on with a word; all others follow a space.
    continuation: Option<String>,
}

impl Decoder {
    pub(crate) fn new(description: &Value) -> Self {
        let mut decoder = Self::default();
        decoder.add(description);
        decoder
    }

    fn add(&mut self, step: &Value) {
        let text = |pointer| step.pointer(pointer).and_then(Value::as_str).map(str::to_owned);
        let space = || Some(" ".to_owned());
        match step["type"].as_str() {
            Some("Sequence") => step["decoders"].as_array().into_iter().flatten().for_each(|step| self.add(step)),
            Some("ByteLevel") => self.byte_alphabet = Some(byte_alphabet()),
            Some("ByteFallback") => self.byte_fallback = true,
            Some("Replace") => self.replacements.extend(text("/pattern/String").zip(text("/content"))),
            Some("Metaspace") => self.replacements.extend(text("/replacement").zip(space())),
            Some("BPEDecoder") => self.replacements.extend(text("/suffix").zip(space())),
            Some("WordPiece") => self.continuation = text("/prefix"),
            _ => {}
        }
    }

    pub(crate) fn bytes(&self, token: &str) -> Vec<u8> {
        if let Some(byte) = fallback_byte(token).filter(|_| self.byte_fallback) {
            return vec![byte];
        }
        let text = self.replace(token);
        if let Some(alphabet) = &self.byte_alphabet
            && let Some(bytes) = text.chars().map(|character| alphabet.get(&character).copied()).collect()
        {
            return bytes;
        }
        match &self.continuation {
            Some(prefix) => text.strip_prefix(prefix).map_or_else(|| format!(" {text}"), str::to_owned).into_bytes(),
            None => text.into_bytes(),
        }
    }

    /// The text of an added token, which is never written in the byte alphabet.
    pub(crate) fn replace(&self, token: &str) -> String {
        self.replacements.iter().fold(token.to_owned(), |text, (from, to)| text.replace(from, to))
    }
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Printable Latin-1 bytes stand for themselves, and the others take the characters from U+0100 on, in order.
pub(crate) fn byte_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}
