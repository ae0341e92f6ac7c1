//! Go's module proxies and its checksum database.

use std::path::{Path, PathBuf};

use agsh_policy::Target;
use anyhow::Context as _;
use url::{Host, Position, Url};

use crate::project::Project;
use crate::registries::manager::{Found, Manager, Registry, Settings, moved_or};
use crate::tool::Tool;

const PROXY: &str = "GOPROXY";
const CHECKSUMS: &str = "GOSUMDB";

pub(super) struct Go;

impl Manager for Go {
    fn programs(&self) -> &'static [&'static str] {
        &["go"]
    }

    fn variables(&self) -> &'static [&'static str] {
        &[PROXY, CHECKSUMS, "GOENV", "GOROOT"]
    }

    fn files(&self, project: &Project) -> Vec<PathBuf> {
        vec![
            moved_or(project, "XDG_CONFIG_HOME", ".config").join("go/env"),
            moved_or(project, "GOENV", ".config/go/env"),
        ]
    }

    fn ask(&self, project: &Project) -> anyhow::Result<Vec<Found>> {
        let go = Tool::find(project, self.programs()).context("go is gone")?.with("GOTOOLCHAIN", "local");
        let answer = go.output(&["env", PROXY, CHECKSUMS])?;
        let (proxies, checksums) = answer.split_once('\n').context("go printed no settings")?;
        let proxies = proxies.split([',', '|']).filter_map(|url| Found::at(PROXY, url));
        let mut found: Vec<_> = proxies.map(|found| found.or_netrc(project)).collect();
        // The setting is `off`, or `NAME[+KEY] [URL]`.
        match checksums.split_whitespace().collect::<Vec<_>>()[..] {
            [] | ["off"] => {}
            [name] => {
                found.extend(name.split('+').next().and_then(|host| Found::at(CHECKSUMS, &format!("https://{host}"))));
            }
            [.., url] => found.extend(Found::at(CHECKSUMS, url)),
        }
        Ok(found)
    }

    fn settings(&self, registries: &[Registry], _cache: &Path) -> Settings {
        let proxies = registries.iter().filter(|registry| registry.name == PROXY);
        let mut settings = Settings::default();
        let urls: Vec<_> =
            proxies.filter_map(|registry| through_proxy(&registry.url)).chain(["direct".into()]).collect();
        settings.env.insert(PROXY.into(), urls.join(","));
        if registries.iter().all(|registry| registry.name != CHECKSUMS) {
            settings.env.insert(CHECKSUMS.into(), "off".into());
        }
        settings
    }
}

/// Go uses no proxy for a loopback host, unless a final dot keeps it from recognizing the host.
fn through_proxy(url: &str) -> Option<String> {
    let parsed = Url::parse(url).ok()?;
    let is_loopback = Target::parse(url).ok()?.origin.host.is_loopback();
    let dot = if is_loopback && !matches!(parsed.host()?, Host::Ipv6(_)) { "." } else { "" };
    let rest = parsed[Position::AfterHost..].trim_end_matches('/');
    Some(format!("{}{dot}{rest}", &parsed[..Position::AfterHost]))
}
