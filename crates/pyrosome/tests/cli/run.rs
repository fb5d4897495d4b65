use crate::downloads::HEADER;
use crate::hub::{Hub, REPO};
use crate::support::*;
use serde_json::{Value, json};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

const GREEDY: [&str; 3] = ["--temperature=0", "--max-tokens=20", "--kv-type=f32"];

#[test]
fn private_nodes_give_one_answer_in_any_number_and_leave_nothing_behind() {
    let home = Home::new();
    let answer = |model: &str, flags: &[&str]| {
        let text = stdout(home.run(&[&["run", model, "Hello"][..], &GREEDY, flags].concat()));
        assert_eq!(home.processes(), [""; 0]);
        text
    };
    for (model, counts) in [("llama-8x2", &["3", "5"][..]), ("granite-f32.gguf", &["3", "6", "8"])] {
        let alone = answer(&tiny(model), &["--threads=2"]);
        assert!(alone.len() > 10 && alone.ends_with('\n'));
        for count in counts {
            assert_eq!(answer(&tiny(model), &["--local-nodes", count, "--split=tensor"]), alone, "{model} on {count}");
        }
    }

    let mut command = home.command(&["run", "granite", "--local-nodes=2", "--models-dir", &tiny("")]);
    let mut piped = command.args(GREEDY).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    piped.stdin.take().unwrap().write_all("\u{FEFF}Hello\r\n".as_bytes()).unwrap();
    assert_eq!(stdout(piped.wait_with_output().unwrap()), answer(&tiny("granite"), &["--local-nodes=1"]));
}

#[test]
fn each_bad_model_is_one_clear_message() {
    let home = Home::new();
    let whole = fs::read(tiny("granite-f32.gguf")).unwrap();
    let find = |text: &[u8]| whole.windows(text.len()).position(|window| window == text).unwrap();
    let with = |offset: usize, patch: &[u8]| [&whole[..offset], patch, &whole[offset + patch.len()..]].concat();
    for (bytes, expected) in [
        (whole[..whole.len() / 2].to_vec(), "is truncated"),
        (Vec::new(), "is truncated"),
        (b"<html>Not found</html>".to_vec(), "is not a model"),
        (with(8, &[0xFF; 8]), "claims 18446744073709551615 tensors"),
        (with(find(b"granitemoe"), b"mysterymoe"), "its architecture \"mysterymoe\" is unknown"),
        (with(find(b"blk.1.attn_q"), b"blk.1.attn_x"), "tensor 'blk.1.attn_q.weight' not found"),
        (with(find(b"gpt2"), b"oops"), "cannot load the tokenizer"),
        (with(whole.len() / 2, &[0xFF; 100_000]), "its weights are corrupt"),
    ] {
        let path = home.0.path().join("it's a model.gguf");
        fs::write(&path, bytes).unwrap();
        let message = failure(home.run(&["run", path.to_str().unwrap(), "Hello", "--local-nodes=2"]));
        assert!(message.contains(expected) && message.contains("it's a model.gguf"), "{message}");
        assert_eq!(home.processes(), [""; 0]);
    }
}

#[test]
fn other_mistakes_are_one_clear_message_too() {
    let (home, model) = (Home::new(), tiny("llama-9x3"));
    for (arguments, expected) in [
        (&[&model, &"z".repeat(5000), "--local-nodes=2"][..], "but the context holds 4096"),
        (&[&model, "Hi", "--local-nodes=1", "--context=8k"], "outside the model's range of 2 to 4096"),
        (
            &[&model, "Hi", "--local-nodes=1", "--kv-type=q8_0"],
            "a multiple of 32 channels, and this model's have 8; use f16",
        ),
        (&[&format!("{model}:Q9"), "Hi", "--local-nodes=1"], "\"Q9\" is not one of the types"),
        (&[&model, "--local-nodes=1"], "there is no prompt"),
        (&["./absent.gguf", "Hi", "--local-nodes=1"], "absent.gguf"),
        (&["org/absent", "Hi", "--offline"], "offline"),
        (&[&model, "Hi", "--url=127.0.0.1:1"], "no node answers at http://127.0.0.1:1"),
    ] {
        let message = failure(home.run(&[&["run"], arguments].concat()));
        assert!(message.contains(expected), "{message}");
    }
    for usage in
        [&["run"][..], &["run", "m", "--split=diagonal"], &["run", "m", "--local-nodes=0"], &["serve", "--memory=lots"]]
    {
        assert_eq!(home.run(usage).status.code(), Some(2), "{usage:?}");
    }
}

#[test]
fn private_nodes_end_with_their_command_however_it_ends() {
    for name in ["INT", "TERM", "KILL"] {
        let home = Home::new();
        let mut command = home.command(&[
            "bench",
            &tiny("granite-f32.gguf"),
            "--local-nodes=2",
            "--repeats=1000",
            "--max-tokens=4000",
        ]);
        let mut child = command.stderr(Stdio::null()).spawn().unwrap();
        // The command, two nodes, two runners and a tokenizer.
        eventually("all run", || (home.processes().len() == 6 || !cfg!(target_os = "linux")).then_some(()));
        signal(name, child.id());
        assert!(!child.wait().unwrap().success());
        eventually("all are gone", || home.processes().is_empty().then_some(()));
    }
}

