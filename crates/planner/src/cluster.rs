//! A topology made ready for the search: the fit machines in one order, with levelled speeds and one link per pair.

use crate::{Link, LinkKind, Machine, Topology, TransportChoice};

/// Speeds within this ratio of each other differ by no more than two measurements of one machine do.
const SAME_SPEED: f64 = 1.2;
/// Links vary more.
const SAME_DISTANCE: f64 = 2.0;

pub(crate) struct Cluster {
    /// Those with the model's files first, then by name. Ties go to the earlier.
    pub machines: Vec<Machine>,
    links: Vec<Option<Link>>,
    /// The least latency of any link, whatever the transport.
    latencies: Vec<Option<f64>>,
    /// Each link's class: 0 for the fastest.
    distances: Vec<Option<usize>>,
    transport: TransportChoice,
}

/// Sorts costs into classes, each within `ratio` of its least member, and gives those members in order.
fn classes(costs: impl Iterator<Item = f64>, ratio: f64) -> Vec<f64> {
    let mut costs: Vec<f64> = costs.collect();
    costs.sort_by(f64::total_cmp);
    costs.dedup_by(|cost, least| *cost <= *least * ratio);
    costs
}

fn class_of(classes: &[f64], cost: f64) -> usize {
    classes.partition_point(|&least| least <= cost) - 1
}

/// Noise only ever slows a measurement, so each class takes its best member's figure.
fn level(machines: &mut [Machine], cost: fn(&Machine) -> f64, set: fn(&mut Machine, f64)) {
    let classes = classes(machines.iter().map(cost), SAME_SPEED);
    machines.iter_mut().for_each(|machine| set(machine, classes[class_of(&classes, cost(machine))]));
}

/// These two keep every prediction finite, whatever a peer reports. What is not a number counts as the worst.
fn sane_rate(rate: f64) -> f64 {
    if rate.is_nan() { 1.0 } else { rate.clamp(1.0, 1e21) }
}

fn sane_seconds(seconds: f64) -> f64 {
    if seconds.is_nan() { 1e3 } else { seconds.clamp(1e-9, 1e3) }
}

fn pairs(members: &[usize]) -> impl Iterator<Item = [usize; 2]> {
    members.iter().enumerate().flat_map(|(index, &a)| members[index + 1..].iter().map(move |&b| [a, b]))
}

impl TransportChoice {
    fn kind(self) -> Option<LinkKind> {
        match self {
            Self::Auto => None,
            Self::Shm => Some(LinkKind::Shm),
            Self::Tcp => Some(LinkKind::Tcp),
            Self::Rdma => Some(LinkKind::Rdma),
        }
    }
}

impl Cluster {
    /// Of a pair's links, it keeps the fastest for a message of `message_bytes` that `transport` allows.
    pub fn new(topology: &Topology, transport: TransportChoice, message_bytes: f64) -> Self {
        let all = &topology.machines;
        let mut order: Vec<usize> = (0..all.len()).filter(|&index| all[index].unfit.is_none()).collect();
        order.sort_by_key(|&index| (!all[index].has_files, &all[index].name, &all[index].id));
        let mut machines: Vec<Machine> = order.iter().map(|&index| all[index].clone()).collect();
        level(
            &mut machines,
            |one| sane_rate(one.speed.bytes_per_s).recip(),
            |one, cost| one.speed.bytes_per_s = cost.recip(),
        );
        level(
            &mut machines,
            |one| sane_rate(one.speed.pool_bytes_per_s).recip(),
            |one, cost| one.speed.pool_bytes_per_s = cost.recip(),
        );
        level(&mut machines, |one| sane_rate(one.speed.flops).recip(), |one, cost| one.speed.flops = cost.recip());
        level(&mut machines, |one| sane_seconds(one.speed.segment_s), |one, cost| one.speed.segment_s = cost);

        let (count, mut places) = (machines.len(), vec![None; all.len()]);
        order.iter().enumerate().for_each(|(place, &index)| places[index] = Some(place));
        let mut links: Vec<Option<Link>> = vec![None; count * count];
        let cost = |link: &Link| (link.seconds(message_bytes), link.latency_s, link.kind);
        let mut latencies: Vec<Option<f64>> = vec![None; count * count];
        for link in &topology.links {
            let [Some(a), Some(b)] = link.between.map(|index| *places.get(index)?) else { continue };
            let link =
                Link { latency_s: sane_seconds(link.latency_s), bytes_per_s: sane_rate(link.bytes_per_s), ..*link };
            let least = Some(latencies[a * count + b].map_or(link.latency_s, |known| known.min(link.latency_s)));
            (latencies[a * count + b], latencies[b * count + a]) = (least, least);
            let is_allowed = transport.kind().map_or(link.kind != LinkKind::Lan, |kind| kind == link.kind);
            if a != b && is_allowed && links[a * count + b].is_none_or(|known| cost(&link) < cost(&known)) {
                (links[a * count + b], links[b * count + a]) = (Some(link), Some(link));
            }
        }
        let classes = classes(links.iter().flatten().map(|link| cost(link).0), SAME_DISTANCE);
        let distances = links.iter().map(|link| link.map(|link| class_of(&classes, cost(&link).0))).collect();
        Self { machines, links, latencies, distances, transport }
    }

    pub fn link(&self, a: usize, b: usize) -> Option<&Link> {
        self.links[a * self.machines.len() + b].as_ref()
    }

    pub fn distance(&self, a: usize, b: usize) -> Option<usize> {
        self.distances[a * self.machines.len() + b]
    }

    pub fn latency(&self, a: usize, b: usize) -> Option<f64> {
        self.latencies[a * self.machines.len() + b].filter(|_| a != b)
    }

    /// A pair of these machines with no link that may carry tensors.
    pub fn unlinked(&self, members: &[usize]) -> Option<[usize; 2]> {
        pairs(members).find(|&[a, b]| self.link(a, b).is_none())
    }

    /// A pair with no link at all. Every two ranks of an instance need one for their heartbeats.
    pub fn unreachable(&self, members: &[usize]) -> Option<[usize; 2]> {
        pairs(members).find(|&[a, b]| self.latency(a, b).is_none())
    }

    pub fn no_link_reason(&self, pair: [usize; 2]) -> String {
        let [a, b] = pair.map(|index| &self.machines[index].name);
        let (kind, fix) = match self.transport {
            TransportChoice::Auto => ("", "connect them, or leave one out with --on"),
            TransportChoice::Shm => ("shared-memory ", "use --transport auto"),
            TransportChoice::Tcp => ("TCP ", "use --transport auto"),
            TransportChoice::Rdma => ("RDMA ", "use --transport auto"),
        };
        format!("no {kind}link between {a} and {b}; {fix}")
    }

    pub fn names(&self, members: &[usize]) -> Vec<String> {
        members.iter().map(|&member| self.machines[member].name.clone()).collect()
    }
}
