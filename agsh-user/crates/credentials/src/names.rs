//! The words by which a credential is known: its name, its flag, or its own form.

use crate::source::Source;

/// A name that ends in one of these, in any case, is a password's.
const PASSWORD_ENDINGS: [&str; 3] = ["passphrase", "passwd", "password"];
/// The same for other credentials.
const ENDINGS: [&str; 9] =
    ["accesskey", "apikey", "authorization", "cookie", "credential", "credentials", "secret", "secretkey", "token"];
/// These count only as a whole part of a name, so that `API_KEY` is one and `monkey` is not.
const LAST_PARTS: [&str; 10] = ["auth", "bearer", "key", "otp", "pass", "pat", "pin", "pwd", "sig", "signature"];
/// How the tokens of well-known services start. `eyJ` is a JSON Web Token.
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
/// What follows the prefix of the shortest of those.
const MIN_TOKEN_BYTES: usize = 16;
/// Below this, too many ordinary names look random.
const MIN_RANDOM_BYTES: usize = 20;
const MIN_PASSWORD_BYTES: usize = 6;
/// Headers whose values are kept.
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

/// Whether a credential's name is also a word that a sentence may have before a colon.
pub(crate) fn is_common_word(name: &str, source: Source) -> bool {
    LAST_PARTS.contains(&name) || (source == Source::Message && ["get_secret", "secret", "token"].contains(&name))
}

pub(crate) fn is_plain_header(name: &str) -> bool {
    PLAIN_HEADERS.iter().any(|plain| name.eq_ignore_ascii_case(plain))
}

/// The flags that take a password, if `program` has any whose names do not say so.
pub(crate) fn password_flags(program: &str) -> Option<&'static [&'static str]> {
    Some(match program {
        "7z" | "7za" | "login" | "mariadb" | "mongo" | "mongodump" | "mongosh" | "mysql" | "mysqladmin"
        | "mysqldump" | "sshpass" | "twine" => &["-p"],
        "curl" => &["-b"],
        "ldapadd" | "ldapmodify" | "ldapsearch" => &["-w"],
        "openssl" => &["-k", "-K"],
        "redis-cli" => &["-a"],
        "sqlcmd" | "unzip" | "zip" => &["-P"],
        // `sshpass -p PASSWORD ssh -p PORT`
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

/// Whether `word` has a long stretch that changes between capitals, small letters and digits as often as chance
/// would, and a name in camel case does not. A hash in hex has no capitals or no small letters.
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
