//! A tiny model's logits against those of transformers.

use super::Worst;
use super::models::{Reference, TinyModel};
use crate::device::RankDevice;
use crate::runner::PATIENCE;
use crate::step::{Engine, Feed, Output, Want};
use crate::{Error, KvType};

/// Three sequences of the reference's tokens start so many steps late. Its positions end a prefill and a decoded token
/// in turn. So there are steps of one sequence alone, of two prompts, of decoding at two lengths, and of both kinds.
const LAGS: [usize; 3] = [0, 2, 5];
/// At a near tie, rounding gives a token another expert, and so quite other logits. A model that routes may therefore
/// miss so many positions. Each kind of step reaches more than that.
const REROUTED_POSITIONS: usize = 2;

pub(super) fn compare(
    model: &TinyModel,
    device: RankDevice,
    kv_type: KvType,
    reference: &Reference,
) -> Result<Worst, Error> {
    let (mut engine, Reference { tokens, logits }) = (model.load(device, kv_type)?, reference);
    let routes = model.files.open()?.model().config.experts().is_some_and(|experts| experts.per_token < experts.count);
    let mut by_row: Vec<Worst> = logits.iter().map(|_| Worst::default()).collect();
    for step in 0..logits.len() + LAGS[LAGS.len() - 1] {
        let rows = LAGS.into_iter().filter_map(|lag| Some((lag as u64, step.checked_sub(lag)?)));
        let rows: Vec<_> = rows.filter(|&(_, row)| row < logits.len()).collect();
        let mut feeds = Vec::new();
        for &(sequence, row) in &rows {
            let (start, end) = (row.checked_sub(1).map_or(0, |before| logits[before].0 + 1), logits[row].0 + 1);
            if !engine.reserve(sequence, end) {
                return Err(Error::Step("it has no room"));
            }
            feeds.push(Feed::new(sequence, start, tokens[start..end].to_vec(), Want::Logits));
        }
        let counts: Vec<usize> = feeds.iter().map(|feed| feed.tokens.len()).collect();
        engine.submit(feeds)?;
        let outputs = engine.poll(PATIENCE)?.unwrap_or_default();
        for (index, &(_, row)) in rows.iter().enumerate() {
            let values = if let Some(Output::Logits(values)) = outputs.get(index) { &values[..] } else { &[] };
            by_row[row].compare(values, &logits[row].1, || {
                let work = if counts[index] == 1 { "decoding" } else { "a prefill" };
                let company = if rows.len() == 1 { "alone" } else { "beside other sequences" };
                format!("at position {} in {work} {company}", logits[row].0)
            });
        }
    }
    by_row.sort_by(|a, b| b.error.total_cmp(&a.error));
    Ok(by_row.swap_remove(if routes && by_row[0].error.is_finite() { REROUTED_POSITIONS } else { 0 }))
}
