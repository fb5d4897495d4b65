//! A model that predicts tokens, as an `Engine`: it deals libllama's sequence numbers and counts its cache's room.

use super::Llama;
use crate::prefix::{Origin, Prompt};
use crate::step::{Engine, Feed, Limits, Output, SequenceId, Want};
use crate::{Error, PoolUse, sampling};
use pyrosome_ggml::LlamaRun;
use std::iter::repeat_n;
use std::time::Duration;

/// One of libllama's sequences. Without an owner it keeps its tokens for a later prompt, until its room is needed.
#[derive(Clone, Default)]
struct Seat {
    owner: Option<SequenceId>,
    /// What the cache holds.
    tokens: Vec<u32>,
    origin: Origin,
    reserved: usize,
    last_use: u64,
}

impl Seat {
    /// Tokens that two seats share count for both.
    fn room(&self) -> usize {
        self.reserved.max(self.tokens.len())
    }
}

pub(crate) struct Decoder {
    llama: Llama,
    seats: Vec<Seat>,
    is_recurrent: bool,
    clock: u64,
    finished: Option<Vec<Output>>,
}

impl Decoder {
    pub fn new(llama: Llama) -> Self {
        let (seats, is_recurrent) = (vec![Seat::default(); llama.sequences], llama.context.model().is_recurrent());
        Self { llama, seats, is_recurrent, clock: 0, finished: None }
    }

    fn seat_of(&self, sequence: SequenceId) -> Option<usize> {
        self.seats.iter().position(|seat| seat.owner == Some(sequence))
    }

    fn idle(&self) -> impl Iterator<Item = usize> {
        (0..self.seats.len()).filter(|&seat| self.seats[seat].owner.is_none())
    }

    /// The room that other sequences cannot give up.
    fn taken_besides(&self, sequence: SequenceId) -> usize {
        self.seats.iter().filter(|seat| seat.owner.is_some_and(|owner| owner != sequence)).map(Seat::room).sum()
    }

    /// Shortens a seat to `length` tokens, or to none if its cache cannot do that.
    fn truncate(&mut self, seat: usize, length: usize) {
        if length < self.seats[seat].tokens.len() {
            let kept = if self.llama.context.truncate(seat, length) { length } else { 0 };
            self.llama.context.truncate(seat, kept);
            self.seats[seat].tokens.truncate(kept);
        }
    }

    fn evict_until_all_fit(&mut self) {
        while self.seats.iter().map(Seat::room).sum::<usize>() > self.llama.slots {
            let filled = self.idle().filter(|&seat| !self.seats[seat].tokens.is_empty());
            let Some(oldest) = filled.min_by_key(|&seat| self.seats[seat].last_use) else { return };
            self.truncate(oldest, 0);
        }
    }

    /// How much of a prompt a seat can provide. A recurrent state is of all its tokens or of no use.
    fn offer(&self, seat: usize, prompt: Prompt) -> usize {
        let Seat { owner, tokens: cached, origin, .. } = &self.seats[seat];
        let shared = origin.offer(cached, prompt);
        let is_usable = match self.is_recurrent {
            true => owner.is_none() && shared == cached.len(),
            false => shared == cached.len() || self.llama.context.can_resume(seat, shared),
        };
        if is_usable { shared } else { 0 }
    }
}

impl Engine for Decoder {
    fn limits(&self) -> Limits {
        self.llama.limits
    }

    fn reserve(&mut self, sequence: SequenceId, tokens: usize) -> bool {
        if tokens > self.llama.limits.context || self.taken_besides(sequence) + tokens > self.llama.slots {
            return false;
        }
        let vacant =
            || self.idle().min_by_key(|&seat| (!self.seats[seat].tokens.is_empty(), self.seats[seat].last_use));
        let Some(seat) = self.seat_of(sequence).or_else(vacant) else { return false };
        if self.seats[seat].owner.replace(sequence).is_none() {
            self.truncate(seat, 0);
            self.seats[seat].origin = Origin::default();
        }
        self.seats[seat].reserved = tokens;
        self.evict_until_all_fit();
        true
    }

