//! Plans for machines that are cabled in a ring or a chain, and not each to every other.

use crate::cluster::Cluster;
use crate::search::Arrangement;
use crate::{LinkKind, Split};

/// Finding such an order is hard in general. Real wirings have few cables per machine, and take few steps.
const MAX_STEPS: usize = 2000;

/// Extends `order` through all of `members` along cables, trying them in the order given.
fn extend(
    order: &mut Vec<usize>,
    members: &[usize],
    is_cabled: &dyn Fn(usize, usize) -> bool,
    closed: bool,
    steps: &mut usize,
) -> bool {
    if order.len() == members.len() {
        return !closed || is_cabled(order[order.len() - 1], order[0]);
    }
    // A ring may start anywhere.
    let starts = if closed && order.is_empty() { &members[..1] } else { members };
    for &next in starts {
        if *steps < MAX_STEPS && order.last().is_none_or(|&last| is_cabled(last, next)) && !order.contains(&next) {
            *steps += 1;
            order.push(next);
            if extend(order, members, is_cabled, closed, steps) {
                return true;
            }
            order.pop();
        }
    }
    false
}

/// `tensor` around a ring and `pipeline` along a chain, as far as `split` allows. The cables are the links that the
/// transport allows, or if those join every pair, the ones among them that are better than TCP.
pub(crate) fn arrangements(cluster: &Cluster, members: &[usize], split: Split) -> Vec<Arrangement> {
    let is_mesh = cluster.unlinked(members).is_none();
    let is_cabled = |a: usize, b: usize| cluster.link(a, b).is_some_and(|link| !is_mesh || link.kind != LinkKind::Tcp);
    let is_complete = members.iter().all(|&a| members.iter().all(|&b| a == b || is_cabled(a, b)));
    if is_complete || cluster.unreachable(members).is_some() {
        return Vec::new();
    }
    let count = members.len();
    let arrange = |closed: bool| {
        let mut order = Vec::new();
        extend(&mut order, members, &is_cabled, closed, &mut 0).then(|| Arrangement {
            members: order,
            widths: if closed { vec![count] } else { vec![1; count] },
            fastest_first: split == Split::Auto,
            by_experts: false,
            neighbours: Some((0..count - usize::from(!closed)).map(|rank| [rank, (rank + 1) % count]).collect()),
        })
    };
    let wanted = [(Split::Tensor, true), (Split::Pipeline, false)]
        .into_iter()
        .filter(|(own, _)| [*own, Split::Auto].contains(&split));
    wanted.filter_map(|(_, closed)| arrange(closed)).collect()
}
