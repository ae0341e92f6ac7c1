//! Turns network rules into Landlock rules, which match only ports and not addresses.

use std::net::SocketAddrV4;
use std::ops::RangeInclusive;

use agsh_base::error::{Context as _, Error, Result};
use agsh_common::names::DNS_PORT;
use agsh_common::net::NetRule;
use agsh_common::net::flag::{CONNECT, LISTEN, TCP, UDP, V4, V6};
use agsh_policy::SealedManifest;
use agsh_sys::process;
use landlock::{ABI, Access as _, AccessNet, BitFlags, NetPort, RulesetCreated, RulesetCreatedAttr as _};

const EPHEMERAL_PORTS: &str = "/proc/sys/net/ipv4/ip_local_port_range";
const USES: [(u32, AccessNet); 4] = [
    (TCP | CONNECT, AccessNet::ConnectTcp),
    (TCP | LISTEN, AccessNet::BindTcp),
    (UDP | CONNECT, AccessNet::ConnectSendUdp),
    (UDP | LISTEN, AccessNet::BindUdp),
];

pub struct Ports {
    /// The allowed accesses, indexed by port. Empty if no rule grants an address.
    open: Vec<BitFlags<AccessNet>>,
    /// The union of the accesses over all ports.
    open_somewhere: BitFlags<AccessNet>,
    /// The accesses that every nonzero port allows.
    open_everywhere: BitFlags<AccessNet>,
}

impl Ports {
    pub fn new(sealed: &SealedManifest, proxy: Option<SocketAddrV4>) -> Result<Self> {
        let mut rules: Vec<_> = sealed.net_rules().map(|(_, _, rule)| rule).collect();
        let mut spans: Vec<_> = sealed.granted_names().map(|(_, _, span)| span).collect();
        // The run has no resolver of its own in this tier, so if it is granted host names, it must reach the host's DNS
        // server.
        if !spans.is_empty() {
            spans.extend([TCP, UDP].map(|protocol| (protocol, DNS_PORT, DNS_PORT)));
        }
        if let Some(proxy) = proxy {
            spans.push((TCP, proxy.port(), proxy.port()));
        }
        rules.extend(spans.into_iter().map(|(protocol, first_port, last_port)| NetRule {
            first_port,
            last_port,
            flags: protocol | CONNECT | V4 | V6,
            ..NetRule::default()
        }));
        let listens = rules.iter().any(|rule| !rule.denies() && rule.flags & LISTEN != 0);
        let ports = Self::of(&rules, &if listens { ephemeral_ports()? } else { 0..=0 });
        Ok(sealed.closed_ports().fold(ports, Self::without))
    }

    /// Closes a TCP port at every address, regardless of any grant.
    fn without(mut self, port: u16) -> Self {
        let tcp = AccessNet::ConnectTcp | AccessNet::BindTcp;
        if let Some(open) = self.open.get_mut(usize::from(port)) {
            open.remove(tcp);
        }
        self.open_everywhere.remove(tcp);
        self
    }

    /// Whether this kernel lets the run connect to `port`.
    pub fn is_open(&self, port: u16) -> bool {
        let rule = NetRule { first_port: port, last_port: port, flags: TCP | CONNECT, ..NetRule::default() };
        self.allows_any(&rule, process::landlock_abi().map_or(ABI::V1, ABI::from))
    }

    fn of(rules: &[NetRule], ephemeral: &RangeInclusive<u16>) -> Self {
        let mut open = Vec::new();
        for grant in rules.iter().filter(|rule| !rule.denies()) {
            open.resize(1 << 16, BitFlags::EMPTY);
            for (flags, access) in USES.into_iter().filter(|(flags, _)| grant.flags & flags == *flags) {
                let denies: Vec<_> = rules.iter().filter(|deny| overrides(deny, grant, flags)).collect();
                for port in ports(grant).filter(|port| !denies.iter().any(|deny| ports(deny).contains(port))) {
                    open[usize::from(port)] |= access | connect_access_for(access);
                }
            }
        }
        let open_somewhere = |open: &[BitFlags<AccessNet>]| open.iter().fold(BitFlags::EMPTY, |sum, port| sum | *port);
        if let Some(&port_zero) = open.first() {
            // A listener on port 0 gets an ephemeral port, and a UDP server replies to its clients' ephemeral ports.
            let mut on_ephemeral = open_somewhere(&open) & AccessNet::BindUdp | port_zero & AccessNet::BindTcp;
            on_ephemeral =
                on_ephemeral.iter().map(connect_access_for).fold(BitFlags::EMPTY, |sum, access| sum | access);
            for port in ephemeral.clone() {
                open[usize::from(port)] |= on_ephemeral;
            }
        }
        // Sending from an unbound UDP socket implicitly binds it to an ephemeral port.
        if open_somewhere(&open).contains(AccessNet::ConnectSendUdp) {
            open[0] |= AccessNet::BindUdp;
        }
        let open_everywhere = open.iter().skip(1).copied().reduce(|all, port| all & port).unwrap_or_default();
        Self { open_somewhere: open_somewhere(&open), open_everywhere, open }
    }

