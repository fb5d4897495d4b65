use super::*;
use pyrosome_cluster::KeepAlive;
use std::time::Duration;

const CODER: &str = r#"port = 9

[models.coder]
model = "org/repo:Q4_K_M"
context = "64k"
kv-type = "q8_0"
temperature = 0.7
repetition-penalty = 1.1
stop = [" END", "--"]
system = """
Be brief.
Be kind. """
keep-alive = "30m"
"#;

fn combined(text: &str, flags: &[&str]) -> Result<Config> {
    let words = ["pyrosome", "serve"].iter().chain(flags).map(Into::into).collect();
    combine(&ConfigFile::new(&Path::new(env!("CARGO_MANIFEST_DIR")).join("config.toml"), text), words)
}

#[test]
fn settings_in_any_spelling_fill_in_what_the_command_line_leaves() {
    let text = "\u{FEFF}Memory = '8 GiB'\r\nport = 9\r\nno_discovery = true\r\noffline = false\r\n\
                peer = ['a', 'b:1']\r\nmodels-dir = 'src'\r\nname = '--x'\r\napi-key = 'k'\r\n";
    let args = combined(text, &[]).unwrap().serve;
    assert_eq!((args.memory, args.port, args.no_discovery, args.offline), (Some(8 << 30), 9, true, false));
    assert_eq!((&args.peer[..], args.name.unwrap()), (&["a:52416".to_owned(), "b:1".to_owned()][..], "--x".into()));
    assert!(args.models_dir[0].join("main.rs").exists() && args.api_key == ["k"]);
    let args = combined(text, &["--port=1", "--peer=c", "--no-auth"]).unwrap().serve;
    assert_eq!((args.port, args.peer, args.api_key, args.memory), (1, vec!["c:52416".into()], vec![], Some(8 << 30)));
}

#[test]
fn a_named_model_is_the_same_however_it_was_typed() {
    let plain = combined(CODER, &[]).unwrap().named_models;
    let NamedModel { name, model, options, keep_alive, defaults } = &plain[0];
    assert_eq!((&name[..], model.to_string(), options.context), ("coder", "org/repo:Q4_K_M".into(), Some(65_536)));
    assert_eq!(
        (*keep_alive, defaults.sampling.temperature),
        (Some(KeepAlive::For(Duration::from_secs(1800))), Some(0.7))
    );
    assert_eq!((defaults.system.as_deref(), &defaults.stop[0][..]), (Some("Be brief.\nBe kind. "), " END"));
    for (from, to) in [
        ("\n", "\r\n"),
        ("port", "\u{FEFF}PORT"),
        ("[models.coder]", "[ Models.\"coder:latest\" ]"),
        ("keep-alive = \"30m\"", "Keep_Alive = '0.5 Hours'"),
        ("\"30m\"", "1_800"),
        ("context = \"64k\"", "num_ctx = 65_536"),
        ("64k", " 64 K "),
        ("q8_0", "Q8_0"),
        ("Q4_K_M", "q4_k_m"),
        ("0.7", "'0.7'"),
        ("repetition-penalty", "repeat_penalty"),
    ] {
        assert_eq!(combined(&CODER.replace(from, to), &[]).unwrap().named_models, plain, "{to}");
    }
}

#[test]
fn a_path_starts_at_the_file_and_need_not_be_plugged_in() {
    let named = combined("[models.a]\nmodel = './absent/m.gguf'", &[]).unwrap().named_models;
    assert_eq!(named[0].model.to_string(), concat!(env!("CARGO_MANIFEST_DIR"), "/absent/m.gguf"));
}

#[test]
fn each_mistake_is_named_with_its_line() {
    let many = String::from_iter((0..257).map(|index| format!("[models.m{index}]\nmodel = 'm'\n")));
    for (text, line, expected) in [
        ("\nmemory = 8G", 2, "like memory = \"8G\""),
        ("\n\nmemory = “8G”", 3, "straight quotes"),
        ("port = 1\r\nmemroy = '8G'", 2, "\"memroy\" is no setting; choose from host, port"),
        ("[serve]\nport = 1", 1, "\"serve\" is no setting"),
        ("private = true", 1, "is no setting"),
        ("offline = true\nport = 99999\nmemory = 8", 2, "--port"),
        ("port = [1, 2]", 1, "port takes a string or a number"),
        ("offline = 'yes'", 1, "offline takes true or false"),
        ("no-worker = true\nno_worker = false", 2, "sets no-worker twice"),
        ("no-auth = true\n# but\napi-key = 'k'", 3, "cannot be used with"),
        ("models-dir = 'Cargo.toml'", 1, "not a folder"),
        ("[model.coder]", 1, "like [models.coder]"),
        ("[[models]]\nmodel = 'm'", 1, "must be a table"),
        ("[models]\ncoder = 'm'", 2, "must be a table"),
        ("\n[models.coder]\ncontext = 9", 2, "coder has no model"),
        ("[models.qwen2.5]\nmodel = 'm'", 1, "[models.\"qwen2.5\"]"),
        ("[models.coder:fast]", 1, "[models.\"coder:fast\"]"),
        ("[models.'a/b/c']\nmodel = 'm'", 1, "slash"),
        ("[models.a]\nmodel = 'm'\nport = 1", 3, "move it above the first table"),
        ("[models.a]\nmodel = 'm'\ntemprature = 1", 3, "\"temprature\" is no setting; choose from model"),
        (
            "[models.a]\nmodel = 'm'\ntemperature = '0,7'",
            3,
            "temperature cannot be \"0,7\": give a number from 0 to 100",
        ),
        ("[models.a]\nmodel = 'm'\ncontext = 64.000", 3, "such as 4096 or 32k"),
        ("[models.a]\nmodel = 'm'\nkeep-alive = 'a while'", 3, "such as 90s"),
        ("[models.a]\nmodel = 'm'\ncontext = 9\nnum_ctx = 9", 4, "sets context twice"),
        ("[models.a]\nmodel = 'm'\n[models.A]\nmodel = 'm'", 3, "named twice"),
        (&many, 513, "256 named models"),
    ] {
        let message = combined(text, &[]).err().unwrap().to_string();
        assert!(message.starts_with(&format!("line {line}: ")), "{message}");
        assert!(message.contains(expected) && !message.contains('\n'), "{message}");
    }
}

#[test]
fn the_key_goes_only_to_this_machines_node() {
    let config = combined("host = '0.0.0.0'\nport = 9\napi-key = 'k'", &[]).unwrap();
    assert_eq!(config.url().unwrap().as_str(), "http://127.0.0.1:9/");
    let gets_key = |url| config.api_key_for(&crate::units::url(url).unwrap()).is_some();
    let urls = ["127.0.0.1:9", "localhost:9", "[::1]:9", "127.0.0.1:10", "192.0.2.1:9", "other.test:9"];
    assert_eq!(urls.map(gets_key), [true, true, true, false, false, false]);
}

#[test]
fn a_private_node_takes_the_models_and_stays_out_of_the_cluster() {
    let text = format!("peer = 'a'\nhost = '0.0.0.0'\nno-worker = true\noffline = true\nmodels-dir = 'src'\n{CODER}");
    let Config { serve, named_models } = combined(&text, &["--private"]).unwrap();
    assert!(serve.peer.is_empty() && serve.host.is_loopback() && !serve.no_worker);
    assert_eq!((serve.offline, serve.models_dir.len(), named_models.len()), (true, 1, 1));
}
