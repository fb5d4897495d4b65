//! Models that Ollama, LM Studio, llama.cpp and exo have downloaded.

use crate::downloads::serve;
use crate::hub::{Hub, files_in, sha256};
use crate::namespaces::Place;
use crate::support::*;
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::process::Command;

fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

fn gguf(name: &str) -> Vec<u8> {
    fs::read(fixture(name)).unwrap()
}

/// `name` is `HOST/NAMESPACE/MODEL/TAG`.
fn ollama_pull(root: &Path, name: &str, layers: &[(&str, Vec<u8>)]) {
    let layer = |(kind, bytes): &(&str, Vec<u8>)| {
        write(&root.join(format!("blobs/sha256-{}", sha256(bytes))), bytes);
        let digest = format!("sha256:{}", sha256(bytes));
        json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": digest, "size": bytes.len()})
    };
    let manifest = json!({"schemaVersion": 2, "layers": Value::from_iter(layers.iter().map(layer))});
    write(&root.join("manifests").join(name), manifest.to_string());
}

/// Gives the folders of Ollama, LM Studio, llama.cpp and exo.
fn install_all(user: &Path) -> [String; 4] {
    let on_linux = cfg!(target_os = "linux");
    let folders = [
        ".ollama/models",
        "moved",
        if on_linux { ".cache/llama.cpp" } else { "Library/Caches/llama.cpp" },
        if on_linux { ".local/share/exo/models" } else { ".exo/models" },
    ];
    let [ollama, lm_studio, llama_cpp, exo] = folders.map(|folder| user.join(folder));
    let (granite, library) = (gguf("models/granite-f32.gguf"), "registry.ollama.ai/library");
    let seeing = [("model", gguf("towers/mistral3-f32.gguf")), ("projector", gguf("towers/mmproj-mistral3-f32.gguf"))];
    ollama_pull(
        &ollama,
        &format!("{library}/llama3.2/latest"),
        &[("model", granite.clone()), ("license", b"x".into())],
    );
    ollama_pull(&ollama, &format!("{library}/eyes/8b-q4_K_M"), &seeing);
    ollama_pull(&ollama, &format!("{library}/tuned/latest"), &[("model", granite.clone()), ("adapter", b"y".into())]);
    ollama_pull(&ollama, &format!("{library}/remote/cloud"), &[]);
    ollama_pull(&ollama, "hf.co/acme/Pulled-GGUF/Q4_K_M", &[("model", granite.clone())]);
    write(&ollama.join(format!("manifests/{library}/cut/latest")), "{\"layers\": [");

    write(&user.join(".lmstudio/settings.json"), json!({"downloadsFolder": lm_studio}).to_string());
    write(&lm_studio.join("acme/Studio-GGUF/Studio-Q8_0.gguf"), &granite);

    let manifest = json!({"ggufFile": {"rfilename": "m-F32.gguf"}, "mmprojFile": {"rfilename": "mmproj-F16.gguf"}});
    write(&llama_cpp.join("manifest=acme=Cpp_1-GGUF=latest.json"), manifest.to_string());
    write(&llama_cpp.join("acme_Cpp_1-GGUF_m-F32.gguf"), &seeing[0].1);
    write(&llama_cpp.join("acme_Cpp_1-GGUF_mmproj-F16.gguf"), &seeing[1].1);

    for (file, bytes) in files_in(tiny("granite"), "") {
        write(&exo.join("acme--Exo-bf16").join(&file), &bytes);
        write(&exo.join("acme--Begun").join(file.replace(".safetensors", ".safetensors.partial")), &bytes);
    }
    write(&exo.join("caches/acme--Exo-bf16/acme--Exo-bf16--main--file_list.json"), "[]");
    [ollama, lm_studio, llama_cpp, exo].map(|folder| folder.to_str().unwrap().to_owned())
}

/// Every name below the folder, with its size and the times of its last changes.
fn state_of(folder: &Path) -> Vec<String> {
    use std::os::unix::fs::MetadataExt;
    let (own, inside) = (folder.metadata().unwrap(), fs::read_dir(folder).into_iter().flatten().flatten());
    let line = format!("{folder:?} {} {:?} {}.{}", own.len(), own.modified(), own.ctime(), own.ctime_nsec());
    [line].into_iter().chain(inside.flat_map(|entry| state_of(&entry.path()))).collect()
}

fn listed(mut command: Command) -> Vec<String> {
    let list: Value = serde_json::from_str(&stdout(command.output().unwrap())).unwrap();
    let line =
        |one: &Value| format!("{} {}", one["name"].as_str().unwrap(), one["copies"][0]["location"].as_str().unwrap());
    items(&list["models"]).iter().map(line).collect()
}

