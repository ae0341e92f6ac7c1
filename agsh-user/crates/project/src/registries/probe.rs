//! Asks a registry where its packages' files are, since many keep them on another host.
//!
//! This uses the user's curl, which knows their proxy and their trusted certificates.

use url::Url;

use crate::project::Project;
use crate::registries::manager::{Found, Manager};
use crate::tool::Tool;

const MAX_SECONDS: &str = "5";
const MAX_REDIRECTS: usize = 3;

struct Reply {
    body: String,
    redirect: Option<Url>,
}

/// Adds the places of a sample package's file to the registry's prefixes. Returns nothing if a server did not answer.
pub(super) fn add_file_prefixes(project: &Project, manager: &dyn Manager, found: &mut Found) -> Option<()> {
    let Some(sample) = manager.sample_page() else { return Some(()) };
    let curl = Tool::find(project, &["curl"])?;
    let registry = Url::parse(&found.registry.url).ok()?;
    let mut url = registry.join(sample).ok()?;
    let mut is_page = true;
    for _ in 0..=MAX_REDIRECTS + 1 {
        let is_own = url.origin() == registry.origin();
        let reply = request(&curl, &url, is_page, found.authorization.as_deref().filter(|_| is_own))?;
        let next = match reply.redirect {
            None if std::mem::take(&mut is_page) => manager.link_in(&reply.body).and_then(|link| url.join(&link).ok()),
            redirect => redirect,
        };
        let Some(next) = next.filter(|next| may_lead_to(&registry, next)) else { break };
        let prefixes = &mut found.registry.prefixes;
        if !prefixes.iter().any(|prefix| next.as_str().starts_with(prefix)) {
            prefixes.push(prefix_of(&next, &registry)?);
        }
        url = next;
    }
    Some(())
}

/// A registry on another machine must not lead this request, or the run, to a server on this one or to a bare address.
fn may_lead_to(registry: &Url, next: &Url) -> bool {
    let is_public_name = next.domain().is_some_and(|name| !name.trim_end_matches('.').ends_with("localhost"));
    next.username().is_empty() && (next.host() == registry.host() || (next.scheme() == "https" && is_public_name))
}

/// Returns the top directory of `file` that it does not share with the registry's own URL. On the registry's host the
/// token is sent, and there it may also open what is not a package.
fn prefix_of(file: &Url, registry: &Url) -> Option<String> {
    let mut directories: Vec<_> = file.path_segments()?.collect();
    directories.pop();
    let mut shared = 0;
    if file.origin() == registry.origin() {
        shared = directories.iter().zip(registry.path_segments()?).take_while(|(one, other)| *one == other).count();
    }
    let path: String = directories.iter().take(shared + 1).flat_map(|name| [name, "/"]).collect();
    Some(format!("{}/{}", file.origin().ascii_serialization(), path.replace('*', "%2A")))
}

fn request(curl: &Tool, url: &Url, wants_body: bool, authorization: Option<&str>) -> Option<Reply> {
    let method = if wants_body { "--get" } else { "--head" };
    // The header goes through standard input, since other users can read a command line.
    let headers = authorization.map(|value| format!("Authorization: {value}\n")).unwrap_or_default();
    let options = ["--silent", "--globoff", "--max-time", MAX_SECONDS, "--header", "@-", method];
    let arguments = [&options[..], &["--write-out", "\n%{http_code} %{redirect_url}", "--url", url.as_str()]].concat();
    let answer = curl.run(&arguments, &headers).ok().filter(|answer| answer.status.success())?;
    let output = String::from_utf8_lossy(&answer.output);
    let (body, last) = output.rsplit_once('\n')?;
    let (status, redirect) = last.split_once(' ')?;
    (!status.starts_with('5')).then(|| Reply { body: body.into(), redirect: Url::parse(redirect).ok() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_prefix_is_the_first_directory_that_is_not_the_registrys() {
        let registry = Url::parse("https://example.org/api/pypi/simple/").unwrap();
        for (file, prefix) in [
            ("https://example.org/api/pypi/files/1/a.whl#sha256=1", "https://example.org/api/pypi/files/"),
            ("https://files.example.org/api/pypi/1/a.whl?signed=1", "https://files.example.org/api/"),
            ("https://files.example.org:8443/a.whl", "https://files.example.org:8443/"),
        ] {
            assert_eq!(prefix_of(&Url::parse(file).unwrap(), &registry).unwrap(), prefix);
        }
    }
}
