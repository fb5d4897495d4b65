//! How often each expert of a model has been chosen on this node. It outlasts the instance, for the next plan.

const MAX_MODELS: usize = 16;
/// Past this many choices of one expert all counts are halved, so that old traffic fades.
const MAX_COUNT: u64 = 1 << 20;

/// By layer and expert.
pub(crate) type ExpertLoad = Vec<Vec<u64>>;

/// Adds `more` to `total`, or replaces it if it has another shape.
pub(crate) fn add<T: Copy + Into<u64>>(total: &mut ExpertLoad, more: &[Vec<T>]) {
    if !more.is_empty() && !total.iter().map(Vec::len).eq(more.iter().map(Vec::len)) {
        *total = more.iter().map(|layer| vec![0; layer.len()]).collect();
    }
    for (count, &more) in total.iter_mut().flatten().zip(more.iter().flatten()) {
        *count = count.saturating_add(more.into());
    }
}

/// By record key, the most recent first.
pub(crate) type ExpertLoads = Vec<(String, ExpertLoad)>;

pub(crate) fn count(loads: &mut ExpertLoads, key: String, more: &[Vec<u32>]) {
    let mut load = loads.extract_if(.., |(known, _)| *known == key).next().unwrap_or_default().1;
    add(&mut load, more);
    if load.iter().flatten().any(|&count| count > MAX_COUNT) {
        load.iter_mut().flatten().for_each(|count| *count /= 2);
    }
    loads.insert(0, (key, load));
    loads.truncate(MAX_MODELS);
}
