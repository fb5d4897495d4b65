//! Text to tokens. The node that took a request sends its text to the tokenizer a window at a time. So a long text
//! holds nobody up, and the work ends when the client leaves or the context is full.

use super::session::Session;
use crate::error::Error;
use pyrosome_vocab::{Encoded, MAX_PROMPT_BYTES, MAX_WORD_BYTES, Span, Text, encode_in_windows, estimate_tokens};

/// A text up to this size is quickly counted, and so exactly.
const SHORT_BYTES: usize = 256 << 10;

/// What becomes of a text that is far past the context. One that is a little past it gets all its tokens.
#[derive(Clone, Copy, PartialEq)]
pub enum Excess {
    Refuse,
    /// It gets at least as many of its first tokens as the context holds.
    DropEnd,
    Keep,
}

fn long_word() -> Error {
    Error::Prompt(format!("it has over {} MiB in which no word ends; break that up", MAX_WORD_BYTES >> 20))
}

pub(super) async fn encode_all<F: Future<Output = Result<Vec<u32>, Error>>>(
    text: &Text<'_>,
    encode: impl Fn(Vec<Span>) -> F,
) -> Result<Vec<u32>, Error> {
    if text.bytes() > MAX_PROMPT_BYTES {
        let error = pyrosome_vocab::Error::TooLong { bytes: text.bytes(), limit: MAX_PROMPT_BYTES };
        return Err(Error::Prompt(error.to_string()));
    }
    match encode_in_windows(text, None, encode).await? {
        Encoded::Whole(tokens) => Ok(tokens),
        Encoded::Cut { .. } | Encoded::LongWord => Err(long_word()),
    }
}

impl Session {
    pub async fn encode(&self, text: &Text<'_>, excess: Excess) -> Result<Vec<u32>, Error> {
        let (context, encode) = (self.status().context, |window| self.encode_window(window));
        let encoded = match excess {
            Excess::Refuse => self.encode_up_to(text, context).await?,
            Excess::DropEnd => encode_in_windows(text, Some(context), encode).await?,
            Excess::Keep => return encode_all(text, encode).await,
        };
        match encoded {
            Encoded::Whole(tokens) => Ok(tokens),
            Encoded::Cut { first, .. } if excess == Excess::DropEnd && first.len() >= context => Ok(first),
            Encoded::Cut { estimate, .. } => Err(self.far_past_context(estimate)),
            Encoded::LongWord => Err(long_word()),
        }
    }

    /// Plain text between the tokens that the model's tokenizer puts around it, such as BOS, or CLS and SEP.
    pub async fn encode_text(&self, text: &str, excess: Excess) -> Result<Vec<u32>, Error> {
        let (tokens, vocabulary) = (self.encode(&Text::from_iter([(text, true)]), excess).await?, self.vocabulary());
        Ok([&vocabulary.text_start[..], &tokens, &vocabulary.text_end].concat())
    }

    /// A text that is cut may come without its first tokens.
    pub async fn encode_up_to(&self, text: &Text<'_>, limit: usize) -> Result<Encoded, Error> {
        let vocabulary = self.vocabulary();
        let longest_token = || (0..vocabulary.size() as u32).map(|token| vocabulary.bytes(token).len()).max();
        // Such a text cannot fit unless the tokenizer drops most of it, as BERT's does with blanks.
        if text.bytes() > SHORT_BYTES && Some(text.bytes() / limit.max(1)) > longest_token() {
            let estimate = estimate_tokens(text, |window| self.encode_window(window)).await?;
            if estimate > 4 * limit {
                return Ok(Encoded::Cut { first: Vec::new(), estimate });
            }
        }
        encode_in_windows(text, Some(limit), |window| self.encode_window(window)).await
    }

    pub fn far_past_context(&self, estimate: usize) -> Error {
        Error::FarPastContext { prompt: estimate, context: self.status().context }
    }
}
