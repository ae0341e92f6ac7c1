//! Recognizes credentials by their names, their flags and their formats.

use crate::source::Source;

/// Suffixes, matched in any case, of names that hold a password.
const PASSWORD_ENDINGS: [&str; 3] = ["passphrase", "passwd", "password"];
/// Suffixes, matched in any case, of names that hold other credentials.
const ENDINGS: [&str; 9] =
    ["accesskey", "apikey", "authorization", "cookie", "credential", "credentials", "secret", "secretkey", "token"];
/// Suffixes that count only as a whole last part of a name, so that `API_KEY` matches and `monkey` does not.
const LAST_PARTS: [&str; 10] = ["auth", "bearer", "key", "otp", "pass", "pat", "pin", "pwd", "sig", "signature"];
/// The prefixes of well-known services' tokens. `eyJ` starts a JSON Web Token.
const TOKEN_PREFIXES: [&str; 27] = [
    "AIza",
    "AKIA",
    "ASIA",
    "agsh_",
    "dckr_pat_",
    "dop_v1_",
    "eyJ",
    "gho_",
    "ghp_",
    "ghr_",
    "ghs_",
    "ghu_",
    "github_pat_",
    "glpat-",
    "gsk_",
    "hf_",
    "hvs.",
    "npm_",
    "pypi-",
    "rk_live_",
    "sk-",
    "sk_live_",
    "sk_test_",
    "xapp-",
    "xoxb-",
    "xoxp-",
    "ya29.",
];
/// The minimum length of a token after its prefix.
const MIN_TOKEN_BYTES: usize = 16;
/// The minimum length of a word that is redacted for looking random. Too many shorter names look random.
const MIN_RANDOM_BYTES: usize = 20;
const MIN_PASSWORD_BYTES: usize = 6;
/// Headers whose values are not redacted.
const PLAIN_HEADERS: [&str; 8] = [
    "accept",
    "accept-encoding",
    "accept-language",
    "cache-control",
    "content-length",
    "content-type",
    "host",
    "user-agent",
];

fn ends_with(name: &str, ending: &str) -> bool {
    name.as_bytes()
        .get(name.len().wrapping_sub(ending.len())..)
        .is_some_and(|end| end.eq_ignore_ascii_case(ending.as_bytes()))
}

pub(crate) fn is_password_name(name: &str) -> bool {
    PASSWORD_ENDINGS.iter().any(|ending| ends_with(name, ending))
}

/// Whether a variable, a flag, a header or a field of this name holds a credential.
pub fn is_credential_name(name: &str) -> bool {
    let is_last_part = |part: &&str| {
        ends_with(name, part) && {
            let (rest, last) = name.split_at(name.len() - part.len());
            let is_camel_case = rest.ends_with(char::is_lowercase) && last.starts_with(char::is_uppercase);
            is_camel_case || !rest.ends_with(char::is_alphanumeric)
        }
    };
    name != "PWD"
        && (is_password_name(name)
            || ENDINGS.iter().any(|ending| ends_with(name, ending))
            || LAST_PARTS.iter().any(is_last_part))
}

/// Whether a credential's name is also an ordinary word that may come before a colon in a sentence.
pub(crate) fn is_common_word(name: &str, source: Source) -> bool {
    LAST_PARTS.contains(&name) || (source == Source::Message && ["get_secret", "secret", "token"].contains(&name))
}

pub(crate) fn is_plain_header(name: &str) -> bool {
    PLAIN_HEADERS.iter().any(|plain| name.eq_ignore_ascii_case(plain))
}

/// Returns the flags of `program` that take a password although their names do not say so, or `None` for an unknown
/// program.
pub(crate) fn password_flags(program: &str) -> Option<&'static [&'static str]> {
    Some(match program {
        "7z" | "7za" | "login" | "mariadb" | "mongo" | "mongodump" | "mongosh" | "mysql" | "mysqladmin"
        | "mysqldump" | "sshpass" | "twine" => &["-p"],
        "curl" => &["-b"],
        "ldapadd" | "ldapmodify" | "ldapsearch" => &["-w"],
        "openssl" => &["-k", "-K"],
        "redis-cli" => &["-a"],
        "sqlcmd" | "unzip" | "zip" => &["-P"],
        // In `sshpass -p PASSWORD ssh -p PORT`, the second `-p` takes no password.
        "scp" | "ssh" => &[],
        _ => return None,
    })
}

/// Whether `word` has the form of a well-known service's token. Names such as `npm_config_cache` do not.
pub(crate) fn is_token(word: &str) -> bool {
    let is_body = |rest: &str| {
        rest.len() >= MIN_TOKEN_BYTES && rest.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase())
    };
    word.len() > MIN_TOKEN_BYTES && TOKEN_PREFIXES.iter().any(|prefix| word.strip_prefix(prefix).is_some_and(is_body))
}

/// Whether `word` has a long part that switches between uppercase, lowercase and digits about as often as random text
/// does. Camel case switches less often, and a hex hash lacks one of the two cases.
pub(crate) fn looks_random(word: &str) -> bool {
    let class = |byte: u8| usize::from(byte.is_ascii_uppercase()) + 2 * usize::from(byte.is_ascii_lowercase());
    word.split(['_', '-', '.']).filter(|part| part.len() >= MIN_RANDOM_BYTES).any(|part| {
        let is_change = |pair: &&[u8]| class(pair[0]) != class(pair[1]) && (class(pair[0]), class(pair[1])) != (1, 2);
        let changes = part.as_bytes().windows(2).filter(is_change).count();
        (0..3).all(|wanted| part.bytes().any(|byte| class(byte) == wanted)) && changes * 10 >= part.len() * 3
    })
}

/// Whether the word after a credential's name is more likely its value than the rest of a sentence.
pub(crate) fn could_be_password(word: &str) -> bool {
    let is_mixed = word.contains(char::is_lowercase) && word.chars().skip(1).any(char::is_uppercase);
    let is_odd = is_mixed || word.contains(|c: char| c.is_ascii_digit()) || word.len() >= MIN_RANDOM_BYTES;
    word.len() >= MIN_PASSWORD_BYTES && !word.starts_with('-') && is_odd
}
