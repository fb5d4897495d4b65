//! Collectives, written once for every transport, on a full mesh. Chains and rings go through [`Relay`].

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::endpoint::{Call, Endpoint};
use crate::relay::Relay;
use crate::rounded::{self, ROUNDED_BLOCK};
use crate::service::Service;
use crate::wiring::{Shape, Wiring};
use crate::{Error, MAX_RANKS, sum};

/// Up to this many values, the latency of a second exchange costs more than sending everything to everyone.
const ONE_EXCHANGE_VALUES: usize = 8 << 10;

/// The most values in one message of an all-reduce. Longer inputs go in rounds, which keeps buffers small and in cache.
const ROUND_VALUES: usize = 256 << 10;

/// Some ranks of a group, in a fixed order, that run collectives together.
///
/// Any two ranks must make the collective calls that they share in the same order. Parts, counts and results follow
/// the team's order.
pub struct Team<'a> {
    service: &'a Service,
    members: &'a [usize],
    position: usize,
    shape: Shape,
}

impl<'a> Team<'a> {
    pub(crate) fn new(service: &'a Service, wiring: &Wiring, members: &'a [usize], position: usize) -> Self {
        Self { service, members, position, shape: wiring.shape(members) }
    }

    /// Returns once every member has called it.
    pub fn barrier(&mut self) -> Result<(), Error> {
        let mut endpoint = self.service.turn();
        let call = self.call("barrier", &[]);
        if let Some(relay) = self.relay(&mut endpoint, call) {
            return relay.barrier();
        }
        let parts = endpoint.exchange(call, |_| &[])?;
        endpoint.recycle(parts);
        Ok(())
    }

    /// Replaces every member's `bytes` by those of `root`, which is a rank of the group.
    pub fn broadcast(&mut self, root: usize, bytes: &mut Vec<u8>) -> Result<(), Error> {
        let origin = self.members.iter().position(|&member| member == root).ok_or(Error::NotInTeam { rank: root })?;
        let call = self.call("broadcast", &[root]);
        let mut endpoint = self.service.turn();
        if let Some(relay) = self.relay(&mut endpoint, call) {
            return relay.broadcast(origin, bytes);
        }
        if origin == self.position {
            return endpoint.scatter(call, |_| bytes);
        }
        *bytes = endpoint.collect(call, root)?;
        Ok(())
    }

