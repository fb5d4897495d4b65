//! Keeps one request's NaN or infinity from failing others.
//!
//! Attention multiplies the slots that it masks by zero, which does not undo those values. So they spread to earlier
//! tokens, to neighbours and to whoever gets the room next. When an output shows one, the cache is cleared, and those
//! that ran are computed again, one at a time. Only a request that fails alone fails.

use super::{Events, Scheduler};
use crate::step::{Engine, SequenceId};
use crate::{Error, Failure};

impl<E: Engine> Scheduler<E> {
    /// The suspect whose turn it is. No other sequence runs until it has given a token.
    pub(super) fn on_trial(&self) -> Option<SequenceId> {
        self.sequences.iter().find(|sequence| sequence.is_suspect).map(|sequence| sequence.id)
    }

    /// Holds back the failures that may be another request's doing, and clears the suspects that have given a token.
    pub(super) fn screen(&mut self, events: &mut Events) {
        let mut victims = Vec::new();
        events.retain(|(id, event)| {
            let Some(sequence) = self.sequences.iter_mut().find(|sequence| sequence.id == *id) else { return true };
            sequence.is_suspect &= event.is_err();
            let is_unproven = matches!(event, Err(Failure::NotFinite)) && !sequence.is_suspect;
            victims.extend(is_unproven.then_some(*id));
            !is_unproven
        });
        if victims.is_empty() {
            return;
        }
        self.is_cache_spoiled = true;
        for sequence in self.sequences.iter_mut().filter(|one| one.admitted || victims.contains(&one.id)) {
            // A draft token could be the one that does it.
            (sequence.is_suspect, sequence.speculates) = (true, false);
        }
    }

    /// Must come before each step.
    pub(super) fn isolate(&mut self) -> Result<(), Error> {
        if std::mem::take(&mut self.is_cache_spoiled) {
            self.in_flight.iter_mut().for_each(|step| step.sequences.clear());
            self.sequences.iter_mut().for_each(|sequence| sequence.restart());
            self.engine.clear()?;
        }
        if let Some(suspect) = self.on_trial() {
            for other in self.sequences.iter_mut().filter(|other| other.admitted && other.id != suspect) {
                self.engine.release(other.id);
                other.admitted = false;
            }
        }
        Ok(())
    }
}
