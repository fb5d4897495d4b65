//! Collectives on a chain or a ring, where each member talks only to those next to it.
//!
//! Sums are added in the team's order, so they have the bits that a mesh gives. A member that meets an error keeps to
//! the schedule and sends word of the error in place of data, which tells the others and leaves the channel in step.

use std::mem;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::endpoint::{Call, Endpoint};
use crate::error::fits_message;
use crate::{Error, sum};

/// Up to this many values from all other members together, a sum takes the fewest hops and not the fewest bytes.
const GATHERED_VALUES: usize = 64 << 10;

/// Long inputs travel in pieces, so that all hops work at once.
const PIECE_BYTES: usize = 60 << 10;
const PIECE_VALUES: usize = PIECE_BYTES / size_of::<f32>();

/// How many pieces a member sends ahead for each hop between it and the last member.
const LEAD_PER_HOP: usize = 4;

/// The label of word of an error: the rank that met it, and then its text.
const TROUBLE: u64 = 0;

/// One member's part in one call.
pub(crate) struct Relay<'a> {
    endpoint: &'a mut Endpoint,
    call: Call<'a>,
    position: usize,
    is_ring: bool,
    trouble: Option<(Error, Vec<u8>)>,
}

impl<'a> Relay<'a> {
    pub fn new(endpoint: &'a mut Endpoint, call: Call<'a>, position: usize, is_ring: bool) -> Self {
        Self { endpoint, call, position, is_ring, trouble: None }
    }

    pub fn barrier(mut self) -> Result<(), Error> {
        self.meet()
    }

    pub fn all_gather(mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let mut parts = self.gather(bytes)?;
        parts[self.position] = bytes.to_vec();
        Ok(parts)
    }

    pub fn all_reduce(mut self, values: &mut [f32]) -> Result<(), Error> {
        if values.len().saturating_mul(self.size() - 1) > GATHERED_VALUES {
            // From here on the number of messages depends on the length, so all must be known to agree on it.
            self.meet()?;
            return self.reduce_in_pieces(values);
        }
        let mut parts = self.gather(cast_slice(values))?;
        for (member, part) in parts.iter().enumerate().filter(|&(member, _)| member != self.position) {
            self.endpoint.expect_length(self.call.members[member], part, size_of_val(values))?;
        }
        sum::in_order(values, self.position, &mut parts);
        self.endpoint.recycle(parts);
        Ok(())
    }

    /// `root` is a position. The first piece that is not full is the last.
    pub fn broadcast(mut self, root: usize, bytes: &mut Vec<u8>) -> Result<(), Error> {
        let size = self.size();
        let hops_up = (self.position + size - root) % size;
        let (up, down) = (self.relays(root, true), self.relays(root, false));
        if hops_up == 0 {
            fits_message(bytes)?;
            for start in (0..=bytes.len()).step_by(PIECE_BYTES) {
                let piece = &bytes[start..bytes.len().min(start + PIECE_BYTES)];
                self.give([(down > 0).then_some(piece), (up > 0).then_some(piece)]);
            }
            return self.outcome();
        }
        let goes_up = hops_up <= up;
        let is_passed_on = if goes_up { hops_up < up } else { size - hops_up < down };
        let mut whole = Vec::new();
        loop {
            let piece = self.take(!goes_up);
            self.give([false, true].map(|side| (is_passed_on && side == goes_up).then_some(&piece[..])));
            whole.extend_from_slice(&piece);
            let is_last = piece.len() != PIECE_BYTES;
            self.endpoint.return_buffer(piece);
            if is_last {
                return self.outcome().map(|()| *bytes = whole);
            }
            fits_message(&whole)?;
        }
    }

    fn size(&self) -> usize {
        self.call.members.len()
    }

    /// How many hops the bytes of the member at `origin` make upwards or downwards.
    fn relays(&self, origin: usize, up: bool) -> usize {
        match (self.is_ring, up) {
            (true, true) => self.size() / 2,
            (true, false) => (self.size() - 1) / 2,
            (false, true) => self.size() - 1 - origin,
            (false, false) => origin,
        }
    }

    /// The position that lies `hops` above or below this one, if there is one.
    fn away(&self, hops: usize, up: bool) -> Option<usize> {
        let unwrapped = if up { self.size() + self.position + hops } else { self.size() + self.position - hops };
        (self.is_ring || unwrapped / self.size() == 1).then_some(unwrapped % self.size())
    }

    fn meet(&mut self) -> Result<(), Error> {
        let parts = self.gather(&[])?;
        self.endpoint.recycle(parts);
        Ok(())
    }

