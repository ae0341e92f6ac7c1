//! Parses and prints address rules, and subtracts them from one another for carve-outs and the ceiling check.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use agsh_common::net::flag::{CONNECT, DENY, LISTEN, TCP, UDP, V4, V6};
use agsh_common::net::{Address, NetRequest, NetRule};
use serde::{Deserialize, Serialize};

use crate::names::{HostName, NamePattern, NameRule};
use crate::ports::{EVERY_PORT, Ports, Range, parse_range, show_range};
use crate::target::Endpoint;

const PROTOCOLS: u32 = TCP | UDP;
const ACTIONS: u32 = CONNECT | LISTEN;
const USES: [(u32, &str); 4] = [(CONNECT, "connect"), (LISTEN, "listen"), (TCP, "tcp"), (UDP, "udp")];
pub const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const UNSPECIFIED: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];
const NO_PORT_ZERO: &str = "nothing can connect to port 0; write `*` for every port";
const NEEDS_BRACKETS: &str = "an IPv6 address needs brackets and a port, as in `[::1]:8080`";
/// The most blocks that a subtraction may produce. Each hole in a block can add one for every bit of an address.
pub const MAX_PIECES: usize = 2048;

/// A set of socket operations: some protocols and actions, on one IPv4 or IPv6 network and one range of ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    network: IpAddr,
    prefix: u32,
    ports: Range,
    /// A bit set of [`TCP`], [`UDP`], [`CONNECT`] and [`LISTEN`].
    uses: u32,
}

