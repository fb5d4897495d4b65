//! Messages over TLS: each is its envelope followed by its bytes.

use std::io;

use super::{Envelope, Link, Sink};
use crate::os::PollSet;
use crate::stream::TlsStream;

/// The most that one post encrypts or one poll reads: few system calls, yet the bytes stay in cache.
const BATCH_BYTES: usize = 128 << 10;

pub(crate) struct TcpLink {
    stream: TlsStream,
    mid_message: bool,
    scratch: Vec<u8>,
    parser: Parser,
}

impl TcpLink {
    pub fn new(stream: TlsStream) -> Self {
        stream.stop_pacing_if_local();
        Self { stream, mid_message: false, scratch: vec![0; BATCH_BYTES], parser: Parser::default() }
    }
}

impl Link for TcpLink {
    fn post(&mut self, envelope: Envelope, rest: &[u8]) -> io::Result<Option<usize>> {
        self.stream.flush()?;
        if self.stream.has_unsent() {
            return Ok(None);
        }
        let header = if self.mid_message { &[][..] } else { &envelope.encode() };
        let count = rest.len().min(BATCH_BYTES - header.len());
        self.stream.write(header, &rest[..count])?;
        self.mid_message = count < rest.len();
        Ok(Some(count))
    }

    fn poll(&mut self, sink: Sink<'_>) -> io::Result<bool> {
        self.stream.read(&mut self.scratch, |bytes| self.parser.feed(bytes, sink))
    }

    fn watch(&mut self, read: bool, write: bool, set: &mut PollSet) -> bool {
        set.add(self.stream.fd(), read, write);
        false
    }

    fn has_unsent(&self) -> bool {
        self.stream.has_unsent()
    }

    fn flush(&mut self) -> io::Result<bool> {
        self.stream.flush()
    }
}

/// Finds the messages in a byte stream that may be cut anywhere.
#[derive(Default)]
struct Parser {
    header: [u8; Envelope::BYTES],
    header_filled: usize,
    body_seen: usize,
}

impl Parser {
    fn feed(&mut self, mut bytes: &[u8], sink: Sink<'_>) -> io::Result<()> {
        while !bytes.is_empty() {
            let (header, rest) = bytes.split_at(bytes.len().min(Envelope::BYTES - self.header_filled));
            self.header[self.header_filled..][..header.len()].copy_from_slice(header);
            self.header_filled += header.len();
            if self.header_filled < Envelope::BYTES {
                break;
            }
            let envelope = Envelope::decode(self.header);
            let (piece, rest) = rest.split_at(rest.len().min(envelope.length as usize - self.body_seen));
            sink(envelope, piece)?;
            self.body_seen += piece.len();
            if self.body_seen == envelope.length as usize {
                *self = Self::default();
            }
            bytes = rest;
        }
        Ok(())
    }
}

#[cfg(test)]
#[path = "../../../../tests/fuzzing.rs"]
mod fuzzing;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_streams_give_no_message_more_than_its_length() {
        let sound = [&Envelope { tag: 1, length: 5, label: 2 }.encode()[..], b"first"].concat().repeat(4);
        let whole = fuzzing::Fuzzer::run(&sound, sound.len(), 5000, |bytes| {
            let (mut parser, mut seen) = (Parser::default(), 0);
            let mut sink = |envelope: Envelope, piece: &[u8]| {
                seen += piece.len();
                assert!(seen <= envelope.length as usize);
                seen = if seen == envelope.length as usize { 0 } else { seen };
                Ok(())
            };
            bytes.chunks(7).for_each(|chunk| parser.feed(chunk, &mut sink).unwrap());
            parser.header_filled == 0
        });
        assert!((0.02..0.9).contains(&whole), "{whole}");
    }

    #[test]
    fn messages_survive_every_way_of_cutting_the_stream() {
        let messages: Vec<_> = [&b"first"[..], b"", b"a longer third message", b""]
            .into_iter()
            .zip(0..)
            .map(|(body, tag)| (Envelope { tag, length: body.len() as u32, label: u64::MAX - 7 }, body.to_vec()))
            .collect();
        let stream: Vec<u8> =
            messages.iter().flat_map(|(envelope, body)| [&envelope.encode()[..], body].concat()).collect();
        for step in 1..=stream.len() {
            let mut parser = Parser::default();
            let mut found: Vec<(Envelope, Vec<u8>)> = Vec::new();
            let mut sink = |envelope, piece: &[u8]| {
                match found.last_mut() {
                    Some((last, body)) if *last == envelope => body.extend(piece),
                    _ => found.push((envelope, piece.to_vec())),
                }
                Ok(())
            };
            stream.chunks(step).for_each(|chunk| parser.feed(chunk, &mut sink).unwrap());
            assert_eq!(found, messages, "cut every {step} bytes");
        }
    }
}
