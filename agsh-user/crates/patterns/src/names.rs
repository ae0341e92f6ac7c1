//! Host names, and rules about them.

use std::fmt;

use agsh_common::net::flag::{TCP, UDP};
use serde::{Deserialize, Serialize};

use crate::ports::{Ports, Range, show_range};

/// The length limits that DNS sets for a name and for one label.
const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;
/// The most labels in a pattern. Comparing two patterns tries every number of labels that both can match.
const MAX_PATTERN_LABELS: usize = 16;
/// The wildcard for exactly one label.
const ONE: &str = "*";
/// The wildcard for one or more labels.
const SEVERAL: &str = "**";

/// A normalized host name: lower-case ASCII, with no final dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct HostName(String);

impl HostName {
    pub fn parse(text: &str) -> Result<Self, String> {
        let name = labels(text, false)?.join(".");
        // Refuse names such as `127.1` and `0x7f000001`, which the C library would parse as addresses.
        match url::Host::parse(&name) {
            Ok(url::Host::Domain(_)) => Ok(Self(name)),
            _ => Err("a host name cannot end in a number; write an address in full, as in `10.0.0.2`".into()),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_localhost(&self) -> bool {
        self.0 == "localhost"
    }
}

impl TryFrom<String> for HostName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text)
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

fn labels(text: &str, wildcards: bool) -> Result<Vec<String>, String> {
    let label = |label: &str| match label {
        ONE | SEVERAL if wildcards => Ok(label.to_owned()),
        _ if wildcards && label.contains('*') => Err(
            "a wildcard must be a whole label; write `*.example.org` for one label, or `**.example.org` for several"
                .to_owned(),
        ),
        "" => Err("a host name cannot have an empty label; write `**.example.org` for all names under one".into()),
        _ => {
            let ascii = if label.is_ascii() {
                Ok(label.to_ascii_lowercase())
            } else {
                url::Host::parse(label).map(|host| host.to_string())
            };
            let plain =
                |ascii: &String| ascii.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
            let ascii = ascii.ok().filter(|ascii| plain(ascii) && ascii.len() <= MAX_LABEL_BYTES);
            ascii.ok_or_else(|| {
                format!(
                    "this is not a host name; use up to {MAX_LABEL_BYTES} letters, digits, `-` and `_` between its dots"
                )
            })
        }
    };
    let labels: Vec<_> = text.strip_suffix('.').unwrap_or(text).split('.').map(label).collect::<Result<_, _>>()?;
    if labels.iter().map(|label| label.len() + 1).sum::<usize>() > MAX_NAME_BYTES + 1 {
        return Err(format!("a host name has at most {MAX_NAME_BYTES} characters; shorten it"));
    }
    Ok(labels)
}

/// A host name pattern, in which `*` matches one label and a single `**` matches one or more.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NamePattern(Vec<String>);

impl NamePattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        let pattern = Self(labels(text, true)?);
        if pattern.0.len() > MAX_PATTERN_LABELS || pattern.0.iter().filter(|label| *label == SEVERAL).count() > 1 {
            return Err(format!(
                "this name is too involved; use up to {MAX_PATTERN_LABELS} labels, and `**` only once"
            ));
        }
        HostName::parse(&pattern.to_string().replace('*', "x"))?;
        Ok(pattern)
    }

    pub fn matches(&self, name: &HostName) -> bool {
        let labels: Vec<&str> = name.0.split('.').collect();
        self.at_length(labels.len())
            .is_some_and(|own| own.iter().zip(labels).all(|(own, label)| *own == ONE || *own == label))
    }

    pub fn is_localhost(&self) -> bool {
        self.0 == ["localhost"]
    }

    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    /// Expands `**` into `*` labels so that the pattern has exactly `length` labels. Returns `None` if it cannot.
    pub fn at_length(&self, length: usize) -> Option<Vec<&str>> {
        let extra = length.checked_sub(self.0.len())?;
        let spread =
            |label| if label == SEVERAL { std::iter::repeat_n(ONE, extra + 1) } else { std::iter::repeat_n(label, 1) };
        let labels: Vec<_> = self.labels().flat_map(spread).collect();
        (labels.len() == length).then_some(labels)
    }
}

impl TryFrom<String> for NamePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text)
    }
}

impl From<NamePattern> for String {
    fn from(pattern: NamePattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0.join("."))
    }
}

/// A range of ports on every host name that matches a pattern.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NameRule {
    pub pattern: NamePattern,
    pub range: Range,
    /// [`TCP`], [`UDP`] or both.
    pub protocols: u32,
}

impl NameRule {
    pub fn ports(&self) -> Ports {
        Ports::of(self.protocols, self.range)
    }
}

impl fmt::Display for NameRule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let scheme = match self.protocols {
            UDP => "udp://",
            TCP => "tcp://",
            _ => "",
        };
        write!(formatter, "{scheme}{}:{}", self.pattern, show_range(self.range))
    }
}