    pub fn has_tcp(&self) -> bool {
        self.open_somewhere.intersects(AccessNet::ConnectTcp | AccessNet::BindTcp)
    }

    pub fn has_udp(&self) -> bool {
        self.open_somewhere.intersects(AccessNet::ConnectSendUdp | AccessNet::BindUdp)
    }

    /// Returns the accesses that the ruleset should restrict: all that this ABI supports, except those that every port
    /// allows, which would take 65,536 rules.
    pub fn handled(&self, abi: ABI) -> BitFlags<AccessNet> {
        AccessNet::from_all(abi) & !self.open_everywhere
    }

    /// Whether the kernel lets the run make any of the accesses that `rule` describes, at some address.
    pub(crate) fn allows_any(&self, rule: &NetRule, abi: ABI) -> bool {
        USES.into_iter().filter(|(flags, _)| rule.flags & flags == *flags).any(|(flags, access)| {
            let has_sockets = if flags & TCP == 0 { self.has_udp() } else { self.has_tcp() };
            let is_open = |port| self.open[usize::from(port)].contains(access);
            has_sockets && (!self.handled(abi).contains(access) || ports(rule).any(is_open))
        })
    }

    pub fn grant(&self, ruleset: &mut RulesetCreated, abi: ABI) -> Result<()> {
        let handled = self.handled(abi);
        for (port, &open) in (0..=u16::MAX).zip(&self.open).filter(|(_, open)| open.intersects(handled)) {
            ruleset.add_rule(NetPort::new(port, open & handled)).context(format_args!("cannot grant port {port}"))?;
        }
        Ok(())
    }
}

fn ports(rule: &NetRule) -> RangeInclusive<u16> {
    rule.first_port..=rule.last_port
}

/// Returns the connect access that goes with a bind access, since a run may connect to its own listeners.
fn connect_access_for(access: AccessNet) -> AccessNet {
    match access {
        AccessNet::BindTcp => AccessNet::ConnectTcp,
        AccessNet::BindUdp => AccessNet::ConnectSendUdp,
        other => other,
    }
}

/// Whether `deny` forbids the access `flags` at every address of `grant`, on the ports that both cover.
fn overrides(deny: &NetRule, grant: &NetRule, flags: u32) -> bool {
    let flags = flags | grant.flags & (V4 | V6);
    let halves = |rule: &NetRule| [(rule.network.high, rule.mask.high), (rule.network.low, rule.mask.low)];
    let contains = |((outer, outer_mask), (inner, inner_mask)): ((u64, u64), (u64, u64))| {
        outer_mask & inner_mask == outer_mask && inner & outer_mask == outer
    };
    deny.denies() && deny.flags & flags == flags && halves(deny).into_iter().zip(halves(grant)).all(contains)
}

fn ephemeral_ports() -> Result<RangeInclusive<u16>> {
    let text = std::fs::read_to_string(EPHEMERAL_PORTS).context(format_args!("cannot read {EPHEMERAL_PORTS}"))?;
    match text.split_whitespace().map(str::parse).collect::<Vec<_>>()[..] {
        [Ok(first), Ok(last)] => Ok(first..=last),
        _ => Err(Error::new(format!("{EPHEMERAL_PORTS} does not hold two ports"))),
    }
}

#[cfg(test)]
mod tests {
    use agsh_common::net::Address;
    use agsh_common::net::flag::DENY;

    use super::*;

    fn rule(prefix: u32, ports: (u16, u16), flags: u32) -> NetRule {
        let mask = Address { high: u64::MAX, low: u64::MAX << (32 - prefix) };
        NetRule { network: Address::v4(0x7f00_0000), mask, first_port: ports.0, last_port: ports.1, flags: flags | V4 }
    }

    fn open_for(ports: &Ports, access: AccessNet) -> Vec<usize> {
        (0..ports.open.len()).filter(|&port| ports.open[port].contains(access)).collect()
    }

    #[test]
    fn a_deny_closes_a_port_only_if_it_covers_all_of_the_grant() {
        let wide = rule(8, (2, 2), TCP | CONNECT | DENY);
        let narrow = rule(32, (3, 3), TCP | CONNECT | DENY);
        let ports = Ports::of(&[wide, narrow, rule(24, (1, 3), TCP | CONNECT)], &(0..=0));
        assert_eq!(open_for(&ports, AccessNet::ConnectTcp), [1, 3]);
        assert!(!ports.allows_any(&wide, ABI::V4) && ports.allows_any(&narrow, ABI::V4));
        assert!(ports.allows_any(&wide, ABI::V2) && ports.has_tcp() && !ports.has_udp());
    }

    #[test]
    fn a_listener_on_any_free_port_can_be_reached() {
        let ports = Ports::of(&[rule(32, (0, 0), TCP | LISTEN)], &(50..=51));
        assert_eq!(open_for(&ports, AccessNet::BindTcp), [0]);
        assert_eq!(open_for(&ports, AccessNet::ConnectTcp), [0, 50, 51]);
    }
}
