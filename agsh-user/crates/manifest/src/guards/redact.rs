//! Removes credentials from a config file line by line, so that the rest of the file still works.

/// A line is hidden if one of these strings occurs in a name that is followed by `=` or `:`.
const CREDENTIAL_NAMES: [&str; 11] = [
    "token",
    "passw",
    "secret",
    "_auth",
    "authident",
    "authorization",
    "extraheader",
    "apikey",
    "api_key",
    "api-key",
    "smtppass",
];

/// Returns `content` without credentials. A hidden line is replaced by a comment, so every line keeps its number. `#`
/// starts a comment in all the formats that this is used for.
pub fn without_credentials(content: &[u8]) -> Vec<u8> {
    let mut redacted = Vec::with_capacity(content.len());
    let mut is_continued = false;
    for (index, line) in content.split_inclusive(|&byte| byte == b'\n').enumerate() {
        // In git's config format, a setting can follow its section header on the same line.
        let header_len = if !is_continued && line.trim_ascii_start().starts_with(b"[") {
            line.iter().rposition(|&byte| byte == b']').map_or(0, |end| end + 1)
        } else {
            0
        };
        let (header, setting) = line.split_at(header_len);
        redacted.extend(without_userinfo(header));
        let is_hidden = is_continued || names_a_credential(setting);
        if is_hidden {
            redacted.extend(format!("# agsh hides line {}, which holds a credential\n", index + 1).bytes());
        } else {
            redacted.extend(without_userinfo(setting));
        }
        is_continued = is_hidden && line.trim_ascii_end().ends_with(b"\\");
    }
    redacted
}

fn names_a_credential(line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(&without_userinfo(line)).to_ascii_lowercase();
    let is_followed_by_a_value = |rest: &str| {
        let rest = rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        let value = rest.trim_start_matches(['"', '\'', ' ', '\t']).strip_prefix(['=', ':']);
        // A reference such as `${TOKEN}` is not a secret, and the program that expands it may need the line.
        value.is_some_and(|value| !value.trim_start_matches(['"', '\'', ' ']).starts_with("${"))
    };
    let has_a_value =
        |name: &&str| line.match_indices(name).any(|(at, _)| is_followed_by_a_value(&line[at + name.len()..]));
    !line.trim_start().starts_with("merge") && CREDENTIAL_NAMES.iter().any(has_a_value)
}

/// Removes `USER:PASSWORD@` from each URL. A user name without a password is removed too, because git hosts accept a
/// token in that position. Only in an SSH URL is a plain user name kept.
pub(crate) fn without_userinfo(mut text: &[u8]) -> Vec<u8> {
    let mut kept = Vec::with_capacity(text.len());
    while let Some(at) = memchr::memmem::find(text, b"://") {
        let (before, rest) = text.split_at(at + "://".len());
        let authority = rest.split(|byte| b"/\" \t\r\n".contains(byte)).next().unwrap_or_default();
        let is_ssh = before.ends_with(b"ssh://")
            && !authority.split(|&byte| byte == b'@').next().is_some_and(|user| user.contains(&b':'));
        kept.extend(before);
        text = match authority.iter().rposition(|&byte| byte == b'@') {
            Some(at_sign) if !is_ssh => &rest[at_sign + 1..],
            _ => rest,
        };
    }
    kept.extend(text);
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redacted(text: &str) -> String {
        String::from_utf8(without_credentials(text.as_bytes())).unwrap()
    }

    #[test]
    fn no_form_of_a_credential_is_left_and_each_line_keeps_its_number() {
        for text in [
            "[remote \"origin\"]\n\turl = https://dev:HUSH@example.org/app.git\n",
            "[url \"https://HUSH@example.org/\"]\r\n\tinsteadOf = https://example.org/\r\n",
            "[http \"https://example.org/\"]\n\textraheader = AUTHORIZATION: basic HUSH\n",
            "[http] extraHeader = X-Key: \\\n HUSH\n\tproxy = socks5://me:HUSH@proxy:1080\n",
            "[credential]\n\thelper = \"!f() { echo password=HUSH; }; f\"\n",
            "[github]\n\ttoken = HUSH\n[sendemail]\n\tsmtpPass = HUSH\n",
            "//registry.example.org/:_authToken=HUSH\n_auth = HUSH\n",
            "npmScopes:\n  a:\n    npmAuthToken: \"HUSH\"\n",
            "[registries]\nown = { index = \"sparse+https://example.org\", token = \"HUSH\" }\n",
            "[global]\nindex-url = https://me:p@HUSH@example.org/simple\n",
        ] {
            let result = redacted(text);
            assert!(!result.contains("HUSH"), "{result}");
            assert_eq!(result.lines().count(), text.lines().count(), "{result}");
        }
    }

    #[test]
    fn a_file_with_none_stays_as_it_is() {
        let text = "[branch \"fix-token\"]\n\tmerge = refs/heads/secret\n[remote \"a\"]\n\turl = ssh://git@example.org:22/a\n\
                    \turl = git@example.org:token/a.git\n\turl = https://example.org/@a\n//example.org/:_authToken=${TOKEN}";
        assert_eq!(redacted(text), text);
    }
}
