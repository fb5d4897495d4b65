//! The one secret that a cluster shares.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};

use crate::{Error, tls};

/// 32 random bytes. Whoever holds them is a member of the cluster.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ClusterKey([u8; 32]);

impl ClusterKey {
    /// A new key from the operating system's random numbers.
    pub fn generate() -> Result<Self, Error> {
        random_bytes().map(Self)
    }

    /// The key as 64 hexadecimal digits, which `parse` reads back.
    pub fn to_hex(&self) -> String {
        hex(&self.0)
    }

    /// A secret for one purpose that reveals neither the key nor the secrets of other purposes (HMAC-SHA256).
    pub fn derive(&self, purpose: &[u8]) -> [u8; 32] {
        let mut secret = [0; 32];
        secret.copy_from_slice(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), purpose).as_ref());
        secret
    }

    /// TLS 1.3 settings that prove this key to the server and demand it of the server.
    pub fn tls_client(&self) -> Result<Arc<rustls::ClientConfig>, Error> {
        tls::client_config(self).map(Arc::new)
    }

    /// TLS 1.3 settings that prove this key to the client and demand it of the client.
    pub fn tls_server(&self) -> Result<Arc<rustls::ServerConfig>, Error> {
        tls::server_config(self).map(Arc::new)
    }
}

impl fmt::Debug for ClusterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClusterKey(hidden)")
    }
}

impl FromStr for ClusterKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let digits = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let found = digits.chars().count();
        if found != 64 {
            return Err(Error::KeyLength { found });
        }
        let mut bytes = [0; 32];
        for (index, digit) in digits.chars().enumerate() {
            let value = digit.to_digit(16).ok_or(Error::KeyDigit { position: index + 1 })?;
            bytes[index / 2] = bytes[index / 2] << 4 | value as u8;
        }
        Ok(Self(bytes))
    }
}

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| Error::NoRandomness)?;
    Ok(bytes)
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
