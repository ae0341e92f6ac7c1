//! Parses git's config format as git does, and rejects input on which versions of git might disagree.

#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    /// The full key as `git config --list` prints it: in lower case, except for a quoted subsection.
    pub key: Vec<u8>,
    /// `None` for a key with no `=`.
    pub value: Option<Text>,
}

/// A value in both of its readings. From version 2.45 on, git keeps an unquoted tab inside a value. Older versions turn
/// it into a space.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Text {
    /// The value with its tabs kept.
    pub kept: Vec<u8>,
    /// The value as older versions read it.
    spaced: Vec<u8>,
}

/// The limit on a section's name. Each entry copies that name, so this bounds the memory for entries. Real branch names
/// are far shorter.
const MAX_SECTION_BYTES: usize = 512;
/// The limit on entries. It allows two or three for each of 10,000 branches.
const MAX_ENTRIES: usize = 32_768;

struct Input<'a>(&'a [u8]);

/// Returns the entries in file order, or `None` if the text is malformed, ambiguous or over a limit.
pub fn parse(text: &[u8]) -> Option<Vec<Entry>> {
    let has_lone_return = text.split(|&byte| byte == b'\r').skip(1).any(|rest| !rest.starts_with(b"\n"));
    if has_lone_return || text.contains(&0) {
        return None;
    }
    let mut input = Input(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text));
    let mut section = None;
    let mut entries = Vec::new();
    while !input.0.is_empty() {
        match input.take() {
            b' ' | b'\t' | b'\n' => {}
            b'#' | b';' => input.skip_line(),
            b'[' => section = Some(input.section().filter(|name| name.len() <= MAX_SECTION_BYTES)?),
            first if first.is_ascii_alphabetic() && entries.len() < MAX_ENTRIES => {
                entries.push(input.entry(section.as_deref()?, first)?);
            }
            _ => return None,
        }
    }
    Some(entries)
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