fn width(address: IpAddr) -> u32 {
    if address.is_ipv4() { 32 } else { 128 }
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().to_bits(),
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

impl Block {
    /// Returns the two blocks, IPv4 and IPv6, that cover every address, port and protocol for `action`.
    pub fn everything(action: u32) -> [Self; 2] {
        UNSPECIFIED.map(|network| Self { network, prefix: 0, ports: EVERY_PORT, uses: PROTOCOLS | action })
    }

    /// Returns the block for TCP connections to `ports` of one address.
    pub fn connect(address: IpAddr, ports: Range) -> Self {
        Self { network: address, prefix: width(address), ports, uses: TCP | CONNECT }
    }

    /// Returns this block with its ports replaced by `ports`.
    pub fn on(self, ports: Range) -> Self {
        Self { ports, ..self }
    }

    /// If the block covers connections to every address of its family, returns whether that family is IPv4, and the
    /// ports.
    pub fn ports_to_any_address(&self) -> Option<(bool, Ports)> {
        if self.prefix != 0 || self.uses & CONNECT == 0 {
            return None;
        }
        Some((self.network.is_ipv4(), Ports::of(self.uses, self.ports)))
    }

    /// Prints every field of the block. `Display` follows the syntax of a rule instead, which leaves some implicit.
    pub fn canonical(&self) -> String {
        let uses: Vec<_> = USES.iter().filter(|(bit, _)| self.uses & bit != 0).map(|(_, name)| *name).collect();
        format!("{} {}/{} {}-{}", uses.join(" "), self.network, self.prefix, self.ports.0, self.ports.1)
    }

    /// Parses the output of [`Self::canonical`].
    pub fn from_canonical(text: &str) -> Option<Self> {
        let mut words = text.rsplit(' ');
        let (first, last) = words.next()?.split_once('-')?;
        let (network, prefix) = words.next()?.split_once('/')?;
        let uses =
            words.map(|word| USES.iter().find(|(_, name)| *name == word).map(|(bit, _)| bit)).sum::<Option<u32>>()?;
        Some(Self {
            network: network.parse().ok()?,
            prefix: prefix.parse().ok()?,
            ports: (first.parse().ok()?, last.parse().ok()?),
            uses,
        })
    }

    /// Parses one address rule. `actions` is [`CONNECT`], [`LISTEN`], or both for a deny rule.
    pub fn parse(text: &str, actions: u32) -> Result<Vec<Self>, String> {
        let (protocol, host, ports) = split(text)?;
        let ports = parse_range(ports)?;
        if actions == CONNECT && ports == (0, 0) {
            return Err(NO_PORT_ZERO.into());
        }
        let protocols = protocol.unwrap_or(if actions == ACTIONS { PROTOCOLS } else { TCP });
        let block = |network, prefix, actions| Self { network, prefix, ports, uses: protocols | actions };
        let single = |address, actions| block(address, width(address), actions);
        if is_localhost(host) {
            return Ok(LOOPBACKS.map(|address| single(address, actions)).into());
        }
        let (address, prefix) = parse_network(host)?;
        if let Some(prefix) = prefix {
            let block = block(address, prefix, actions);
            if !block.is_valid() {
                let network = block.with_bits(bits(address) & block.mask()).network;
                return Err(format!("the address has bits set past /{prefix}; write {network}, or drop the prefix"));
            }
            return Ok(vec![block]);
        }
        let loopback = LOOPBACKS[usize::from(address.is_ipv6())];
        Ok(match actions {
            _ if !address.is_unspecified() => vec![single(address, actions)],
            LISTEN if address.is_ipv4() => vec![block(address, 0, LISTEN)],
            LISTEN => UNSPECIFIED.map(|network| block(network, 0, LISTEN)).into(),
            CONNECT => vec![single(loopback, CONNECT)],
            _ => vec![single(loopback, CONNECT), single(address, LISTEN)],
        })
    }

    pub fn is_valid(&self) -> bool {
        self.prefix <= width(self.network)
            && bits(self.network) & !self.mask() == 0
            && self.ports.0 <= self.ports.1
            && self.uses & !(PROTOCOLS | ACTIONS) == 0
    }

    fn mask(&self) -> u128 {
        u128::MAX.unbounded_shl(width(self.network).saturating_sub(self.prefix))
    }

    fn with_bits(self, bits: u128) -> Self {
        let v6 = Ipv6Addr::from_bits(bits);
        Self { network: if self.network.is_ipv4() { v6.to_canonical() } else { v6.into() }, ..self }
    }

    pub fn to_rule(self, deny: bool) -> NetRule {
        NetRule {
            network: self.network.into(),
            mask: IpAddr::V6(Ipv6Addr::from_bits(self.mask())).into(),
            first_port: self.ports.0,
            last_port: self.ports.1,
            flags: self.uses | if self.network.is_ipv4() { V4 } else { V6 } | if deny { DENY } else { 0 },
        }
    }

    pub fn contains(&self, request: &NetRequest) -> bool {
        self.to_rule(false).matches(request)
    }

    /// Describes one operation that the block covers, such as `connect to 10.0.0.1:80`.
    pub fn example(&self) -> String {
        let action = if self.uses & CONNECT == 0 { "listen on" } else { "connect to" };
        let inner = self.with_bits(bits(self.network) | (!self.mask() & 1));
        let port = self.ports.0.max(1).min(self.ports.1);
        format!("{action} {}{}", scheme(self.uses & TCP == 0), SocketAddr::new(inner.network, port))
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.network.is_ipv4() == other.network.is_ipv4()
            && (bits(self.network) ^ bits(other.network)) & self.mask() & other.mask() == 0
            && self.ports.0 <= other.ports.1
            && other.ports.0 <= self.ports.1
            && [PROTOCOLS, ACTIONS].iter().all(|group| self.uses & other.uses & group != 0)
    }

    /// Pushes the pieces of the block that lie outside `hole`, by cutting along one dimension at a time.
    fn cut(mut self, hole: &Self, pieces: &mut Vec<Self>) {
        if !self.overlaps(hole) {
            pieces.push(self);
            return;
        }
        for group in [PROTOCOLS, ACTIONS] {
            let outside = self.uses & group & !hole.uses;
            if outside != 0 {
                pieces.push(Self { uses: self.uses & !group | outside, ..self });
                self.uses &= !outside;
            }
        }
        if self.ports.0 < hole.ports.0 {
            pieces.push(Self { ports: (self.ports.0, hole.ports.0 - 1), ..self });
            self.ports.0 = hole.ports.0;
        }
        if self.ports.1 > hole.ports.1 {
            pieces.push(Self { ports: (hole.ports.1 + 1, self.ports.1), ..self });
            self.ports.1 = hole.ports.1;
        }
        while self.prefix < hole.prefix {
            self.prefix += 1;
            let other_half = 1 << (width(self.network) - self.prefix);
            pieces.push(self.with_bits(bits(hole.network) & self.mask() ^ other_half));
        }
    }
}

/// Subtracts `holes` from `blocks`. Returns `None` if the result needs more than [`MAX_PIECES`] blocks.
pub fn subtract<'a>(mut blocks: Vec<Block>, holes: impl IntoIterator<Item = &'a Block>) -> Option<Vec<Block>> {
    for hole in holes {
        for block in std::mem::take(&mut blocks) {
            block.cut(hole, &mut blocks);
        }
        if blocks.len() > MAX_PIECES {
            return None;
        }
    }
    Some(blocks)
}

