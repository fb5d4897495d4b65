//! Grammars on a random model, which would never write JSON by itself.

use super::serving::{every_split, greedy, ids, serve};
use super::*;
use crate::scheduler::Scheduler;
use crate::{Failure, Finish, Request, TokenTable};
use serde_json::{Value, json};
use std::time::Duration;

const ENDS: [u32; 2] = [2, 0];

/// Shorter than the model's vocabulary, as where that is padded.
fn token_table() -> TokenTable {
    let special = ["<|stop|>", "<|call|>", "<|end|>"].map(|name| (name.into(), true));
    let bytes = (0..=255).map(|byte| (vec![byte], false));
    let words = ["{\"", "\":", "\",\"", "true", "\"}", "12", "é", "<|call|>"].map(|word| (word.into(), false));
    TokenTable { tokens: special.into_iter().chain(bytes).chain(words).collect(), end_tokens: ENDS.into() }
}

fn scheduler(engine: Leader) -> Scheduler<Leader> {
    let mut scheduler = Scheduler::new(engine);
    scheduler.set_token_table(token_table());
    scheduler
}

fn constrained(grammar: &str, seed: u64) -> Request {
    // Long enough to pass a granule, so that some are pre-empted in the middle of their answers.
    let mut request = greedy(&[&[5; 240][..], &[seed as u32]].concat(), 400);
    (request.grammar, request.sampling.seed) = (Some(grammar.to_owned()), seed);
    request.sampling.temperature = (seed % 3) as f32;
    request
}

#[test]
fn answers_fit_their_schema_in_every_split_and_go_on_alike_from_any_token() {
    let schema = json!({
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 5},
            "age": {"type": "integer", "minimum": 3, "maximum": 120},
            "tags": {"type": "array", "items": {"enum": ["é", true, null]}, "minItems": 1, "maxItems": 3},
        },
        "required": ["name", "age", "tags"],
        "additionalProperties": false,
        "x-guidance": {"whitespace_flexible": false},
    });
    let grammar = format!("start: <|call|> body <[1]>\nbody: %json {schema}");
    let (requests, words) = (Vec::from_iter((0..6).map(|seed| constrained(&grammar, seed))), token_table().tokens);
    let mut first_answers = None;
    for (split, trial) in every_split() {
        let answers = trial.run(|engine| {
            let mut scheduler = scheduler(engine);
            let answers = serve(&mut scheduler, &requests);
            // What a node sends to the next instance after a failover. The last has only its end token left.
            let mut resumed = requests.clone();
            for (index, (request, answer)) in resumed.iter_mut().zip(&answers).enumerate() {
                request.tokens.extend(ids(&answer[..(answer.len() - 1) * (index + 1) / answers.len()]));
            }
            for ((rest, request), answer) in serve(&mut scheduler, &resumed).iter().zip(&resumed).zip(&answers) {
                assert_eq!([request.answer(), &ids(rest)].concat(), ids(answer), "{split}");
            }
            answers
        });
        for answer in &answers {
            let [1, body @ .., 1, end] = &ids(answer)[..] else { panic!("{split}: {answer:?}") };
            assert!(ENDS.contains(end) && answer.last().unwrap().finish == Some(Finish::End));
            assert!(body.iter().all(|&token| !words[token as usize].1));
            let bytes: Vec<u8> = body.iter().flat_map(|&token| words[token as usize].0.clone()).collect();
            let value: Value = serde_json::from_slice(&bytes).unwrap();
            let tags = value["tags"].as_array().unwrap();
            assert!(value["name"].as_str().unwrap().chars().count() <= 5 && value.as_object().unwrap().len() == 3);
            assert!((3..=120).contains(&value["age"].as_u64().unwrap()) && (1..=3).contains(&tags.len()), "{value}");
            assert!(tags.iter().all(|tag| [json!("é"), json!(true), json!(null)].contains(tag)), "{value}");
        }
        let answers: Vec<_> = answers.iter().map(|answer| ids(answer)).collect();
        assert_eq!(*first_answers.get_or_insert(answers.clone()), answers, "{split}");
    }
}

#[test]
fn a_bad_grammar_fails_its_own_request_and_no_other() {
    let chain: String = (0..1500).map(|link| format!("A{link}: \"a\" A{}\n", link + 1)).collect();
    let links = (0..3000).map(|link| (link.to_string(), json!({"allOf": [{"$ref": format!("#/$defs/{}", link + 1)}]})));
    let references = json!({"$ref": "#/$defs/0", "$defs": Value::from_iter(links)});
    let grammars = [
        ("start: (".to_owned(), ""),
        ("start: <|unknown|>".to_owned(), "<|unknown|>"),
        ("start: <[300]>".to_owned(), "300"),
        (r#"start: %json {"type": "array", "uniqueItems": true}"#.to_owned(), "uniqueItems"),
        (r#"start: %json {"$ref": "other.json"}"#.to_owned(), "other.json"),
        (r#"start: %json {"type": "integer", "minimum": 2, "maximum": 1}"#.to_owned(), "nsatisfiable"),
        (format!("start: {}\"a\"{}", "(".repeat(100_000), ")".repeat(100_000)), ""),
        (format!("start: A0\n{chain}"), "A1500"),
        (format!("start: %json {references}"), ""),
    ];
    Trial::new(tiny("granite"), None, Layout::tensor, &[1]).run(|engine| {
        let (mut scheduler, mut events) = (scheduler(engine), vec![Vec::new(); grammars.len() + 1]);
        (1..).zip(&grammars).for_each(|(id, (grammar, _))| scheduler.add(id, constrained(grammar, 0)).unwrap());
        scheduler.add(0, constrained("start: \"abc\"", 0)).unwrap();
        assert!(matches!(scheduler.add(99, constrained(&" ".repeat(5 << 20), 0)), Err(Failure::Grammar(_))));
        while !scheduler.is_idle() {
            scheduler
                .advance(Duration::ZERO)
                .unwrap()
                .into_iter()
                .for_each(|(id, event)| events[id as usize].push(event));
        }
        assert_eq!((scheduler.take_compiled(), events[0].len()), (vec![0], 4));
        for (events, (_, part)) in events[1..].iter().zip(&grammars) {
            assert!(matches!(&events[..], [Err(Failure::Grammar(cause))] if cause.contains(part)), "{events:?}");
        }
    });
}
