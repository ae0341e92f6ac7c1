//! Hooks for Unix sockets. They check the peer socket that the kernel resolved, never the path that the caller gave,
//! which may be relative or a symbolic link.

use agsh_common::event::Action;
use agsh_common::rights::Rights;
use agsh_common::table::{ABSTRACT_SOCKETS, Table};
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;

use super::path::{Log, require};
use crate::kernel::{Dentry, Loop, Sock, argument, layout, load, peek};
use crate::report::Report;
use crate::sandbox::{Sandbox, Verdict, confined};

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
        reach(sandbox, Action::Connect, Sock(argument(&context, 1)), Log::Always)
    })
}

#[lsm(hook = "unix_may_send")]
pub fn unix_may_send(context: LsmContext) -> i32 {
    confined(|sandbox| match load(argument(&context, 1) + layout!(socket_sock)) {
        0 => Verdict::EACCES,
        peer => reach(sandbox, Action::Send, Sock(peer), Log::Never),
    })
}

#[inline(always)]
fn reach(sandbox: Sandbox, action: Action, peer: Sock, log: Log) -> Verdict {
    if peer.run() == sandbox.run {
        return Verdict::ALLOW;
    }
    // SAFETY: the helper checks the socket's family, and returns null if it is not a Unix socket.
    let peer = unsafe { helper::bpf_skc_to_unix_sock(peer.0 as *mut _) } as u64;
    if peer == 0 {
        return Report::new(sandbox, action, 0).decide(Verdict::EACCES);
    }
    let dentry: Dentry = load(peer + layout!(unix_dentry));
    if dentry.0 != 0 {
        return require(sandbox, action, dentry, Rights::UNIX, log);
    }
    let address: u64 = peek(peer + layout!(unix_address));
    // An unnamed peer is the other end of a socket pair that was passed to the run.
    if address == 0 {
        return Verdict::ALLOW;
    }
    let name = address + layout!(unix_address_name) + u64::from(ABSTRACT_PREFIX);
    let len = peek::<u32>(address + layout!(unix_address_len)).saturating_sub(ABSTRACT_PREFIX);
    let granted = sandbox.table.device(ABSTRACT_SOCKETS).is_some_and(|device| {
        let mut feed = FeedName { table: sandbox.table, name, state: device.start.into() };
        feed.run(len);
        sandbox.table.state(feed.state as u16).rights.contains(Rights::UNIX)
    });
    if granted && log == Log::Never {
        return Verdict::ALLOW;
    }
    Report::abstract_socket(sandbox, action, name, len).decide(if granted { Verdict::ALLOW } else { Verdict::EACCES })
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