fn scheme(udp: bool) -> &'static str {
    if udp { "udp://" } else { "" }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // A deny without a scheme covers both protocols, so a deny of only TCP must print its scheme.
        let marked = self.uses == TCP | ACTIONS;
        f.write_str(if marked { "tcp://" } else { scheme(self.uses & TCP == 0) })?;
        match self.network {
            IpAddr::V4(v4) => write!(f, "{v4}")?,
            IpAddr::V6(v6) => write!(f, "[{v6}]")?,
        }
        if self.prefix < width(self.network) {
            write!(f, "/{}", self.prefix)?;
        }
        write!(f, ":{}", show_range(self.ports))
    }
}

/// Prints the request's protocol, address and port in the syntax of a rule.
pub fn describe(request: &NetRequest) -> String {
    let scheme = scheme(request.flags & UDP != 0);
    match IpAddr::from(request.address) {
        IpAddr::V4(v4) => format!("{scheme}{v4}:{}", request.port),
        IpAddr::V6(v6) => format!("{scheme}[{v6}]:{}", request.port),
    }
}

/// Parses one address and port. `localhost` is taken as 127.0.0.1.
pub fn parse_request(text: &str, listen: bool) -> Result<NetRequest, String> {
    let (protocol, host, port) = split(text)?;
    let network = if is_localhost(host) { (LOOPBACKS[0], None) } else { parse_network(host)? };
    let ((address, None), Ok(port)) = (network, port.parse()) else {
        return Err("name one address and one port from 0 to 65535, as in `127.0.0.1:8080`".into());
    };
    let request = if listen { NetRequest::listen } else { NetRequest::connect };
    Ok(request(protocol.unwrap_or(TCP), Address::from(address), port))
}

/// Parses an address or a network that has no port, into blocks for TCP connections to all of its ports.
pub fn parse_bare(network: &str) -> Result<Vec<Block>, String> {
    let needs_brackets = network.matches(':').count() > 1 && !network.starts_with('[');
    Block::parse(&if needs_brackets { format!("[{network}]:*") } else { format!("{network}:*") }, CONNECT)
}

/// Parses a protocol, a name or an address, and one port.
pub fn parse_destination(text: &str) -> Result<(u32, Endpoint, u16), String> {
    let (protocol, host, port) = split(text)?;
    let port = port.parse().map_err(|_| "name one host and one port from 0 to 65535, as in `example.org:443`")?;
    if host.contains(':') && !host.starts_with('[') {
        return Err(NEEDS_BRACKETS.into());
    }
    Ok((protocol.unwrap_or(TCP), Endpoint::parse(host)?, port))
}