    /// Every member's bytes. Their lengths may differ.
    pub fn all_gather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
        let (call, mut endpoint) = (self.call("all-gather", &[]), self.service.turn());
        if let Some(relay) = self.relay(&mut endpoint, call) {
            return relay.all_gather(bytes);
        }
        let mut parts = endpoint.exchange(call, |_| bytes)?;
        parts[self.position] = bytes.to_vec();
        Ok(parts)
    }

    /// Gives each member its entry of `parts`, and returns what each gave this one. Lengths may differ.
    ///
    /// Every pair uses its own link, neighbours or not.
    pub fn all_to_all(&mut self, parts: &[&[u8]]) -> Result<Vec<Vec<u8>>, Error> {
        self.expect_one_each(parts.len())?;
        let mut received = self.service.turn().exchange(self.call("all-to-all", &[]), |member| parts[member])?;
        received[self.position] = parts[self.position].to_vec();
        Ok(received)
    }

    /// Replaces `values` by their sum over all members, added in the team's order. All members get identical bits.
    pub fn all_reduce(&mut self, values: &mut [f32]) -> Result<(), Error> {
        let call = self.call("all-reduce", &[values.len()]);
        let mut endpoint = self.service.turn();
        let size = self.members.len();
        if let Some(relay) = self.relay(&mut endpoint, call) {
            relay.all_reduce(values)
        } else if values.len() <= ONE_EXCHANGE_VALUES {
            self.reduce_everywhere(&mut endpoint, call, values)
        } else if size <= 2 {
            // Between two ranks, one exchange moves no more bytes than two would.
            values.chunks_mut(ROUND_VALUES).try_for_each(|round| self.reduce_everywhere(&mut endpoint, call, round))
        } else {
            values
                .chunks_mut(size * ROUND_VALUES)
                .try_for_each(|round| self.reduce_in_shares(&mut endpoint, call, round))
        }
    }

    /// As `all_reduce`, but a long input of whole blocks travels in 16 bits where every pair has a link. All members still
    /// get identical bits.
    pub fn all_reduce_rounded(&mut self, values: &mut [f32]) -> Result<(), Error> {
        let (size, length) = (self.members.len(), values.len());
        if self.shape != Shape::Mesh
            || size == 1
            || length <= ONE_EXCHANGE_VALUES
            || !length.is_multiple_of(ROUNDED_BLOCK)
        {
            return self.all_reduce(values);
        }
        let (call, mut endpoint) = (self.call("rounded all-reduce", &[length]), self.service.turn());
        // Between two ranks, one exchange moves no more bytes than two would.
        let shares = if size == 2 { 1 } else { size };
        let mut packed = endpoint.borrow_buffer(rounded::size(length.min(shares * ROUND_VALUES) / ROUNDED_BLOCK))?;
        for round in values.as_chunks_mut::<ROUNDED_BLOCK>().0.chunks_mut(shares * ROUND_VALUES / ROUNDED_BLOCK) {
            let count = round.len();
            let share = |member: usize| count * (member % shares) / shares..count * (member % shares + 1) / shares;
            rounded::pack(round, &mut packed);
            let part = |member: usize| &packed[rounded::size(share(member).start)..rounded::size(share(member).end)];
            let (own, parts) = (share(self.position), endpoint.exchange(call, part)?);
            let all = self.with_own(&endpoint, &parts, part(self.position), |_| own.len())?;
            rounded::sum(&mut round[own.clone()], &all[..size]);
            endpoint.recycle(parts);
            if shares > 1 {
                rounded::pack(&round[own], &mut packed);
                let sums = endpoint.exchange(call, |_| &packed)?;
                let all = self.with_own(&endpoint, &sums, &packed, |member| share(member).len())?;
                (0..size).for_each(|member| rounded::sum(&mut round[share(member)], &[all[member]]));
                endpoint.recycle(sums);
            }
        }
        endpoint.return_buffer(packed);
        Ok(())
    }

    /// Each member's rounded part, checked to have so many `blocks`.
    fn with_own<'p>(
        &self,
        endpoint: &Endpoint,
        parts: &'p [Vec<u8>],
        own: &'p [u8],
        blocks: impl Fn(usize) -> usize,
    ) -> Result<[&'p [u8]; MAX_RANKS], Error> {
        let mut all = [own; MAX_RANKS];
        for (member, part) in self.others(parts) {
            endpoint.expect_length(self.members[member], part, rounded::size(blocks(member)))?;
            all[member] = part;
        }
        Ok(all)
    }

    /// Sums `values` over all members and returns this member's run of the sum. Member `i` gets `counts[i]` values.
    pub fn reduce_scatter(&mut self, values: &[f32], counts: &[usize]) -> Result<Vec<f32>, Error> {
        self.expect_one_each(counts.len())?;
        let mut bounds = [0_usize; MAX_RANKS + 1];
        for (member, &count) in counts.iter().enumerate() {
            bounds[member + 1] = bounds[member].saturating_add(count);
        }
        if bounds[counts.len()] != values.len() {
            return Err(Error::CountsSum { values: values.len() });
        }
        let share = |member: usize| &values[bounds[member]..bounds[member + 1]];
        let (call, mut endpoint) = (self.call("reduce-scatter", counts), self.service.turn());
        if let Some(relay) = self.relay(&mut endpoint, call) {
            // Whole sums return on the idle direction of each cable, so leaving some out would save little.
            let mut sums = values.to_vec();
            relay.all_reduce(&mut sums)?;
            return Ok(sums[bounds[self.position]..bounds[self.position + 1]].to_vec());
        }
        let mut own = share(self.position).to_vec();
        let parts = endpoint.exchange(call, |member| cast_slice(share(member)))?;
        self.add_parts(&mut endpoint, &mut own, parts)?;
        Ok(own)
    }

    fn relay<'r>(&self, endpoint: &'r mut Endpoint, call: Call<'r>) -> Option<Relay<'r>> {
        (self.shape != Shape::Mesh).then(|| Relay::new(endpoint, call, self.position, self.shape == Shape::Ring))
    }

    fn reduce_everywhere(&self, endpoint: &mut Endpoint, call: Call<'_>, values: &mut [f32]) -> Result<(), Error> {
        let parts = endpoint.exchange(call, |_| cast_slice(values))?;
        self.add_parts(endpoint, values, parts)
    }

    /// A reduce-scatter and then an all-gather.
    fn reduce_in_shares(&self, endpoint: &mut Endpoint, call: Call<'_>, values: &mut [f32]) -> Result<(), Error> {
        let (length, size) = (values.len(), self.members.len());
        let share = |member: usize| -> Range<usize> { length * member / size..length * (member + 1) / size };
        let parts = endpoint.exchange(call, |member| cast_slice(&values[share(member)]))?;
        self.add_parts(endpoint, &mut values[share(self.position)], parts)?;

        let sums = endpoint.exchange(call, |_| cast_slice(&values[share(self.position)]))?;
        for (member, sum) in self.others(&sums) {
            let out: &mut [u8] = cast_slice_mut(&mut values[share(member)]);
            endpoint.expect_length(self.members[member], sum, out.len())?;
            out.copy_from_slice(sum);
        }
        endpoint.recycle(sums);
        Ok(())
    }

    fn add_parts(&self, endpoint: &mut Endpoint, own: &mut [f32], mut parts: Vec<Vec<u8>>) -> Result<(), Error> {
        for (member, part) in self.others(&parts) {
            endpoint.expect_length(self.members[member], part, size_of_val(own))?;
        }
        sum::in_order(own, self.position, &mut parts);
        endpoint.recycle(parts);
        Ok(())
    }

    fn others<'p>(&self, parts: &'p [Vec<u8>]) -> impl Iterator<Item = (usize, &'p Vec<u8>)> {
        parts.iter().enumerate().filter(|&(member, _)| member != self.position)
    }

    fn expect_one_each(&self, parts: usize) -> Result<(), Error> {
        let members = self.members.len();
        if parts == members { Ok(()) } else { Err(Error::PartCount { parts, members }) }
    }

    /// Labels a call with a digest, so that members who disagree find out from the first message.
    fn call(&self, operation: &'static str, arguments: &[usize]) -> Call<'a> {
        let words = operation.bytes().map(usize::from).chain(self.members.iter().chain(arguments).copied());
        Call { operation, members: self.members, label: digest(words) }
    }
}

/// An FNV-style digest of what ranks must agree on.
pub(crate) fn digest(words: impl Iterator<Item = usize>) -> u64 {
    words.fold(0xcbf2_9ce4_8422_2325, |digest, word| (digest ^ word as u64).wrapping_mul(0x100_0000_01b3))
}
