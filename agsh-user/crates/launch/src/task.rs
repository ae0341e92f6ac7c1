//! Parses a task file, which gives a run's settings and environment as shell-style `KEY=value` lines.

use std::collections::BTreeMap;
use std::io::Read as _;
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_ipc::run::Tier;
use anyhow::{Context as _, anyhow, ensure};

use crate::label::{MAX_LABELS, parse_label};

/// The size of the file. It leaves room for a variable of the largest size that the kernel accepts, 128 KiB.
const MAX_BYTES: u64 = 256 << 10;
const SETTING_NAMES: &str = "ROLE, SCOPE, MANIFEST, WORKSPACE, USER and ENFORCEMENT";

#[derive(Debug, Default)]
pub(crate) struct TaskFile {
    pub manifest: Option<PathBuf>,
    pub roles: Vec<String>,
    pub workspace: Option<PathBuf>,
    pub user: Option<String>,
    pub scope: Vec<(String, String)>,
    pub enforcement: Option<Tier>,
    pub env: BTreeMap<String, String>,
}

impl TaskFile {
    /// Reads and parses the file. Errors never quote a variable's value, because it may be a password.
    pub(crate) fn read(path: &Path) -> anyhow::Result<Self> {
        let name = text::printable(&text::from_os(path));
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read the task file {name}"))?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "the task file {name} is over {MAX_BYTES} bytes");
        let directory = path.parent().unwrap_or(Path::new(""));
        decode(&bytes)
            .and_then(|text| Self::parse(&text, directory))
            .map_err(|(line, problem)| anyhow!("{name}:{line}: {problem}"))
    }

    /// Relative paths are resolved against `directory`. An error has its line number.
    fn parse(text: &str, directory: &Path) -> Result<Self, (usize, String)> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let mut task = Self::default();
        let mut rest = text.as_str();
        let mut seen = BTreeMap::new();
        let mut line = 1;
        let mut counted = 0;
        loop {
            rest = rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            if rest.is_empty() {
                return Ok(task);
            }
            if rest.starts_with('#') {
                take_line(&mut rest);
                continue;
            }
            let start = text.len() - rest.len();
            line += text[counted..start].matches('\n').count();
            counted = start;
            let (key, value) = take_entry(&mut rest).map_err(|problem| (line, problem))?;
            let setting = setting(key);
            let (first_line, first) = seen.entry(setting.unwrap_or(key)).or_insert((line, value.clone()));
            if *first != value && !matches!(setting, Some("ROLE" | "SCOPE")) {
                return Err((line, format!("{key} has another value on line {first_line}; keep one")));
            }
            task.set(key, setting, value, directory).map_err(|problem| (line, problem))?;
        }
    }

    fn set(&mut self, key: &str, setting: Option<&str>, value: String, directory: &Path) -> Result<(), String> {
        let path = || match (Path::new(&value).strip_prefix("~"), std::env::var_os("HOME")) {
            (Ok(rest), Some(home)) => Some(PathBuf::from(home).join(rest)),
            _ => Some(directory.join(&value)),
        };
        match setting {
            None if key.starts_with("AGSH_") => return Err(format!("{key} is no setting; those are {SETTING_NAMES}")),
            None => {
                self.env.insert(key.into(), value);
            }
            Some(_) if value.trim().is_empty() => {
                return Err(format!("{key} is empty; give it a value, or remove the line"));
            }
            Some("ROLE") => self.roles.extend(words(&value).map(Into::into)),
            Some("SCOPE") => {
                // A label's value may itself contain spaces and commas. Try splitting at both, then at commas only,
                // then not at all, and use the first split whose parts all look like labels.
                let splits = [words(&value).collect(), value.split(',').map(str::trim).collect(), vec![value.trim()]];
                let are_labels =
                    |parts: &&Vec<&str>| parts.iter().all(|part| part.find(':').is_some_and(|at| at + 1 < part.len()));
                for label in splits.iter().find(are_labels).unwrap_or(&splits[2]) {
                    let (name, value) = parse_label(label).map_err(|problem| format!("{key}: {problem}"))?;
                    let label = (name.trim().into(), value.trim().into());
                    match self.scope.iter().find(|(other, _)| *other == label.0) {
                        Some(other) if *other != label => {
                            return Err(format!("the scope has two values for `{}`", label.0));
                        }
                        Some(_) => {}
                        None if self.scope.len() == MAX_LABELS => {
                            return Err(format!("the scope has more than {MAX_LABELS} labels"));
                        }
                        None => self.scope.push(label),
                    }
                }
            }
            Some("MANIFEST") => self.manifest = path(),
            Some("WORKSPACE") => self.workspace = path(),
            Some("USER") => self.user = Some(value),
            Some(_) => {
                self.enforcement =
                    Some(Tier::parse(&value.to_ascii_lowercase()).ok_or_else(|| format!("{key} is bpf or landlock"))?);
            }
        }
        Ok(())
    }
}

