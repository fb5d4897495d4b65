//! What particular families need, from folders and from GGUF files.

use std::fs;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pyrosome_vocab::Tokenizer;
use serde_json::{Value, json};

use crate::{decode, literal, markup, special_tokens, support};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/models/granite/tokenizer.json");

/// The tiny tokenizer with `added` tokens that no file calls special, of which the first is its EOS.
fn both_formats(added: &[&str], template: &str) -> [Tokenizer; 2] {
    let folder = tempfile::tempdir().unwrap();
    let mut tokenizer: Value = serde_json::from_str(&fs::read_to_string(FIXTURE).unwrap()).unwrap();
    let mut tokens: Vec<_> = tokenizer["model"]["vocab"].as_object().unwrap().clone().into_iter().collect();
    tokens.sort_by_key(|(_, id)| id.as_u64());
    let mut tokens: Vec<String> = tokens.into_iter().map(|(text, _)| text).collect();
    let ordinary = tokens.len();
    for text in added {
        let token = json!({"id": tokens.len(), "content": text, "special": false,
                           "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
        tokens.push(text.to_string());
    }
    let config = json!({"eos_token": added[0], "chat_template": template});
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();

    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let number = |number: usize| (number as u32).to_le_bytes().to_vec();
    let array = |kind, items: Vec<Vec<u8>>| {
        [number(9), number(kind), (items.len() as u64).to_le_bytes().to_vec(), items.concat()].concat()
    };
    let text = |text: &str| [number(8), string(text)].concat();
    let merge = |pair: &Value| string(&format!("{} {}", pair[0].as_str().unwrap(), pair[1].as_str().unwrap()));
    let kinds = (0..tokens.len()).map(|id| number(if id < ordinary { 1 } else { 4 }));
    let keys = [
        ("general.architecture", text("llama")),
        ("tokenizer.ggml.model", text("gpt2")),
        ("tokenizer.ggml.pre", text("gpt-2")),
        ("tokenizer.ggml.tokens", array(8, tokens.iter().map(|token| string(token)).collect())),
        ("tokenizer.ggml.token_type", array(5, kinds.collect())),
        (
            "tokenizer.ggml.merges",
            array(8, tokenizer["model"]["merges"].as_array().unwrap().iter().map(merge).collect()),
        ),
        ("tokenizer.ggml.eos_token_id", [number(4), number(ordinary)].concat()),
        ("tokenizer.chat_template", text(template)),
    ];
    let mut file = [b"GGUF", &number(3)[..], &0u64.to_le_bytes(), &(keys.len() as u64).to_le_bytes()].concat();
    file.extend(keys.into_iter().flat_map(|(key, value)| [string(key), value].concat()));
    file.resize(file.len().next_multiple_of(32), 0);
    let gguf = folder.path().join("vocabulary.gguf");
    fs::write(&gguf, file).unwrap();
    [folder.path(), &gguf].map(|model| Tokenizer::open(model, support::worker).unwrap())
}

#[test]
fn each_family_ends_its_turns_and_keeps_its_markup_from_users() {
    let families: [(&[&str], &[&str], &str); 4] = [
        (&["<|return|>", "<|call|>"], &["<|end|>", "<|start|>", "<|channel|>", "<|message|>"], "<|end|>"),
        (&["<|stop|>", "<|user|>", "<|observation|>"], &["<|assistant|>", "<|system|>"], "<|user|>"),
        (&["<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"], &["<|python_tag|>"], "<|eot_id|>"),
        (&["<｜end▁of▁sentence｜>"], &["<｜User｜>", "<｜tool▁call▁end｜>"], "<｜User｜>"),
    ];
    for (ends, others, template) in families {
        let added = [ends, others].concat();
        for tokenizer in both_formats(&added, template) {
            let text = added.concat();
            let tokens = tokenizer.encode(&[markup(&text)]).unwrap();
            assert_eq!(special_tokens(&tokenizer, &tokens), added);
            let ending = tokens.into_iter().filter(|token| tokenizer.vocabulary().end_tokens.contains(token));
            assert_eq!(decode(&tokenizer, &ending.collect::<Vec<_>>()), ends.concat());

            let quoted = tokenizer.encode(&[literal(&text)]).unwrap();
            assert_eq!((special_tokens(&tokenizer, &quoted), decode(&tokenizer, &quoted)), (Vec::new(), text));
        }
    }
}

fn open_tiktoken(folder: &Path, ranks: &str, class: &str) -> Result<Tokenizer, String> {
    let end = json!({"content": "[EOS]", "special": true,
                     "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let config = json!({"tokenizer_class": class, "eos_token": "[EOS]", "added_tokens_decoder": {"266": end}});
    fs::write(folder.join("tokenizer_config.json"), config.to_string()).unwrap();
    fs::write(folder.join("tiktoken.model"), ranks).unwrap();
    Tokenizer::open(folder, support::worker).map_err(|error| error.to_string())
}

#[test]
fn a_tiktoken_model_is_merged_by_rank_within_kimis_words() {
    let han = "你".as_bytes();
    let words: [&[u8]; 9] = [b"bc", b"ab", b"abc", b"34", b"12", &han[..2], han, "a你".as_bytes(), b"xyz"];
    let tokens = (0..=u8::MAX).map(|byte| vec![byte]).chain(words.map(<[u8]>::to_vec));
    let ranks: String =
        tokens.enumerate().map(|(rank, token)| format!("{} {rank}\r\n", STANDARD.encode(token))).collect();
    let folder = tempfile::tempdir().unwrap();
    let tokenizer = open_tiktoken(folder.path(), &ranks, "TikTokenTokenizer").unwrap();
    let text = "abcd1234a你xyz[EOS]";
    let tokens = tokenizer.encode(&[markup(text)]).unwrap();
    assert_eq!(tokens, [258, 100, 260, 51, 52, 97, 262, 264, 266]);
    assert_eq!((decode(&tokenizer, &tokens).as_str(), &tokenizer.vocabulary().end_tokens[..]), (text, &[266][..]));

    let refusal = |ranks: &str, class| open_tiktoken(folder.path(), ranks, class).err().unwrap();
    assert!(refusal(&ranks, "QWenTokenizer").contains("needs a tokenizer.json"));
    assert!(refusal(&ranks.replace(" 7\r", " 8\r"), "TikTokenTokenizer").contains("line 8"));
}
