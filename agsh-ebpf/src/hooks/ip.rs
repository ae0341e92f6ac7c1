//! Hooks for creating sockets, and for every operation that names an IP peer or binds a port.

use agsh_common::event::{Action, Cause};
use agsh_common::marks::Marks;
use agsh_common::net::{Address, NetRequest, flag};
use agsh_common::table::Table;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;

use super::unix;
use crate::addresses::{self, Ruling};
use crate::kernel::{Loop, Sock, argument, forget, layout, load, peek, peek_v4, peek_v6, unknown_zero};
use crate::report::Report;
use crate::sandbox::{Sandbox, Verdict, confined};
use crate::{layers, marks, names, net_layers};

const AF_UNSPEC: u16 = 0;
const AF_NETLINK: u16 = 16;
const NETLINK_ROUTE: u32 = 0;
const SOCK_STREAM: u32 = 1;
const SOCK_DGRAM: u32 = 2;
const TCP: u32 = Sock::IPPROTO_TCP as u32;
const UDP: u32 = Sock::IPPROTO_UDP as u32;

/// The maximum number of control messages that are inspected in one send. A send with more is denied.
const MAX_CONTROL_MESSAGES: u32 = 32;

/// Allows only Unix, TCP and UDP sockets, and the netlink routing socket that lists interfaces. Other kinds, such as
/// MPTCP, SCTP and vsock, can connect in ways that no hook sees.
#[lsm(hook = "socket_create")]
pub fn socket_create(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let family = argument(&context, 0) as u16;
        let (kind, protocol) = (argument(&context, 1) as u32, argument(&context, 2) as u32);
        let for_the_kernel = argument(&context, 3) as u32 != 0;
        match (family, kind, protocol) {
            _ if for_the_kernel => Verdict::ALLOW,
            (AF_UNSPEC, ..) => Verdict::CANARY,
            (Sock::AF_UNIX, ..)
            | (Sock::AF_INET | Sock::AF_INET6, SOCK_STREAM, 0 | TCP)
            | (Sock::AF_INET | Sock::AF_INET6, SOCK_DGRAM, 0 | UDP)
            | (AF_NETLINK, _, NETLINK_ROUTE) => Verdict::ALLOW,
            _ => {
                let detail = u32::from(family) << 24 | (kind & 0xff) << 16 | protocol & 0xffff;
                Report::new(sandbox, Action::CreateSocket, detail).decide(Verdict::EAFNOSUPPORT)
            }
        }
    })
}

#[lsm(hook = "socket_connect")]
pub fn socket_connect(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let (sock, name) = (Sock::of_socket(argument(&context, 0)), argument(&context, 1));
        // For `connect`, unlike the other calls, an address of family `AF_UNSPEC` means "disconnect".
        if peek::<u16>(name) == AF_UNSPEC {
            return Verdict::ALLOW;
        }
        if !sock.is_ip() {
            return other_family(sandbox, sock);
        }
        reach(sandbox, Action::Connect, sock, name)
    })
}

/// Checks a send that names its peer, as UDP and TCP Fast Open do. Neither passes the hook `socket_connect`.
#[lsm(hook = "socket_sendmsg")]
pub fn socket_sendmsg(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let message = argument(&context, 1);
        // For `sendto` with an address of length zero, the kernel passes an uninitialized address buffer.
        let has_name = load::<u32>(message + layout!(message_name_len)) != 0;
        let control_len: u64 = load(message + layout!(message_control_len));
        if layers::thrown(sandbox.table, sandbox.run) != 0 {
            let verdict = send_after_a_switch(sandbox, argument(&context, 0));
            if verdict != Verdict::ALLOW {
                return verdict;
            }
        }
        if !has_name && control_len == 0 {
            return Verdict::ALLOW;
        }
        let sock = Sock::of_socket(argument(&context, 0));
        if !sock.is_ip() {
            return other_family(sandbox, sock);
        }
        if sock.belongs_to_the_kernel() {
            return Verdict::ALLOW;
        }
        if control_len != 0 && lacks_a_route(peek(message + layout!(message_control)), control_len) == 0 {
            return Report::new(sandbox, Action::SourceRoute, 0).decide(Verdict::EPERM);
        }
        let name: u64 = peek(message + layout!(message_name));
        if name == 0 || !has_name {
            return Verdict::ALLOW;
        }
        reach(sandbox, Action::Send, sock, name)
    })
}

