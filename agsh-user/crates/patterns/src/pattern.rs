//! Patterns for whole paths, and for the names of abstract sockets.

use std::fmt;
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use compact_str::CompactString;
use serde::{Deserialize, Serialize, Serializer};

use crate::glob::{self, Glob};

/// The longest rule as written, which is the kernel's `PATH_MAX`.
pub const MAX_RULE_BYTES: usize = 4096;
/// The longest pattern after its variable is expanded and escaped.
const MAX_PATTERN_BYTES: usize = 4 * MAX_RULE_BYTES;
/// An initial buffer capacity that is enough for most patterns.
pub const TYPICAL_PATH_BYTES: usize = 64;
const TYPICAL_PARTS: usize = 5;

/// One component of a path pattern.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    /// A name without wildcards. A manifest has thousands, and nearly all are short enough to be stored inline.
    Literal(CompactString),
    Glob(Box<Glob>),
    /// `**`: any number of components, or none.
    AnyDepth,
}

impl Part {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text == "**" {
            return Ok(Self::AnyDepth);
        }
        if glob::is_plain(text) {
            return Ok(Self::Literal(text.into()));
        }
        let glob = Glob::parse(text)?;
        Ok(glob.literal().map_or(Self::Glob(glob.into()), |name| Self::Literal(name.into())))
    }

    pub fn is_dot_or_empty(&self) -> bool {
        matches!(self, Self::Literal(name) if matches!(name.as_str(), "" | "." | ".."))
    }
}

/// An absolute, normalized pattern with no variable or brace left in it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub enum Pattern {
    Path(Vec<Part>),
    /// A glob for the name of an abstract socket, in which `/` is an ordinary character.
    Abstract(Glob),
}

/// What a pattern is matched against: the components of a path, or the name of an abstract socket.
#[derive(Clone, Debug)]
pub enum Subject<'a> {
    Path(Vec<&'a [u8]>),
    Abstract(&'a [u8]),
}

impl<'a> Subject<'a> {
    pub fn path(path: &'a Path) -> Self {
        Self::Path(names(path).collect())
    }

    pub fn is_within(&self, dir: &Path) -> bool {
        matches!(self, Self::Path(own) if names(dir).enumerate().all(|(index, name)| own.get(index) == Some(&name)))
    }
}

fn names(path: &Path) -> impl Iterator<Item = &[u8]> {
    path.as_os_str().as_bytes().split(|&byte| byte == b'/').filter(|name| !name.is_empty())
}

/// Equivalent to `text.split('/')`, whose set-up cost is high for strings this short.
fn components(mut text: &str) -> impl Iterator<Item = &str> {
    text.as_bytes().split(|&byte| byte == b'/').map(move |step| {
        let (step, rest) = text.split_at(step.len());
        text = rest.get(1..).unwrap_or_default();
        step
    })
}

/// How a subject relates to a pattern.
#[derive(Clone, Copy, Debug, Default)]
pub struct Match {
    pub exact: bool,
    /// The subject or one of its ancestors matches the pattern.
    pub covered: bool,
    /// The subject matches a proper prefix of the pattern, and that prefix ends in a literal name.
    pub is_ancestor: bool,
}

/// The values of the variables `${workspace}`, `~` and `${git_dir}`.
#[derive(Clone, Copy, Debug)]
pub struct PathVariables<'a> {
    pub workspace: &'a Path,
    pub home: &'a Path,
    /// `None` for `host.toml`, because the enforcer would have to trust the caller for this value.
    pub git_dir: Option<&'a Path>,
}

impl PathVariables<'static> {
    /// Returns values with which rules can be checked before there is a run.
    pub fn placeholders() -> Self {
        Self { workspace: Path::new("/nonexistent"), home: Path::new("/nonexistent"), git_dir: None }
    }
}

impl PathVariables<'_> {
    /// Splits a rule into the directory that it starts at, and the rest.
    fn start<'t>(&self, text: &'t str) -> Result<(&Path, &'t str), String> {
        let first = components(text).next().unwrap_or_default();
        let rest = text.get(first.len() + 1..).unwrap_or_default();
        let (dir, rest) = match first {
            "" => (Path::new("/"), rest),
            "~" => (self.home, rest),
            "${workspace}" => (self.workspace, rest),
            "${git_dir}" => (self.git_dir.ok_or("host.toml cannot use `${git_dir}`; write `/**/.git`")?, rest),
            _ if first.starts_with(['$', '~']) => {
                return Err(format!(
                    "`{first}` is not a variable; start with `${{workspace}}/`, `${{git_dir}}/` or `~/`, \
                     or with `./` for a file of that name"
                ));
            }
            _ => (self.workspace, text),
        };
        if rest.as_bytes().contains(&b'$') && rest.contains("${") {
            return Err("a variable can only start a path; write `$\\{` for the characters".into());
        }
        Ok((dir, rest))
    }
}

