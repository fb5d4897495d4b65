//! Rank 0's side of saving and restoring: it joins the ranks' heads into pieces, and deals pieces out to them.

use super::leader::Leader;
use super::order::{self, COMMANDS, Command, ROWS, Rows, Transfer};
use super::pool::Location;
use crate::Error;
use crate::saved::Piece;
use crate::step::{Saving, SequenceId};
use pyrosome_checkpoint::capacity::Rings;
use pyrosome_checkpoint::saved_form::{SavedForm, SavedTensor, Section};
use pyrosome_checkpoint::{Keeping, LayerShard, Shard};
use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

/// One rank's part of a piece: its rows, and where in the piece their bytes lie, in order.
#[derive(Default)]
struct Share {
    rows: Vec<Rows>,
    places: Vec<Range<usize>>,
}

/// A transfer that some ranks have yet to answer.
struct Pending {
    lane: usize,
    /// Whether it moves or writes rows.
    changes: bool,
    piece: Option<Piece>,
    awaited: Vec<(usize, Vec<Range<usize>>)>,
}

pub(super) struct Transfers {
    form: SavedForm,
    shards: Vec<Shard>,
    rings: Option<Rings>,
    pending: VecDeque<Pending>,
}

fn size(sections: &[Section]) -> usize {
    sections.iter().map(|(tensor, rows)| rows.len() * tensor.row_bytes()).sum()
}

/// Copies a rank's bytes to their places. `None` if there are too few or too many.
fn join(piece: &mut Option<Piece>, places: &[Range<usize>], mut bytes: &[u8]) -> Option<()> {
    for place in places {
        piece.as_mut()?.bytes[place.clone()].copy_from_slice(bytes.split_off(..place.len())?);
    }
    bytes.is_empty().then_some(())
}

impl Transfers {
    pub fn new(super::RankConfig { model, layout, kv_type, capacity, .. }: &super::RankConfig) -> Self {
        let (form, shards) = (SavedForm::new(&model.config, *kv_type), layout.shards(model).unwrap_or_default());
        Self { form, shards, rings: capacity.rings(&model.config), pending: VecDeque::new() }
    }

    /// Forgets those under way. Gives the lanes whose caches they may have left half changed.
    pub fn abandon(&mut self) -> Vec<usize> {
        self.pending.drain(..).filter(|one| one.changes && !one.awaited.is_empty()).map(|one| one.lane).collect()
    }

    fn layer(&self, rank: usize, layer: usize) -> Option<&LayerShard> {
        let layers = &self.shards[rank].layers;
        layers.get(layer.checked_sub(layers.first()?.index)?)
    }

    /// Where rows of a sequence lie in a tensor. In a ring they may wrap round.
    fn slots(&self, tensor: &SavedTensor, rows: &Range<usize>, at: Location) -> [Range<usize>; 2] {
        let from = |first: usize| [first + rows.start..first + rows.end, 0..0];
        match (tensor.keeping, self.rings) {
            (None, _) => from(at.state),
            (Some(Keeping::Groups(ratio)), _) => from(at.offset / ratio),
            (Some(Keeping::Window(_)), Some(Rings { slots, .. })) => {
                let (base, start) = (at.ring * slots, rows.start % slots);
                let end = slots.min(start + rows.len());
                [base + start..base + end, base..base + start + rows.len() - end]
            }
            _ => from(at.offset),
        }
    }

    /// By rank. With `once`, a rank leaves out a tensor of which earlier ones have all its heads.
    fn shares(&self, ranks: Range<usize>, sections: &[Section], at: Location, once: bool) -> Vec<Share> {
        let (mut shares, mut first) = (Vec::from_iter(ranks.clone().map(|_| Share::default())), 0);
        for (tensor @ &SavedTensor { layer, index, keeping, .. }, rows) in sections.iter().map(|(a, b)| (*a, b)) {
            let (mut covered, row_bytes) = (0, tensor.row_bytes());
            for (rank, share) in ranks.clone().zip(&mut shares) {
                let heads = self.layer(rank, layer).map_or(0..0, |shard| tensor.heads_of(shard));
                if heads.is_empty() || (once && heads.end <= covered) {
                    continue;
                }
                covered = heads.end;
                let slots = self.slots(tensor, rows, at).into_iter().filter(|rows| !rows.is_empty());
                share.rows.extend(slots.map(|rows| Rows { layer, is_state: keeping.is_none(), index, rows }));
                if heads.len() == tensor.heads {
                    share.places.push(first..first + rows.len() * row_bytes);
                    continue;
                }
                for mut start in (first..).step_by(row_bytes).take(rows.len()) {
                    for bytes in &tensor.segments {
                        share.places.push(start + heads.start * bytes..start + heads.end * bytes);
                        start += tensor.heads * bytes;
                    }
                }
            }
            first += rows.len() * row_bytes;
        }
        shares
    }
}

