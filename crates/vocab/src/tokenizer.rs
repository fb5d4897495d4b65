use std::path::Path;
use std::process::Command;

use crate::folder::FolderEncoder;
use crate::gguf::GgufEncoder;
use crate::prompt::SpecialFinder;
use crate::{Error, Span, Vocabulary};

/// About two million tokens.
pub const MAX_PROMPT_BYTES: usize = 8 << 20;

pub struct Tokenizer {
    vocabulary: Vocabulary,
    finder: SpecialFinder,
    encoder: Encoder,
}

enum Encoder {
    Folder(Box<FolderEncoder>),
    Gguf(GgufEncoder),
}

impl Tokenizer {
    /// Opens a checkpoint folder or a GGUF file. For the latter, `worker` makes a command that passes its last
    /// argument, which is added here, to [`serve_worker`](crate::serve_worker).
    pub fn open(model: &Path, worker: impl Fn() -> Command + Send + Sync + 'static) -> Result<Self, Error> {
        let metadata = model.metadata().map_err(|cause| Error::Unreadable { path: model.to_owned(), cause })?;
        let (encoder, mut vocabulary) = if metadata.is_dir() {
            FolderEncoder::open(model).map(|(encoder, vocabulary)| (Encoder::Folder(encoder.into()), vocabulary))?
        } else {
            GgufEncoder::open(model, worker).map(|(encoder, vocabulary)| (Encoder::Gguf(encoder), vocabulary))?
        };
        vocabulary.complete();
        let finder = SpecialFinder::new(&vocabulary).map_err(|error| Error::invalid(model, error))?;
        Ok(Self { vocabulary, finder, encoder })
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// Adds no BOS: a chat template writes its own. Blocks while it works, so a client's text goes
    /// through [`encode_in_windows`](crate::encode_in_windows).
    pub fn encode(&self, spans: &[Span]) -> Result<Vec<u32>, Error> {
        let bytes = spans.iter().map(|span| span.text.len()).sum();
        if bytes > MAX_PROMPT_BYTES {
            return Err(Error::TooLong { bytes, limit: MAX_PROMPT_BYTES });
        }
        let prompt = self.finder.join(spans);
        match &self.encoder {
            Encoder::Folder(encoder) => encoder.encode(&prompt, &self.vocabulary),
            Encoder::Gguf(encoder) => encoder.encode(&prompt, &self.finder, &self.vocabulary),
        }
    }
}
