//! The user's `changes.toml`, which sets the store's limits.

use std::path::Path;
use std::time::Duration;

use agsh_policy::Source;
use agsh_policy::limits::{parse_seconds, parse_size};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

const FILE_NAME: &str = "changes.toml";

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub enabled: bool,
    #[serde(deserialize_with = "duration")]
    pub max_age: Duration,
    #[serde(deserialize_with = "size")]
    pub max_size: u64,
    #[serde(deserialize_with = "size")]
    pub max_file_size: u64,
    /// The names of further directories that can be rebuilt.
    #[serde(deserialize_with = "names")]
    pub rebuildable: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            enabled: true,
            max_age: Duration::from_hours(30 * 24),
            max_size: 4 << 30,
            max_file_size: 64 << 20,
            rebuildable: Vec::new(),
        }
    }
}

impl Settings {
    /// Reads the file in agsh's configuration directory `config`, if it has one.
    pub fn load(config: &Path) -> anyhow::Result<Self> {
        let path = config.join(FILE_NAME);
        if !path.exists() {
            return Ok(Self::default());
        }
        Ok(Source::read(&path)?.parse()?)
    }

    /// How many bytes one workspace may take at the start of a run, and how many more that run may add.
    pub(crate) fn room(&self) -> u64 {
        self.max_size / 2
    }
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    parse_seconds(&String::deserialize(deserializer)?).map(Duration::from_secs).map_err(D::Error::custom)
}

fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let bytes = parse_size(&String::deserialize(deserializer)?.trim().to_ascii_lowercase());
    bytes.ok_or_else(|| D::Error::custom("write a size with a unit, such as 500MiB or 10GiB"))
}

fn names<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::<String>::deserialize(deserializer)?;
    let names: Vec<String> = names.iter().map(|name| name.trim_end_matches('/').into()).collect();
    if names.iter().any(|name| name.is_empty() || name.contains(['/', '*'])) {
        return Err(D::Error::custom("write the plain names of directories, such as \"dist\""));
    }
    Ok(names)
}
