//! How ranks on this node listen for others, reach them, and share a host with them.

use super::hardware::Hardware;
use super::links::Links;
use pyrosome_comm::{ClusterKey, Listener, Transport};
use pyrosome_mesh::{Mesh, Path};
use pyrosome_planner::TransportChoice;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

pub(crate) fn forced_transport(choice: TransportChoice) -> Option<Transport> {
    match choice {
        TransportChoice::Shm => Some(Transport::Shm),
        TransportChoice::Tcp => Some(Transport::Tcp),
        TransportChoice::Rdma => Some(Transport::Rdma),
        TransportChoice::Auto => None,
    }
}

/// By rank, its address and the interface to dial it through. Then the paths that these take.
type Routes = (Vec<SocketAddr>, Vec<Option<NonZeroU32>>, Vec<Arc<Path>>);

pub(crate) struct Rendezvous {
    pub mesh: Arc<Mesh>,
    pub key: ClusterKey,
    /// Held while another node measures a link to this one.
    pub(super) measured: tokio::sync::Mutex<()>,
}

impl Rendezvous {
    pub fn new(mesh: Arc<Mesh>, key: ClusterKey) -> Arc<Self> {
        let rendezvous = Arc::new(Self { mesh, key, measured: Default::default() });
        rendezvous.mesh.serve_stream(&rendezvous, Self::answer_probe);
        rendezvous.mesh.serve_stream(&rendezvous, Self::answer_bench);
        rendezvous
    }

    /// For a rank that runs inside the node.
    pub(super) fn rank_listener(&self) -> Result<Listener, pyrosome_comm::Error> {
        let mut listener = Listener::bind(self.mesh.profile.listen.ip())?;
        self.mesh.twin_interfaces().into_iter().try_for_each(|interface| listener.add_interface(interface))?;
        Ok(listener)
    }

    /// Where several ranks share this node's cores and there are enough: this rank's threads among all of theirs.
    pub fn share_of_cores(&self, nodes: &[String], rank: usize) -> Option<(Range<usize>, usize)> {
        let members = self.mesh.members();
        let own = members.own.section::<Hardware>();
        // A node with several ranks has GPUs, whose drivers need threads of their own.
        if (1..nodes.len()).any(|index| nodes[..index].contains(&nodes[index])) {
            return None;
        }
        let threads = |nodes: &[String]| -> usize {
            let others = nodes.iter().filter_map(|node| members.get(node)).map(|node| node.section::<Hardware>());
            others.filter(|other| other.core_pool == own.core_pool).map(|other| other.threads).sum()
        };
        let (before, whole) = (threads(nodes.get(..rank)?), threads(nodes));
        (own.threads < whole && whole <= own.cores).then_some((before..before + own.threads, whole))
    }

    /// Why a rank need not try RDMA with any of these nodes: it has been tested with each, and failed. A link that
    /// loses packets may well pass the short test that ranks make.
    pub fn no_rdma(&self, nodes: &[String]) -> Option<String> {
        let members = self.mesh.members();
        let reason = |node: &String| members.own.section::<Links>().best_to(node)?.no_rdma.clone();
        let others = nodes.iter().filter(|node| *node != self.mesh.id());
        others.map(reason).collect::<Option<Vec<_>>>()?.into_iter().next()
    }

    /// How a rank reaches those before it, which it dials: over the best path to each. `ports` are by rank, as `nodes` are.
    pub fn route(&self, nodes: &[String], rank: usize, ports: &[u16]) -> Result<Routes, String> {
        let own_ip = match self.mesh.profile.listen.ip() {
            IpAddr::V4(ip) if ip.is_unspecified() => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(ip) if ip.is_unspecified() => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        let mut addresses = Vec::from_iter(ports.iter().map(|&port| SocketAddr::from((Ipv4Addr::UNSPECIFIED, port))));
        let (mut interfaces, mut paths) = (vec![None; ports.len()], Vec::new());
        for (index, (node, &port)) in nodes.iter().zip(ports).enumerate().take(rank) {
            if node == self.mesh.id() {
                addresses[index].set_ip(own_ip);
                continue;
            }
            let best = self.mesh.best_path(node).and_then(|path| Some((path.dialed?.0.interface, path)));
            let (interface, path) =
                best.ok_or_else(|| format!("it has no link to node {}", self.mesh.members().name(node)))?;
            (addresses[index], interfaces[index]) = (path.address, interface);
            addresses[index].set_port(port);
            paths.push(path);
        }
        Ok((addresses, interfaces, paths))
    }
}
