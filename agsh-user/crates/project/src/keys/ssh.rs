//! git over ssh to the workspace's own remotes, and signing with an ssh key.

use std::collections::BTreeSet;
use std::fmt::Write as _;
use std::io::Read as _;
use std::path::{Path, PathBuf};

use agsh_policy::network::is_public;
use anyhow::{Context as _, ensure};

use crate::keys::access::Keys;
use crate::keys::git::Git;
use crate::project::Project;
use crate::tool::Tool;

const MAX_PUBLIC_KEY_BYTES: u64 = 16 << 10;
/// The settings that are copied as ssh prints them. None of them names a program or a file.
const COPIED: [&str; 6] = ["hostname", "port", "user", "hostkeyalias", "identitiesonly", "stricthostkeychecking"];

/// The server in a remote's URL, by the name that the user's ssh settings know.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Server<'a> {
    host: &'a str,
    user: Option<&'a str>,
    port: Option<&'a str>,
}

impl<'a> Server<'a> {
    /// Takes `ssh://[USER@]HOST[:PORT]/PATH` or `[USER@]HOST:PATH`.
    fn of(url: &'a str) -> Option<Self> {
        let authority = match url.split_once("://") {
            Some((scheme, rest)) => rest.split('/').next().filter(|_| scheme.contains("ssh"))?,
            None => url.split_once(':')?.0,
        };
        let (user, rest) = authority.split_once('@').map_or((None, authority), |(user, rest)| (Some(user), rest));
        let (host, port) = rest.split_once(':').map_or((rest, None), |(host, port)| (host, Some(port)));
        // These words reach ssh's command line, and from there perhaps a `Match exec` of the user's.
        let is_plain = |word: &str| {
            word.starts_with(char::is_alphanumeric)
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        [Some(host), user, port].into_iter().flatten().all(is_plain).then_some(Self { host, user, port })
    }
}

pub(super) fn add_remotes(keys: &mut Keys, project: &Project, git: &Git) -> anyhow::Result<()> {
    let urls = git.remote_urls();
    let servers: BTreeSet<_> = urls.iter().filter_map(|url| Server::of(url)).collect();
    if servers.is_empty() {
        return Ok(());
    }
    let ssh = Tool::find(project, &["ssh"]).context("ssh is not in your PATH")?;
    let keygen = Tool::find(project, &["ssh-keygen"]).context("ssh-keygen is not in your PATH")?;
    let mut config = String::new();
    let mut known_hosts = String::new();
    for server in &servers {
        let options = [("-l", server.user), ("-p", server.port)];
        let mut arguments: Vec<_> = options.into_iter().filter_map(|(flag, it)| Some([flag, it?])).flatten().collect();
        // ssh takes the home directory from the user's account, and not from HOME.
        let own_config = project.home.join(".ssh/config").to_string_lossy().into_owned();
        if Path::new(&own_config).exists() {
            arguments.extend(["-F", &own_config]);
        }
        arguments.extend(["-G", server.host]);
        let settings = ssh.output(&arguments)?;
        let all = |key: &'static str| settings.lines().filter_map(move |it| it.strip_prefix(key)?.strip_prefix(' '));
        let get = |key: &'static str| all(key).next().unwrap_or_default();
        if !get("proxycommand").is_empty() || !get("proxyjump").is_empty() {
            keys.warnings.push(format!("ssh reaches {} through a proxy, which a run cannot use", server.host));
            continue;
        }
        let (host, port) = (get("hostname"), get("port"));
        grant_connection(keys, host, port);

        let _ = writeln!(config, "Host {}", server.host);
        for key in COPIED.into_iter().filter(|key| !get(key).is_empty()) {
            let _ = writeln!(config, "  {key} {}", get(key));
        }
        let agent = keys.grant_socket(project, &expand(project, get("identityagent")));
        if let Some(socket) = &agent {
            let _ = writeln!(config, "  IdentityAgent \"{socket}\"");
        } else if !keys.rules.env.contains_key("SSH_AUTH_SOCK") {
            keys.warnings.push(format!("no ssh agent is running for {}; start one, and run ssh-add", server.host));
        }
        for key in all("identityfile").filter_map(|file| public_key(&expand(project, file))) {
            let file = keys.add_file(&format!("public-{}", keys.files.len()), key);
            let _ = writeln!(config, "  IdentityFile \"{file}\"");
        }
        let usual_name = if port == "22" { host.into() } else { format!("[{host}]:{port}") };
        let name = all("hostkeyalias").next().unwrap_or(&usual_name);
        let files = get("userknownhostsfile").split(' ').chain(get("globalknownhostsfile").split(' '));
        for file in files.map(|file| expand(project, file)).chain([project.home.join(".ssh/known_hosts")]) {
            known_hosts += &keygen.output(&["-F", name, "-f", &file.to_string_lossy()]).unwrap_or_default();
        }
    }
    let known_hosts = keys.add_file("known_hosts", known_hosts);
    let _ = write!(
        config,
        "Host *\n  UserKnownHostsFile \"{known_hosts}\"\n  GlobalKnownHostsFile /dev/null\n  \
         IdentityFile /dev/null/none\n  UpdateHostKeys no\n"
    );
    let config = keys.add_file("ssh_config", config).replace('\'', r"'\''");
    keys.rules.env.insert("GIT_SSH_COMMAND".into(), format!("ssh -F '{config}'"));
    Ok(())
}

/// A name that resolves to a private address needs a rule for that address too.
fn grant_connection(keys: &mut Keys, host: &str, port: &str) {
    let is_ipv6 = host.contains(':');
    keys.rules.connect.insert(if is_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") });
    let addresses = std::net::ToSocketAddrs::to_socket_addrs(&(host, port.parse().unwrap_or_default()));
    let private = addresses.into_iter().flatten().filter(|address| !is_public(address.ip()));
    keys.rules.connect.extend(private.map(|address| address.to_string()));
}

pub(super) fn add_signing(keys: &mut Keys, project: &Project, git: &Git) -> anyhow::Result<()> {
    let Some(setting) = git.get("user.signingkey") else { return Ok(()) };
    let literal = type_and_key(setting.strip_prefix("key::").unwrap_or(&setting));
    let key = literal.or_else(|| public_key(&expand(project, &setting)));
    let key =
        key.context("git's user.signingkey names no public key, and no private key with a .pub file beside it")?;
    keys.rules.env.insert("GIT_CONFIG_PARAMETERS".into(), format!("'user.signingkey=key::{key}'"));
    ensure!(
        keys.rules.env.contains_key("SSH_AUTH_SOCK"),
        "no ssh agent is running to sign; start one, and run ssh-add"
    );
    Ok(())
}

fn expand(project: &Project, path: &str) -> PathBuf {
    path.strip_prefix("~/").map_or_else(|| Path::new("/").join(path), |beneath| project.home.join(beneath))
}

/// Returns the public key that is in `file` or beside it.
fn public_key(file: &Path) -> Option<String> {
    let file =
        if file.extension().is_some_and(|it| it == "pub") { file.into() } else { file.with_added_extension("pub") };
    let opened = file.is_file().then(|| std::fs::File::open(file).ok())??;
    type_and_key(&std::io::read_to_string(opened.take(MAX_PUBLIC_KEY_BYTES)).ok()?)
}

/// Returns a public key without its comment. Any other text gives nothing, so no private key is ever copied.
fn type_and_key(text: &str) -> Option<String> {
    let mut words = text.split_whitespace();
    let kind = words.next().filter(|kind| ["ssh-", "ecdsa-", "sk-"].iter().any(|start| kind.starts_with(start)))?;
    let key = format!("{kind} {}", words.next().filter(|key| key.starts_with("AAAA"))?);
    key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b" +/=-@.".contains(&byte)).then_some(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_ssh_url_names_a_server() {
        let server = |host, user, port| Some(Server { host, user, port });
        assert_eq!(Server::of("git@example.org:a/b.git"), server("example.org", Some("git"), None));
        assert_eq!(Server::of("ssh://work:2222/a"), server("work", None, Some("2222")));
        for url in ["https://example.org/a", "/srv/a:b", "../a", "-oProxyCommand=x:a", "ssh://a`id`/b", "$(id)@a:b"] {
            assert_eq!(Server::of(url), None, "{url}");
        }
    }

    #[test]
    fn only_a_public_key_is_copied() {
        assert_eq!(type_and_key("ssh-ed25519 AAAAC3+/= me's key\r\n").unwrap(), "ssh-ed25519 AAAAC3+/=");
        for text in ["-----BEGIN OPENSSH PRIVATE KEY-----\nAAAA", "ssh-rsa AAAA'x", "ssh-password secret"] {
            assert_eq!(type_and_key(text), None);
        }
    }
}
