//! Text to tokens and back, for checkpoint folders and GGUF files.

mod child;
mod decoder;
mod error;
mod folder;
mod gguf;
mod process;
mod prompt;
mod protocol;
mod sampling;
mod settings;
mod tiktoken;
mod tokenizer;
mod vocabulary;
mod worker;

pub use child::{Child, ChildError, serve_parent};
pub use error::Error;
pub use prompt::Span;
pub use sampling::SamplingFields;
pub use tokenizer::Tokenizer;
pub use vocabulary::Vocabulary;
pub use worker::serve_worker;
