//! Sockets tied to one network interface.
//!
//! Every directly cabled port gets an address in 169.254/16, so the routing table cannot tell such cables apart.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::num::NonZeroU32;
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};

const BACKLOG: i32 = 128;

/// Makes an IPv4 socket use only the interface with this index.
pub fn bind_to_interface(socket: &impl AsFd, interface: NonZeroU32) -> io::Result<()> {
    SockRef::from(socket).bind_device_by_index_v4(Some(interface))
}

/// A non-blocking twin of `listener` that takes its callers on one interface, and answers them there.
///
/// `None` on systems that answer through the right interface anyway.
pub fn listen_on_interface(listener: &impl AsFd, interface: NonZeroU32) -> io::Result<Option<TcpListener>> {
    if !cfg!(target_os = "linux") {
        return Ok(None);
    }
    let listener = SockRef::from(listener);
    // Set only now, so that binding the first listener still failed if another process had the port.
    listener.set_reuse_port(true)?;
    let address = listener.local_addr()?;
    let twin = Socket::new(address.domain(), Type::STREAM, None)?;
    twin.set_reuse_address(true)?;
    twin.set_reuse_port(true)?;
    bind_to_interface(&twin, interface)?;
    twin.bind(&address)?;
    twin.listen(BACKLOG)?;
    twin.set_nonblocking(true)?;
    Ok(Some(twin.into()))
}

pub(crate) fn connect(address: SocketAddr, interface: Option<NonZeroU32>, patience: Duration) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    interface.map_or(Ok(()), |interface| bind_to_interface(&socket, interface))?;
    socket.connect_timeout(&address.into(), patience)?;
    Ok(socket.into())
}
