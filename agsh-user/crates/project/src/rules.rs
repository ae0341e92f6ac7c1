//! Rules that agsh works out at a start, in the form of one more role.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use agsh_policy::{Body, HttpRule, Pattern, Source};
use serde_json::json;

/// An address that the user has set may lead to these, as a company's gateway or registry does.
pub const PRIVATE_NETWORKS: [&str; 6] =
    ["10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "[fc00::]/7"];

#[derive(Default)]
pub struct Rules {
    pub read: BTreeSet<PathBuf>,
    pub write: BTreeSet<PathBuf>,
    pub exec: BTreeSet<PathBuf>,
    pub unix: BTreeSet<PathBuf>,
    pub unguard: BTreeSet<PathBuf>,
    /// Each as `HOST:PORT`.
    pub connect: BTreeSet<String>,
    pub http: Vec<HttpRule>,
    pub env: BTreeMap<String, String>,
}

impl Rules {
    /// `name` stands in place of a file's name wherever a rule is cited.
    pub fn into_role(self, name: &str) -> anyhow::Result<(Source, Body)> {
        let literals =
            |paths: &BTreeSet<PathBuf>| paths.iter().map(|path| Pattern::literal(path).to_string()).collect::<Vec<_>>();
        let manifest = json!({
            "version": 1,
            "unguard": literals(&self.unguard),
            "fs": { "read": literals(&self.read), "write": literals(&self.write) },
            "exec": { "allow": literals(&self.exec) },
            "net": { "unix": literals(&self.unix), "connect": self.connect },
            "env": { "set": self.env },
        });
        let source = Source::new(name.into(), &toml::to_string(&manifest)?);
        let mut body = source.manifest()?;
        body.lists.retain(|_, entries| !entries.is_empty());
        body.http = Some(self.http);
        Ok((source, body))
    }
}