    fn admit(&mut self, sequence: SequenceId, prompt: Prompt) -> Option<usize> {
        let Prompt { tokens, origin } = prompt;
        if self.taken_besides(sequence) + tokens.len() > self.llama.slots {
            return None;
        }
        let offers =
            self.seats.iter().enumerate().map(|(index, seat)| (self.offer(index, prompt), seat.owner.is_none(), index));
        let (shared, is_idle, source) = offers.max()?;
        if shared == 0 {
            let seat = self.reserve(sequence, tokens.len()).then(|| self.seat_of(sequence))??;
            self.seats[seat].origin = origin;
            return Some(0);
        }
        // An idle seat that is mostly of another conversation is left to that, if there is another seat.
        let other = self.idle().filter(|&seat| seat != source).min_by_key(|&seat| self.seats[seat].last_use);
        let takes_over = is_idle && (other.is_none() || 2 * shared >= self.seats[source].tokens.len());
        let seat = if takes_over { source } else { other? };
        if seat != source {
            self.truncate(seat, 0);
            self.llama.context.fork(source, seat);
            self.seats[seat].tokens = self.seats[source].tokens.clone();
        }
        self.truncate(seat, shared);
        let taken = &mut self.seats[seat];
        (taken.owner, taken.origin, taken.reserved) = (Some(sequence), origin, tokens.len());
        self.evict_until_all_fit();
        Some(self.seats[seat].tokens.len())
    }

    fn shares_prefixes(&self) -> bool {
        !self.is_recurrent
    }

    fn release(&mut self, sequence: SequenceId) {
        if let Some(seat) = self.seat_of(sequence) {
            if !self.seats[seat].origin.is_shared() {
                self.truncate(seat, 0);
            }
            self.clock += 1;
            let seat = &mut self.seats[seat];
            (seat.owner, seat.reserved, seat.last_use) = (None, 0, self.clock);
        }
    }

    fn clear(&mut self) -> Result<(), Error> {
        self.seats.fill(Seat::default());
        self.llama.context.clear();
        Ok(())
    }

    fn submit(&mut self, step: Vec<Feed>) -> Result<(), Error> {
        let start = self.llama.start_step();
        if step.iter().map(|feed| feed.tokens.len()).sum::<usize>() > self.llama.limits.step_tokens {
            return Err(Error::Step("it is too large"));
        }
        // libllama gives hidden states for all tokens of a call or for none, so last tokens get a call of their own.
        let (mut runs, mut lasts) = (Vec::new(), Vec::new());
        let wants: Vec<Want> = step.iter().flat_map(|feed| repeat_n(feed.want.clone(), feed.outputs())).collect();
        let mut index = 0;
        for Feed { sequence, position, tokens, want, guesses } in &step {
            let seat = self.seat_of(*sequence).ok_or(Error::Step("it has no room"))?;
            self.truncate(seat, *position);
            let Seat { tokens: cached, reserved, .. } = &mut self.seats[seat];
            if cached.len() != *position || tokens.len() <= *guesses || position + tokens.len() > *reserved {
                return Err(Error::Step("it lies outside its room"));
            }
            cached.extend(tokens);
            let (tokens, guesses) = tokens.split_at(tokens.len() - guesses);
            let (body, last) = tokens.split_at(tokens.len() - usize::from(*want == Want::Hidden));
            let answers = matches!(want, Want::Top(_) | Want::Shortlist(_) | Want::Logits);
            if !body.is_empty() {
                runs.push((index, LlamaRun { sequence: seat, position: *position, tokens: body, answers }));
            }
            if !last.is_empty() {
                lasts.push((
                    index,
                    LlamaRun { sequence: seat, position: position + body.len(), tokens: last, answers: true },
                ));
            }
            for (tokens, position) in guesses.chunks(1).zip(position + tokens.len()..) {
                index += 1;
                runs.push((index, LlamaRun { sequence: seat, position, tokens, answers }));
            }
            index += 1;
        }
        let mut outputs = vec![Output::Nothing; wants.len()];
        let (feeds, runs): (Vec<_>, Vec<_>) = runs.into_iter().unzip();
        self.llama.context.logits(&runs, |run, logits| {
            outputs[feeds[run]] = match wants[feeds[run]] {
                Want::Top(count) => Output::Top(sampling::top(logits, 0, count)),
                _ => Output::Logits(logits.to_vec()),
            }
        })?;
        let (feeds, lasts): (Vec<_>, Vec<_>) = lasts.into_iter().unzip();
        self.llama.context.hidden(&lasts, |run, state| outputs[feeds[run]] = Output::Hidden(state.to_vec()))?;
        self.llama.count_step(start, &step);
        self.finished = Some(outputs);
        Ok(())
    }

    fn poll(&mut self, _: Duration) -> Result<Option<Vec<Output>>, Error> {
        self.llama.check().map(|()| self.finished.take())
    }

    fn most_outputs(&self) -> usize {
        if self.is_recurrent { 0 } else { self.seats.len() }
    }

    fn pool_use(&self) -> PoolUse {
        let room = |owned: bool| self.seats.iter().filter(|seat| seat.owner.is_some() == owned).map(Seat::room).sum();
        PoolUse { used: room(true), cached: room(false), size: self.llama.slots }
    }
}
