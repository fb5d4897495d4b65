//! Trying RDMA with all peers side by side, so that one dead cable holds up no other.

use std::time::Instant;
use std::{panic, thread};

use super::meet::Pair;
use crate::verbs::{Outcome, Ports, Search};
use crate::{Error, GroupConfig, Transport};

/// The outcome for each of `pairs`, which come with whether this rank leads.
pub(super) fn links(
    mut pairs: Vec<(&mut Pair, bool)>,
    config: &GroupConfig,
    deadline: Instant,
) -> Result<Vec<Outcome>, Error> {
    if pairs.is_empty() {
        return Ok(Vec::new());
    }
    let ports = match config.transport {
        None | Some(Transport::Rdma) => Ports::scan(config),
        Some(other) => Ports::declined(format!("rank {} is set to use {other}", config.rank)),
    };
    let broke_off = |peer| move |cause| Error::SetupInterrupted { peer: config.name(peer), cause };
    for (pair, _) in &mut pairs {
        ports.announce(&mut pair.control).map_err(broke_off(pair.peer))?;
    }
    thread::scope(|scope| {
        let mut searches = Vec::new();
        for (Pair { peer, control, .. }, leads) in pairs {
            let peer = *peer;
            searches.push(match Search::begin(&ports, control, peer, config, deadline).map_err(broke_off(peer))? {
                Ok(search) => {
                    let run = move || search.run(leads).map_err(broke_off(peer));
                    Ok(thread::Builder::new().spawn_scoped(scope, run).map_err(Error::system("start a thread"))?)
                }
                Err(reason) => Err(reason),
            });
        }
        let finish = |search: Result<thread::ScopedJoinHandle<'_, _>, _>| match search {
            Ok(thread) => thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)),
            Err(reason) => Ok(Err(reason)),
        };
        searches.into_iter().map(finish).collect()
    })
}
