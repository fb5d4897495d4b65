//! Connecting a group from nothing but another library's all-gather.

mod address;
mod agreement;

use std::env;
use std::net::SocketAddr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::{CONNECT_TIMEOUT, SILENCE, TIMEOUT, check_place};
use crate::key::random_bytes;
use crate::{ClusterKey, Error, Group, GroupConfig, Listener, Transport, os};
use address::Candidates;
use agreement::{Agreement, PublicKey, SealedKey};

const KEY_VARIABLE: &str = "PYROSOME_CLUSTER_KEY";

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
    /// `None` from a rank that was given a key.
    public_keys: Option<Vec<PublicKey>>,
    /// Rank 0's is used.
    epoch: u64,
}

/// What each rank tells them once it listens.
#[derive(Serialize, Deserialize)]
struct Arrival {
    address: SocketAddr,
    /// Only rank 0 has any, and only if no key was given.
    sealed_keys: Vec<SealedKey>,
}

impl Bootstrap {
    pub fn new(rank: usize, size: usize) -> Self {
        let (connect_timeout, timeout, silence) = (CONNECT_TIMEOUT, TIMEOUT, SILENCE);
        Self { rank, size, transport: None, masking: false, connect_timeout, timeout, silence }
    }

    /// Connects the group, calling `all_gather` twice on every rank. A rank's bad setting is an error on all of them.
    ///
    /// Unless `PYROSOME_CLUSTER_KEY` is set, the ranks agree on a key. Reading what passes through `all_gather` does not
    /// reveal it, but whoever can change that can pose as a rank.
    pub fn connect(&self, mut all_gather: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>, String>) -> Result<Group, Error> {
        check_place(self.rank, self.size)?;
        let ((key, agreement), introductions) = self.gather(&mut all_gather, self.introduce())?;
        let public: Vec<_> = introductions.iter().filter_map(|other| other.public_keys.as_deref()).collect();
        let (leading, following) = if self.rank == 0 { (agreement, None) } else { (None, agreement) };
        let arrival = expect_one_kind_of_key(&introductions).and_then(|()| {
            let sealed_keys = leading.map_or(Ok(Vec::new()), |agreement| agreement.seal(&key, &public))?;
            let (listener, config) = self.listen(&introductions, key)?;
            let address = config.addresses[self.rank];
            Ok(((listener, config), Arrival { address, sealed_keys }))
        });
        let ((listener, mut config), arrivals) = self.gather(&mut all_gather, arrival)?;
        config.addresses = arrivals.iter().map(|arrival| arrival.address).collect();
        if let Some(agreement) = following {
            config.key = agreement.open(&arrivals[0].sealed_keys, &public)?;
        }
        Group::connect(listener, config)
    }

    /// Keeps the user's key, or else a new one. Of those, only rank 0's will be used.
    fn introduce(&self) -> Result<((ClusterKey, Option<Agreement>), Introduction), Error> {
        let given = env::var_os(KEY_VARIABLE).unwrap_or_default().to_string_lossy().trim().to_owned();
        let key = if given.is_empty() { ClusterKey::generate()? } else { given.parse()? };
        let (agreement, public_keys) =
            given.is_empty().then(|| Agreement::begin(self.rank, self.size)).transpose()?.unzip();
        let (network, candidates) = (os::network_identity(), Candidates::of_this_host()?);
        let epoch = u64::from_le_bytes(random_bytes()?);
        Ok(((key, agreement), Introduction { network, candidates, public_keys, epoch }))
    }

    fn listen(&self, introductions: &[Introduction], key: ClusterKey) -> Result<(Listener, GroupConfig), Error> {
        let own = &introductions[self.rank];
        let is_local = introductions.iter().all(|other| other.network == own.network);
        let everyone: Vec<_> = introductions.iter().map(|other| &other.candidates).collect();
        let ip = own.candidates.choose(&everyone, is_local).ok_or(Error::NoNetwork)?;
        let listener = Listener::bind(ip)?;
        let address = SocketAddr::new(ip, listener.port());

        let mut config = GroupConfig::new(self.rank, vec![address; self.size], key, introductions[0].epoch);
        config.transport = self.transport.map_or_else(Transport::from_env, |chosen| Ok(Some(chosen)))?;
        (config.connect_timeout, config.timeout, config.silence) = (self.connect_timeout, self.timeout, self.silence);
        config.masking = self.masking;
        config.validate()?;
        Ok((listener, config))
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

/// A rank that was given a key never falls back on an agreed one, which proves less.
fn expect_one_kind_of_key(introductions: &[Introduction]) -> Result<(), Error> {
    let first = |has_key| introductions.iter().position(|other| other.public_keys.is_none() == has_key);
    first(true).zip(first(false)).map_or(Ok(()), |(with, without)| {
        let detail =
            format!("rank {with} has {KEY_VARIABLE} and rank {without} has not; set it on all ranks or on none");
        Err(Error::Bootstrap { detail })
    })
}
