//! Chooses the grant to suggest for a denied path: the narrowest that works, and never a directory that other programs
//! share.

use std::path::{Path, PathBuf};

use crate::model::rules::Kind;
use crate::model::sealed::SealedManifest;

/// Package caches, relative to the home directory. Files that a run put there would later be used outside the sandbox.
const CACHES: [&str; 12] = [
    ".cache",
    ".npm",
    ".cargo",
    ".rustup",
    ".m2",
    ".gradle",
    "go",
    ".yarn",
    ".bun",
    ".nuget",
    ".gem",
    ".local/share/pnpm",
];
/// Directories that many programs share, relative to the home directory.
const SHARED: [&str; 5] = [".config", ".local", ".local/share", ".local/state", ".local/lib"];
/// The length of the random part that `mkstemp` puts in a name.
const RANDOM_CHARACTERS: usize = 6;

pub(crate) enum Advice {
    /// Suggest a rule of this kind for `path`. If `is_prefix` is set, the rule ends in `*`.
    Grant { kind: Kind, path: PathBuf, is_prefix: bool },
    /// Suggest this alternative, because the only grant that would work is far too wide.
    Instead(&'static str),
}

pub(crate) fn for_path(sealed: &SealedManifest, kind: Kind, path: &Path, is_directory: bool) -> Advice {
    let grant = |kind, path: &Path| Advice::Grant { kind, path: path.into(), is_prefix: false };
    if kind == Kind::Read && is_directory {
        return grant(Kind::Listing, path);
    }
    let in_home = |name: &str| sealed.home.join(name);
    let is_wide = |path: &Path| {
        sealed.home.starts_with(path)
            || SHARED.iter().chain(&CACHES).any(|name| path == in_home(name))
            || ["/tmp", "/var", "/var/tmp", "/etc", "/usr", "/run", "/dev"].iter().any(|wide| path == Path::new(wide))
    };
    let is_in_a_cache =
        CACHES.iter().any(|name| path.starts_with(in_home(name))) && !path.starts_with(&sealed.workspace);
    if kind == Kind::Write && is_in_a_cache {
        return Advice::Instead(
            "That is your own cache, from which a run's files would be used later, outside the sandbox. \
             Point the program at a directory under /tmp instead, with env.set.",
        );
    }
    let too_wide = Advice::Instead(
        "A grant of that would cover far more than the run needs. Have the program use the workspace or /tmp.",
    );
    if is_wide(path) {
        return too_wide;
    }
    let name = path.file_name().and_then(|name| name.to_str());
    let temporary_prefix = if kind == Kind::Write { name.and_then(stable_prefix) } else { None };
    match (temporary_prefix, path.parent()) {
        // A temporary file is usually renamed within its directory, so grant the directory.
        (Some(_), Some(parent)) if !is_wide(parent) => grant(kind, parent),
        (Some(start), Some(parent)) if start.len() >= 3 => {
            Advice::Grant { kind, path: parent.join(start), is_prefix: true }
        }
        (Some(_), _) => too_wide,
        _ => grant(kind, path),
    }
}

/// If `name` looks like a temporary file's, returns the prefix that will be the same next time.
fn stable_prefix(name: &str) -> Option<&str> {
    let lower = name.to_ascii_lowercase();
    let is_called_temporary = lower.contains("tmp") || lower.contains("temp");
    let mut start = 0;
    for word in name.split(|c: char| !c.is_ascii_alphanumeric()) {
        let at = start + name[start..].find(word)?;
        let after_a_prefix = ["tmp", "sed"]
            .iter()
            .any(|prefix| word.len() >= prefix.len() + RANDOM_CHARACTERS && word.starts_with(prefix));
        let is_a_number = word.len() >= 2 && word.bytes().all(|byte| byte.is_ascii_digit());
        if after_a_prefix && (word.starts_with("tmp") || word.len() == 3 + RANDOM_CHARACTERS) {
            return Some(&name[..at + 3]);
        }
        let follows_tmp = lower[..at].ends_with("tmp.") && word.len() >= RANDOM_CHARACTERS;
        if looks_random(word) || follows_tmp || (is_called_temporary && is_a_number) {
            return Some(name[..at].trim_end_matches(['.', '-', '_']).trim_end_matches(".tmp"));
        }
        start = at + word.len();
    }
    None
}

/// Whether `word` looks generated. Names that people choose are in one case or camel case, with any digits at the end.
fn looks_random(word: &str) -> bool {
    let letters = word.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_one_case =
        letters.bytes().all(|byte| byte.is_ascii_lowercase()) || letters.bytes().all(|byte| byte.is_ascii_uppercase());
    let capitals = letters.bytes().filter(u8::is_ascii_uppercase).count();
    let is_camel_case = letters.bytes().all(|byte| byte.is_ascii_alphabetic()) && letters.len() >= 3 * capitals;
    word.len() >= RANDOM_CHARACTERS && !is_one_case && !is_camel_case
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn temporary_names_are_distinguished_from_chosen_names() {
        for (name, start) in [
            ("tmp.Xq3vB9kLm2", "tmp"),
            ("tmpabcd_xyz", "tmpabcd_xyz"),
            ("tmpk3j2h1zz", "tmp"),
            (".tmpA1b2C3", ".tmp"),
            ("sedabcdef", "sed"),
            ("report.aB3xQz", "report"),
            (".state.json.tmp.4242.17", ".state.json"),
            ("lock-9f86d081884c", "lock"),
        ] {
            assert_eq!(stable_prefix(name).unwrap_or(name), start);
        }
        for name in
            ["README.md", "MyReport2024.txt", "file01", "sha256", "template.html", "x86_64", "é.txt", "sediment"]
        {
            assert_eq!(stable_prefix(name), None, "{name}");
        }
    }
}
