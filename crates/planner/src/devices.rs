//! Which devices of a set of nodes get a rank.

use crate::cluster::Cluster;
use crate::{MAX_RANKS, Split};

/// So many GPUs of each node are tried besides all of them, since a small model may be faster on a few.
const FEWER_GPUS: [usize; 3] = [1, 2, 4];

/// The sets of devices worth trying on `nodes`. Each has at least one device of every node, in their order.
pub(crate) fn device_sets(cluster: &Cluster, nodes: &[usize], split: Split) -> Vec<Vec<usize>> {
    let gpus: Vec<Vec<usize>> = nodes.iter().map(|&node| gpus_by_speed(cluster, node)).collect();
    let device_set = |most_gpus: usize, adds_cpu: bool| {
        let devices = |(&node, gpus): (&usize, &Vec<usize>)| {
            let has_cpu = !cluster.machines[node].gpus_only;
            let mut devices: Vec<usize> = gpus.iter().copied().take(most_gpus.max(usize::from(!has_cpu))).collect();
            devices.sort();
            // A CPU adds no memory to a GPU that uses the same.
            let adds_memory = devices.iter().all(|&device| cluster.gpu(device).is_some_and(|gpu| !gpu.unified));
            devices.extend((devices.is_empty() || (adds_cpu && has_cpu && adds_memory)).then_some(node));
            devices
        };
        nodes.iter().zip(&gpus).flat_map(devices).collect::<Vec<_>>()
    };
    // Whoever names a split wants the model spread.
    let fewer = FEWER_GPUS.into_iter().filter(|&count| split == Split::Auto || (count == 1 && nodes.len() > 1));
    let choices = [(usize::MAX, false), (usize::MAX, true)].into_iter().chain(fewer.map(|count| (count, false)));
    let mut device_sets: Vec<Vec<usize>> = Vec::new();
    for (most_gpus, adds_cpu) in choices.chain([(0, false)]) {
        let devices = device_set(most_gpus, adds_cpu);
        let is_undivided =
            split != Split::Auto && devices.len() == 1 && device_sets.first().is_some_and(|all| all.len() > 1);
        if devices.len() <= MAX_RANKS && !is_undivided && !device_sets.contains(&devices) {
            device_sets.push(devices);
        }
    }
    device_sets
}

/// A node's GPUs, fastest first. One that shares the host's memory counts only where none has its own.
fn gpus_by_speed(cluster: &Cluster, node: usize) -> Vec<usize> {
    let mut gpus: Vec<_> = cluster.gpus_of(node).collect();
    let has_discrete = gpus.iter().any(|(_, gpu)| !gpu.unified);
    gpus.retain(|(_, gpu)| !(has_discrete && gpu.unified));
    gpus.sort_by(|(_, a), (_, b)| {
        b.speed.bytes_per_s.total_cmp(&a.speed.bytes_per_s).then(b.free_bytes.cmp(&a.free_bytes))
    });
    gpus.into_iter().map(|(device, _)| device).collect()
}
