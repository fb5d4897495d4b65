//! Types each command of the README and the guides into a shell, on two machines that are network namespaces.
//!
//! In a block of `sh`, the comment `# On NAME` or `# On each machine` says where the next commands go, and `# Needs`
//! with some hardware leaves them out. Four things are stand-ins: the hub, whose every model is one puppet; Cargo,
//! which hands over the program under test; the coding agents; and the user, who types the page's `> ` lines at a chat.

use super::*;
use crate::http::puppet::{Puppet, plain_template};
use crate::hub::{Hub, files_in};
use crate::namespaces::{Place, hosts};
use crate::support::*;
use serde_json::{Value, json};
use std::fs::File;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Child, Command, Stdio};

const HARDWARE: [&str; 2] = ["a Mac", "a GPU"];
const ANSWER: &str = r#"{"reason": "Air scatters blue light."}"#;
/// It runs these tests, and `.ci/run` runs it.
const TEST_COMMAND: &str = "scripts/test";
const SHORT_NAMES: &str = include_str!("../../../../store/src/short_names.txt");
const PROGRAM: &str = env!("CARGO_BIN_EXE_pyrosome");

/// A user's machine, with a checkout as the working folder.
struct Machine {
    place: Place,
    hub: Hub,
    node: Option<Child>,
    state: Home,
}

impl Machine {
    fn new(place: Place, is_installed: bool) -> Self {
        let state = Home::new();
        let at = |path: &str| state.0.path().join(path);
        for folder in ["user/.local/share", "user/.cargo/bin", "checkout", "tools"] {
            fs::create_dir_all(at(folder)).unwrap();
        }
        symlink(state.0.path(), at("user/.local/share/pyrosome")).unwrap();
        for name in ["scripts", "README.md"] {
            symlink(root().join(name), at("checkout").join(name)).unwrap();
        }
        if is_installed {
            symlink(PROGRAM, at("user/.cargo/bin/pyrosome")).unwrap();
        }
        let cargo = format!("[ \"$1\" = build ] && mkdir -p target/release && ln -sf '{PROGRAM}' target/release");
        let agent = |name| {
            (name, format!("exec python3 '{}/tests/cli/manual/agent.py' {name} \"$@\"", env!("CARGO_MANIFEST_DIR")))
        };
        for (name, script) in [("cargo", cargo), agent("claude"), agent("codex"), agent("opencode")] {
            fs::write(at("tools").join(name), format!("#!/bin/sh\n{script}\n")).unwrap();
            fs::set_permissions(at("tools").join(name), fs::Permissions::from_mode(0o755)).unwrap();
        }

        let puppet = Puppet { template: plain_template(), script: ANSWER, cues: &[], specials: &[] };
        puppet.write_sized(&at("puppet"), 32, 1 << 16);
        let hub = place.enter(|| Hub::with(files_in(at("puppet"), "")));
        let short_names = SHORT_NAMES.lines().filter(|line| !line.starts_with('#'));
        short_names.filter_map(|line| line.split_whitespace().nth(1)).for_each(|repo| hub.answer_for(repo));
        hub.let_searches_find(json!([]));
        Self { place, hub, node: None, state }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.state.0.path().join(path)
    }

    fn spawn(&self, words: &[&str], input: Stdio, log: &str) -> Child {
        let path = [self.path("user/.cargo/bin"), self.path("tools")].into_iter();
        let path = std::env::join_paths(path.chain(std::env::split_paths(&std::env::var_os("PATH").unwrap())));
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(self.path("checkout")).env_clear().env("PATH", path.unwrap());
        command.env("HOME", self.path("user")).env("PYROSOME_HOME", self.state.0.path()).env("TERM", "dumb");
        command.env("HF_ENDPOINT", &self.hub.endpoint).env("PYROSOME_GPU", "none").env("PYROSOME_OTHER_APPS", "0");
        command.envs(std::env::var_os("LIBCLANG_PATH").map(|value| ("LIBCLANG_PATH", value)));
        let log = File::create(self.path(log)).unwrap();
        command.stdin(input).stdout(log.try_clone().unwrap()).stderr(log);
        self.place.enter(|| command.spawn().unwrap())
    }

    /// Gives all that it printed. With `typed`, it runs in a terminal.
    fn run(&self, line: &str, typed: Option<&str>) -> String {
        let shell = ["bash", "-o", "pipefail", "-c", line];
        let mut child = match typed {
            None => self.spawn(&shell, Stdio::null(), "output"),
            Some(typed) => {
                fs::write(self.path("typed"), typed).unwrap();
                let terminal = ["python3", "-c", "import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) != 0)"];
                self.spawn(&[&terminal[..], &shell].concat(), File::open(self.path("typed")).unwrap().into(), "output")
            }
        };
        let status = eventually(line, || child.try_wait().unwrap());
        let output = fs::read_to_string(self.path("output")).unwrap();
        // What it finds wrong with the real host is no fault of the guide.
        let has_findings = line.starts_with("pyrosome doctor") && status.code() == Some(1);
        let has_error = output.lines().any(|line| line.trim_start_matches("> ").starts_with("error:"));
        assert!(
            (status.success() || has_findings) && !has_error && !output.starts_with("{\"error"),
            "{line}\n{output}"
        );
        output
    }