impl Pattern {
    /// Expands a rule's braces and variables into patterns. A leading `@` means an abstract socket only if `sockets` is
    /// true.
    pub fn expand(text: &str, places: &PathVariables, sockets: bool) -> Result<Vec<Self>, String> {
        let one = |text: &String| {
            if text.is_empty() {
                return Err("this rule is empty; write a path, or `.` for the workspace".into());
            }
            if sockets && let Some(name) = text.strip_prefix('@') {
                return Glob::parse(name).map(Self::Abstract);
            }
            let (start, rest) = places.start(text)?;
            let mut parts = literal_parts(start);
            for name in components(rest) {
                match Part::parse(name)? {
                    Part::Literal(name) if name == ".." => {
                        if matches!(parts.pop(), Some(Part::Glob(_) | Part::AnyDepth)) {
                            return Err("`..` cannot follow a wildcard; write the path without it".into());
                        }
                    }
                    Part::AnyDepth if parts.last() == Some(&Part::AnyDepth) => {}
                    part if part.is_dot_or_empty() => {}
                    part => parts.push(part),
                }
            }
            Ok(Self::Path(parts))
        };
        glob::expand_braces(text)?.iter().map(one).collect()
    }

    /// Returns the pattern for `rest` beneath the absolute path `dir`.
    pub fn beneath(dir: &Path, rest: &[Part]) -> Self {
        let mut parts = literal_parts(dir);
        parts.extend_from_slice(rest);
        Self::Path(parts)
    }

    pub fn literal(path: &Path) -> Self {
        Self::beneath(path, &[])
    }

    /// Drops a final `**`, which adds nothing to a rule that covers what lies beneath it.
    pub fn trim_any_depth(&mut self) {
        if let Self::Path(parts) = self {
            parts.pop_if(|part| *part == Part::AnyDepth);
        }
    }

    /// Splits the pattern into the literal path before its first wildcard and the remaining parts. Returns `None` for
    /// an abstract socket.
    pub fn split(&self) -> Option<(PathBuf, &[Part])> {
        let Self::Path(parts) = self else { return None };
        let mut prefix = String::with_capacity(TYPICAL_PATH_BYTES);
        let mut rest = parts.as_slice();
        while let [Part::Literal(name), more @ ..] = rest {
            prefix.push('/');
            prefix.push_str(name);
            rest = more;
        }
        Some((if prefix.is_empty() { "/".into() } else { prefix.into() }, rest))
    }

    /// Whether the pattern begins with the components of `dir`, as literal names.
    pub fn starts_with(&self, dir: &Path) -> bool {
        let Self::Path(parts) = self else { return false };
        let mut parts = parts.iter();
        names(dir).all(|name| matches!(parts.next(), Some(Part::Literal(own)) if own.as_bytes() == name))
    }

    /// Whether something beneath `dir` could match.
    pub fn reaches_beneath(&self, dir: &Path) -> bool {
        let Self::Path(parts) = self else { return false };
        let mut names = names(dir);
        for part in parts {
            match (part, names.next()) {
                (Part::AnyDepth, _) | (_, None) => return true,
                (Part::Literal(own), Some(name)) if own.as_bytes() == name => {}
                (Part::Glob(glob), Some(name)) if glob.matches(name) => {}
                _ => return false,
            }
        }
        false
    }

    /// Whether `path` matches, or lies beneath something that does.
    pub fn covers(&self, path: &Path) -> bool {
        let Self::Path(parts) = self else { return false };
        let mut names = names(path);
        for part in parts {
            match (part, names.next()) {
                (Part::AnyDepth, _) => return self.compare(&Subject::path(path)).covered,
                (Part::Literal(own), Some(name)) if own.as_bytes() == name => {}
                (Part::Glob(glob), Some(name)) if glob.matches(name) => {}
                _ => return false,
            }
        }
        true
    }

    /// Prints the pattern in the form that [`TryFrom`] parses.
    fn text(&self) -> String {
        let mut text = String::with_capacity(TYPICAL_PATH_BYTES);
        match self {
            Self::Abstract(glob) => text.extend(["@", &glob.text]),
            Self::Path(parts) if parts.is_empty() => text.push('/'),
            Self::Path(parts) => {
                for part in parts {
                    text.push('/');
                    match part {
                        Part::Literal(name) if glob::is_plain(name) => text.push_str(name),
                        Part::Literal(name) => text.push_str(&glob::escape(name.as_bytes())),
                        Part::Glob(glob) => text.push_str(&glob.text),
                        Part::AnyDepth => text.push_str("**"),
                    }
                }
            }
        }
        text
    }

