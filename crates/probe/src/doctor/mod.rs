//! The rules of `doctor`: inventories in, findings out.

mod action;
mod cables;
mod cluster;
mod finding;
mod gpu;
mod host;
mod mac;
mod rdma;
mod script;
mod subnets;
mod summary;

pub use finding::{Code, Finding, Severity};
pub use summary::{Cable, CableEnd, HostSummary};

use crate::facts::Host;
use crate::inventory::Examination;
use cables::Wiring;
use finding::one_line;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The gravest first.
    pub findings: Vec<Finding>,
    /// One for each machine.
    pub hosts: Vec<HostSummary>,
    pub cables: Vec<Cable>,
}

/// The views that one or several nodes have of one machine.
struct Machine<'i> {
    name: String,
    views: Vec<Host<'i>>,
}

fn machines(examination: &Examination) -> Vec<Machine<'_>> {
    let mut machines: Vec<Machine> = Vec::new();
    for inventory in &examination.inventories {
        let is_same = |machine: &&mut Machine| {
            inventory.machine.is_some() && machine.views[0].inventory.machine == inventory.machine
        };
        match machines.iter_mut().find(is_same) {
            Some(machine) => {
                machine.name = inventory.host_name.clone().unwrap_or_else(|| machine.name.clone());
                machine.views.push(Host::new(inventory));
            }
            None => machines.push(Machine { name: inventory.name.clone(), views: vec![Host::new(inventory)] }),
        }
    }
    // A script picks its host by name, so no two may share one.
    let mut taken = Vec::new();
    for machine in &mut machines {
        let name = one_line(&machine.name);
        let numbered = (2..).map(|number| format!("{name}-{number}"));
        machine.name = [name.clone()].into_iter().chain(numbered).find(|name| !taken.contains(name)).unwrap_or(name);
        taken.push(machine.name.clone());
        machine.views.iter_mut().for_each(|view| view.name.clone_from(&machine.name));
    }
    machines
}

impl Machine<'_> {
    /// What all its views share is said once. The rest is said of the node that sees it.
    fn findings(&self) -> Vec<Finding> {
        let judge = |view| [host::check(view), mac::check(view), rdma::check(view), gpu::check(view)].concat();
        let each: Vec<_> = self.views.iter().map(judge).collect();
        let is_shared = |finding: &&Finding| each.iter().all(|findings| findings.contains(finding));
        let mut findings: Vec<_> = each[0].iter().filter(is_shared).cloned().collect();
        for (view, found) in self.views.iter().zip(&each) {
            let own = found.iter().filter(|finding| !is_shared(finding)).cloned();
            findings.extend(own.map(|finding| Finding { host: one_line(&view.inventory.name), ..finding }));
        }
        findings
    }
}

pub fn diagnose(examination: &Examination) -> Diagnosis {
    let machines = machines(examination);
    let views: Vec<_> = machines.iter().flat_map(|machine| &machine.views).collect();
    let hosts: Vec<_> = machines.iter().map(|machine| &machine.views[0]).collect();
    let wiring = Wiring::trace(&hosts);
    let mut findings: Vec<_> = machines.iter().flat_map(Machine::findings).collect();
    findings.extend(cables::check(&wiring));
    findings.extend(subnets::check(&wiring));
    findings.extend(host::compare(&hosts, &views));
    findings.extend(cluster::check(examination.cluster.as_ref(), &views, &wiring));
    findings.sort_by(|a, b| (a.severity, a.code, &a.host).cmp(&(b.severity, b.code, &b.host)));
    findings.dedup();
    Diagnosis { findings, hosts: machines.iter().map(HostSummary::new).collect(), cables: summary::cables(&wiring) }
}

/// "a", "a and b", "a, b and c".
fn list<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.as_ref().to_owned()).collect();
    match &items[..] {
        [rest @ .., last] if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => items.concat(),
    }
}
