//! Identifies the peer of a TCP connection, if the peer is on this host. It uses `sock_diag`, which needs no privilege.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd as _;

use agsh_base::error::{Context as _, Error, Result};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const INET_DIAG_CGROUP_ID: u16 = 21;

/// `struct nlmsghdr`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_sender: [u32; 2],
}

/// `struct inet_diag_sockid`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [U16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// A netlink header followed by `struct inet_diag_req_v2`
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct DiagRequest {
    header: Header,
    family: u8,
    protocol: u8,
    extensions: u16,
    states: u32,
    id: SocketId,
}

/// `struct inet_diag_msg`
#[derive(FromBytes)]
#[repr(C)]
struct DiagResponse {
    _state: u32,
    id: SocketId,
    _timer_and_queues: [u32; 3],
    uid: u32,
    inode: u32,
}

/// The peer's socket, which some process on this host holds open.
#[derive(Debug, PartialEq, Eq)]
pub struct TcpPeer {
    pub uid: u32,
    pub inode: u32,
    /// The id of the cgroup in which the socket was created.
    pub cgroup_id: Option<u64>,
}

impl TcpPeer {
    /// Looks up the socket at `far` that is connected to `near`. Returns `None` if `far` is on another host. It is an
    /// error if a socket on this host cannot be found, because its owner may have closed it to avoid being identified.
    pub fn of(near: SocketAddr, far: SocketAddr) -> Result<Option<Self>> {
        match look_up(near, far).context("cannot ask the kernel who is calling")? {
            None if is_local_address(far.ip())? => Err(Error::new(
                "the kernel cannot say who on this host is calling; it needs the module tcp_diag, and no NAT",
            )),
            found => Ok(found),
        }
    }

    pub fn is_held_by_this_process(&self) -> Result<bool> {
        let name = format!("socket:[{}]", self.inode);
        let mut held = std::fs::read_dir("/proc/self/fd").context("cannot list the broker's sockets")?.flatten();
        Ok(held.any(|fd| std::fs::read_link(fd.path()).is_ok_and(|target| target.as_os_str() == name.as_str())))
    }
}

/// Returns the addresses of this host's network interfaces.
pub fn own_addresses() -> Result<impl Iterator<Item = IpAddr>> {
    let interfaces = nix::ifaddrs::getifaddrs().context("cannot list this host's addresses")?;
    Ok(interfaces.filter_map(|interface| {
        let address = interface.address?;
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    }))
}

fn is_local_address(address: IpAddr) -> Result<bool> {
    let address = address.to_canonical();
    Ok(address.is_loopback() || own_addresses()?.any(|own| own == address))
}

fn look_up(near: SocketAddr, far: SocketAddr) -> nix::Result<Option<TcpPeer>> {
    let octets = |address: SocketAddr| match address.ip().to_canonical() {
        IpAddr::V4(v4) => (u128::from(v4.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(v6) => v6.octets(),
    };
    let family = if far.ip().to_canonical().is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    let len = size_of::<DiagRequest>().try_into().map_err(|_| Errno::EOVERFLOW)?;
    let ports = [far.port(), near.port()].map(U16::new);
    let request = DiagRequest {
        header: Header { len, kind: SOCK_DIAG_BY_FAMILY, flags: NLM_F_REQUEST, sequence_and_sender: [0; 2] },
        family: family as u8,
        protocol: SockProtocol::Tcp as u8,
        extensions: 0,
        states: u32::MAX,
        id: SocketId { ports, addresses: [far, near].map(octets), interface: 0, cookie: [u32::MAX; 2] },
    };
    let kernel = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkSockDiag)?;
    // The kernel queues its reply before `send` returns, so `recv` need not block.
    send(kernel.as_raw_fd(), request.as_bytes(), MsgFlags::empty())?;
    let mut reply = [0; 1024];
    let len = recv(kernel.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT)?;
    let (header, body) = Header::read_from_prefix(&reply[..len]).map_err(|_| Errno::EBADMSG)?;
    if header.kind != SOCK_DIAG_BY_FAMILY {
        let errno = i32::read_from_prefix(body).map_or(Errno::EBADMSG, |(code, _)| Errno::from_raw(-code));
        return if errno == Errno::ENOENT { Ok(None) } else { Err(errno) };
    }
    let (DiagResponse { id, uid, inode, .. }, attributes) =
        DiagResponse::read_from_prefix(body).map_err(|_| Errno::EBADMSG)?;
    // If the connection does not exist, the kernel returns a listener on its port instead. A closed socket has no
    // inode.
    Ok((id.ports == ports && inode != 0).then(|| TcpPeer { uid, inode, cgroup_id: cgroup_id(attributes) }))
}

fn cgroup_id(mut attributes: &[u8]) -> Option<u64> {
    loop {
        let ([len, kind], value) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        if kind == INET_DIAG_CGROUP_ID {
            return u64::read_from_prefix(value).ok().map(|(id, _)| id);
        }
        attributes = attributes.get(usize::from(len).next_multiple_of(4).max(4)..)?;
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_local_caller_is_identified_while_it_holds_its_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let near = listener.local_addr().unwrap();
        let client = TcpStream::connect(near).unwrap();
        let (_server, far) = listener.accept().unwrap();
        let peer = TcpPeer::of(near, far).unwrap().unwrap();
        assert_eq!(peer.uid, nix::unistd::geteuid().as_raw());
        assert!(peer.is_held_by_this_process().unwrap());
        drop(client);
        assert!(!peer.is_held_by_this_process().unwrap());
        assert!(TcpPeer::of(near, far).is_err());
    }
}