    /// Returns the pattern as a path, if it has no wildcard.
    pub fn as_literal(&self) -> Option<PathBuf> {
        self.split().and_then(|(prefix, rest)| rest.is_empty().then_some(prefix))
    }

    pub fn compare(&self, subject: &Subject) -> Match {
        match (self, subject) {
            (Self::Path(parts), Subject::Path(names)) => compare_path(parts, names),
            (Self::Abstract(glob), Subject::Abstract(name)) => {
                let exact = glob.matches(name);
                Match { exact, covered: exact, is_ancestor: false }
            }
            _ => Match::default(),
        }
    }
}

/// Fast path: whether a literal in the pattern shows that the path is neither a match, an ancestor of one, nor beneath
/// one. This is true for most pairs.
fn cannot_match(parts: &[Part], names: &[&[u8]]) -> bool {
    for (index, (part, name)) in parts.iter().zip(names).enumerate() {
        match (part, parts.get(index + 1)) {
            (Part::Literal(literal), _) if literal.as_bytes() != *name => return true,
            (Part::AnyDepth, Some(Part::Literal(next))) => return !names[index..].contains(&next.as_bytes()),
            (Part::AnyDepth, _) => break,
            _ => {}
        }
    }
    false
}

fn compare_path(parts: &[Part], names: &[&[u8]]) -> Match {
    let mut found = Match::default();
    if cannot_match(parts, names) {
        return found;
    }
    // Every number of leading components that the parts so far can match, in ascending order.
    let mut taken = vec![0];
    for (index, part) in parts.iter().enumerate() {
        match part {
            Part::AnyDepth => taken = (taken[0]..=names.len()).collect(),
            Part::Literal(literal) => advance(&mut taken, names, |name| name == literal.as_bytes()),
            Part::Glob(glob) => advance(&mut taken, names, |name| glob.matches(name)),
        }
        let Some(&most) = taken.last() else { return found };
        found.is_ancestor |= most == names.len() && index + 1 < parts.len() && matches!(part, Part::Literal(_));
    }
    Match { exact: taken.last() == Some(&names.len()), covered: true, ..found }
}

fn advance(taken: &mut Vec<usize>, names: &[&[u8]], accepts: impl Fn(&[u8]) -> bool) {
    taken.retain_mut(|count| {
        *count += 1;
        names.get(*count - 1).is_some_and(|name| accepts(name))
    });
}

/// Converts a path to parts. A name that is not UTF-8 becomes a glob that matches more than that name, so such a path
/// must not be used for a grant.
fn literal_parts(path: &Path) -> Vec<Part> {
    let part = |name| match str::from_utf8(name) {
        Ok(name) => Part::Literal(name.into()),
        Err(_) => Part::parse(&glob::escape(name)).unwrap_or(Part::AnyDepth),
    };
    let mut parts = Vec::with_capacity(TYPICAL_PARTS);
    parts.extend(names(path).map(part));
    parts
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text())
    }
}

impl Serialize for Pattern {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text())
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    /// Parses the output of `Display`. Refuses a pattern that is relative or not normalized.
    fn try_from(text: String) -> Result<Self, String> {
        if text.len() > MAX_PATTERN_BYTES {
            return Err(format!("a pattern is longer than {MAX_PATTERN_BYTES} bytes"));
        }
        match text.split_at_checked(1) {
            Some(("@", name)) => return Glob::parse(name).map(Self::Abstract),
            Some(("/", "")) => return Ok(Self::Path(Vec::new())),
            Some(("/", rest)) => {
                let parts = components(rest).map(Part::parse).collect::<Result<Vec<_>, _>>()?;
                if !parts.iter().any(Part::is_dot_or_empty) {
                    return Ok(Self::Path(parts));
                }
            }
            _ => {}
        }
        Err(format!("the pattern {text:?} is not absolute and normalized"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_shortcuts_agree_with_the_full_comparison(text in r"(/(a|b|a\*|\*\*)){1,3}", path in "(/(a|b|ab)){1,3}") {
            let (pattern, path) = (Pattern::try_from(text).unwrap(), Path::new(&path));
            prop_assert_eq!(pattern.covers(path), pattern.compare(&Subject::path(path)).covered);
            let beneath = ["a", "b", "a/a", "a/b", "b/a", "b/b"].map(|rest| path.join(rest));
            let has_match = beneath.iter().any(|path| pattern.compare(&Subject::path(path)).exact);
            prop_assert_eq!(pattern.reaches_beneath(path), has_match);
        }
    }
}
