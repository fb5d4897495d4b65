use std::fs;

use pyrosome_vocab::{Error, Tokenizer};
use serde_json::{Map, Value, json};

use crate::trained::is_trained;
use crate::{decode, literal, markup, special_tokens, support};

/// A SentencePiece-style tokenizer whose merges can build the text of its BOS token.
fn sentencepiece() -> Value {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let words = ["<s>", "</s>", "▁", "h", "i", "<", "s", ">", "hi", "▁hi", "<s"].map(str::to_owned);
    let vocab: Map<String, Value> =
        words.into_iter().chain(bytes).zip(0..).map(|(text, id)| (text, json!(id))).collect();
    let added = |id: u32, text: &str| {
        json!({"id": id, "content": text, "special": true,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    json!({
        "added_tokens": [added(0, "<s>"), added(1, "</s>")],
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
        ]},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": ["h i", "▁ hi", "< s", "<s >"]},
    })
}

fn open(tokenizer: &str, others: &[(&str, String)]) -> Result<Tokenizer, Error> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), tokenizer).unwrap();
    others.iter().for_each(|(file, text)| fs::write(folder.path().join(file), text).unwrap());
    Tokenizer::open(folder.path(), support::worker)
}

#[test]
fn sentencepiece_spaces_and_bytes_decode() {
    let tokenizer = open(&sentencepiece().to_string(), &[]).unwrap();
    let tokens = tokenizer.encode(&[markup("<s>h"), literal("i hi 🦑\n")]).unwrap();
    assert_eq!(tokens[..4], [0, 8, 9, 2]);
    assert_eq!(decode(&tokenizer, &tokens), "<s>hi hi 🦑\n");
    assert_eq!((tokenizer.vocabulary().size(), tokenizer.vocabulary().bytes(u32::MAX)), (267, &[][..]));
    assert!(tokenizer.encode(&[]).unwrap().is_empty());
}

#[test]
fn literal_text_becomes_no_special_token_and_gains_no_space() {
    let tokenizer = open(&sentencepiece().to_string(), &[]).unwrap();
    let tokens = tokenizer.encode(&[markup("<s>"), literal("hi<s> hi</s>"), markup("</s>")]).unwrap();
    assert_eq!(special_tokens(&tokenizer, &tokens), ["<s>", "</s>"]);
    assert_eq!(decode(&tokenizer, &tokens), "<s>hi<s> hi</s></s>");
}

#[test]
fn settings_come_from_the_files_beside_the_tokenizer() {
    let mut turn = sentencepiece()["added_tokens"][0].clone();
    turn["content"] = json!("<turn>");
    let config = json!({
        "bos_token": {"content": "<s>"},
        "eos_token": "</s>",
        "chat_template": [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}],
        "added_tokens_decoder": {"267": turn},
    });
    let mut files = vec![
        ("tokenizer_config.json", format!("\u{feff}{config}")),
        ("generation_config.json", json!({"eos_token_id": [267]}).to_string()),
    ];
    let vocabulary = open(&format!("\u{feff}{}", sentencepiece()), &files).unwrap().vocabulary().clone();
    assert_eq!((vocabulary.bos_token.as_deref(), vocabulary.chat_template.as_deref()), (Some("<s>"), Some("listed")));
    assert_eq!(vocabulary.end_tokens, [1, 267]);
    assert_eq!(vocabulary.special_texts().collect::<Vec<_>>(), ["<s>", "</s>", "<turn>"]);

    files.push(("chat_template.jinja", "own file".into()));
    let tokenizer = open(&sentencepiece().to_string(), &files).unwrap();
    assert_eq!(tokenizer.vocabulary().chat_template.as_deref(), Some("own file"));

    let files = [("chat_template.json", json!({"chat_template": "the processor's"}).to_string())];
    let tokenizer = open(&sentencepiece().to_string(), &files).unwrap();
    assert_eq!(tokenizer.vocabulary().chat_template.as_deref(), Some("the processor's"));
}

#[test]
fn bad_files_and_huge_prompts_are_refused() {
    let good = sentencepiece().to_string();
    let mut absurd = sentencepiece();
    absurd["model"]["vocab"]["far"] = json!(u32::MAX - 1);
    for text in ["", "{}", &good[..good.find("merges").unwrap()], &absurd.to_string()] {
        assert!(matches!(open(text, &[]), Err(Error::Invalid { .. })));
    }
    assert!(matches!(open(&good, &[("config.json", "{".into())]), Err(Error::Invalid { .. })));
    let empty = tempfile::tempdir().unwrap();
    assert!(matches!(Tokenizer::open(empty.path(), support::worker), Err(Error::Unreadable { .. })));
    let huge = markup(&"a".repeat(9 << 20));
    assert!(matches!(open(&good, &[]).unwrap().encode(&[huge]), Err(Error::TooLong { .. })));
}

/// The ids are those of Python's `tokenizers`. transformers 5 replaces SmolLM2's pre-tokenizer and gives others.
#[test]
fn digits_are_split_as_tokenizer_json_says() {
    let Some(peers) = support::peers() else { return };
    let models: [(&str, &[u32]); 2] = [
        ("SmolLM2-135M-Instruct", &[28, 256, 35, 35, 35]),
        ("granite-3.1-1b-a400m-instruct", &[30, 225, 225, 37, 37, 37]),
    ];
    for (model, tokens) in models.into_iter().filter(|(model, _)| is_trained(&peers.join("models").join(model))) {
        for name in [model.to_owned(), format!("{model}-F16.gguf")] {
            let tokenizer = Tokenizer::open(&peers.join("models").join(&name), support::worker).unwrap();
            assert_eq!(tokenizer.encode(&[markup(",  333")]).unwrap(), tokens, "{name}");
        }
    }
}
