//! The tokenizer of a GGUF file. libllama can abort on a file or a text, so it runs in a worker process.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::process::Process;
use crate::prompt::{Prompt, SpecialFinder, without_special_tokens};
use crate::protocol::{self, Piece};
use crate::{Error, Vocabulary};

const LOAD_DEADLINE: Duration = Duration::from_secs(60);
const ENCODE_DEADLINE: Duration = Duration::from_secs(60);

type WorkerCommand = Box<dyn Fn() -> Command + Send + Sync>;

pub(crate) struct GgufEncoder {
    model: PathBuf,
    worker: WorkerCommand,
    process: Mutex<Process>,
}

impl GgufEncoder {
    pub(crate) fn open(model: &Path, worker: WorkerCommand) -> Result<(Self, Vocabulary), Error> {
        let (process, vocabulary) = start(model, worker())?;
        Ok((Self { model: model.to_owned(), worker, process: Mutex::new(process) }, vocabulary))
    }

    pub(crate) fn encode(
        &self,
        prompt: &Prompt,
        finder: &SpecialFinder,
        vocabulary: &Vocabulary,
    ) -> Result<Vec<u32>, Error> {
        let pieces = pieces(prompt, finder);
        let request = protocol::encode(&pieces).map_err(|error| Error::Encode { reason: error.to_string() })?;
        let finish = |(piece, tokens): (&Piece, Vec<u32>)| match piece.parse_special {
            true => tokens,
            false => without_special_tokens(tokens, piece.text, vocabulary),
        };
        Ok(pieces.iter().zip(self.ask(request)?).flat_map(finish).collect())
    }

    fn ask(&self, request: Vec<u8>) -> Result<Vec<Vec<u32>>, Error> {
        let mut process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        if !process.is_running() {
            *process = start(&self.model, (self.worker)())?.0;
        }
        process.send(request);
        process.receive(ENCODE_DEADLINE).map_err(|reason| Error::Encode { reason })
    }
}

fn start(model: &Path, mut command: Command) -> Result<(Process, Vocabulary), Error> {
    command.arg(model);
    let mut process = Process::spawn(command).map_err(Error::Spawn)?;
    let vocabulary = process.receive(LOAD_DEADLINE).map_err(|reason| Error::invalid(model, reason))?;
    Ok((process, vocabulary))
}

/// Sets apart each stretch between true special tokens that holds literal special-token text.
/// libllama cuts at special tokens itself, so these cuts change no merge.
fn pieces<'a>(prompt: &'a Prompt, finder: &SpecialFinder) -> Vec<Piece<'a>> {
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
                pieces.push(Piece { text: &text[done..start], parse_special: true });
                pieces.push(Piece { text: &text[stretch], parse_special: false });
                done = special.start;
            }
            start = special.end;
        }
    }
    pieces.push(Piece { text: &text[done..], parse_special: true });
    pieces
}