/// Decodes UTF-8, or UTF-16 if the file starts with its byte order mark, as files from Windows PowerShell do.
/// An error has its line number.
fn decode(bytes: &[u8]) -> Result<String, (usize, String)> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // The decoder puts U+FFFD in place of each malformed sequence. A NUL is valid, but no variable can contain one.
    let (marker, cause) = if is_malformed {
        (char::REPLACEMENT_CHARACTER, "an invalid byte sequence")
    } else {
        ('\0', "a NUL character")
    };
    match text.split_once(marker) {
        None => Ok(text.into_owned()),
        Some((before, _)) => {
            let line = before.split('\n').count();
            Err((line, format!("this is not {} text: it has {cause}; save the file as UTF-8", encoding.name())))
        }
    }
}

/// Returns the canonical name of the setting that `key` stands for, ignoring case and an `AGSH_` or `AGENT_` prefix.
/// Returns `None` for any other key, which is an environment variable.
fn setting(key: &str) -> Option<&'static str> {
    let key = key.to_ascii_uppercase();
    match key.strip_prefix("AGSH_").or(key.strip_prefix("AGENT_")).unwrap_or(&key) {
        "ROLE" | "ROLES" => Some("ROLE"),
        "SCOPE" | "SCOPES" => Some("SCOPE"),
        key => ["MANIFEST", "WORKSPACE", "USER", "ENFORCEMENT"].into_iter().find(|name| *name == key),
    }
}

fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty())
}

fn take_line<'a>(rest: &mut &'a str) -> &'a str {
    let (line, after) = rest.split_at(rest.find('\n').unwrap_or(rest.len()));
    *rest = after;
    line
}

fn is_space(c: char) -> bool {
    c.is_whitespace() && c != '\n'
}

fn take_entry<'a>(rest: &mut &'a str) -> Result<(&'a str, String), String> {
    let unexported = rest.strip_prefix("export").filter(|after| after.starts_with(is_space)).unwrap_or(rest);
    let is_name = |key: &str| {
        key.starts_with(|c: char| !c.is_ascii_digit()) && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let (key, after) = match unexported.split_once('=') {
        Some((key, after)) if is_name(key.trim_matches(is_space)) => (key.trim_matches(is_space), after),
        _ => return Err("write KEY=value, with a key of letters, digits and `_`".into()),
    };
    *rest = after.trim_start_matches(is_space);
    let value = match rest.chars().next() {
        Some(quote @ ('"' | '\'')) => take_quoted(rest, quote),
        Some('“' | '”' | '„' | '‘' | '’' | '«') => Err("has a typographic quote; use \" or '"),
        _ => {
            *rest = after;
            take_bare(rest)
        }
    };
    Ok((key, value.map_err(|problem| format!("the value of {key} {problem}"))?))
}

const EXPANSION_ERROR: &str =
    "has a `$` or a backquote, and agsh expands nothing; write it out, or put it in single quotes";

/// Whether `text` starts with something that a shell would expand: a variable or a command substitution.
fn starts_with_expansion(text: &str) -> bool {
    let variable = text.strip_prefix('$');
    text.starts_with('`')
        || variable.is_some_and(|name| name.starts_with(|c: char| c.is_ascii_alphabetic() || "_{(".contains(c)))
}

fn take_bare(rest: &mut &str) -> Result<String, &'static str> {
    let line = take_line(rest);
    let comment = line.match_indices('#').map(|(at, _)| at).find(|&at| line[..at].ends_with(is_space));
    match line[..comment.unwrap_or(line.len())].trim() {
        value if value.char_indices().any(|(at, _)| starts_with_expansion(&value[at..])) => Err(EXPANSION_ERROR),
        value if value.ends_with(['\\', ';']) => {
            Err("ends in a backslash or semicolon; remove it, or put the value in quotes")
        }
        value => Ok(value.into()),
    }
}

