//! Fix scripts run against stand-ins. Their `PATH` has no real tool that changes a setting.

use crate::fixtures::*;
use serde_json::json;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use tempfile::TempDir;

const SERVICES: &str = "(1) Wi-Fi\n(Hardware Port: Wi-Fi, Device: en0)\n\n(2) Pont Thunderbolt\n\
                        (Hardware Port: Thunderbolt Bridge, Device: bridge0)";

struct Sandbox(TempDir);

fn system_tool(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(name)).find(|path| path.exists())
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

impl Sandbox {
    fn new(script: &str, ifconfig: &str) -> Self {
        let sandbox = Self(tempfile::tempdir().unwrap());
        ["bin", "state", "root"].iter().for_each(|folder| fs::create_dir(sandbox.path(folder)).unwrap());
        fs::write(sandbox.path("fix.sh"), script).unwrap();
        for tool in ["sh", "awk", "cat", "chmod", "grep", "mkdir", "mv", "rm", "sed"] {
            symlink(system_tool(tool).unwrap(), sandbox.path("bin").join(tool)).unwrap();
        }
        let note = "echo \"${0##*/} $*\" >>\"$STATE/../calls\"";
        ["launchctl", "pmset", "sysctl", "systemctl", "modprobe"].iter().for_each(|tool| sandbox.stand_in(tool, note));
        sandbox.stand_in("networksetup", &format!("[ $# = 1 ] && echo '{SERVICES}' || {note}"));
        sandbox.stand_in("ifconfig", include_str!("ifconfig.sh"));
        sandbox.stand_in("id", "echo 0");
        sandbox.stand_in("uname", "echo box.local");
        let mut name = "";
        for line in ifconfig.lines() {
            name = line.split_once(": flags").map_or(name, |head| head.0);
            let path = sandbox.path("state").join(name);
            fs::write(&path, fs::read_to_string(&path).unwrap_or_default() + line.trim() + "\n").unwrap();
        }
        sandbox
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn stand_in(&self, tool: &str, script: &str) {
        let _ = symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stand-in"), self.path("bin").join(tool));
        fs::write(self.path("bin").join(format!("{tool}.sh")), script).unwrap();
    }

    fn shell(&self, arguments: &[&str]) -> Output {
        let mut command = Command::new(self.path("bin/sh"));
        command.env_clear().envs(
            [("PATH", "bin"), ("STATE", "state"), ("DESTDIR", "root")].map(|(name, folder)| (name, self.path(folder))),
        );
        command.args(arguments).current_dir(self.0.path()).output().unwrap()
    }

    /// What it printed, and then what the stand-ins were asked to change.
    fn run(&self, arguments: &[&str]) -> String {
        fs::write(self.path("calls"), "").unwrap();
        let output = self.shell(arguments);
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        String::from_utf8(output.stdout).unwrap() + &fs::read_to_string(self.path("calls")).unwrap()
    }

    fn texts(&self, folder: &str) -> Vec<String> {
        files_under(&self.path(folder)).iter().map(|path| fs::read_to_string(path).unwrap()).collect()
    }

    fn shellcheck(&self) {
        let Some(tool) = system_tool("shellcheck") else { return eprintln!("skipped: ShellCheck is not installed") };
        let output = Command::new(tool).arg(self.path("fix.sh")).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
}

#[test]
fn scripts_made_on_each_mac_alone_mend_a_bridged_mesh_outlast_a_restart_and_are_undone() {
    let mut macs = mesh::<4>();
    for mac in &mut macs {
        mac.bridge();
        let fresh = mac.render()["ifconfig.txt"].clone();
        let script = judge(std::slice::from_ref(mac)).fix_script();
        let sandbox = Sandbox::new(&script, &fresh);
        let before = sandbox.texts("state");
        for _ in 0..2 {
            assert!(sandbox.run(&["fix.sh"]).contains("networksetup -setnetworkserviceenabled Pont Thunderbolt off"));
        }
        let (mended, restarted) = (sandbox.texts("state"), Sandbox::new("", &fresh));
        for daemon in sandbox.texts("root") {
            let command = daemon.split_once("-c</string><string>").unwrap().1.split_once("</string>").unwrap().0;
            assert!(!command.contains(['<', '&']) && daemon.contains("<key>RunAtLoad</key><true/>"));
            restarted.run(&["-c", command]);
        }
        assert_eq!(restarted.texts("state"), mended);
        for _ in 0..2 {
            assert!(sandbox.run(&["fix.sh", "undo"]).contains("Pont Thunderbolt on"));
        }
        assert_eq!((sandbox.texts("state"), sandbox.texts("root").len()), (before, 0));
        mac.set("ifconfig.txt", &mended.concat());
    }
    assert_eq!(faults(&judge(&macs)), [""; 0]);
}

#[test]
fn one_script_serves_every_host_and_runs_only_the_part_that_it_is_told() {
    let mut macs = mesh::<2>();
    macs[1].ports[1].address = Some("10.9.9.2 netmask 0xfffffffc".into());
    macs[1].ports[2].address = Some("10.213.0.1 netmask 0xffff0000".into());
    macs[1].set("pmset.txt", "AC Power:\n sleep 15\n");
    macs[1].set("sysctl.txt", "hw.memsize: 137438953472\niogpu.wired_limit_mb: 0");
    macs[1].set("rdma_ctl.txt", "disabled");
    macs[0].is_bridged = true;
    let sandbox = Sandbox::new(&judge(&macs).fix_script(), &macs[1].render()["ifconfig.txt"]);
    sandbox.shellcheck();
    fs::write(sandbox.path("state/bridge0"), "").unwrap();
    for arguments in [&["fix.sh"][..], &["fix.sh", "apply", "c"], &["fix.sh", "mend", "b"]] {
        assert_eq!(sandbox.shell(arguments).status.code(), Some(2));
    }
    let applied = sandbox.run(&["fix.sh", "apply", "b"]);
    for part in ["pmset -c sleep 0", "iogpu.wired_limit_mb=122880", "by hand (rdma-disabled): start in Recovery"] {
        assert!(applied.contains(part) && !applied.contains("networksetup"), "{applied}");
    }
    let address = || fs::read_to_string(sandbox.path("state/en21")).unwrap();
    assert!(address().contains("inet 172.29."), "the first range is taken, but it has {}", address());
    let undone = sandbox.run(&["fix.sh", "undo", "b"]);
    assert!(
        undone.contains("pmset -c sleep 15") && undone.contains("wired_limit_mb=0") && address().contains("10.9.9.2")
    );
    sandbox.stand_in("id", "echo 501");
    assert_eq!((sandbox.shell(&["fix.sh", "apply", "b"]).status.code(), sandbox.texts("root").len()), (Some(1), 0));
}

#[test]
fn a_linux_host_is_found_by_its_name_and_odd_names_stay_text() {
    let name = "it's \"$(mkdir root/x)\" `mkdir root/y`\nmkdir root/z *";
    let host = |about: serde_json::Value, sysfs: &str| {
        Files::from([
            ("pyrosome.json", about.to_string()),
            ("linux.json", json!({"memlock_bytes": 65536, "sleep_cause": "it has a battery"}).to_string()),
            ("sysfs-infiniband.txt", format!("/sys/class/infiniband:\nrxe0\n\n/sys/class/infiniband_verbs:\n{sysfs}")),
        ])
    };
    let hosts = [("a", host(json!({"host_name": "box.local"}), "uverbs0")), ("b", host(json!({"name": name}), ""))];
    let sandbox = Sandbox::new(&judge_files(hosts).fix_script(), "");
    sandbox.shellcheck();
    assert!(sandbox.run(&["fix.sh"]).contains("systemctl mask sleep.target"));
    assert_eq!(
        sandbox.texts("root")[..2],
        ["* - memlock unlimited\nroot - memlock unlimited\n", "[Manager]\nDefaultLimitMEMLOCK=infinity\n"]
    );
    assert!(sandbox.run(&["fix.sh", "undo"]).contains("systemctl unmask") && sandbox.texts("root").is_empty());
    assert!(sandbox.run(&["fix.sh", "apply", &name.replace('\n', " ")]).contains("modprobe ib_uverbs"));
    assert_eq!(
        (sandbox.texts("root"), fs::read_dir(sandbox.path("root")).unwrap().count()),
        (vec!["ib_uverbs\n".into()], 1)
    );
}
