//! The body of the child process that runs libllama's tokenizer.

use std::io::{self, ErrorKind, Write};
use std::path::Path;

use pyrosome_ggml::LlamaVocabulary;

use crate::protocol::{self, Piece};
use crate::{Error, Vocabulary};

/// Answers a [`Tokenizer`](crate::Tokenizer) on standard input and output, until the input closes.
pub fn serve_worker(model: &Path) -> Result<(), Error> {
    let llama = LlamaVocabulary::open(model).map_err(|error| Error::invalid(model, error))?;
    match serve(&llama) {
        Err(error) if !matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe) => {
            Err(Error::Parent(error))
        }
        _ => Ok(()),
    }
}

fn serve(llama: &LlamaVocabulary) -> io::Result<()> {
    let (mut input, mut output) = (io::stdin().lock(), io::stdout().lock());
    output.write_all(protocol::GREETING)?;
    protocol::write_frame(&mut output, &protocol::encode(&vocabulary(llama))?)?;
    loop {
        let request = protocol::read_frame(&mut input)?;
        let pieces: Vec<Piece> = postcard::from_bytes(&request).map_err(io::Error::other)?;
        let tokens: Result<Vec<Vec<u32>>, _> =
            pieces.iter().map(|piece| llama.tokenize(piece.text, piece.parse_special)).collect();
        protocol::write_frame(&mut output, &protocol::encode(&tokens.map_err(io::Error::other)?)?)?;
    }
}

fn vocabulary(llama: &LlamaVocabulary) -> Vocabulary {
    let all = || 0..llama.size();
    let text = |token| String::from_utf8(llama.bytes(token)).ok();
    Vocabulary {
        chat_template: llama.chat_template(),
        bos_token: llama.bos().and_then(text),
        eos_token: llama.eos().and_then(text),
        end_tokens: all().filter(|&token| llama.ends_generation(token)).collect(),
        tokens: all().map(|token| llama.bytes(token)).collect(),
        special: all().filter(|&token| llama.is_special(token)).collect(),
    }
}
