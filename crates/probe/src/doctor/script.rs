//! The script that applies the fixes, and undoes them. Nothing here runs it.

use super::action::{Action, FUNCTIONS};
use super::{Diagnosis, Finding, HostSummary, Severity, list};

const HEAD: &str = r#"#!/bin/sh
# The fixes that `pyrosome doctor` found. Read them, copy this file to each host, and keep it for the undo:
#
#   sudo sh THIS_FILE apply [HOST]
#   sudo sh THIS_FILE undo [HOST]
#
# Files are written under $DESTDIR, which is normally empty.
set -eu
"#;

const NEED_ROOT: &str = r#"
if [ "$(id -u)" != 0 ]; then
    echo 'error: run this with sudo' >&2
    exit 1
fi"#;

fn quote(text: &str) -> String {
    let escape = |c: char| if "\\$`\"".contains(c) { format!("\\{c}") } else { c.to_string() };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

fn function(name: &str, lines: Vec<String>) -> String {
    format!("\n{name}() {{\n{}}}\n", lines.iter().map(|line| format!("    {line}\n")).collect::<String>())
}

/// The two functions of one host. `findings` are those that concern it.
fn host_section(number: usize, host: &HostSummary, findings: &[&Finding]) -> String {
    let mut scripted: Vec<_> =
        findings.iter().filter_map(|finding| Some((finding, finding.action.as_ref()?))).collect();
    // The bridge must let go of a port before the port takes an address.
    scripted.sort_by_key(|(finding, _)| finding.code);
    scripted.dedup_by_key(|(_, action)| *action);
    let (mut apply, mut undo) = (Vec::new(), Vec::new());
    for (finding, action) in &scripted {
        let [applying, undoing] = action.lines();
        apply.push(format!("# {}: {}", finding.code.name(), finding.message));
        apply.extend(matches!(action, Action::Address { .. }).then(|| format!("# By hand: {}", finding.fix)));
        apply.extend(applying);
        undo.splice(..0, undoing);
    }
    for lines in [&mut apply, &mut undo] {
        lines.push(if scripted.is_empty() { "echo 'There is nothing to change here.'" } else { "echo Done." }.into());
    }
    let manual = findings.iter().filter(|finding| finding.action.is_none() && finding.severity != Severity::Info);
    let notes = manual.map(|finding| format!("Left to do by hand ({}): {}", finding.code.name(), finding.fix));
    apply.extend(notes.map(|note| format!("printf '%s\\n' {}", quote(&note))));
    let (apply, undo) = (function(&format!("apply_{number}"), apply), function(&format!("undo_{number}"), undo));
    format!("\n# Host {number}: {}\n{apply}{undo}", host.name)
}

impl Diagnosis {
    /// A POSIX shell script for all hosts. It runs only the part for the host that it is told, or finds itself on.
    pub fn fix_script(&self) -> String {
        let (mut body, mut cases) = (String::new(), String::new());
        for (number, host) in (1..).zip(&self.hosts) {
            let others = || self.hosts.iter().filter(|other| other.name != host.name);
            let is_own = |name: &String| others().all(|other| other.name != *name);
            let concerns = |finding: &&Finding| {
                finding.host == host.name || host.nodes.contains(&finding.host) && is_own(&finding.host)
            };
            body += &host_section(number, host, &self.findings.iter().filter(concerns).collect::<Vec<_>>());
            // A system's name that two hosts share picks neither.
            let system_name = host.host_name.iter().filter(|_| others().all(|other| other.host_name != host.host_name));
            let found = system_name.map(|name| format!("at {name}"));
            // Nothing tells where a host that was saved by hand is, so it is taken to be here if it is the only one.
            let only = (self.hosts.len() == 1 && host.host_name.is_none()).then_some("at \"*");
            for action in ["apply", "undo"] {
                let named = [format!("on {}", host.name)].into_iter().chain(found.clone());
                let patterns = named.map(|place| quote(&format!("{action} {place}")));
                let patterns: Vec<_> = patterns.chain(only.map(|place| format!("\"{action} {place}"))).collect();
                cases += &format!("{}) {action}_{number} ;;\n", patterns.join(" | "));
            }
        }
        for (name, text) in FUNCTIONS.iter().rev() {
            if body.lines().any(|line| line.trim_start().starts_with(&format!("{name} "))) {
                body = format!("\n{text}\n{body}");
            }
        }
        let names = quote(&list(self.hosts.iter().map(|host| &host.name)));
        format!(
            r#"{HEAD}{body}{NEED_ROOT}
if [ $# -gt 1 ]; then place="on $2"; else place="at $(uname -n)"; fi
case "${{1:-apply}} $place" in
{cases}*)
    printf 'usage: sudo sh %s apply|undo HOST\nThe hosts: %s\n' "$0" {names} >&2
    exit 2
    ;;
esac"#
        )
    }
}