#[test]
fn bench_reports_speeds_of_the_placement_asked_for() {
    let home = Home::new();
    let output = home.run(&["bench", &tiny("granite"), "--local-nodes=2", "--split=pipeline", "--repeats=3", "--json"]);
    let report: Value = serde_json::from_str(&stdout(output)).unwrap();
    assert!(report["instance"]["split"] == "pipeline" && report["instance"]["ranks"][1]["node"] == "local-1");
    for phase in ["prefill_tokens_per_s", "decode_tokens_per_s"] {
        let mut speeds: Vec<f64> =
            report["runs"].as_array().unwrap().iter().map(|run| run[phase].as_f64().unwrap()).collect();
        speeds.sort_by(f64::total_cmp);
        assert!(speeds.len() == 3 && speeds[0] > 0.0 && report[phase] == speeds[1], "{report}");
    }
}

#[test]
fn bench_times_several_streams_on_either_engine_or_says_why_they_do_not_fit() {
    let home = Home::new();
    let nodes = home.cluster(1);
    let bench = |flags: &[&str]| nodes[0].cli(&[&["bench", "granite-f32", "--repeats=1", "--json"], flags].concat());
    for engine in ["native", "libllama"] {
        let report: Value = serde_json::from_str(&stdout(bench(&["--streams=5", "--engine", engine]))).unwrap();
        assert!(report["streams"] == 5 && report["instance"]["engine"] == engine, "{report}");
        assert!(["prefill_tokens_per_s", "decode_tokens_per_s"].iter().all(|key| report[key].as_f64() > Some(0.0)));
    }
    assert_has(&failure(bench(&["--streams=4", "--context=200"])), &["a context of 209 tokens", "--context"]);
    assert_has(&failure(bench(&["--streams=5", "--pool=1k"])), &["at most 4 sequences at once", "--pool"]);
    assert_has(&failure(bench(&["--streams=4", "--pool=1k", "--depth=256"])), &["a KV pool of 2048 tokens"]);
}

#[test]
fn run_downloads_with_progress_once_and_then_works_offline() {
    let home = Home::new();
    let hub = Hub::with(vec![("tiny-F32.gguf".into(), fs::read(tiny("granite-f32.gguf")).unwrap())]);
    hub.stall_at(Some(HEADER + 300_000));
    let arguments = [&["run", REPO, "Hello", "--local-nodes=2"][..], &GREEDY].concat();
    let mut command = home.command(&arguments);
    let mut child =
        command.env("HF_ENDPOINT", &hub.endpoint).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut progress = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let line = progress.find(|line| line.contains(" KiB")).unwrap();
    assert!(line.starts_with("Downloading acme/tiny: "), "{line}");
    hub.stall_at(None);
    let answer = stdout(child.wait_with_output().unwrap());
    assert_eq!(stdout(home.run(&[&arguments[..], &["--offline"]].concat())), answer);
}

#[test]
fn a_closed_standard_error_is_no_crash() {
    let (home, (reader, writer)) = (Home::new(), std::io::pipe().unwrap());
    drop(reader);
    assert_eq!(home.command(&["key", "--set=wrong"]).stderr(writer).status().unwrap().code(), Some(1));
}

#[test]
fn the_flags_of_run_give_the_answers_of_the_requests_that_they_stand_for() {
    let home = Home::new();
    let folder = home.0.path().join("folder/thinker");
    fs::create_dir_all(&folder).unwrap();
    for file in fs::read_dir(tiny("llama-9x3")).unwrap().flatten() {
        fs::copy(file.path(), folder.join(file.file_name())).unwrap();
    }
    let template = fs::read_to_string(folder.join("chat_template.jinja")).unwrap();
    fs::write(folder.join("chat_template.jinja"), template + "{{ enable_thinking }}{{ reasoning_effort }}").unwrap();
    let node = home.serve("a", &["--models-dir", folder.to_str().unwrap()]);
    let run = |flags: &[&str]| {
        let words = ["run", "thinker", "Why", "is the", "--no-speculation", "sky", "blue?"];
        node.cli(&[&words[..], &GREEDY, flags].concat())
    };

    let schema = json!({"type": "object", "properties": {"sky": {"enum": ["é"]}}, "required": ["sky"]});
    let file = home.0.path().join("my schema.json");
    fs::write(&file, format!("\u{FEFF}{schema:#}\n").replace('\n', "\r\n")).unwrap();
    let messages =
        json!([{"role": "system", "content": "- Be brief."}, {"role": "user", "content": "Why is the sky blue?"}]);
    let mut answers = Vec::new();
    for (flags, mut changes) in [
        (&[][..], json!({})),
        (&["--system", "- Be brief."], json!({"messages": messages})),
        (&["--think"], json!({"enable_thinking": true})),
        (&["--think=False"], json!({"enable_thinking": false})),
        (&["--think=high"], json!({"reasoning_effort": "high"})),
        (&["--format", "JSON"], json!({"response_format": {"type": "json_object"}})),
        (&["--format", &schema.to_string()], json!({"json_schema": schema})),
    ] {
        let answer = stdout(run(flags));
        (changes["max_tokens"], changes["ignore_eos"]) = (20.into(), false.into());
        assert_eq!(answer, node.chat("thinker", changes).text() + "\n", "{flags:?}");
        assert!(!answers.contains(&answer), "{flags:?} changed nothing");
        answers.push(answer);
    }
    let fitted = stdout(run(&["--format", file.to_str().unwrap()]));
    assert_eq!(Some(&fitted), answers.last());

    for (flag, cause) in [
        ("--think=hard", "low, medium or high"),
        ("--format=yaml", "give json, a JSON schema, or a UTF-8 file"),
        ("--format={\"type\":", "not a JSON object"),
        ("--format=/dev/zero", "larger than 4 MiB"),
    ] {
        let output = run(&[flag]);
        assert_eq!(output.status.code(), Some(2));
        assert_has(&String::from_utf8_lossy(&output.stderr), &[cause]);
    }
    assert_has(&failure(run(&[r#"--format={"not": {"type": "string"}}"#])), &["cannot be enforced"]);
}
