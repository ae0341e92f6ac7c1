//! The flags that add rights to one run.

use std::path::PathBuf;

use agsh_policy::{Body, Endpoint, HttpRule, HttpRuleSpec, Source};
use agsh_project::Rules;
use agsh_sys::path::normalize;
use anyhow::anyhow;

const NAME: &str = "the command line";

#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
pub struct OneOffRights {
    /// Also let the run read this file or directory. Can be repeated.
    #[arg(long = "allow-read", value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Also let the run change this file or directory. Can be repeated.
    #[arg(long = "allow-write", value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Also let the run connect to HOST:PORT, to port 443 of HOST, or send any request to a URL. Can be repeated.
    #[arg(long = "allow-net", value_name = "HOST")]
    net: Vec<String>,
}

impl OneOffRights {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Each path is taken as it is, with no wildcard, and relative to the current directory.
    pub(crate) fn role(&self) -> anyhow::Result<(Source, Body)> {
        let absolute = |path: &PathBuf| std::path::absolute(path).map(|path| normalize(&path));
        let mut rules = Rules {
            read: self.read.iter().map(absolute).collect::<Result<_, _>>()?,
            write: self.write.iter().map(absolute).collect::<Result<_, _>>()?,
            ..Rules::default()
        };
        for given in &self.net {
            if given.starts_with("https://") || given.starts_with("http://") {
                let url = if given.ends_with('/') { format!("{given}**") } else { given.clone() };
                let rule = HttpRuleSpec { origin: NAME.into(), url, methods: vec!["*".into()], ..Default::default() };
                rules.http.push(HttpRule::try_from(rule).map_err(|problem| anyhow!("in --allow-net, {problem}"))?);
            } else if let Ok(host) = Endpoint::parse(given) {
                rules.connect.insert(format!("{host}:443"));
            } else {
                rules.connect.insert(if given.contains(':') { given.clone() } else { format!("{given}:443") });
            }
        }
        rules.into_role(NAME)
    }
}
