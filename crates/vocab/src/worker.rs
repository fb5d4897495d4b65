//! The body of the child process that runs libllama's tokenizer.

use std::path::Path;
use std::{io, panic, thread};

use pyrosome_ggml::LlamaVocabulary;

use crate::parent::Parent;
use crate::protocol::Piece;
use crate::vocabulary::frame;
use crate::{Error, SamplingFields, Vocabulary};

/// libllama's regular expressions recurse for each character of a word. Only the part that is used takes memory.
const STACK_BYTES: usize = 512 << 20;

/// Answers a [`Tokenizer`](crate::Tokenizer) on standard input and output, until the input closes.
pub fn serve_worker(model: &Path) -> Result<(), Error> {
    let model = model.to_owned();
    let worker = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || serve(&model)).map_err(Error::Spawn)?;
    worker.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
}

fn serve(model: &Path) -> Result<(), Error> {
    let parent = Parent::greet().map_err(Error::Parent)?;
    let llama = LlamaVocabulary::open(model).map_err(|error| Error::invalid(model, error))?;
    let tokenize = |pieces: Vec<Piece>| -> io::Result<Vec<Vec<u32>>> {
        pieces.iter().map(|piece| llama.tokenize(&piece.text, piece.parse_special).map_err(io::Error::other)).collect()
    };
    parent.serve(&vocabulary(&llama), tokenize).map_err(Error::Parent)
}

fn vocabulary(llama: &LlamaVocabulary) -> Vocabulary {
    let all = || 0..llama.size();
    let text = |token| String::from_utf8(llama.bytes(token)).ok();
    let [plain, framed] = [llama.tokenize("a", false), llama.tokenize_framed("a")].map(Result::unwrap_or_default);
    let (text_start, text_end) = frame(&plain, &framed);
    Vocabulary {
        text_start,
        text_end,
        chat_template: llama.metadata("tokenizer.chat_template"),
        tool_template: llama.metadata("tokenizer.chat_template.tool_use"),
        sampling: SamplingFields::read(|name| llama.metadata(&format!("general.sampling.{name}"))?.parse().ok()),
        bos_token: llama.bos().and_then(text),
        eos_token: llama.eos().and_then(text),
        adds_bos: llama.adds_bos(),
        end_tokens: all().filter(|&token| llama.ends_generation(token)).collect(),
        tokens: all().map(|token| llama.bytes(token)).collect(),
        special: all().filter(|&token| llama.is_special(token)).collect(),
    }
}
