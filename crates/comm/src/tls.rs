//! Mutual TLS 1.3 from the cluster key alone.
//!
//! Every member derives the same Ed25519 key pair and accepts only a peer that signs the handshake with it.
//! Names, issuers and dates in the certificate play no part, so a wrong clock does no harm.

use std::io;
use std::sync::Arc;

use rcgen::PublicKeyData;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::cipher_suite;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, ParsedCertificate};
use rustls::version::TLS13;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, PeerIncompatible,
    ServerConfig, SignatureScheme,
};

use crate::{ClusterKey, Error};

const SERVER_NAME: &str = "pyrosome.invalid";

/// The PKCS #8 encoding of an Ed25519 private key, up to its 32-byte seed (RFC 8410).
const PKCS8_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

/// The name to connect to with [`ClusterKey::tls_client`].
pub fn tls_server_name() -> ServerName<'static> {
    ServerName::try_from(SERVER_NAME).expect("the constant is a valid DNS name")
}

/// Whether a handshake failed because the two sides hold different cluster keys. Works on either side.
pub fn is_wrong_key(error: &io::Error) -> bool {
    matches!(
        error.get_ref().and_then(|inner| inner.downcast_ref()),
        // The side that notices reports the first, and rustls sends the second to the other side.
        Some(
            rustls::Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure)
                | rustls::Error::AlertReceived(AlertDescription::AccessDenied)
        )
    )
}

pub(crate) fn client_config(key: &ClusterKey) -> Result<ClientConfig, Error> {
    let identity = Identity::derive(key)?;
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(identity.verifier)
        .with_client_auth_cert(vec![identity.certificate], identity.private_key.into())?;
    config.resumption = Resumption::disabled();
    Ok(config)
}

pub(crate) fn server_config(key: &ClusterKey) -> Result<ServerConfig, Error> {
    let identity = Identity::derive(key)?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(identity.verifier)
        .with_single_cert(vec![identity.certificate], identity.private_key.into())?;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(config)
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "rustls marks ring for its lack of post-quantum key exchange, which the manual states"
    )]
    let defaults = rustls::crypto::ring::default_provider();
    // The fastest suite wherever the CPU has AES instructions.
    Arc::new(CryptoProvider { cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256], ..defaults })
}

struct Identity {
    certificate: CertificateDer<'static>,
    private_key: PrivatePkcs8KeyDer<'static>,
    verifier: Arc<SameKey>,
}

impl Identity {
    fn derive(key: &ClusterKey) -> Result<Self, Error> {
        let private_key = PrivatePkcs8KeyDer::from([&PKCS8_PREFIX[..], &key.derive(b"pyrosome tls identity")].concat());
        let pair = rcgen::KeyPair::from_pkcs8_der_and_sign_algo(&private_key, &rcgen::PKCS_ED25519)?;
        let certificate = rcgen::CertificateParams::new([SERVER_NAME.to_owned()])?.self_signed(&pair)?.into();
        let verifier = Arc::new(SameKey {
            public_key: pair.subject_public_key_info(),
            algorithms: provider().signature_verification_algorithms,
        });
        Ok(Self { certificate, private_key, verifier })
    }
}

/// Accepts exactly the certificates that carry the cluster's public key.
#[derive(Debug)]
struct SameKey {
    public_key: Vec<u8>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl SameKey {
    fn check(&self, certificate: &CertificateDer<'_>) -> Result<(), rustls::Error> {
        if ParsedCertificate::try_from(certificate)?.subject_public_key_info().as_ref() == self.public_key {
            Ok(())
        } else {
            Err(CertificateError::ApplicationVerificationFailure.into())
        }
    }
}

/// The methods that the two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            verify_tls13_signature(message, certificate, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.check(certificate).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.check(certificate).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}
