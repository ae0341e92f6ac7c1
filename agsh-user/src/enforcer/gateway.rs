//! Opens a run's gateway, and admits to the kernel what its resolver has found.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, UdpSocket};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use agsh_common::names::{Admission, gateway_address};

use super::kernel::Kernel;
use super::messages::{Admit, Gateway, RunRecord};
use crate::clock;
use crate::error::{Doing as _, Error, Result, lock};
use crate::policy::{self, MAX_ADMIT_SECONDS};

/// Above the ports that the kernel hands out by itself, and over four times the number of runs.
const PORTS: RangeInclusive<u16> = 61_000..=65_535;

/// The sockets go to the worker, which keeps them open while the services are down. So no other process
/// can take their place, and the run's requests wait for a new broker.
pub fn open_reserved(kernel: &Kernel, run: u64) -> Result<(Gateway, Vec<OwnedFd>)> {
    let start = getrandom::u32().doing("choose a port")? as usize % PORTS.len();
    let mut names = lock(&kernel.names);
    for port in PORTS.cycle().skip(start).take(PORTS.len()) {
        let address = SocketAddrV4::new(Ipv4Addr::from_bits(gateway_address(port)), port);
        match TcpListener::bind(address).and_then(|tcp| Ok(vec![tcp.into(), UdpSocket::bind(address)?.into()])) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            Ok(_) if names.is_reserved(port) => {}
            bound => {
                let sockets =
                    bound.doing(format_args!("open the run's resolver at {address}, which needs loopback up"))?;
                names.reserve_gateway(run, port)?;
                return Ok((Gateway { address, password: None }, sockets));
            }
        }
    }
    Err(Error(format!("no port from {} up is free for the run's resolver", PORTS.start())))
}

/// Without the kernel's help any local process can connect, so the proxy asks for a password.
pub fn open_shared() -> Result<(Gateway, Vec<OwnedFd>)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).doing("open the run's proxy")?;
    let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, listener.local_addr().doing("open the run's proxy")?.port());
    let mut password = [0; 16];
    getrandom::fill(&mut password).doing("choose a password for the run's proxy")?;
    Ok((Gateway { address, password: Some(hex::encode(password)) }, vec![listener.into()]))
}

/// The broker says what a name resolved to. Which ports that opens, the run's own rules say.
pub fn admit(kernel: &Kernel, record: &RunRecord, admit: &Admit) -> Result<()> {
    let Some(run) = record.cgroup_id else { return Ok(()) };
    let now = clock::since_boot_nanos();
    let until_nanos = now + admit.seconds.min(MAX_ADMIT_SECONDS) * 1_000_000_000;
    let admissions: Vec<_> = (record.sealed.ports_of(&admit.name).without_tcp(&admit.proxied_ports).iter())
        .map(|(protocol, first_port, last_port)| Admission { until_nanos, first_port, last_port, protocol })
        .collect();
    let mut public = admit.addresses.iter().filter(|address| policy::is_public(**address) && !admissions.is_empty());
    public.try_for_each(|address| lock(&kernel.names).admit(run, address.to_canonical(), &admissions, now))
}
