//! Embeddings of plain text. They are batched and fail over like any other task.

use crate::{Error, Excess, Session};
use pyrosome_engine::{Event, Failure, Task};
use pyrosome_vocab::Text;

impl Session {
    /// Plain text between the tokens that the model's tokenizer puts around it, such as BOS, or CLS and SEP.
    pub async fn encode_text(&self, text: &str, excess: Excess) -> Result<Vec<u32>, Error> {
        let (tokens, vocabulary) = (self.encode(&Text::from_iter([(text, true)]), excess).await?, self.vocabulary());
        Ok([&vocabulary.text_start[..], &tokens, &vocabulary.text_end].concat())
    }

    /// A vector of length one: pooled as an embedding model says, and otherwise the last token's hidden state.
    pub async fn embed(&self, tokens: Vec<u32>) -> Result<Vec<f32>, Error> {
        let Event::Embedding(state) = self.submit(Task::Embed(tokens))?.next_event().await? else {
            return Err(Failure::Empty.into());
        };
        let length = state.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        if !length.is_normal() {
            return Err(Failure::NotFinite.into());
        }
        Ok(state.into_iter().map(|value| (f64::from(value) / length) as f32).collect())
    }

    /// Refuses a model that only makes embeddings.
    pub fn check_generates(&self) -> Result<(), Error> {
        if self.status().only_embeds { Err(Failure::EmbeddingsOnly.into()) } else { Ok(()) }
    }
}