/// Fails a send to a peer that a switch has taken since the connection was made. For IP this only gives the process
/// an error and the log an event: [`super::egress`] drops the packets, also those of a send that is under way.
#[inline(always)]
fn send_after_a_switch(sandbox: Sandbox, socket: u64) -> Verdict {
    let sock = Sock::of_socket(socket);
    if sock.family() == Sock::AF_UNIX {
        return unix::send_after_a_switch(sandbox, socket);
    }
    let (address, port) = sock.peer();
    if !sock.is_ip() || port == 0 || sock.run() != sandbox.run || names::gateway_owner(address) != 0 {
        return Verdict::ALLOW;
    }
    let mut request = NetRequest::connect(protocol(sock), sock.address(), sock.port());
    // Only the packet's receiver shows whether the client of one of the run's own servers is in the run.
    if address.is_loopback() && addresses::as_own(sandbox.run, &request) == Ruling::GRANTED {
        return Verdict::ALLOW;
    }
    request = NetRequest::connect(protocol(sock), address, port);
    if !net_layers::on_open(sandbox, marks::current(sandbox.run), &request).is_denied() {
        return Verdict::ALLOW;
    }
    Report::address(sandbox, Action::Send, &request, Cause::Rules).decide(Verdict::EACCES)
}

#[lsm(hook = "socket_bind")]
pub fn socket_bind(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let sock = Sock::of_socket(argument(&context, 0));
        if !sock.is_ip() {
            return other_family(sandbox, sock);
        }
        if sock.belongs_to_the_kernel() {
            return Verdict::ALLOW;
        }
        let (address, port) = endpoint(sock, argument(&context, 1));
        take_port(sandbox, Action::Bind, sock, &NetRequest::listen(protocol(sock), address, port))
    })
}

/// `listen` on an unbound socket binds a free port on every address, without passing the hook `socket_bind`.
#[lsm(hook = "socket_listen")]
pub fn socket_listen(context: LsmContext) -> i32 {
    confined(|sandbox| {
        let sock = Sock::of_socket(argument(&context, 0));
        if !sock.is_ip() {
            return other_family(sandbox, sock);
        }
        let any = if sock.family() == Sock::AF_INET { Address::ANY_V4 } else { Address::ANY_V6 };
        let address = if sock.chose_address() { sock.address() } else { any };
        let port = if sock.chose_port() { sock.port() } else { 0 };
        take_port(sandbox, Action::Listen, sock, &NetRequest::listen(flag::TCP, address, port))
    })
}

/// Denies the socket options that send packets somewhere other than the address that a hook has checked.
#[lsm(hook = "socket_setsockopt")]
pub fn socket_setsockopt(context: LsmContext) -> i32 {
    confined(|sandbox| {
        // Binding to a device changes which local address 0.0.0.0 stands for.
        const SO_BINDTODEVICE: (u32, u32) = (1, 25);
        const SO_BINDTOIFINDEX: (u32, u32) = (1, 62);
        // `TCP_ULP` can turn a TCP socket into an SMC socket.
        const TCP_ULP: (u32, u32) = (6, 31);
        const IP_OPTIONS: (u32, u32) = (0, 4);
        const IPV6_2292PKTOPTIONS: (u32, u32) = (41, 6);
        const IPV6_RTHDR: (u32, u32) = (41, 57);
        match (argument(&context, 1) as u32, argument(&context, 2) as u32) {
            (level, name) if matches!((level, name), SO_BINDTODEVICE | SO_BINDTOIFINDEX | TCP_ULP) => {
                Report::new(sandbox, Action::SocketOption, level << 16 | name).decide(Verdict::EPERM)
            }
            IP_OPTIONS | IPV6_2292PKTOPTIONS | IPV6_RTHDR => {
                Report::new(sandbox, Action::SourceRoute, 0).decide(Verdict::EPERM)
            }
            _ => Verdict::ALLOW,
        }
    })
}

/// Decides for a socket that is not an IP socket. Unix sockets are allowed here, since they have hooks of their own. A
/// socket of a family that the run cannot create was passed in from outside, and is denied because its addresses cannot
/// be checked.
#[inline(always)]
fn other_family(sandbox: Sandbox, sock: Sock) -> Verdict {
    match sock.family() {
        Sock::AF_UNIX | AF_NETLINK => Verdict::ALLOW,
        _ if sock.belongs_to_the_kernel() => Verdict::ALLOW,
        family => Report::new(sandbox, Action::CreateSocket, u32::from(family) << 24).decide(Verdict::EACCES),
    }
}

#[inline(always)]
fn protocol(sock: Sock) -> u32 {
    if sock.protocol() == Sock::IPPROTO_TCP { flag::TCP } else { flag::UDP }
}

/// Parses a socket address the way the kernel will. An IPv4 socket treats `AF_UNSPEC` as `AF_INET`, or fails the call
/// later. An IPv6 socket also accepts an IPv4 address.
#[inline(always)]
fn endpoint(sock: Sock, name: u64) -> (Address, u16) {
    let v4 = sock.family() == Sock::AF_INET || peek::<u16>(name) == Sock::AF_INET;
    (if v4 { peek_v4(name + 4) } else { peek_v6(name + 8) }, u16::from_be(peek(name + 2)))
}

