//! The tokenizer of a GGUF file. libllama can abort on a file or a text, so it runs in a worker process.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::prompt::{Prompt, SpecialFinder, without_special_tokens};
use crate::protocol::Piece;
use crate::{Child, ChildError, Error, Vocabulary};

const DEADLINE: Duration = Duration::from_secs(60);

pub(crate) struct GgufEncoder {
    child: Child<Vocabulary>,
}

impl GgufEncoder {
    pub(crate) fn open(
        model: &Path,
        worker: impl Fn() -> Command + Send + Sync + 'static,
    ) -> Result<(Self, Vocabulary), Error> {
        let path = model.to_owned();
        let command = move || {
            let mut command = worker();
            command.arg(&path);
            command
        };
        match Child::start(command, DEADLINE) {
            Ok((child, vocabulary)) => Ok((Self { child }, vocabulary)),
            Err(ChildError::Spawn(cause)) => Err(Error::Spawn(cause)),
            Err(ChildError::Ended(reason)) => Err(Error::invalid(model, reason)),
            Err(ChildError::Lost(reason)) => Err(Error::Lost { reason }),
        }
    }

    pub(crate) fn encode(
        &self,
        prompt: &Prompt,
        finder: &SpecialFinder,
        vocabulary: &Vocabulary,
    ) -> Result<Vec<u32>, Error> {
        let pieces = pieces(prompt, finder);
        let tokens: Vec<Vec<u32>> = self.child.ask(&pieces).map_err(|error| match error {
            ChildError::Spawn(cause) => Error::Spawn(cause),
            ChildError::Ended(reason) => Error::Encode { reason },
            ChildError::Lost(reason) => Error::Lost { reason },
        })?;
        let finish = |(piece, tokens): (&Piece, Vec<u32>)| match piece.parse_special {
            true => tokens,
            false => without_special_tokens(tokens, &piece.text, vocabulary),
        };
        Ok(pieces.iter().zip(tokens).flat_map(finish).collect())
    }
}

/// Sets apart each stretch between true special tokens that holds literal special-token text.
/// libllama cuts at special tokens itself, so these cuts change no merge.
fn pieces(prompt: &Prompt, finder: &SpecialFinder) -> Vec<Piece> {
    let text = prompt.text.as_str();
    let mut pieces = Vec::new();
    let mut done = 0;
    if let Some(masked) = &prompt.masked {
        let mut start = 0;
        let specials =
            finder.find(masked).filter(|found| text.as_bytes()[found.clone()] == *masked[found.clone()].as_bytes());
        for special in specials.chain(std::iter::once(text.len()..text.len())) {
            let stretch = start..special.start;
            if text[stretch.clone()] != masked[stretch.clone()] {
                pieces.push(Piece { text: text[done..start].into(), parse_special: true });
                pieces.push(Piece { text: text[stretch].into(), parse_special: false });
                done = special.start;
            }
            start = special.end;
        }
    }
    pieces.push(Piece { text: text[done..].into(), parse_special: true });
    pieces
}
