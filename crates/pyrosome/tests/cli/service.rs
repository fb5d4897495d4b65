//! `service`. Its units are read by systemd's and Python's own parsers, and its managers here are stand-ins that start
//! a real node. `scripts/check-service` has the real systemd.

use crate::support::*;
use serde_json::Value;
use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

const AWKWARD: &str = "it's \"50%h\" $HOME & <a\\b>";
const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/manager.sh");

/// A user whose home folder has an awkward name.
struct User {
    home: Home,
    folder: PathBuf,
}

impl User {
    fn new() -> Self {
        let home = Home::new();
        let folder = home.0.path().join(AWKWARD);
        fs::create_dir_all(folder.join("bin")).unwrap();
        for name in ["systemctl", "loginctl", "launchctl"] {
            symlink(STAND_IN, folder.join("bin").join(name)).unwrap();
        }
        Self { home, folder }
    }

    fn service(&self, words: &[&str]) -> Command {
        let mut command = self.home.command(&[&["service"], words].concat());
        command.env("HOME", &self.folder).env("PATH", format!("{}/bin:/usr/bin:/bin", self.folder.display()));
        command.env("PROGRAM", env!("CARGO_BIN_EXE_pyrosome"));
        command
    }

    fn configure(&self, text: &str) {
        let text = format!("no-discovery = true\nlisten = '127.0.0.1:0'\nno-worker = true\n{text}");
        fs::write(self.home.0.path().join("config.toml"), text).unwrap();
    }

    fn calls(&self) -> String {
        fs::read_to_string(self.folder.join("calls")).unwrap_or_default()
    }
}

/// The unit for a copy of the program in `folder`, which is also the state folder.
fn printed(folder: &Path, manager: &str) -> String {
    let mut command = Command::new(folder.join("pyrosome"));
    command.args(["service", "install", "--print", "--manager", manager]).env_clear();
    command.envs([("HF_TOKEN", "secret"), ("ALL_PROXY", "me:secret@127.0.0.1:9"), ("HTTPS_PROXY", "127.0.0.1:9")]);
    stdout(command.env("HOME", folder).env("PYROSOME_HOME", folder).output().unwrap())
}

#[test]
fn paths_stay_text_in_both_units() {
    // On the program's own disk, so that it can be linked.
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for name in ["100%h of it", AWKWARD] {
        let folder = scratch.path().canonicalize().unwrap().join(name);
        let (program, shown) = (folder.join("pyrosome"), folder.to_str().unwrap());
        fs::create_dir(&folder).unwrap();
        fs::hard_link(env!("CARGO_BIN_EXE_pyrosome"), &program).unwrap();
        let [unit, plist] = ["systemd", "launchd"].map(|manager| printed(&folder, manager));
        assert!(fs::read_dir(&folder).unwrap().count() == 1 && !format!("{unit}{plist}").contains("secret"));

        let parse = "import json, plistlib, sys; print(json.dumps(plistlib.loads(sys.argv[1].encode())))";
        let plist: Value =
            serde_json::from_str(&stdout(Command::new("python3").args(["-c", parse, &plist]).output().unwrap()))
                .unwrap();
        assert_eq!(plist["ProgramArguments"], serde_json::json!([program, "serve"]));
        assert_eq!(plist["EnvironmentVariables"]["PYROSOME_HOME"], shown);
        assert_eq!(plist["EnvironmentVariables"]["HTTPS_PROXY"], "127.0.0.1:9");

        let path = scratch.path().join("pyrosome.service");
        fs::write(&path, unit).unwrap();
        let mut verify = Command::new("systemd-analyze");
        verify.args(["--user", "verify"]).arg(path).env("XDG_RUNTIME_DIR", scratch.path());
        match verify.env("SYSTEMD_LOG_LEVEL", "debug").output() {
            // It prints the unit as it has understood it.
            Ok(output) => assert_has(&stdout(output), &[&format!("Environment: PYROSOME_HOME={shown}\n")]),
            Err(error) => eprintln!("skipped: systemd-analyze cannot be run: {error}"),
        }
    }
}

#[test]
fn install_starts_a_node_and_uninstall_leaves_nothing_of_it() {
    for (manager, unit) in
        [("systemd", ".config/systemd/user/pyrosome.service"), ("launchd", "Library/LaunchAgents/pyrosome.plist")]
    {
        let user = User::new();
        let run = |action: &str| -> Output { user.service(&[action, "--manager", manager]).output().unwrap() };
        // No other test listens on this address, and the port is taken on another.
        let held = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = held.local_addr().unwrap().port();
        user.configure(&format!("port = {port}"));
        assert_has(&failure(run("install")), &["stop the node that runs already"]);
        assert_has(&failure(run("status")), &["no service is installed"]);

        user.configure(&format!("host = '127.0.0.3'\nport = {port}"));
        let unit = user.folder.join(unit);
        fs::create_dir_all(unit.parent().unwrap()).unwrap();
        fs::write(&unit, "the user's own").unwrap();
        for action in ["install", "install", "status"] {
            assert_has(&stdout(run(action)), &[&format!("answers at http://127.0.0.3:{port}"), unit.to_str().unwrap()]);
        }
        assert_eq!(user.calls().matches("started\n").count(), 2);
        assert_has(&stdout(run("uninstall")), &["The service is removed"]);
        let left = Vec::from_iter(fs::read_dir(unit.parent().unwrap()).unwrap().map(|entry| entry.unwrap().path()));
        assert_eq!(Vec::from_iter(left.iter().map(|path| fs::read_to_string(path).unwrap())), ["the user's own"]);
        assert!(
            !user.folder.join("lingers").exists() && user.calls().contains("enable-linger") == (manager == "systemd")
        );
        assert_has(&stdout(run("uninstall")), &["No service is installed"]);
    }
}

#[test]
fn a_service_that_would_differ_from_the_shells_node_is_refused_before_anything_changes() {
    let user = User::new();
    let key = "ab".repeat(32);
    for (settings, variable, expected) in [
        ("host = '192.0.2.1'", None, "lets other machines use this node"),
        ("memory = 8", None, "line 4"),
        ("", Some(("PYROSOME_API_KEY", "k")), "set api-key in"),
        ("", Some(("PYROSOME_CLUSTER_KEY", &key[..])), "pyrosome key --set"),
        ("", Some(("HF_HOME", "/two\nlines")), "control characters"),
    ] {
        user.configure(settings);
        assert_has(&failure(user.service(&["install"]).envs(variable).output().unwrap()), &[expected]);
    }
    assert_eq!((user.calls(), fs::read_dir(&user.folder).unwrap().count()), (String::new(), 1));
}