#[test]
fn their_models_are_listed_by_their_names_and_run_on_another_node_and_stay_untouched() {
    let (home, other, user) = (Home::new(), Home::new(), tempfile::tempdir().unwrap());
    let folders = install_all(user.path());
    let before = state_of(user.path());
    // The variable keeps out the models of a service that this machine may have.
    let variables = [("HOME", user.path().to_str().unwrap()), ("OLLAMA_MODELS", &folders[0])];
    let models = |flags: &[&str], variables: &[(&str, &str)]| {
        let mut command = home.command(&[&["models", "--json", "--offline"], flags].concat());
        command.envs(variables.iter().copied());
        listed(command)
    };
    let mut expected = [
        "acme/Cpp_1-GGUF:F32 llama_cpp",
        "acme/Exo-bf16 exo",
        "acme/Pulled-GGUF:Q4_K_M ollama",
        "acme/Studio-GGUF:Q8_0 lm_studio",
        "eyes:8b-q4_K_M ollama",
        "llama3.2 ollama",
    ];
    assert_eq!(models(&[], &variables), expected);
    assert!(models(&[], &[variables[0], variables[1], ("PYROSOME_OTHER_APPS", "0")]).is_empty());
    assert_eq!(models(&[], &[("EXO_MODELS_READ_ONLY_DIRS", &format!("/nowhere:{}", folders[3]))]), [expected[1]]);
    expected[3] = "acme/Studio-GGUF:Q8_0 folder";
    let flags = Vec::from_iter(folders.iter().flat_map(|folder| ["--models-dir", folder.trim_end_matches("/models")]));
    assert_eq!(models(&[&flags[..6], &["--models-dir", &folders[3]]].concat(), &[]), expected);

    let [own_home, ollama] = variables.map(|(name, value)| format!("{name}={value}"));
    let flags = ["--no-discovery", "--listen=127.0.0.1:0", "--memory=8G"];
    let a = home.serve_under(&["env", &own_home, &ollama], Place::default(), "a", &flags);
    stdout(other.run(&["key", "--set", stdout(home.run(&["key"])).trim()]));
    let b = other.serve("b", &["--peer", &a.listen, "--memory=8G"]);
    b.await_members(2);
    assert_has(&stdout(b.cli(&["list"])), &["llama3.2:latest", "a (Ollama)", "a (LM Studio)", "tuned", "an adapter"]);
    for name in ["llama3.2:latest", "hf.co/acme/Pulled-GGUF:Q4_K_M", "acme/studio-gguf", "acme/Exo-bf16"] {
        stdout(b.cli(&["run", name, "Hi", "--max-tokens=1", "--context=256", "--on=a"]));
        stdout(b.cli(&["unload", name]));
    }
    assert_eq!(a.load("acme/Cpp_1-GGUF", &["--on=a", "--context=256"])["sees_images"], true);
    assert!(!other.0.path().join("models/named").exists() && !home.0.path().join("models/named").exists());

    let instance = b.load("EYES:8B-Q4_k_m", &["--on=b", "--context=256"]);
    assert_eq!((&instance["model"], &instance["sees_images"]), (&json!("eyes:8b-q4_K_M"), &json!(true)));
    stdout(b.cli(&["unload", "eyes:8b-q4_K_M"]));
    stdout(b.cli(&["pull", "eyes:8b-q4_K_M", "--on=b"]));
    for name in ["eyes", "eyes:8b"] {
        assert_has(&b.chat(name, json!({})).error(404), &["did you mean eyes:8b-q4_K_M?"]);
    }
    assert_has(&stdout(b.cli(&["rm", "eyes:8b-q4_K_M"])), &["from b"]);
    assert_has(&failure(b.cli(&["rm", "acme/Studio-GGUF:Q8_0"])), &["other programs"]);
    assert_eq!(state_of(user.path()), before);
}

#[test]
fn a_file_that_only_ollama_reads_gives_way_to_the_hubs() {
    let (home, ollama, model) = (Home::new(), tempfile::tempdir().unwrap(), gguf("models/granite-f32.gguf"));
    // As if it had its tower within.
    let (mut own, tensor) = (model.clone(), b"output_norm.weight");
    let start = own.windows(tensor.len()).rposition(|window| window == tensor).unwrap();
    own[start..start + 2].copy_from_slice(b"v.");
    ollama_pull(ollama.path(), "registry.ollama.ai/library/gemma3/4b", &[("model", own)]);
    let hub = Hub::with(vec![("m-Q8_0.gguf".into(), model)]);
    hub.answer_for("unsloth/gemma-3-4b-it-GGUF");
    let node = serve(&home, &hub, "a", &["--models-dir", ollama.path().to_str().unwrap()]);
    assert_has(&stdout(node.cli(&["list"])), &["gemma3:4b", "cannot run", "only Ollama reads"]);
    let said = String::from_utf8(node.cli(&["pull", "gemma3:4b"]).stderr).unwrap();
    assert_has(&said, &["gemma3:4b is unsloth/gemma-3-4b-it-GGUF:Q8_0", "Ollama's copy cannot be used"]);
    assert_eq!(node.chat("gemma3:4b", json!({})).status, 200);
}