    /// Spreads every member's bytes in both directions at once. This member's entry stays empty.
    fn gather(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        fits_message(own)?;
        let mut parts = vec![Vec::new(); self.size()];
        for step in 0..if self.is_ring { self.size() / 2 } else { self.size() - 1 } {
            // The member `hops` behind this one, if its bytes still travel in this step.
            let origin = |hops, up: bool| self.away(hops, !up).filter(|&origin| step < self.relays(origin, up));
            let [leaving, coming] = [step, step + 1].map(|hops| [false, true].map(|up| origin(hops, up)));
            self.give(leaving.map(|origin| origin.map(|origin| if step == 0 { own } else { &parts[origin] })));
            for (origin, up) in coming.into_iter().zip([false, true]) {
                if let Some(origin) = origin {
                    parts[origin] = self.take(!up);
                }
            }
        }
        self.outcome().map(|()| parts)
    }

    /// Partial sums flow up to the last member, and whole sums flow back down at the same time.
    fn reduce_in_pieces(&mut self, values: &mut [f32]) -> Result<(), Error> {
        let (length, hops_to_last) = (values.len(), self.size() - 1 - self.position);
        let (pieces, lead) = (length.div_ceil(PIECE_VALUES), LEAD_PER_HOP * hops_to_last);
        let range = |piece: usize| piece * PIECE_VALUES..length.min((piece + 1) * PIECE_VALUES);
        for step in 0..pieces + lead {
            if step < pieces {
                let own = &mut values[range(step)];
                if let Some(below) = (self.position > 0).then(|| self.take_exactly(false, size_of_val(own))).flatten() {
                    let mut parts = [below, Vec::new()];
                    sum::in_order(own, 1, &mut parts);
                    self.endpoint.return_buffer(mem::take(&mut parts[0]));
                }
                self.give([None, (hops_to_last > 0).then_some(cast_slice(own))]);
            }
            if let Some(piece) = step.checked_sub(lead) {
                let own: &mut [u8] = cast_slice_mut(&mut values[range(piece)]);
                if let Some(whole) = (hops_to_last > 0).then(|| self.take_exactly(true, own.len())).flatten() {
                    own.copy_from_slice(&whole);
                    self.endpoint.return_buffer(whole);
                }
                self.give([(self.position > 0).then_some(own), None]);
            }
        }
        self.outcome()
    }

    fn neighbour(&self, up: bool) -> usize {
        self.call.members[(self.position + if up { 1 } else { self.size() - 1 }) % self.size()]
    }

    /// Sends to the members below and above, side by side.
    fn give(&mut self, parts: [Option<&[u8]>; 2]) {
        let sides = usize::from(parts[0].is_none())..1 + usize::from(parts[1].is_some());
        if sides.is_empty() {
            return;
        }
        let neighbours = [false, true].map(|up| self.neighbour(up));
        let word = self.trouble.as_ref().map(|(_, word)| &word[..]);
        let label = if word.is_some() { TROUBLE } else { self.call.label };
        let call = Call { members: &neighbours[sides.clone()], label, ..self.call };
        if let Err(error) = self.endpoint.scatter(call, |side| word.or(parts[sides.start + side]).unwrap_or_default()) {
            self.note(error);
        }
    }

    /// The next message from above or below. It is empty if it brought trouble.
    fn take(&mut self, from_above: bool) -> Vec<u8> {
        let from = self.neighbour(from_above);
        let error = match self.endpoint.collect_any(from) {
            Ok((label, bytes)) if label == self.call.label => return bytes,
            Ok((TROUBLE, word)) if word.first().is_some_and(|&rank| self.call.members.contains(&rank.into())) => {
                let (peer, reason) = (self.endpoint.name(word[0].into()), String::from_utf8_lossy(&word[1..]).into());
                self.trouble.get_or_insert((Error::Refused { peer, reason }, word));
                return Vec::new();
            }
            Ok(_) => Error::CollectiveMismatch { peer: self.endpoint.name(from), operation: self.call.operation },
            Err(error) => error,
        };
        self.note(error);
        Vec::new()
    }

    fn take_exactly(&mut self, from_above: bool, length: usize) -> Option<Vec<u8>> {
        let bytes = self.take(from_above);
        let checked = self.endpoint.expect_length(self.neighbour(from_above), &bytes, length);
        checked.map(|()| bytes).map_err(|error| self.note(error)).ok()
    }

    fn note(&mut self, error: Error) {
        if self.trouble.is_none() {
            let word = [&[self.call.members[self.position] as u8], error.to_string().as_bytes()].concat();
            self.trouble = Some((error, word));
        }
    }

    fn outcome(&mut self) -> Result<(), Error> {
        // The failure of the whole group names the rank at fault, and not a neighbour that passed the news on.
        self.trouble.take().map_or(Ok(()), |(error, _)| self.endpoint.health().and(Err(error)))
    }
}
