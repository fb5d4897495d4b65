//! One read of rows from one layer.

use std::sync::Arc;

use super::{Owner, Shards};
use crate::endpoint::{Attempt, Endpoint, Lane, Next, Request, Session, Space, Table};
use crate::error::exact_length;
use crate::ranks::{self, bit, has};
use crate::{Error, Group};

/// A fetch under way. Fetches may be awaited in any order, or dropped.
#[must_use = "a fetch ends with `wait`"]
pub struct Fetch {
    shards: Arc<Shards>,
    session: Session,
    layer: usize,
    /// By owner. Those of a remote one are sorted.
    wanted: Vec<Vec<Wanted>>,
    blanks: Vec<usize>,
    count: usize,
}

/// A row of one owner's shard, and its place in the output.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Wanted {
    row: usize,
    place: usize,
}

/// The places of each distinct row.
fn by_row(wanted: &[Wanted]) -> impl Iterator<Item = &[Wanted]> {
    wanted.chunk_by(|first, second| first.row == second.row)
}

impl Fetch {
    pub(super) fn start<I: Copy + Into<i64>>(
        group: &mut Group,
        shards: Arc<Shards>,
        layer: usize,
        rows: &[I],
    ) -> Result<Self, Error> {
        let bounds = &shards.bounds[layer];
        let total = bounds[shards.owners.len()];
        let (mut wanted, mut blanks) = (vec![Vec::new(); shards.owners.len()], Vec::new());
        for (place, row) in rows.iter().map(|&row| row.into()).enumerate() {
            match usize::try_from(row) {
                Ok(row) if row < total => {
                    let owner = bounds.partition_point(|&first| first <= row) - 1;
                    wanted[owner].push(Wanted { row: row - bounds[owner], place });
                }
                Err(_) if row == -1 => blanks.push(place),
                _ => return Err(Error::NoSuchRow { layer, row, rows: total }),
            }
        }

        let mut endpoint = group.service.turn();
        let session = endpoint.open(Space::OneSided, u64::MAX)?;
        for (owner, wanted) in wanted.iter_mut().enumerate().filter(|(_, wanted)| !wanted.is_empty()) {
            if let Owner::Remote { table } = shards.owners[owner] {
                wanted.sort_unstable();
                let distinct: Vec<_> = by_row(wanted).map(|same| same[0].row).collect();
                let batches = distinct.chunks(Request::max_rows(shards.row_bytes));
                endpoint.request(&session, owner, batches.map(|rows| Request { table, layer, rows: rows.to_vec() }));
            }
        }
        Ok(Self { shards, session, layer, wanted, blanks, count: rows.len() })
    }

    /// Writes the rows in the order that they were asked for.
    pub fn wait(self, group: &mut Group, out: &mut [u8]) -> Result<(), Error> {
        let row_bytes = self.shards.row_bytes;
        exact_length("the output in bytes", out.len(), self.count.saturating_mul(row_bytes))?;
        self.blanks.iter().for_each(|place| out[place * row_bytes..][..row_bytes].fill(0));

        // Without the endpoint, so that the service thread answers others and reads the answers meanwhile.
        let masked = group.service.inspect(Endpoint::masked);
        let mut awaited = vec![&[][..]; self.wanted.len()];
        for (owner, wanted) in self.wanted.iter().enumerate() {
            match &self.shards.owners[owner] {
                Owner::Remote { .. } => awaited[owner] = wanted,
                Owner::Mapped(_) if has(masked, owner) => self.clear(wanted, out),
                Owner::Mapped(storage) => {
                    for Wanted { row, place } in wanted {
                        storage.read(self.layer, *row, &mut out[place * row_bytes..][..row_bytes]);
                    }
                }
            }
        }
        let remote = ranks::set((0..awaited.len()).filter(|&owner| !awaited[owner].is_empty()));
        group.service.turn().within(&self.session, |endpoint| {
            endpoint.drive(&self.session, |endpoint, attempt| {
                ranks::each(remote)
                    .try_for_each(|owner| self.collect(endpoint, owner, &mut awaited[owner], out, attempt))
            })
        })
    }

    /// Places the answers that have come from `owner`.
    fn collect(
        &self,
        endpoint: &mut Endpoint,
        owner: usize,
        awaited: &mut &[Wanted],
        out: &mut [u8],
        attempt: &mut Attempt,
    ) -> Result<(), Error> {
        let row_bytes = self.shards.row_bytes;
        while !awaited.is_empty() {
            match endpoint.take(&self.session, owner, Lane::Rows(owner))? {
                Next::NotYet => {
                    (attempt.read, attempt.unfinished) = (attempt.read | bit(owner), true);
                    break;
                }
                Next::Masked => self.clear(std::mem::take(awaited), out),
                Next::Message(answer) if answer.is_empty() => {
                    let reason = "it no longer has this table; create the table anew on every rank".into();
                    return Err(Error::Refused { peer: endpoint.name(owner), reason });
                }
                Next::Message(answer) => {
                    if answer.len() != by_row(awaited).take(Request::max_rows(row_bytes)).count() * row_bytes {
                        return Err(endpoint.accuse(owner, "its answer does not match the request"));
                    }
                    for (row, same) in answer.chunks(row_bytes).zip(by_row(awaited)) {
                        same.iter()
                            .for_each(|wanted| out[wanted.place * row_bytes..][..row_bytes].copy_from_slice(row));
                        *awaited = &awaited[same.len()..];
                    }
                    endpoint.return_buffer(answer);
                }
            }
            attempt.progressed = true;
        }
        Ok(())
    }

    fn clear(&self, wanted: &[Wanted], out: &mut [u8]) {
        let row_bytes = self.shards.row_bytes;
        wanted.iter().for_each(|wanted| out[wanted.place * row_bytes..][..row_bytes].fill(0));
    }
}
