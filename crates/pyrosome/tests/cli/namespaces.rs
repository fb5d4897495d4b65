//! Hosts and cables made of network namespaces. A namespace has no name, and goes when its last user does.

use crate::support::{Home, Node, stdout};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

/// Where processes and sockets are made. The default is the tests' own network.
#[derive(Clone, Default)]
pub struct Place(Option<Arc<File>>);

fn first_line(child: &mut Child) -> Option<String> {
    BufReader::new(child.stdout.take()?).lines().next()?.ok()
}

/// Hosts with nothing but loopback, or `None` with a message if this user may not make them.
pub fn hosts<const N: usize>() -> Option<[Place; N]> {
    let host = || {
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-c", "ip link set lo up && nft list ruleset && echo ready && cat"]);
        let mut holder = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok()?;
        let namespace = first_line(&mut holder).map(|_| File::open(format!("/proc/{}/ns/net", holder.id())).unwrap());
        drop(holder.stdin.take());
        holder.wait().unwrap();
        Some(Place(Some(Arc::new(namespace?))))
    };
    let hosts = std::iter::repeat_with(host).take(N).collect::<Option<Vec<_>>>();
    if hosts.is_none() {
        assert!(std::env::var_os("PYROSOME_NAMESPACES").is_none(), "network namespaces cannot be made");
        eprintln!("skipped: network namespaces need Linux, root, iproute2 and nftables");
    }
    hosts?.try_into().ok()
}

impl Place {
    pub fn is_isolated(&self) -> bool {
        self.0.is_some()
    }

    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let Some(_namespace) = &self.0 else { return work() };
        let inside = || {
            #[cfg(target_os = "linux")]
            rustix::thread::move_into_link_name_space(std::os::fd::AsFd::as_fd(_namespace), None).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    pub fn shell(&self, script: &str) {
        assert!(self.is_isolated());
        stdout(self.enter(|| Command::new("sh").args(["-ec", script]).output().unwrap()));
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_ref().unwrap().as_raw_fd())
    }

    fn plug(&self, name: &str, address: &str) {
        self.shell(&format!("ip address add {address} dev {name}; ip link set {name} up"));
    }

    /// A cable from this host to another, with the same interface name at both ends.
    pub fn cable(&self, other: &Self, name: &str, addresses: [&str; 2]) {
        self.shell(&format!("ip link add {name} type veth peer name {name} netns {}", other.path()));
        self.plug(name, addresses[0]);
        other.plug(name, addresses[1]);
    }

    /// Makes this host a switch, on which the others are 10.0.0.1, 10.0.0.2 and so on.
    pub fn switch(&self, hosts: &[&Self]) {
        self.shell("ip link add switch type bridge mcast_snooping 0; ip link set switch up");
        for (number, host) in (1..).zip(hosts) {
            self.shell(&format!("ip link add port{number} type veth peer name lan netns {}", host.path()));
            self.shell(&format!("ip link set port{number} master switch up"));
            host.plug("lan", &format!("10.0.0.{number}/24"));
        }
    }

    /// A link to 10.1.0.2 on another host that delays each packet, for as long as the guard lives.
    pub fn slow_link(&self, other: &Self, milliseconds: u32) -> Delay {
        let mut command = Command::new("python3");
        command.args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/delay.py"), &milliseconds.to_string()]);
        let mut relay = self.enter(|| command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        first_line(&mut relay).unwrap();
        self.shell(&format!("ip link set far netns {}", other.path()));
        self.plug("near", "10.1.0.1/24");
        other.plug("far", "10.1.0.2/24");
        Delay(relay)
    }

    /// Silently drops the incoming and outgoing packets that match an nftables expression.
    pub fn drop_packets(&self, incoming: &str, outgoing: &str) {
        let chain = |hook, rule| format!("chain {hook} {{ type filter hook {hook} priority 0; {rule} drop; }};");
        self.shell(&format!("nft 'table inet test {{ {} {} }}'", chain("input", incoming), chain("output", outgoing)));
    }

    pub fn cut_off(&self) {
        self.drop_packets("iifname != lo", "oifname != lo");
    }

    pub fn let_all_pass(&self) {
        self.shell("nft delete table inet test");
    }
}

pub struct Delay(Child);

impl Drop for Delay {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}

impl Home {
    /// Nodes a, b and so on, one on each host, with only the key in common.
    pub fn serve_on(&self, hosts: &[&Place], models: &str) -> Vec<Node<'_>> {
        let flags = ["--models-dir", models, "--memory=8G"];
        ('a'..).zip(hosts).map(|(name, &host)| self.serve_in(host.clone(), &name.to_string(), &flags)).collect()
    }
}
