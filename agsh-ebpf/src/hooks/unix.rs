//! Hooks for Unix sockets. They check the peer socket that the kernel resolved, never the path that the caller gave,
//! which may be relative or a symbolic link.

use agsh_common::event::{Action, Cause};
use agsh_common::rights::Rights;
use agsh_common::table::{ABSTRACT_SOCKETS, Device, Table};
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;

use super::path::{Log, require};
use crate::kernel::{Dentry, Loop, Sock, Task, argument, forget, layout, load, peek, unknown_zero};
use crate::report::Report;
use crate::sandbox::{Sandbox, Verdict, confined};
use crate::{layers, marks, walk};

/// The size of the address family and the NUL byte that precede an abstract name in a `sockaddr_un`.
const ABSTRACT_PREFIX: u32 = 3;

#[lsm(hook = "unix_stream_connect")]
pub fn unix_stream_connect(context: LsmContext) -> i32 {
    confined(|sandbox| {
        // From Linux 6.16, the kernel can send a core dump to the host's collector over a kernel socket, in the context
        // of the crashed task.
        if Sock(argument(&context, 0)).belongs_to_the_kernel() {
            return Verdict::ALLOW;
        }
        let listener = Sock(argument(&context, 1));
        if listener.run() == sandbox.run {
            return reach_own(sandbox, listener.peer_process());
        }
        reach(sandbox, Action::Connect, listener, Log::Always)
    })
}

/// A server could act for its client, so it must be under every rule of `[[programs]]` that the client is under.
#[inline(always)]
fn reach_own(sandbox: Sandbox, server: Task) -> Verdict {
    let own = marks::current(sandbox.run).programs();
    if own == 0 || (server.run() == sandbox.run && own & !marks::of(server).programs() == 0) {
        return Verdict::ALLOW;
    }
    Report::new(sandbox, Action::Connect, server.reported_tgid()).because(Cause::Unrestricted).decide(Verdict::EACCES)
}

/// Checks a send over a connection that was allowed before a switch was thrown. A socket that was passed to the run,
/// such as its standard output, is left alone.
#[inline(always)]
pub fn send_after_a_switch(sandbox: Sandbox, socket: u64) -> Verdict {
    let sock: u64 = load(socket + layout!(socket_sock));
    if sock == 0 || Sock(sock).run() != sandbox.run || Sock(sock).peer_process().run() == sandbox.run {
        return Verdict::ALLOW;
    }
    let own = as_unix(Sock(sock));
    let peer = if own == 0 { 0 } else { load(own + layout!(unix_peer)) };
    let peer = if peer == 0 { 0 } else { as_unix(Sock(peer)) };
    if peer == 0 {
        return Verdict::ALLOW;
    }
    let dentry: Dentry = load(peer + layout!(unix_dentry));
    if dentry.0 != 0 {
        if !walk::find(sandbox, dentry).is_lost_socket() {
            return Verdict::ALLOW;
        }
        return Report::path(sandbox, Action::Send, dentry, Rights::UNIX, Cause::Rules as u8).decide(Verdict::EACCES);
    }
    match abstract_name(peer) {
        Some((name, len)) if is_lost(sandbox, name, len) => {
            Report::abstract_socket(sandbox, Action::Send, name, len).decide(Verdict::EACCES)
        }
        _ => Verdict::ALLOW,
    }
}

#[lsm(hook = "unix_may_send")]
pub fn unix_may_send(context: LsmContext) -> i32 {
    confined(|sandbox| match load(argument(&context, 1) + layout!(socket_sock)) {
        0 => Verdict::EACCES,
        // The kernel does not note who has bound a datagram socket, so any that has a name could serve an unmarked
        // process.
        peer if Sock(peer).run() == sandbox.run
            && marks::current(sandbox.run).programs() != 0
            && is_named(Sock(peer)) =>
        {
            Report::new(sandbox, Action::Send, 0).because(Cause::Unrestricted).decide(Verdict::EACCES)
        }
        peer => reach(sandbox, Action::Send, Sock(peer), Log::Never),
    })
}

#[inline(always)]
fn reach(sandbox: Sandbox, action: Action, peer: Sock, log: Log) -> Verdict {
    if peer.run() == sandbox.run {
        return Verdict::ALLOW;
    }
    let peer = as_unix(peer);
    if peer == 0 {
        return Report::new(sandbox, action, 0).decide(Verdict::EACCES);
    }
    let dentry: Dentry = load(peer + layout!(unix_dentry));
    if dentry.0 != 0 {
        return require(sandbox, action, dentry, Rights::UNIX, log);
    }
    // An unnamed peer is the other end of a socket pair that was passed to the run.
    let Some((name, len)) = abstract_name(peer) else { return Verdict::ALLOW };
    let granted = feed(sandbox.table, ABSTRACT_SOCKETS, name, len).is_some_and(|rights| rights.contains(Rights::UNIX))
        && !is_lost(sandbox, name, len);
    if granted && log == Log::Never {
        return Verdict::ALLOW;
    }
    Report::abstract_socket(sandbox, action, name, len).decide(if granted { Verdict::ALLOW } else { Verdict::EACCES })
}

#[inline(always)]
fn as_unix(sock: Sock) -> u64 {
    // SAFETY: the helper checks the socket's family, and returns null if it is not a Unix socket.
    unsafe { helper::bpf_skc_to_unix_sock(sock.0 as *mut _) as u64 }
}

#[inline(always)]
fn is_named(sock: Sock) -> bool {
    peek::<u64>(sock.0 + layout!(unix_address)) != 0
}

/// Returns the address and the length of the name of a socket that has no path.
#[inline(always)]
fn abstract_name(unix_sock: u64) -> Option<(u64, u32)> {
    let address: u64 = peek(unix_sock + layout!(unix_address));
    let name = address + layout!(unix_address_name) + u64::from(ABSTRACT_PREFIX);
    (address != 0).then(|| (name, peek::<u32>(address + layout!(unix_address_len)).saturating_sub(ABSTRACT_PREFIX)))
}

/// Returns whether a layer takes the abstract socket with this name.
#[inline(always)]
fn is_lost(sandbox: Sandbox, name: u64, len: u32) -> bool {
    feed(sandbox.table, ABSTRACT_SOCKETS ^ Device::LAYERS, name, len).is_some_and(|label| {
        sandbox.table.label(label).lost(layers::active(sandbox.table, sandbox.run)).contains(Rights::UNIX)
    })
}

/// Returns the rights of the state to which an abstract name leads in the automaton of `device`.
#[inline(always)]
fn feed(table: &'static Table, device: u32, name: u64, len: u32) -> Option<Rights> {
    let mut feed = FeedName { table, name, state: u64::from(table.device(device)?.start) ^ unknown_zero() };
    feed.run(len);
    Some(table.state(forget(feed.state) as u16).rights)
}

#[repr(C)]
struct FeedName {
    table: &'static Table,
    name: u64,
    state: u64,
}

impl Loop for FeedName {
    #[inline(always)]
    fn step(&mut self, index: u64) -> bool {
        self.state = self.table.step(self.state as u16, peek(self.name + index)).into();
        true
    }
}
