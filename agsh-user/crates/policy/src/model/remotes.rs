//! Expands `${repository}` in HTTP rules to the workspace's own remotes and the repositories that the caller names.

use agsh_patterns::target::Target;

use crate::error::Error;
use crate::model::http::{HttpRule, HttpRuleSpec, REPOSITORY};
use crate::model::sealed::SealedManifest;

/// The most repositories for one run. Each adds a copy of every rule that uses the variable.
const MAX_REPOSITORIES: usize = 64;
/// The pattern that stands in place of `${repository}` in the roles `coder` and `publisher` of the first release, which
/// stored manifests can still contain.
const ANY_REPOSITORY: &str = "${origin}/{*,*/*,*/*/*,*/*/*/*}";

/// Returns the HTTPS URL of the repository at `url`, without `.git`. A forge serves each repository over both SSH and
/// HTTPS.
fn over_https(url: &str) -> Option<Target> {
    let (host, path) = match url.split_once("://") {
        Some(("https", rest)) => rest.split_once('/')?,
        Some(("ssh", rest)) => {
            rest.split_once('/').map(|(host, path)| (host.split(':').next().unwrap_or(host), path))?
        }
        Some(_) => return None,
        None => url.split_once(':').filter(|(host, _)| !host.contains('/'))?,
    };
    let path = path.trim_matches('/');
    let path = path.strip_suffix(".git").unwrap_or(path);
    if path.is_empty() || path.contains(['?', '#']) {
        return None;
    }
    Target::parse(&format!("https://{}/{path}", host.rsplit('@').next()?)).ok()
}

impl SealedManifest {
    fn has_repository_rules(&self) -> bool {
        self.http.iter().any(|rule| rule.written.url.starts_with(REPOSITORY) && !rule.written.methods.is_empty())
    }

    /// Copies the `${repository}` rules for each of `urls`. A URL that is not a remote repository's is skipped.
    pub fn allow_repositories<'a>(&mut self, urls: impl IntoIterator<Item = &'a str>) -> Result<(), Error> {
        let templates: Vec<HttpRule> =
            self.http.iter().filter(|rule| rule.written.url.starts_with(REPOSITORY)).cloned().collect();
        if templates.is_empty() {
            return Ok(());
        }
        for target in urls.into_iter().filter_map(over_https) {
            let origin = target.origin.to_string();
            let address = target.as_rule();
            if self.repositories.contains(&address) {
                continue;
            }
            if self.repositories.len() == MAX_REPOSITORIES {
                return Err(Error::Invalid(format!(
                    "the run would reach over {MAX_REPOSITORIES} repositories; start in one of them"
                )));
            }
            let start = format!("${{origin={origin}}}{}{{,.git}}", &address[origin.len()..]);
            for template in &templates {
                let url = template.written.url.replacen(REPOSITORY, &start, 1);
                let rule = HttpRule::try_from(HttpRuleSpec { url, ..template.written.clone() });
                self.http.push(
                    rule.map_err(|problem| Error::Invalid(format!("cannot use the repository {target}: {problem}")))?,
                );
            }
            self.repositories.push(address);
        }
        Ok(())
    }

    /// Returns the HTTPS URL by which the run reaches the repository at `url`, if it may reach it.
    pub fn repository_at(&self, url: &str) -> Option<&str> {
        let address = over_https(url)?.as_rule();
        self.repositories.iter().map(String::as_str).find(|known| *known == address)
    }

    /// Like [`Self::allow_repositories`] for the value of `--repository`, but fails if the URL would have no effect.
    pub fn allow_named_repository(&mut self, url: &str) -> Result<(), Error> {
        if over_https(url).is_none() {
            return Err(Error::Invalid("--repository takes a URL such as https://example.org/team/app.git".into()));
        }
        if !self.has_repository_rules() {
            return Err(Error::Invalid(
                "--repository needs a role that reaches one, such as coder or publisher".into(),
            ));
        }
        self.allow_repositories([url])
    }

    /// Replaces a child's repositories with those of its parent, whatever remotes the child's own workspace has.
    pub fn take_repositories_of(&mut self, parent: &Self) -> Result<(), Error> {
        if !parent.has_repository_rules() {
            return Ok(());
        }
        self.http.retain(|rule| rule.only_at.is_none());
        self.repositories.clear();
        self.allow_repositories(parent.repositories.iter().map(String::as_str))
    }

    /// Upgrades a manifest that the first release stored, by narrowing its shipped rules to `${repository}`.
    pub fn narrow_stored_repository_rules(&mut self) -> Result<(), Error> {
        for rule in self.http.iter_mut().filter(|rule| rule.written.origin.starts_with("policies/")) {
            let url = rule.written.url.replacen(ANY_REPOSITORY, REPOSITORY, 1);
            *rule = HttpRuleSpec { url, ..rule.written.clone() }.try_into().map_err(Error::Invalid)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_of_a_remote_gives_one_address_and_a_path_gives_none() {
        for url in [
            "https://example.org/team/app",
            "https://me@EXAMPLE.org:443/team/app.git/",
            "git@example.org:team/app.git",
            "ssh://git@example.org:2222/team/app",
        ] {
            assert_eq!(over_https(url).unwrap().to_string(), "https://example.org/team/app", "{url}");
        }
        for url in
            ["../app.git", "/srv/a:b", "https://example.org", "https://example.org/", "http://example.org/a", "-u"]
        {
            assert!(over_https(url).is_none(), "{url}");
        }
    }
}