impl Input<'_> {
    /// Consumes the next byte. CRLF reads as one newline, and the end of the input reads as endless newlines.
    fn take(&mut self) -> u8 {
        let (&byte, rest) = self.0.strip_prefix(b"\r").unwrap_or(self.0).split_first().unwrap_or((&b'\n', &[]));
        self.0 = rest;
        byte
    }

    fn skip_line(&mut self) {
        while self.take() != b'\n' {}
    }

    /// Returns `byte` if it is not a space or tab, and otherwise consumes input up to the first byte that is neither.
    fn skip_blanks(&mut self, mut byte: u8) -> u8 {
        while matches!(byte, b' ' | b'\t') {
            byte = self.take();
        }
        byte
    }

    fn section(&mut self) -> Option<Vec<u8>> {
        let mut name = Vec::new();
        let end = loop {
            match self.take() {
                byte if is_in_name(byte) || byte == b'.' => name.push(byte.to_ascii_lowercase()),
                _ if name.is_empty() => return None,
                byte => break byte,
            }
        };
        if end == b']' {
            return Some(name);
        }
        if end == b'"' || self.skip_blanks(end) != b'"' {
            return None;
        }
        name.push(b'.');
        loop {
            let byte = match self.take() {
                b'"' => return (self.take() == b']').then_some(name),
                b'\\' => self.take(),
                byte => byte,
            };
            if byte == b'\n' {
                return None;
            }
            name.push(byte);
        }
    }

    fn entry(&mut self, section: &[u8], mut byte: u8) -> Option<Entry> {
        let mut key = [section, b"."].concat();
        while is_in_name(byte) {
            key.push(byte.to_ascii_lowercase());
            byte = self.take();
        }
        match self.skip_blanks(byte) {
            b'\n' => Some(Entry { key, value: None }),
            b'=' => Some(Entry { key, value: Some(self.value()?) }),
            _ => None,
        }
    }

    fn value(&mut self) -> Option<Text> {
        let mut text = Text::default();
        let mut blanks = Vec::new();
        let mut quoted = false;
        loop {
            let byte = self.take();
            match byte {
                b'\n' => return (!quoted).then_some(text),
                b'#' | b';' if !quoted => {
                    self.skip_line();
                    return Some(text);
                }
                // Unquoted whitespace is kept only inside the value, and not at either end.
                b' ' | b'\t' if !quoted => {
                    if !text.kept.is_empty() {
                        blanks.push(byte);
                    }
                    continue;
                }
                _ => {}
            }
            text.spaced.extend(blanks.iter().map(|_| b' '));
            text.kept.append(&mut blanks);
            let decoded = match byte {
                b'"' => {
                    quoted = !quoted;
                    continue;
                }
                b'\\' => match self.take() {
                    b'\n' => continue,
                    b'n' => b'\n',
                    b't' => b'\t',
                    b'b' => 8,
                    same @ (b'\\' | b'"') => same,
                    _ => return None,
                },
                byte => byte,
            };
            text.kept.push(decoded);
            text.spaced.push(decoded);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const HEADERS: &[&str] = &[
        "[core]",
        "[A.b-C]",
        "[a \"B.c\"]",
        "[a\t \"\\\"\\x]\"]",
        "[a.B \"\"]",
        "[a.]",
        "[.]",
        "\u{feff}[a]",
        "[a] [b]",
    ];
    const KEYS: &[&str] = &["\nk", "\n\tKey-2 = ", "\r\nk=", "\nk\t=", " k=v", "\n#", "\n; \\", "\n[b]k="];
    const PIECES: &[&str] = &[
        "v",
        "W x",
        " ",
        "\t",
        "\"a #;\t\"",
        "\"\"",
        "\\\n",
        "\\\r\n",
        "\\n",
        "\\t",
        "\\b",
        "\\\\",
        "\\\"",
        "#",
        ";",
        "=",
        "[c]",
        "é",
        "\u{b}",
        "\u{c}",
    ];
    const NOISE: &[u8] = b"\"\\\n\r\0[] \t.=#1_\xef";

    /// Generates config files that are mostly well formed. Some have one byte inserted or removed.
    fn files() -> impl Strategy<Value = Vec<u8>> {
        let line = (select(KEYS), prop::collection::vec(select(PIECES), 0..5))
            .prop_map(|(key, pieces)| if key == "\nk" { "\nk\n".into() } else { [key, &pieces.concat()].concat() });
        let damage = prop::option::of((any::<prop::sample::Index>(), prop::option::of(select(NOISE))));
        (select(HEADERS), prop::collection::vec(line, 1..5), damage).prop_map(|(header, lines, damage)| {
            let mut text = [header, &lines.concat()].concat().into_bytes();
            match damage {
                Some((at, Some(byte))) => text.insert(at.index(text.len() + 1), byte),
                Some((at, None)) => {
                    text.remove(at.index(text.len()));
                }
                None => {}
            }
            text
        })
    }

    fn listing(entries: &[Entry], form: fn(&Text) -> &[u8]) -> Vec<u8> {
        let one = |entry: &Entry| match &entry.value {
            Some(text) => [&entry.key[..], b"\n", form(text), b"\0"].concat(),
            None => [&entry.key[..], b"\0"].concat(),
        };
        entries.iter().flat_map(one).collect()
    }

    proptest! {
        #![proptest_config(Config {
            cases: 600, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
        })]

        #[test]
        fn git_reads_the_same_entries(text in files()) {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &text).unwrap();
            let git = Command::new("git").args(["config", "--list", "-z", "--file"]).arg(file.path()).output().unwrap();
            if let Some(entries) = parse(&text) {
                prop_assert!(git.status.success());
                let forms = [listing(&entries, |text| &text.kept), listing(&entries, |text| &text.spaced)];
                prop_assert!(forms.contains(&git.stdout), "git read {}", git.stdout.escape_ascii());
            } else if git.status.success() {
                let lossy = String::from_utf8_lossy(&text).replace("\r\n", "\n");
                let is_doubtful = ["\0", "\r", "[ ", "[\t"].iter().any(|piece| lossy.contains(piece));
                let first_key = git.stdout.split(|&byte| matches!(byte, 0 | b'\n')).next().unwrap();
                let has_no_section = !first_key.is_empty() && !first_key.contains(&b'.');
                prop_assert!(is_doubtful || has_no_section, "refused for no reason");
            }
        }
    }

    #[test]
    fn a_file_past_a_limit_is_refused() {
        let entries = |count| format!("[a]\n{}", "k\n".repeat(count));
        let section = |len| format!("[{}]", "a".repeat(len));
        assert!(parse(entries(MAX_ENTRIES).as_bytes()).is_some());
        assert!(parse(entries(MAX_ENTRIES + 1).as_bytes()).is_none());
        assert!(parse(section(MAX_SECTION_BYTES).as_bytes()).is_some());
        assert!(parse(section(MAX_SECTION_BYTES + 1).as_bytes()).is_none());
    }
}
