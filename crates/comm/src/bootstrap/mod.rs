//! Connecting a group from nothing but another library's all-gather.

mod address;

use std::env;
use std::net::SocketAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::{CONNECT_TIMEOUT, SILENCE, TIMEOUT, check_place};
use crate::key::random_bytes;
use crate::{ClusterKey, Error, Group, GroupConfig, Listener, Transport, os};
use address::Candidates;

/// The settings of a group whose ranks can already exchange bytes, as those of `torch.distributed` can.
///
/// The fields mean what those of [`GroupConfig`] do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Bootstrap {
    pub rank: usize,
    pub size: usize,
    /// `None` leaves it to `PYROSOME_TRANSPORT`.
    pub transport: Option<Transport>,
    pub masking: bool,
    pub connect_timeout: Duration,
    pub timeout: Duration,
    pub silence: Duration,
}

/// What each rank first tells all the others.
#[derive(Serialize, Deserialize)]
struct Introduction {
    network: String,
    candidates: Candidates,
    /// Rank 0's are used, the key only by ranks that have none of their own.
    key: ClusterKey,
    epoch: u64,
}

impl Bootstrap {
    pub fn new(rank: usize, size: usize) -> Self {
        let (connect_timeout, timeout, silence) = (CONNECT_TIMEOUT, TIMEOUT, SILENCE);
        Self { rank, size, transport: None, masking: false, connect_timeout, timeout, silence }
    }

    /// Connects the group, calling `all_gather` twice on every rank. A rank's bad setting is an error on all of them.
    ///
    /// Unless `PYROSOME_CLUSTER_KEY` is set, the key passes through `all_gather` and is as secret as that is.
    pub fn connect(&self, mut all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, String>) -> Result<Group, Error> {
        check_place(self.rank, self.size)?;
        let ((), introductions) = self.gather(&mut all_gather, introduce().map(|introduction| ((), introduction)))?;
        let ((listener, mut config), addresses) = self.gather(&mut all_gather, self.listen(&introductions))?;
        config.addresses = addresses;
        Group::connect(listener, config)
    }

    fn listen(&self, introductions: &[Introduction]) -> Result<((Listener, GroupConfig), SocketAddr), Error> {
        let own = &introductions[self.rank];
        let is_local = introductions.iter().all(|other| other.network == own.network);
        let everyone: Vec<_> = introductions.iter().map(|other| &other.candidates).collect();
        let ip = own.candidates.choose(&everyone, is_local).ok_or(Error::NoNetwork)?;
        let listener = Listener::bind(ip)?;
        let address = SocketAddr::new(ip, listener.port());

        let own_key = env::var("PYROSOME_CLUSTER_KEY").ok().filter(|text| !text.trim().is_empty());
        let key = own_key.map_or_else(|| Ok(introductions[0].key.clone()), |text| text.parse())?;
        let mut config = GroupConfig::new(self.rank, vec![address; self.size], key, introductions[0].epoch);
        config.transport = self.transport.map_or_else(Transport::from_env, |chosen| Ok(Some(chosen)))?;
        (config.connect_timeout, config.timeout, config.silence) = (self.connect_timeout, self.timeout, self.silence);
        config.masking = self.masking;
        config.validate()?;
        Ok(((listener, config), address))
    }

    /// Tells everyone the second half of `own`, or its error, and keeps the first half.
    fn gather<Kept, Told: Serialize + DeserializeOwned>(
        &self,
        all_gather: &mut impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, String>,
        own: Result<(Kept, Told), Error>,
    ) -> Result<(Kept, Vec<Told>), Error> {
        let failed = |detail| Error::Bootstrap { detail };
        let note = own.as_ref().map(|(_, told)| told).map_err(Error::to_string);
        let parts = all_gather(&postcard::to_stdvec(&note).expect("plain data")).map_err(failed)?;
        let (kept, _) = own?;
        if parts.len() != self.size {
            return Err(failed(format!("the all-gather gave {} parts for {} ranks", parts.len(), self.size)));
        }
        let read = |(rank, part): (usize, &Vec<u8>)| match postcard::from_bytes::<Result<Told, String>>(part) {
            Ok(note) => note.map_err(|reason| failed(format!("at rank {rank}, {reason}"))),
            Err(_) => Err(failed(format!("rank {rank} sent something else; run the same build on every rank"))),
        };
        Ok((kept, parts.iter().enumerate().map(read).collect::<Result<_, _>>()?))
    }
}

fn introduce() -> Result<Introduction, Error> {
    Ok(Introduction {
        network: os::network_identity(),
        candidates: Candidates::of_this_host()?,
        key: ClusterKey::generate()?,
        epoch: u64::from_le_bytes(random_bytes()?),
    })
}