#[inline(always)]
fn reach(sandbox: Sandbox, action: Action, sock: Sock, name: u64) -> Verdict {
    let (mut address, port) = endpoint(sock, name);
    // If a bound socket connects to the unspecified address, the kernel uses the socket's own address.
    if address.is_any() && protocol(sock) == flag::TCP && !sock.address().is_any() && sock.address().is_v4() {
        address = sock.address();
    }
    let request = NetRequest::connect(protocol(sock), address, port);
    let owner = names::gateway_owner(address);
    if owner == sandbox.run && may_use_gateway(sandbox, action, sock) {
        // No event is needed, because the broker logs the requests that reach the gateway.
        return Verdict::ALLOW;
    }
    let ruling = addresses::ruling(sandbox.table, &request);
    // The rules of a run that observes grant more than its manifest, so the event must say if it would not need them.
    let may_be_unlisted = ruling == Ruling::UNLISTED || (ruling == Ruling::GRANTED && sandbox.observes());
    let effect = net_layers::on_new(sandbox, &request);
    let (cause, verdict) = match ruling {
        _ if owner != 0 => (Cause::Gateway, Verdict::EACCES),
        _ if request.flags & flag::STEERABLE != 0 => (Cause::Forbidden, Verdict::EACCES),
        _ if effect.is_denied() => (Cause::Rules, Verdict::EACCES),
        _ if may_be_unlisted && names::as_admitted(sandbox.run, &request) == Ruling::GRANTED => {
            (Cause::Name, Verdict::ALLOW)
        }
        _ if may_be_unlisted && addresses::as_own(sandbox.run, &request) == Ruling::GRANTED => {
            (Cause::OwnSocket, Verdict::ALLOW)
        }
        Ruling::GRANTED => (Cause::Rules, Verdict::ALLOW),
        _ => (Cause::Rules, Verdict::EACCES),
    };
    if verdict == Verdict::ALLOW
        && action == Action::Send
        && effect.throws() == 0
        && !sandbox
            .is_first(request.address.high.rotate_left(16) ^ request.address.low.rotate_left(16) ^ u64::from(port))
    {
        return verdict;
    }
    Report::address(sandbox, action, &request, cause).throwing(effect.throws()).decide(verdict)
}

/// Returns whether this socket may reach the run's gateway. The port is rewritten only for a socket that the run
/// created, so any other socket would reach the host's service on the original port. An unconnected send binds a port
/// that anyone can send to, so it is allowed only if the run needs its resolver.
#[inline(always)]
fn may_use_gateway(sandbox: Sandbox, action: Action, sock: Sock) -> bool {
    sock.run() == sandbox.run && (action == Action::Connect || sandbox.table.flags & Table::RESOLVES != 0)
}

#[inline(always)]
fn take_port(sandbox: Sandbox, action: Action, sock: Sock, request: &NetRequest) -> Verdict {
    let udp = request.flags & flag::UDP != 0;
    // UDP clients often bind to port 0 first, which has the same effect as their first send would have.
    let is_a_client = udp && request.port == 0 && request.address.is_any();
    if Marks::of_source(request.address) != Marks::default() {
        return Report::address(sandbox, action, request, Cause::Gateway).decide(Verdict::EACCES);
    }
    let verdict = match addresses::ruling(sandbox.table, request) {
        _ if !is_a_client && net_layers::on_new(sandbox, request).is_denied() => Verdict::EACCES,
        Ruling::GRANTED if is_a_client && sandbox.observes() => return Verdict::ALLOW,
        Ruling::GRANTED => Verdict::ALLOW,
        Ruling::UNLISTED if is_a_client && addresses::any_udp(sandbox.table) == Ruling::GRANTED => {
            return Verdict::ALLOW;
        }
        _ => Verdict::EACCES,
    };
    if verdict == Verdict::ALLOW {
        // A bound TCP socket accepts no connections until `listen`, so it is recorded and reported there.
        if !udp && action == Action::Bind {
            return verdict;
        }
        addresses::own(sandbox.run, sock);
    }
    Report::address(sandbox, action, request, Cause::Rules).decide(verdict)
}

/// Returns zero if the control messages set a source route, which needs no privilege, or if they cannot all be read.
#[inline(never)]
fn lacks_a_route(control: u64, len: u64) -> u64 {
    let mut scan = ScanControl { next: control, end: control + len, clean: unknown_zero() };
    scan.run(MAX_CONTROL_MESSAGES + 1);
    forget(scan.clean)
}

#[repr(C)]
struct ScanControl {
    next: u64,
    end: u64,
    clean: u64,
}

impl Loop for ScanControl {
    #[inline(always)]
    fn step(&mut self, _: u64) -> bool {
        const HEADER: u64 = 16;
        const IP_RETOPTS: [u32; 2] = [0, 7];
        const IPV6_2292RTHDR: [u32; 2] = [41, 5];
        const IPV6_RTHDR: [u32; 2] = [41, 57];
        if self.next + HEADER > self.end {
            self.clean = 1;
            return false;
        }
        let len: u64 = peek(self.next);
        if len < HEADER || len > self.end - self.next {
            return false;
        }
        let kind: [u32; 2] = peek(self.next + 8);
        self.next += (len + 7) & !7;
        !matches!(kind, IP_RETOPTS | IPV6_2292RTHDR | IPV6_RTHDR)
    }
}
