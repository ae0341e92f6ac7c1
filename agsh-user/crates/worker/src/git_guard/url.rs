//! Distinguishes remote URLs that git reaches by itself or through ssh from those that make it start another program.

/// The safe URL schemes. Any other scheme `NAME`, like the form `NAME::ADDRESS`, starts the helper `git-remote-NAME`.
const SCHEMES: [&str; 4] = ["https", "http", "ssh", "git"];

/// Whether git can use `url` without starting a program that the URL chooses. Remote names are checked with this too,
/// since git treats an unknown remote's name as a URL.
pub(crate) fn is_safe(url: &str) -> bool {
    if url.is_empty() || url.starts_with('-') || url.contains(char::is_control) {
        return false;
    }
    if let Some((scheme, rest)) = url.split_once("://") {
        return match rest.split('/').next().unwrap_or_default() {
            "" => scheme == "file",
            authority => SCHEMES.contains(&scheme) && is_plain_authority(authority) && !hides_a_host(rest, authority),
        };
    }
    match url.split_once(':') {
        Some((host, path)) if !host.contains('/') => {
            is_plain_authority(host) && !path.starts_with([':', '-']) && !hides_a_host(url, host)
        }
        _ => true,
    }
}

/// Whether the user and the host contain only harmless characters. ssh treats a leading dash as an option, and may put
/// both into a shell command.
fn is_plain_authority(authority: &str) -> bool {
    let is_plain = |part: &str| {
        let inner = part.strip_prefix('[').unwrap_or(part);
        inner.starts_with(|c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | ':'))
            && inner.chars().all(|c| c.is_ascii_alphanumeric() || "._-:]".contains(c))
            && part.starts_with('[') == part.contains(']')
    };
    authority.split('@').all(is_plain)
}

/// Whether the URL's path could make git use a different host. git percent-decodes a URL, searches all of it for `@[`,
/// and takes the text up to `]` as the host. Encoded control characters are refused too.
fn hides_a_host(address: &str, authority: &str) -> bool {
    let path = address[authority.len()..].to_ascii_lowercase();
    ["[", "%5b", "%0", "%1"].iter().any(|text| path.contains(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_addresses_are_safe() {
        let urls = "origin . ../app.git /srv/a:b.git file:///srv/app.git git@example.org:acme/app.git \
                    https://user:token@example.org:8443/My%20App.git ssh://git@[::1]:22/~/app git://example.org/app";
        for url in urls.split(' ') {
            assert!(is_safe(url), "{url}");
        }
    }

    #[test]
    fn helpers_options_and_shell_syntax_are_not() {
        let urls = "ext::sh fd::3 hg::https://example.org s3://bucket/app HTTPS://example.org --upload-pack=x \
                    ssh://-oProxyCommand=x/app ssh://%2doProxyCommand=x/app ssh://git@-x/app ssh://[-x]/app \
                    host:-x `x`:app ssh://$(x)/app ssh://host/$(x)@[y]/app host:`x`@[y]:app ssh://host/x%40%5By]/z \
                    https://example.org/%0ahost=x file://host/app ssh:///app a\nb ";
        for url in urls.split(' ') {
            assert!(!is_safe(url), "{url:?}");
        }
    }
}
