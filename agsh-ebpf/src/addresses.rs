//! Checks an IP address against a run's network rules, and against the sockets that the run itself has bound.

use agsh_common::net::{Address, MAX_NET_RULES, NetRequest, NetRule, flag};
use agsh_common::run::{OWN_SOCKETS, RunState};
use agsh_common::table::Table;

use crate::kernel::{Loop, Sock, forget, peek, unknown_zero};
use crate::sandbox;

/// The result of looking a request up: granted, denied, or matched by no rule.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Ruling(pub u64);

impl Ruling {
    pub const UNLISTED: Self = Self(0);
    pub const GRANTED: Self = Self(1);
    pub const DENIED: Self = Self(2);
}

/// Returns the ruling of the first rule for which `applies` is true. The table lists denies before grants.
#[inline(always)]
fn first_rule(table: &Table, applies: impl Fn(&NetRule) -> bool) -> Ruling {
    let mut scan = ScanRules { table, applies, ruling: Ruling(unknown_zero()) };
    scan.run(table.net_len);
    Ruling(forget(scan.ruling.0))
}

#[inline(never)]
pub fn ruling(table: &Table, request: &NetRequest) -> Ruling {
    first_rule(table, |rule| rule.matches(request))
}

/// Returns [`Ruling::GRANTED`] if the run may send UDP to any destination at all, even if only to its own resolver.
#[inline(never)]
pub fn any_udp(table: &Table) -> Ruling {
    const WANTED: u32 = flag::UDP | flag::CONNECT;
    if table.flags & Table::RESOLVES != 0 {
        return Ruling::GRANTED;
    }
    first_rule(table, |rule| rule.flags & (WANTED | flag::DENY) == WANTED)
}

#[repr(C)]
struct ScanRules<'a, F> {
    table: &'a Table,
    applies: F,
    ruling: Ruling,
}

impl<F: Fn(&NetRule) -> bool> Loop for ScanRules<'_, F> {
    #[inline(always)]
    fn step(&mut self, index: u64) -> bool {
        let rule = &self.table.net[index as usize % MAX_NET_RULES];
        if !(self.applies)(rule) {
            return true;
        }
        self.ruling = if rule.denies() { Ruling::DENIED } else { Ruling::GRANTED };
        false
    }
}

/// Records that the run owns `sock`, which is about to get a port. Slots are reused round-robin, skipping those whose
/// socket is still bound. If every slot is in use, the oldest socket is dropped from the list.
#[inline(never)]
pub fn own(run: u64, sock: Sock) {
    let Some(state) = sandbox::state(run) else { return };
    let address = peek::<u64>((&raw const sock.0) as u64);
    FindSlot { state, run }.run(OWN_SOCKETS as u32);
    state.sockets[state.next_socket as usize % OWN_SOCKETS] = address;
    state.next_socket += 1;
}

#[repr(C)]
struct FindSlot<'a> {
    state: &'a mut RunState,
    run: u64,
}

impl Loop for FindSlot<'_> {
    #[inline(always)]
    fn step(&mut self, _: u64) -> bool {
        let sock = Sock(self.state.sockets[self.state.next_socket as usize % OWN_SOCKETS]);
        let in_use = sock.0 != 0 && sock.port() != 0 && sock.run() == self.run;
        self.state.next_socket += u64::from(in_use);
        in_use
    }
}

/// Grants the request if one of the run's own sockets is listening on that address at this moment. A `listen` rule
/// alone is not enough, since a service outside the run may hold a port in the rule's range.
#[inline(never)]
pub fn as_own(run: u64, request: &NetRequest) -> Ruling {
    let Some(state) = sandbox::state(run) else { return Ruling::UNLISTED };
    let mut search = FindServer { state, run, request, ruling: Ruling(unknown_zero()) };
    search.run(OWN_SOCKETS as u32);
    Ruling(forget(search.ruling.0))
}

#[repr(C)]
struct FindServer<'a> {
    state: &'a RunState,
    run: u64,
    request: &'a NetRequest,
    ruling: Ruling,
}

impl Loop for FindServer<'_> {
    #[inline(always)]
    fn step(&mut self, index: u64) -> bool {
        let sock = Sock(self.state.sockets[index as usize % OWN_SOCKETS]);
        if sock.0 != 0 && serves(sock, self.request) && sock.run() == self.run {
            self.ruling = Ruling::GRANTED;
            return false;
        }
        true
    }
}

#[inline(always)]
fn serves(sock: Sock, request: &NetRequest) -> bool {
    let ready = match sock.protocol() {
        Sock::IPPROTO_TCP => request.flags & flag::TCP != 0 && sock.is_listening(),
        // A connected UDP socket receives only its peer's packets. Other packets go to any socket that shares the port.
        Sock::IPPROTO_UDP => request.flags & flag::UDP != 0 && !sock.is_connected(),
        _ => false,
    };
    if !ready || request.port == 0 || u32::from(sock.port()) != request.port {
        return false;
    }
    match sock.address() {
        Address::ANY_V4 => request.address.is_loopback() && request.address.is_v4(),
        Address::ANY_V6 => request.address.is_loopback() && !(request.address.is_v4() && sock.is_v6_only()),
        bound => bound == request.address,
    }
}