    /// A guide's next `serve` replaces the one before it.
    fn serve(&mut self, line: &str) {
        self.stop();
        self.node = Some(self.spawn(&["bash", "-c", &format!("exec {line}")], Stdio::null(), "node.log"));
        eventually(line, || {
            let log = fs::read_to_string(self.path("node.log")).unwrap();
            assert!(!log.contains("error:"), "{line}\n{log}");
            log.contains("API on http://").then_some(())
        });
    }

    fn stop(&mut self) {
        if let Some(mut node) = self.node.take() {
            signal("TERM", node.id());
            node.wait().unwrap();
        }
    }

    fn await_other_node(&self) {
        eventually("the nodes have met", || {
            let status: Value = serde_json::from_str(&self.run("pyrosome status --json", None)).unwrap();
            (items(&status["nodes"]).len() == 2 && !items(&status["links"]).is_empty()).then_some(())
        });
    }

    fn save(&self, file: &str, text: &str) {
        let path =
            file.strip_prefix("~/").map_or(self.path("checkout").join(file), |file| self.path("user").join(file));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Someone who follows a page from its top.
struct Reader {
    machines: [Machine; 2],
    /// What the page calls them, as far as it has come.
    names: Vec<String>,
    key: String,
    typed: String,
}

impl Reader {
    fn follow(&mut self, block: &Block) {
        let mut chosen = 0..1;
        for line in block.lines() {
            if let Some(needs) = line.strip_prefix("# Needs ") {
                assert!(HARDWARE.iter().any(|hardware| needs.starts_with(hardware)), "{line} names no hardware");
                chosen = 0..0;
            } else if line == "# On each machine" {
                chosen = 0..2;
            } else if let Some(name) = line.strip_prefix("# On ") {
                let index = self.names.iter().position(|known| known == name).unwrap_or(self.names.len());
                self.names.extend((index == self.names.len()).then(|| name.to_owned()));
                chosen = index..index + 1;
            } else {
                assert!(!line.contains(" # "), "a Mac's zsh takes this comment for arguments: {line}");
                chosen.clone().for_each(|index| self.enter(index, &line));
            }
        }
    }

    fn enter(&mut self, index: usize, command: &str) {
        let machine = &mut self.machines[index];
        match Vec::from_iter(command.split(' '))[..] {
            [TEST_COMMAND] => assert_has(&fs::read_to_string(root().join(".ci/run")).unwrap(), &["\nscripts/test "]),
            ["pyrosome", "serve", ..] => {
                machine.serve(command);
                if self.machines.iter().all(|machine| machine.node.is_some()) {
                    self.machines.iter().for_each(Machine::await_other_node);
                }
            }
            ["pyrosome", "key"] => self.key = machine.run(command, None).trim().to_owned(),
            ["pyrosome", "key", "--set", "KEY"] => _ = machine.run(&command.replace("KEY", &self.key), None),
            ["pyrosome", "run", _] => assert_has(&machine.run(command, Some(&self.typed)), &[ANSWER]),
            ["pyrosome", "run", ..] => assert_has(&machine.run(command, None), &[ANSWER]),
            _ => _ = machine.run(command, None),
        }
    }
}

fn follow(path: &str) {
    let Some([switch, first, second]) = hosts() else { return };
    switch.switch(&[&first, &second]);
    let blocks = Page::read(&root().join(path)).blocks;
    let is_installed = blocks.iter().all(|block| !block.text.contains("scripts/install"));
    let transcripts = blocks.iter().filter(|block| block.language == "text").flat_map(|block| block.text.lines());
    let typed = transcripts.filter_map(|line| line.strip_prefix("> ")).chain(["/bye\n"]).collect::<Vec<_>>().join("\n");
    let machines = [first, second].map(|place| Machine::new(place, is_installed));
    let mut reader = Reader { machines, names: Vec::new(), key: String::new(), typed };
    for block in &blocks {
        match (block.language.as_str(), &block.file) {
            ("sh", _) => reader.follow(block),
            ("text", _) => {}
            ("toml" | "json", Some(file)) => reader.machines[0].save(file, &block.text),
            _ => panic!("this block is no command, output or named file:\n{}", block.text),
        }
    }
}

macro_rules! follow {
    ($($test:ident: $path:literal,)*) => {
        const PAGES: &[&str] = &[$($path),*];
        $(#[test] fn $test() { follow($path) })*
    };
}

follow! {
    the_readme_works: "README.md",
    the_guide_to_one_machine_works: "docs/guides/one-machine.md",
    the_guide_to_two_macs_works: "docs/guides/two-macs.md",
    the_guide_to_a_mac_and_a_gpu_works: "docs/guides/mac-and-gpu.md",
    the_guide_to_coding_agents_works: "docs/guides/coding-agent.md",
    the_guide_to_trouble_works: "docs/guides/troubleshooting.md",
}

#[test]
fn every_guide_is_followed_and_its_prose_names_only_commands_that_are_run() {
    let paths = Vec::from_iter(PAGES.iter().map(|path| root().join(path)));
    assert!(files_under(&root().join("docs/guides")).iter().all(|guide| paths.contains(guide)));
    let pages = Vec::from_iter(paths.iter().map(|path| Page::read(path)));
    let blocks = pages.iter().flat_map(|page| &page.blocks).filter(|block| !block.text.contains("# Needs "));
    let commands = Vec::from_iter(blocks.flat_map(Block::lines));
    let spans = pages.iter().flat_map(|page| &page.spans);
    for span in spans.filter(|span| span.starts_with("pyrosome ") || span.starts_with("scripts/")) {
        assert!(commands.contains(span), "no guide runs `{span}`");
    }
}
