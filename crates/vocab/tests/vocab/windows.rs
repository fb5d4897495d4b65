//! Long texts, which are tokenized a window at a time, against the libraries' tokens for the whole text.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use pyrosome_vocab::{Encoded, MAX_WORD_BYTES, Span, Text, Tokenizer, encode_in_windows};

use crate::support::{peers, worker};
use crate::{literal, markup};

fn tiny() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/models/llama-9x3")
}

/// With the bytes that the tokenizer was given: in all, and at most at once.
fn in_windows(tokenizer: &Tokenizer, spans: &[Span], limit: Option<usize>) -> (Encoded, usize, usize) {
    let (text, total, most) = (Text::of(spans), Cell::new(0), Cell::new(0));
    let encode = |window: Vec<Span>| {
        let bytes = Text::of(&window).bytes();
        total.set(total.get() + bytes);
        most.set(most.get().max(bytes));
        std::future::ready(tokenizer.encode(&window))
    };
    let poll = pin!(encode_in_windows(&text, limit, encode)).poll(&mut Context::from_waker(Waker::noop()));
    let Poll::Ready(encoded) = poll else { unreachable!("nothing waits") };
    (encoded.unwrap(), total.get(), most.get())
}

/// Whatever a tokenizer treats specially, often in runs that are longer than an overlap.
fn medley(seed: u64, special: &str, bytes: usize) -> Vec<Span> {
    let pieces = "the| word|It's|DON'T|camelCase| |  |\n|\r\n|\t|\n\n |7|2024|1,000.5|a|.|a.|_|--|(x)|'s|/|你好|，|。|é|\
                  e\u{301}|न्|ที่|🦑|\u{a0}|▁|<";
    let (pieces, mut state): (Vec<&str>, _) = (pieces.split('|').collect(), seed);
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % bound
    };
    let (mut spans, mut length) = (Vec::new(), 0);
    while length < bytes {
        let span = match below(60) {
            0 => markup(special),
            1 => literal(special),
            2..6 => markup(&pieces[below(pieces.len())].repeat(below(400))),
            _ => markup(pieces[below(pieces.len())]),
        };
        length += span.text.len();
        spans.push(span);
    }
    spans
}

#[test]
fn windows_give_the_tokens_of_the_whole_text() {
    let real = ["SmolLM2-135M-Instruct", "SmolLM2-135M-Instruct-F16.gguf"].map(|name| format!("models/{name}"));
    let kinds = ["llama-spm", "llama-bpe", "bert-bge"];
    let names = real.into_iter().chain(kinds.map(|kind| format!("src/models/ggml-vocab-{kind}.gguf")));
    let peers = peers();
    for (seed, model) in (0..).zip(names.filter_map(|name| Some(peers.as_ref()?.join(name))).chain([tiny()])) {
        let tokenizer = Tokenizer::open(&model, worker).unwrap();
        let special = tokenizer.vocabulary().special_texts().last().unwrap();
        let turns = vec![markup(&format!("{special}user\nWhy is the sky blue, and not green?{special}\n").repeat(900))];
        let word = vec![markup(&format!("One {} two, three. {}", "AGCT".repeat(9000), "Four five. ".repeat(4000)))];
        for (kind, spans) in [("medley", medley(seed, special, 100_000)), ("turns", turns), ("word", word)] {
            let (encoded, _, most) = in_windows(&tokenizer, &spans, None);
            assert!(encoded == Encoded::Whole(tokenizer.encode(&spans).unwrap()), "{kind} in {}", model.display());
            assert!(kind == "word" || most < 40_000, "{kind} in {} took {most} bytes at once", model.display());
        }
    }
}

#[test]
fn work_ends_soon_after_the_limit_and_never_before_it() {
    let tokenizer = Tokenizer::open(&tiny(), worker).unwrap();
    for unit in ["12,3.5,the name\n", "AGCT", " "] {
        let fitting = [markup(&unit.repeat(80_000 / unit.len()))];
        let tokens = tokenizer.encode(&fitting).unwrap();
        assert!(in_windows(&tokenizer, &fitting, Some(tokens.len())).0 == Encoded::Whole(tokens.clone()), "{unit}");

        let (encoded, total, _) = in_windows(&tokenizer, &[markup(&fitting[0].text.repeat(200))], Some(4096));
        let Encoded::Cut { first, estimate } = encoded else { panic!("{unit} was not cut") };
        assert!(first[..4096] == tokens[..4096] && total < 50_000, "{unit} took {total} bytes");
        assert!(estimate.abs_diff(200 * tokens.len()) < 4 * tokens.len(), "{unit}: {estimate}");
    }
    let (encoded, _, most) = in_windows(&tokenizer, &[markup(&"a".repeat(2 * MAX_WORD_BYTES))], None);
    assert!(encoded == Encoded::LongWord && most < 50_000);
}
