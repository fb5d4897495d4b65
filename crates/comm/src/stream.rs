//! A non-blocking TLS connection.

use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::os::fd::{AsRawFd, RawFd};

use crate::os::QuietWriter;

pub(crate) struct TlsStream {
    socket: TcpStream,
    tls: rustls::Connection,
}

impl TlsStream {
    pub fn new(socket: TcpStream, tls: impl Into<rustls::Connection>) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let mut tls = tls.into();
        // Callers bound what they write by `has_unsent`, and need each write to be taken whole.
        tls.set_buffer_limit(None);
        Ok(Self { socket, tls })
    }

    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Whether both ends are on one host and in one network namespace.
    pub fn is_local(&self) -> bool {
        let ends = self.socket.local_addr().ok().zip(self.socket.peer_addr().ok());
        ends.is_some_and(|(near, far)| near.ip() == far.ip() || far.ip().to_canonical().is_loopback())
    }

    /// Within a host nothing is congested, and a pacing algorithm such as BBR only delays bursts.
    pub fn stop_pacing_if_local(&self) {
        #[cfg(target_os = "linux")]
        if self.is_local() {
            // Every kernel has Reno. One that forbids it is merely slower.
            let _ = socket2::SockRef::from(&self.socket).set_tcp_congestion(b"reno");
        }
    }

    pub fn local_ip(&self) -> io::Result<IpAddr> {
        Ok(self.socket.local_addr()?.ip())
    }

    pub fn peer_ip(&self) -> io::Result<IpAddr> {
        Ok(self.socket.peer_addr()?.ip())
    }

    pub fn has_unsent(&self) -> bool {
        self.tls.wants_write()
    }

    /// Encrypts both parts as one run of records, and sends what the socket takes.
    pub fn write(&mut self, header: &[u8], body: &[u8]) -> io::Result<()> {
        let taken = self.tls.writer().write_vectored(&[IoSlice::new(header), IoSlice::new(body)])?;
        if taken < header.len() + body.len() {
            return Err(ErrorKind::WriteZero.into());
        }
        self.flush().map(drop)
    }

    /// Sends what the socket takes of earlier writes, and says whether that was anything.
    pub fn flush(&mut self) -> io::Result<bool> {
        let mut progressed = false;
        while self.has_unsent() {
            match self.tls.write_tls(&mut QuietWriter(&self.socket)) {
                Ok(_) => progressed = true,
                Err(error) if is_transient(&error) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(progressed)
    }

    /// Reads the socket once and passes on all plaintext that this completes. Says whether any bytes came.
    ///
    /// Going through `scratch` takes one system call where rustls would make one for every 4 KiB.
    pub fn read(&mut self, scratch: &mut [u8], mut sink: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<bool> {
        let mut ciphertext = match self.socket.read(scratch) {
            Ok(0) => return Err(closed()),
            Ok(count) => &scratch[..count],
            Err(error) if is_transient(&error) => return Ok(false),
            Err(error) => return Err(error),
        };
        while !ciphertext.is_empty() {
            if self.tls.read_tls(&mut ciphertext)? == 0 {
                return Err(closed());
            }
            let mut available = match self.tls.process_new_packets() {
                Ok(state) => state.plaintext_bytes_to_read(),
                Err(error) => {
                    // The alert tells the other side why; the connection is lost whether or not it leaves.
                    let _ = self.flush();
                    return Err(io::Error::new(ErrorKind::InvalidData, error));
                }
            };
            while available > 0 {
                let mut reader = self.tls.reader();
                let plaintext = reader.fill_buf()?;
                let count = plaintext.len();
                sink(plaintext)?;
                reader.consume(count);
                available -= count;
            }
        }
        Ok(true)
    }
}

/// macOS gives `ENOBUFS` while a burst has used up the kernel's buffers.
fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
        || error.raw_os_error() == Some(libc::ENOBUFS)
}

fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")
}