/// Parses a rule about host names. Returns `None` for a rule about addresses, which [`Block::parse`] handles.
pub fn parse_names(text: &str, actions: u32) -> Result<Option<NameRule>, String> {
    let (protocol, host, ports) = split(text)?;
    let is_name = host.contains(|c: char| c.is_alphabetic() || c == '*') && !host.contains([':', '[', '/']);
    if !is_name || actions == LISTEN || host == "*" || is_localhost(host) {
        return Ok(None);
    }
    let range = parse_range(ports)?;
    if range == (0, 0) {
        return Err(NO_PORT_ZERO.into());
    }
    let protocols = protocol.unwrap_or(if actions == ACTIONS { PROTOCOLS } else { TCP });
    let pattern = NamePattern::parse(host)?;
    // A pattern such as `*.` would print as `*`, which reads as "every address" but matches only one-label names.
    if pattern.labels().eq(["*"]) {
        return Err("write `*` for every address, or `**` for every name".into());
    }
    Ok(Some(NameRule { pattern, range, protocols }))
}

/// Whether `host` is `localhost`, in any letter case and with or without a final dot.
fn is_localhost(host: &str) -> bool {
    HostName::parse(host).is_ok_and(|name| name.is_localhost())
}

/// Splits a rule into its protocol, its host and its ports.
fn split(text: &str) -> Result<(Option<u32>, &str, &str), String> {
    let (protocol, rest) = match text.split_once("://") {
        None => (None, text),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("tcp") => (Some(TCP), rest),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("udp") => (Some(UDP), rest),
        Some(_) => {
            return Err(
                "only `tcp://` and `udp://` can mark a rule; write HOST:PORT, or put the URL under [[net.http]]".into(),
            );
        }
    };
    match rest.rsplit_once(':') {
        Some((host, ports)) if !ports.contains(']') => Ok((protocol, host, ports)),
        _ => Err("the port is missing; write HOST:PORT, or HOST:* for every port".into()),
    }
}

fn parse_network(host: &str) -> Result<(IpAddr, Option<u32>), String> {
    // People write both `[fe80::/10]` and `[fe80::]/10`, so accept either.
    let bracketed = host.strip_prefix('[').filter(|rest| rest.contains(']')).map(|rest| rest.replacen(']', "", 1));
    let bare = bracketed.as_deref().unwrap_or(host);
    let (address, prefix) = match bare.split_once('/') {
        Some((address, prefix)) => (address, Some(prefix)),
        None => (bare, None),
    };
    let address: IpAddr = match address.parse() {
        Ok(address) if bracketed.is_some() || !host.contains(':') => address,
        _ if bracketed.is_none() && host.contains(':') => {
            return Err(NEEDS_BRACKETS.into());
        }
        _ if host == "*" || host.is_empty() => {
            return Err("say which hosts; write `localhost`, `**` for every name, or `0.0.0.0/0` and `[::]/0` \
                        for every address"
                .into());
        }
        _ if bracketed.is_none() && address.contains(char::is_alphabetic) => {
            return Err("this takes an address, not a name; write one such as `127.0.0.1`, or `localhost`".into());
        }
        _ => return Err(format!("`{address}` is not an IP address; write one such as `10.0.0.2` or `[::1]`")),
    };
    let Some(prefix) = prefix else { return Ok((address.to_canonical(), None)) };
    let prefix = prefix.parse().ok().filter(|&prefix| prefix <= width(address));
    let prefix: u32 = prefix.ok_or_else(|| format!("the prefix length must be from 0 to {}", width(address)))?;
    // Convert an IPv4-mapped IPv6 network to the IPv4 network that it stands for.
    let canonical = address.to_canonical();
    Ok(match prefix.checked_sub(width(address) - width(canonical)) {
        Some(prefix) => (canonical, Some(prefix)),
        None => (address, Some(prefix)),
    })
}
