//! Sets of TCP and UDP ports.

use agsh_common::net::flag::{TCP, UDP};

/// An inclusive range of ports.
pub type Range = (u16, u16);
pub const EVERY_PORT: Range = (0, u16::MAX);

pub fn parse_range(text: &str) -> Result<Range, String> {
    if text == "*" {
        return Ok(EVERY_PORT);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok((first, last)),
        _ => Err(format!("`{text}` is not a port; write a number up to 65535, a range such as 3000-3999, or `*`")),
    }
}

pub fn show_range(range: Range) -> String {
    match range {
        EVERY_PORT => "*".into(),
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    }
}

/// A set of ports, stored as disjoint ranges of (protocol, first port, last port).
#[derive(Clone, Debug, Default)]
pub struct Ports(Vec<(u32, u16, u16)>);

impl Ports {
    pub fn of(protocols: u32, (first, last): Range) -> Self {
        let protocols = [TCP, UDP].into_iter().filter(|protocol| protocols & protocol != 0 && first <= last);
        Self(protocols.map(|protocol| (protocol, first, last)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns each range as (protocol, first port, last port).
    pub fn iter(&self) -> impl Iterator<Item = (u32, u16, u16)> {
        self.0.iter().copied()
    }

    pub fn contains(&self, protocol: u32, port: u16) -> bool {
        self.iter().any(|(own, first, last)| own == protocol && (first..=last).contains(&port))
    }

    /// Returns the union.
    pub fn with(self, other: Self) -> Self {
        [self, other].into_iter().collect()
    }

    /// Returns the difference.
    pub fn without(self, holes: &Self) -> Self {
        let mut ranges = self.0;
        for (hole_protocol, hole_first, hole_last) in holes.iter() {
            for (protocol, first, last) in std::mem::take(&mut ranges) {
                if protocol != hole_protocol || last < hole_first || hole_last < first {
                    ranges.push((protocol, first, last));
                    continue;
                }
                if first < hole_first {
                    ranges.push((protocol, first, hole_first - 1));
                }
                if hole_last < last {
                    ranges.push((protocol, hole_last + 1, last));
                }
            }
        }
        Self(ranges)
    }

    /// Returns the intersection.
    pub fn within(self, other: &Self) -> Self {
        let outside = self.clone().without(other);
        self.without(&outside)
    }

    pub fn without_tcp(self, holes: &[u16]) -> Self {
        self.without(&holes.iter().map(|&port| Self::of(TCP, (port, port))).collect())
    }
}

impl FromIterator<Self> for Ports {
    fn from_iter<I: IntoIterator<Item = Self>>(sets: I) -> Self {
        let mut ranges: Vec<_> = sets.into_iter().flat_map(|set| set.0).collect();
        ranges.sort_unstable();
        ranges.dedup_by(|later, earlier| {
            let touches = later.0 == earlier.0 && later.1 <= earlier.2.saturating_add(1);
            if touches {
                earlier.2 = earlier.2.max(later.2);
            }
            touches
        });
        Self(ranges)
    }
}
