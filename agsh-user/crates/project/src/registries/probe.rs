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
    /// Whether it is a success, and no web page.
    is_file: bool,
}

/// Adds the places of a sample package's file to the registry's prefixes. Returns nothing if a server did not answer.
pub(super) fn add_file_prefixes(project: &Project, manager: &dyn Manager, found: &mut Found) -> Option<()> {
    let Some(sample) = manager.sample_page() else { return Some(()) };
    let curl = Tool::find(project, &["curl"])?;
    let registry = Url::parse(&found.registry.url).ok()?;
    let mut url = registry.join(sample).ok()?;
    let mut is_page = true;
    // On the registry's own host a prefix gets the token, and a redirect may lead to a login form. So there a redirect
    // counts only once it has led to a package.
    let mut unconfirmed = Vec::new();
    let prefixes = &mut found.registry.prefixes;
    for _ in 0..=MAX_REDIRECTS + 1 {
        let is_own = url.origin() == registry.origin();
        let reply = request(&curl, &url, is_page, found.authorization.as_deref().filter(|_| is_own))?;
        let is_redirect = reply.redirect.is_some();
        let mut next = reply.redirect;
        if is_page && !is_redirect {
            is_page = false;
            next = manager.link_in(&reply.body).and_then(|link| url.join(&link).ok());
        } else if reply.is_file {
            prefixes.append(&mut unconfirmed);
        }
        let Some(next) = next.filter(|next| may_lead_to(&registry, next)) else { break };
        let is_new = !prefixes.iter().chain(&unconfirmed).any(|prefix| next.as_str().starts_with(prefix));
        let prefix = prefix_of(&next, &registry).filter(|_| is_new);
        if !is_redirect {
            prefixes.extend(unconfirmed.drain(..).chain(prefix));
        } else if next.origin() == registry.origin() {
            unconfirmed.extend(prefix);
        } else {
            prefixes.extend(prefix);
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
/// token is sent, and there it may also open what is not a package, so no directory above the registry is returned.
fn prefix_of(file: &Url, registry: &Url) -> Option<String> {
    let mut directories: Vec<_> = file.path_segments()?.collect();
    directories.pop();
    let mut shared = 0;
    if file.origin() == registry.origin() {
        shared = directories.iter().zip(registry.path_segments()?).take_while(|(one, other)| *one == other).count();
        directories.get(shared)?;
    }
    let path: String = directories.iter().take(shared + 1).flat_map(|name| [name, "/"]).collect();
    Some(format!("{}/{}", file.origin().ascii_serialization(), path.replace('*', "%2A")))
}

fn request(curl: &Tool, url: &Url, wants_body: bool, authorization: Option<&str>) -> Option<Reply> {
    let method = if wants_body { "--get" } else { "--head" };
    // The header goes through standard input, since other users can read a command line.
    let headers = authorization.map(|value| format!("Authorization: {value}\n")).unwrap_or_default();
    let options = ["--silent", "--globoff", "--max-time", MAX_SECONDS, "--header", "@-", method];
    let last_line = "\n%{http_code} %{redirect_url} %{content_type}";
    let arguments = [&options[..], &["--write-out", last_line, "--url", url.as_str()]].concat();
    let answer = curl.run(&arguments, &headers).ok().filter(|answer| answer.status.success())?;
    let output = String::from_utf8_lossy(&answer.output);
    let (body, last) = output.rsplit_once('\n')?;
    let (status, rest) = last.split_once(' ')?;
    let (redirect, media_type) = rest.split_once(' ')?;
    let is_file = status.starts_with('2') && !media_type.contains("html");
    (!status.starts_with('5')).then(|| Reply { body: body.into(), redirect: Url::parse(redirect).ok(), is_file })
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
        for above in ["https://example.org/login", "https://example.org/api/a.whl"] {
            assert_eq!(prefix_of(&Url::parse(above).unwrap(), &registry), None);
        }
    }
}
