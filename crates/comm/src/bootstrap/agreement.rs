//! A key for the links, passed over a channel that others may read.
//!
//! Rank 0 makes the key. It runs X25519 with each other rank, and seals the key with what that gives. Nothing proves
//! who sent a public key, so this does not hold against someone who can change the channel's messages.

use ring::aead::{self, Aad, LessSafeKey, Nonce};
use ring::agreement::{self, EphemeralPrivateKey, UnparsedPublicKey, X25519};
use ring::error::Unspecified;
use ring::hkdf;
use ring::rand::SystemRandom;

use crate::{ClusterKey, Error};

const PURPOSE: &[u8] = b"pyrosome: the key of a group's links";

pub(super) type PublicKey = [u8; 32];
pub(super) type SealedKey = Vec<u8>;

/// One rank's private keys. Each serves once, so rank 0 has one for every other rank, and those have one each.
pub(super) struct Agreement {
    rank: usize,
    private: Vec<EphemeralPrivateKey>,
}

impl Agreement {
    /// Also gives the public keys that this rank must tell the others.
    pub fn begin(rank: usize, size: usize) -> Result<(Self, Vec<PublicKey>), Error> {
        let pair = |_| {
            let private = EphemeralPrivateKey::generate(&X25519, &SystemRandom::new())?;
            let public = PublicKey::try_from(private.compute_public_key()?.as_ref()).map_err(|_| Unspecified)?;
            Ok((private, public))
        };
        let pairs: Result<_, Unspecified> = (0..if rank == 0 { size - 1 } else { 1 }).map(pair).collect();
        let (private, public) = pairs.map_err(|_| Error::NoRandomness)?;
        Ok((Self { rank, private }, public))
    }

    /// On rank 0: the key, sealed for ranks 1 and up. `public` has what each rank told.
    pub fn seal(self, key: &ClusterKey, public: &[&[PublicKey]]) -> Result<Vec<SealedKey>, Error> {
        let seal = |(private, rank)| {
            let pair = pair_of(rank, public)?;
            let mut sealed = key.to_hex().into_bytes();
            sealing_key(private, pair[1], pair)?.seal_in_place_append_tag(only_nonce(), Aad::empty(), &mut sealed)?;
            Ok(sealed)
        };
        self.private.into_iter().zip(1..).map(seal).collect::<Result<_, _>>().map_err(failed)
    }

    /// On any other rank: the key, from what rank 0 sealed.
    pub fn open(mut self, sealed: &[SealedKey], public: &[&[PublicKey]]) -> Result<ClusterKey, Error> {
        let mut open = || {
            let pair = pair_of(self.rank, public)?;
            let mut sealed = sealed.get(self.rank - 1).ok_or(Unspecified)?.clone();
            let opening = sealing_key(self.private.pop().ok_or(Unspecified)?, pair[0], pair)?;
            Ok(String::from_utf8_lossy(opening.open_in_place(only_nonce(), Aad::empty(), &mut sealed)?).into_owned())
        };
        open().map_err(failed)?.parse()
    }
}

fn failed(_: Unspecified) -> Error {
    Error::Bootstrap { detail: "they agreed on no key; check that the all-gather passes bytes on unchanged".into() }
}

/// Rank 0's public key for `rank`, and that rank's own.
fn pair_of(rank: usize, public: &[&[PublicKey]]) -> Result<[PublicKey; 2], Unspecified> {
    let key = |rank: usize, index: usize| public.get(rank)?.get(index).copied();
    key(0, rank - 1).zip(key(rank, 0)).map(Into::into).ok_or(Unspecified)
}

fn sealing_key(own: EphemeralPrivateKey, theirs: PublicKey, pair: [PublicKey; 2]) -> Result<LessSafeKey, Unspecified> {
    agreement::agree_ephemeral(own, &UnparsedPublicKey::new(&X25519, theirs), |secret| {
        let extracted = hkdf::Salt::new(hkdf::HKDF_SHA256, PURPOSE).extract(secret);
        Ok(LessSafeKey::new(extracted.expand(&[pair.as_flattened()], &aead::AES_256_GCM)?.into()))
    })?
}

/// A sealing key seals one message.
fn only_nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; aead::NONCE_LEN])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_rank_that_a_key_was_sealed_for_opens_it() {
        let key = ClusterKey::generate().unwrap();
        let [first, second, third, listener] = [0, 1, 2, 1].map(|rank| Agreement::begin(rank, 3).unwrap());
        let public = [&first.1[..], &second.1, &third.1];
        let mut sealed = first.0.seal(&key, &public).unwrap();
        assert!(listener.0.open(&sealed, &public).is_err());
        assert_eq!(second.0.open(&sealed, &public).unwrap().to_hex(), key.to_hex());
        sealed[1][0] ^= 1;
        assert!(third.0.open(&sealed, &public).is_err());
    }

    #[test]
    fn a_public_key_that_is_missing_or_weak_is_refused() {
        for theirs in [&[][..], &[[0; 32]]] {
            let (own, public) = Agreement::begin(0, 2).unwrap();
            assert!(own.seal(&ClusterKey::generate().unwrap(), &[&public, theirs]).is_err());
        }
    }
}
