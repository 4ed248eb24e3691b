//! Free loopback ports that stay ours while a server starts or is down.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;

use anyhow::{Result, bail};
use rustix::net::{self, AddressFamily, SocketType, sockopt};

/// A port from the OS, with its neighbours: brokers also listen two below (VIP) and one above
/// (replication), and the proxy's gRPC port is one above.
#[derive(Debug)]
pub(super) struct Ports {
    pub(super) main: u16,
    _reservations: Vec<OwnedFd>,
}

impl Ports {
    pub(super) fn reserve() -> Result<Self> {
        for _ in 0..100 {
            let socket = hold(0)?;
            let main = SocketAddrV4::try_from(net::getsockname(&socket)?)?.port();
            if main < u16::MAX
                && let (Ok(below), Ok(above)) = (hold(main - 2), hold(main + 1))
            {
                // Only Linux lets a server bind a port that is held this way.
                let keep = cfg!(target_os = "linux");
                let _reservations = if keep { vec![below, socket, above] } else { Vec::new() };
                return Ok(Self { main, _reservations });
            }
        }
        bail!("found no free loopback port with free neighbours")
    }

    pub(super) fn address(&self) -> String {
        format!("127.0.0.1:{}", self.main)
    }
}

/// Binds without listening, so connections are refused and the OS gives the port to nobody else.
/// Reuse is allowed only after binding: our server can then bind too, but another `hold` cannot.
fn hold(port: u16) -> io::Result<OwnedFd> {
    #[cfg(target_os = "linux")]
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, net::SocketFlags::CLOEXEC, None)?;
    #[cfg(not(target_os = "linux"))]
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, port))?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    Ok(socket)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn reserved_ports_admit_a_server_but_no_other_reservation() {
        let ports = Ports::reserve().unwrap();
        for port in [ports.main - 2, ports.main, ports.main + 1] {
            assert!(hold(port).is_err());
            assert!(TcpStream::connect(("127.0.0.1", port)).is_err());
            TcpListener::bind(("127.0.0.1", port)).unwrap();
        }
    }
}