fn take_quoted(rest: &mut &str, quote: char) -> Result<String, &'static str> {
    const UNCLOSED: &str = "has a quote that is not closed";
    let mut value = String::new();
    let mut chars = rest[1..].chars();
    loop {
        if quote == '"' && starts_with_expansion(chars.as_str()) {
            return Err(EXPANSION_ERROR);
        }
        match chars.next().ok_or(UNCLOSED)? {
            c if c == quote => break,
            '\\' if quote == '"' => match chars.next().ok_or(UNCLOSED)? {
                'n' => value.push('\n'),
                't' => value.push('\t'),
                '\n' => {}
                c @ ('"' | '\\' | '$' | '`') => value.push(c),
                c => value.extend(['\\', c]),
            },
            c => value.push(c),
        }
    }
    *rest = chars.as_str();
    match take_line(rest).trim_start().trim_start_matches(';').trim() {
        after if after.is_empty() || after.starts_with('#') => Ok(value),
        _ if value.contains('\n') => Err(UNCLOSED),
        _ => Err("goes on after its closing quote; put all of it in one pair"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decoding_error_names_the_line_the_encoding_and_the_cause() {
        let cases: [(&[u8], &str); 3] = [
            (b"A=a\nB=\xe9", "not UTF-8 text: it has an invalid byte sequence"),
            (b"A=a\nB=\0", "not UTF-8 text: it has a NUL character"),
            (b"\xff\xfe\n\0B", "not UTF-16LE text: it has an invalid byte sequence"),
        ];
        for (bytes, expected) in cases {
            let (line, message) = decode(bytes).unwrap_err();
            assert_eq!(line, 2, "{message}");
            assert!(message.contains(expected), "{message}");
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;
    use agsh_fuzz::assert_printable;

    fn read(bytes: &[u8]) -> Result<TaskFile, (usize, String)> {
        decode(bytes).and_then(|text| TaskFile::parse(&text, Path::new("/")))
    }

    /// An error must name a line that exists. A file must parse to the same result in UTF-16, and its variables must
    /// survive being written out and parsed again.
    #[test]
    fn task_file() {
        let seeds = [
            "# note\r\nexport ROLE=a, b\nAGENT_SCOPE=\"issue:42, branch:x y\"\nA = b # c\nB='d\ne'",
            "\u{feff}manifest=m.toml\nUSER=u\nENFORCEMENT=bpf\nWORKSPACE=w\nC=\"\\\"\\n\\$\\\n\";\nD=",
        ];
        agsh_fuzz::run(
            &seeds,
            "= ' \" \\ # ; $ ` , : \n \r \t export SCOPE= ROLES= AGSH_ “ \u{a0} \u{1b} \0",
            |input| {
                let task = match read(input) {
                    Ok(task) => task,
                    Err((line, problem)) => {
                        assert!((1..=input.split(|byte| b"\r\n".contains(byte)).count()).contains(&line));
                        return assert_printable(problem);
                    }
                };
                let marked = format!("\u{feff}{}", decode(input).unwrap());
                let wide: Vec<_> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
                assert_eq!(format!("{:?}", read(&wide).unwrap()), format!("{task:?}"));

                assert!(task.env.iter().all(|(key, value)| !key.starts_with("AGSH_") && !value.contains('\0')));
                assert!(task.scope.iter().all(|(key, value)| parse_label(&format!("{key}:{value}")).is_ok()));
                let escape = |value: String, c| value.replace(c, &format!("\\{c}"));
                let entry = |(key, value): (&String, &String)| {
                    format!("{key}=\"{}\"\n", "\\\"$`".chars().fold(value.clone(), escape))
                };
                assert_eq!(read(task.env.iter().map(entry).collect::<String>().as_bytes()).unwrap().env, task.env);
            },
        );
    }
}
