//! Opens a run's gateway, which is its resolver and its proxy, and lets the run reach the addresses that its resolver
//! finds.
//!
//! The gateway's sockets go to the worker, which keeps them open while the services are down. So no other process can
//! bind their address, and the run's requests wait for the next broker.

use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd as _, OwnedFd};

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::sync::lock;
use agsh_bpf::Kernel;
use agsh_common::marks::command_key;
use agsh_common::names::{Admission, gateway_address};
use agsh_ipc::batch::AllowAddresses;
use agsh_ipc::run::Gateway;
use agsh_policy::{Grant, MAX_ADMIT_SECONDS, NameNote, Ports, SealedManifest, network};
use agsh_sys::clock;
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, Backlog, SockFlag, SockType, SockaddrIn, bind, listen, socket};

use crate::state::Enforcer;

/// The ports for gateways. They lie above the kernel's ephemeral range, and there are over four for each possible run.
const PORTS: RangeInclusive<u16> = 61_000..=65_535;
/// A note outlasts any run. It still gets a time, so that the oldest is the first to be evicted.
const NOTE_NANOS: u64 = 1 << 62;

/// Opens a gateway of the bpf tier: a TCP and a UDP socket, which only the run with this cgroup can reach.
pub(crate) fn open_reserved(kernel: &Kernel, cgroup_id: u64) -> Result<(Gateway, Vec<OwnedFd>)> {
    let start = getrandom::u32().context("cannot choose a port")? as usize % PORTS.len();
    let open = |kind| -> Result<OwnedFd> {
        let socket =
            socket(AddressFamily::Inet, kind, SockFlag::SOCK_CLOEXEC, None).context("cannot open the run's gateway")?;
        lock(&kernel.network).attach_gateway_filter(&socket)?;
        Ok(socket)
    };
    for port in PORTS.cycle().skip(start).take(PORTS.len()) {
        if lock(&kernel.network).is_reserved(port) {
            continue;
        }
        let address = SocketAddrV4::new(Ipv4Addr::from_bits(gateway_address(port)), port);
        let sockets = vec![open(SockType::Stream)?, open(SockType::Datagram)?];
        let bound = sockets.iter().try_for_each(|socket| bind(socket.as_raw_fd(), &SockaddrIn::from(address)));
        match bound.and_then(|()| listen(&sockets[0], Backlog::MAXCONN)) {
            Err(Errno::EADDRINUSE) => {}
            result => {
                result.context(format_args!("cannot open the run's resolver at {address}, which needs loopback up"))?;
                lock(&kernel.network).reserve_gateway(cgroup_id, port)?;
                return Ok((Gateway { address, password: None }, sockets));
            }
        }
    }
    Err(Error::new(format!("no port from {} up is free for the run's resolver", PORTS.start())))
}

/// Opens a gateway of the Landlock tier. Without the BPF programs any local process can connect to it, so the proxy
/// asks for a password.
pub(crate) fn open_with_password() -> Result<(Gateway, Vec<OwnedFd>)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot open the run's proxy")?;
    let address =
        SocketAddrV4::new(Ipv4Addr::LOCALHOST, listener.local_addr().context("cannot open the run's proxy")?.port());
    let mut password = [0; 16];
    getrandom::fill(&mut password).context("cannot choose a password for the run's proxy")?;
    Ok((Gateway { address, password: Some(hex::encode(password)) }, vec![listener.into()]))
}

/// Lets a run reach the public addresses that a name resolved to. The broker supplies the addresses, but the run's own
/// manifest and grants decide which ports are opened, and a grant's ports close when it expires.
pub(crate) fn allow_addresses(enforcer: &Enforcer, kernel: &Kernel, request: &AllowAddresses) -> Result<()> {
    // The lock is taken before the record is read. So a grant that is being revoked is either seen to have ended, or
    // has its addresses withdrawn after this.
    let mut maps = lock(&kernel.network);
    let Some(record) = enforcer.record(request.run) else { return Ok(()) };
    let Some(cgroup_id) = record.cgroup_id else { return Ok(()) };
    let now = clock::since_boot_nanos();
    let until = now + request.seconds.min(MAX_ADMIT_SECONDS) * 1_000_000_000;
    let ports_in = |sealed: &SealedManifest| sealed.ports_of(&request.name).without_tcp(&request.proxied_ports);
    let sealed = if record.added_floor.is_empty() { &record.sealed } else { &record.with_current_floor() };
    let observed = sealed.ports_observed_by_name(&request.name).without_tcp(&request.proxied_ports);
    let own_ports = ports_in(sealed).with(observed);

    let mut ports = admissions(&own_ports, until, 0);
    let mut notes = notes_in(sealed, request, now + NOTE_NANOS, 0)?;
    let of_grant = |grant: &Grant| -> Result<_> {
        let widened = sealed.widened([&grant.requested]);
        let granted = ports_in(&widened).without(&own_ports);
        let ports = admissions(&granted, until.min(grant.until_nanos), Admission::BY_GRANT);
        if grant.requested.gives_back == 0 {
            return Ok((ports, Vec::new()));
        }
        Ok((ports, notes_in(&widened, request, grant.until_nanos, Admission::BY_GRANT)?))
    };
    for grant in record.grants_at(now) {
        let (more_ports, more_notes) = of_grant(grant)?;
        ports.extend(more_ports);
        notes.extend(more_notes);
    }
    let mut entries = vec![(cgroup_id, ports, notes.clone())];
    for grant in record.command_grants_at(now) {
        // The hooks take a command's notes in place of the run's, and its ports in addition.
        let (ports, own_notes) = of_grant(grant)?;
        entries.push((command_key(cgroup_id, grant.serial), ports, [notes.clone(), own_notes].concat()));
    }
    for (key, ports, notes) in entries {
        let all = [ports, notes.clone()].concat();
        for &address in &request.addresses {
            // A private address needs a rule of its own, but the layers hold for its name all the same.
            let wanted = if network::is_public(address) { &all } else { &notes };
            if !wanted.is_empty() {
                maps.allow_address(key, address.to_canonical(), wanted, now)?;
            }
        }
    }
    Ok(())
}

fn admissions(ports: &Ports, until_nanos: u64, flags: u16) -> Vec<Admission> {
    let admission = |(protocol, first_port, last_port): (u32, _, _)| Admission {
        until_nanos,
        first_port,
        last_port,
        protocol: protocol.try_into().unwrap_or(0),
        throws: 0,
        flags,
    };
    ports.iter().map(admission).collect()
}

fn notes_in(sealed: &SealedManifest, request: &AllowAddresses, until_nanos: u64, flags: u16) -> Result<Vec<Admission>> {
    let note = |NameNote { protocol, ports: (first_port, last_port), throws, lost_by }| {
        let protocol = u8::try_from(protocol).unwrap_or(0) | Admission::NOTE;
        Admission { until_nanos, first_port, last_port, protocol, throws, flags: flags | lost_by << 1 }
    };
    Ok(sealed.notes_on(&request.name).map_err(Error::wrap)?.into_iter().map(note).collect())
}
