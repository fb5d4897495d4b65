//! The requests of a simulation: those that are open, and how the others ended.

use super::executor::Process;
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub faults: usize,
    pub answers: usize,
    /// The answers that went on in another run.
    pub failovers: usize,
    /// Those that ended with an error, at a limit that was really passed.
    pub given_up: usize,
}

#[derive(Default)]
pub struct Clients {
    pub tally: Tally,
    /// By number: the process that each open request was sent to.
    pub open: BTreeMap<usize, Arc<Process>>,
    pub sent: usize,
}
