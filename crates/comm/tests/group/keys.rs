use std::io;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use pyrosome_comm::{ClusterKey, Error, Transport, is_wrong_key, tls_server_name};
use rustls::{ClientConfig, ClientConnection, ServerConnection};

use crate::common::{LOOPBACK, PATIENCE};

#[test]
fn a_key_is_read_back_however_it_was_saved() {
    let hex = ClusterKey::generate().unwrap().to_hex();
    for text in [hex.clone(), hex.to_uppercase(), format!("\u{feff} {hex}\t\r\n")] {
        assert_eq!(text.parse::<ClusterKey>().unwrap().to_hex(), hex);
    }
}

#[test]
fn a_bad_key_is_explained_and_no_key_is_ever_shown() {
    let key = ClusterKey::generate().unwrap();
    let hex = key.to_hex();
    let short = hex[1..].parse::<ClusterKey>().unwrap_err();
    let not_hex = format!("{}é", &hex[1..]).parse::<ClusterKey>().unwrap_err();
    assert!(matches!((&short, &not_hex), (Error::KeyLength { found: 63 }, Error::KeyDigit { position: 64 })));
    assert!(!format!("{short} {not_hex}").contains(&hex[8..16]));
    assert_eq!(format!("{key:?}"), "ClusterKey(hidden)");
}

#[test]
fn derivation_is_hmac_sha256() {
    // Test case 1 of RFC 4231. HMAC pads its 20-byte key with zeros anyway.
    let key: ClusterKey = format!("{:0<64}", "0b".repeat(20)).parse().unwrap();
    let hex: String = key.derive(b"Hi There").iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(hex, "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7");
}

/// The outcomes at the client and at the server.
fn handshake(client: Arc<ClientConfig>, server_key: &ClusterKey) -> [io::Result<()>; 2] {
    let listener = TcpListener::bind((LOOPBACK, 0)).unwrap();
    let mut outgoing = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let mut incoming = listener.accept().unwrap().0;
    [&outgoing, &incoming].iter().for_each(|socket| socket.set_read_timeout(Some(PATIENCE)).unwrap());
    let mut client = ClientConnection::new(client, tls_server_name()).unwrap();
    let mut server = ServerConnection::new(server_key.tls_server().unwrap()).unwrap();
    thread::scope(|scope| {
        let server = scope.spawn(|| server.complete_io(&mut incoming).map(drop));
        [client.complete_io(&mut outgoing).map(drop), server.join().unwrap()]
    })
}

#[test]
fn both_sides_recognize_a_wrong_key() {
    let (key, other) = (ClusterKey::generate().unwrap(), ClusterKey::generate().unwrap());
    assert!(handshake(key.tls_client().unwrap(), &key).iter().all(Result::is_ok));
    assert!(
        handshake(key.tls_client().unwrap(), &other).iter().all(|outcome| outcome.as_ref().is_err_and(is_wrong_key))
    );
    assert!(!is_wrong_key(&io::Error::other(rustls::Error::DecryptError)));
}

#[test]
fn a_server_refuses_a_client_that_trusts_it_but_cannot_prove_the_key() {
    let (key, other) = (ClusterKey::generate().unwrap(), ClusterKey::generate().unwrap());
    let mut client = Arc::unwrap_or_clone(key.tls_client().unwrap());
    client.client_auth_cert_resolver = other.tls_client().unwrap().client_auth_cert_resolver.clone();
    let [_, at_server] = handshake(Arc::new(client), &key);
    assert!(is_wrong_key(&at_server.unwrap_err()));
}

#[test]
fn transports_have_short_names() {
    assert_eq!(format!("{} {}", Transport::Shm, Transport::Tcp), "shm tcp");
}