impl Leader {
    /// Has the ranks of a lane read `piece`, or else write `written`.
    fn transfer(&mut self, lane: usize, shares: Vec<Share>, piece: Option<Piece>, written: &[u8]) -> Result<(), Error> {
        let (moves, reads) = (self.lanes[lane].pool.take_moves(), piece.is_some());
        let mut pending = Pending { lane, changes: !reads || !moves.is_empty(), piece, awaited: Vec::new() };
        let mut own = None;
        for (rank, Share { rows, places }) in self.lanes[lane].ranks.clone().zip(shares) {
            let gather = || Vec::from_iter(places.iter().map(|place| &written[place.clone()])).concat();
            let transfer = Transfer { moves: moves.clone(), rows, written: (!reads).then(gather) };
            let places = if reads { places } else { Vec::new() };
            if rank == 0 {
                own = Some((transfer, places));
            } else if !transfer.rows.is_empty() || !moves.is_empty() {
                pending.awaited.push((rank, places));
                // Some ranks may have made the moves by now.
                order::send(&mut self.rank.group, [rank], COMMANDS, &Command::Transfer(transfer))
                    .inspect_err(|_| self.lanes[lane].empty(&self.rank))?;
            }
        }
        if let Some((transfer, places)) = own {
            join(&mut pending.piece, &places, &self.rank.transfer(&transfer)?).ok_or(Error::Malformed(0))?;
        }
        self.transfers.pending.push_back(pending);
        Ok(())
    }
}

impl Saving for Leader {
    fn saved_bytes(&self, end: usize) -> [usize; 2] {
        self.transfers.form.bytes(end)
    }

    fn mark(&mut self, sequence: SequenceId, position: usize) {
        self.lanes.iter_mut().for_each(|lane| lane.pool.mark(sequence, position));
    }

    fn save(&mut self, tokens: &[u32], is_point: bool, part: usize) -> Result<Option<(usize, bool)>, Error> {
        let found = self.lanes.iter().zip(0..).find_map(|(own, lane)| Some((lane, own.pool.locate(tokens, is_point)?)));
        let parts = self.transfers.form.parts(tokens.len(), is_point);
        let Some(((lane, at), sections)) = found.zip(parts.get(part)) else { return Ok(None) };
        let is_last = part + 1 == parts.len();
        let piece = Piece { end: tokens.len(), is_point, part, is_last, bytes: vec![0; size(sections)] };
        let (weight, shares) =
            (piece.weight(), self.transfers.shares(self.lanes[lane].ranks.clone(), sections, at, true));
        self.transfer(lane, shares, Some(piece), &[]).map(|()| Some((weight, is_last)))
    }

    fn poll_saved(&mut self) -> Result<Option<Piece>, Error> {
        while let Some(Pending { piece, awaited, .. }) = self.transfers.pending.front_mut() {
            while let Some(&(rank, ref places)) = awaited.last() {
                let Some(bytes) = self.rank.group.receive_within(rank, ROWS, Duration::ZERO)? else { return Ok(None) };
                join(piece, places, &bytes).ok_or(Error::Malformed(rank))?;
                awaited.pop();
            }
            if let Some(piece) = self.transfers.pending.pop_front().and_then(|done| done.piece) {
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }

    fn is_saving(&self) -> bool {
        !self.transfers.pending.is_empty()
    }

    fn restore(&mut self, sequence: SequenceId, tokens: &[u32], piece: &Piece) -> Result<bool, Error> {
        let parts = self.transfers.form.parts(tokens.len(), piece.is_point);
        let fits =
            |part: &&Vec<Section>| size(part) == piece.bytes.len() && piece.is_last == (piece.part + 1 == parts.len());
        let Some((lane, sections)) = self.lane_of(sequence).zip(parts.get(piece.part).filter(fits)) else {
            return Ok(false);
        };
        let Some(at) = self.lanes[lane].pool.restore(sequence, tokens, piece) else { return Ok(false) };
        let shares = self.transfers.shares(self.lanes[lane].ranks.clone(), sections, at, false);
        self.transfer(lane, shares, None, &piece.bytes).map(|()| true)
    }

    fn resume(&mut self, sequence: SequenceId, position: usize) -> usize {
        self.lanes.iter_mut().for_each(|lane| lane.pool.resume(sequence, position));
        position
    }
}
