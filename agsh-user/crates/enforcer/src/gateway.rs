//! Opens a run's gateway, and admits to the kernel what its resolver has found.

use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd as _, OwnedFd};

use agsh_base::error::{Context as _, Error, Result};
use agsh_base::sync::lock;
use agsh_bpf::Kernel;
use agsh_common::names::{Admission, gateway_address};
use agsh_ipc::batch::Admit;
use agsh_ipc::run::Gateway;
use agsh_policy::{MAX_ADMIT_SECONDS, SealedManifest, network};
use agsh_sys::clock;
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, Backlog, SockFlag, SockType, SockaddrIn, bind, listen, socket};

use crate::state::Enforcer;

/// Above the ports that the kernel hands out by itself, and over four times the number of runs.
const PORTS: RangeInclusive<u16> = 61_000..=65_535;

/// The sockets go to the worker, which keeps them open while the services are down. So no other process
/// can take their place, and the run's requests wait for a new broker.
pub(crate) fn open_reserved(kernel: &Kernel, run: u64) -> Result<(Gateway, Vec<OwnedFd>)> {
    let start = getrandom::u32().context("cannot choose a port")? as usize % PORTS.len();
    let open = |kind| {
        let socket =
            socket(AddressFamily::Inet, kind, SockFlag::SOCK_CLOEXEC, None).context("cannot open the run's gateway")?;
        lock(&kernel.names).guard(&socket).map(|()| socket)
    };
    for port in PORTS.cycle().skip(start).take(PORTS.len()).filter(|&port| !lock(&kernel.names).is_reserved(port)) {
        let address = SocketAddrV4::new(Ipv4Addr::from_bits(gateway_address(port)), port);
        let sockets = vec![open(SockType::Stream)?, open(SockType::Datagram)?];
        let bound = sockets.iter().try_for_each(|socket| bind(socket.as_raw_fd(), &SockaddrIn::from(address)));
        match bound.and_then(|()| listen(&sockets[0], Backlog::MAXCONN)) {
            Err(Errno::EADDRINUSE) => {}
            result => {
                result.context(format_args!("cannot open the run's resolver at {address}, which needs loopback up"))?;
                lock(&kernel.names).reserve_gateway(run, port)?;
                return Ok((Gateway { address, password: None }, sockets));
            }
        }
    }
    Err(Error::new(format!("no port from {} up is free for the run's resolver", PORTS.start())))
}

/// Without the kernel's help any local process can connect, so the proxy asks for a password.
pub(crate) fn open_shared() -> Result<(Gateway, Vec<OwnedFd>)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot open the run's proxy")?;
    let address =
        SocketAddrV4::new(Ipv4Addr::LOCALHOST, listener.local_addr().context("cannot open the run's proxy")?.port());
    let mut password = [0; 16];
    getrandom::fill(&mut password).context("cannot choose a password for the run's proxy")?;
    Ok((Gateway { address, password: Some(hex::encode(password)) }, vec![listener.into()]))
}

/// The broker says what a name resolved to. Which ports that opens, and until when, the run's own rules say.
pub(crate) fn admit(enforcer: &Enforcer, kernel: &Kernel, admit: &Admit) -> Result<()> {
    // Taken first, so that a grant which is being revoked is either seen to be over or has its addresses withdrawn.
    let mut names = lock(&kernel.names);
    let Some((record, run)) = enforcer.record(admit.run).and_then(|record| record.cgroup_id.map(|run| (record, run)))
    else {
        return Ok(());
    };
    let now = clock::since_boot_nanos();
    let until = now + admit.seconds.min(MAX_ADMIT_SECONDS) * 1_000_000_000;
    let ports = |sealed: &SealedManifest| sealed.ports_of(&admit.name).without_tcp(&admit.proxied_ports);
    let own = ports(&record.sealed);
    let granted = record.grants.iter().filter(|grant| grant.holds_at(now));
    let granted = granted
        .map(|grant| (ports(&record.sealed.widened([&grant.wish])).without(&own), until.min(grant.until_nanos), 1));
    let mut admissions = Vec::new();
    for (ports, until_nanos, by_grant) in granted.chain([(own.clone(), until, 0)]) {
        admissions.extend(ports.iter().map(|(protocol, first_port, last_port)| Admission {
            until_nanos,
            first_port,
            last_port,
            protocol: protocol.try_into().unwrap_or(0),
            by_grant,
        }));
    }
    let mut public = admit.addresses.iter().filter(|address| network::is_public(**address) && !admissions.is_empty());
    public.try_for_each(|address| names.admit(run, address.to_canonical(), &admissions, now))
}
