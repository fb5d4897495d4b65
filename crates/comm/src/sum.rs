//! Sums that come out the same, bit for bit, on whichever rank computes them.

/// Replaces `own` by the sum of all parts in their order, where `own` stands for `parts[position]`.
///
/// The other parts are native-endian floats, as many as `own`. The first is used as scratch.
pub(crate) fn in_order(own: &mut [f32], position: usize, parts: &mut [Vec<u8>]) {
    let (before, rest) = parts.split_at_mut(position);
    if let Some((total, others)) = before.split_first_mut() {
        for part in others {
            for (sum, value) in total.as_chunks_mut().0.iter_mut().zip(floats(part)) {
                *sum = (f32::from_ne_bytes(*sum) + value).to_ne_bytes();
            }
        }
        // Addition commutes, so this equals adding `own` to the total so far.
        add(own, total);
    }
    rest.iter().skip(1).for_each(|part| add(own, part));
}

fn add(sums: &mut [f32], part: &[u8]) {
    for (sum, value) in sums.iter_mut().zip(floats(part)) {
        let result = *sum + value;
        // The bits of a NaN depend on the order of the operands and on the processor.
        *sum = if result.is_nan() { f32::NAN } else { result };
    }
}

fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|chunk| f32::from_ne_bytes(*chunk))
}
