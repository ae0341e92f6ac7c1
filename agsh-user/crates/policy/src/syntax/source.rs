//! The text of a TOML file, and errors that point into it.

use std::io::Read as _;
use std::ops::Range;
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_patterns::pattern::MAX_RULE_BYTES;
use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use toml::Spanned;
use toml::de::DeTable;

use crate::error::Error;

/// The largest file. It has room for some thousands of rules, and is still quick to parse.
const MAX_FILE_BYTES: u64 = 256 << 10;

/// The text of one file.
#[derive(Clone, Debug)]
pub struct Source {
    pub(crate) name: String,
    /// The absolute path, if the text came from a regular file, which a run could change.
    pub path: Option<PathBuf>,
    text: String,
    newlines: Vec<usize>,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let unreadable = |cause| Error::unreadable(path, cause);
        let file = std::fs::File::open(path).map_err(unreadable)?;
        let mut bytes = Vec::new();
        (&file).take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)?;
        let name = text::printable(&text::from_os(path));
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(Error::Invalid(format!("{name} is larger than the limit of {} KiB", MAX_FILE_BYTES >> 10)));
        }
        let text = String::from_utf8(bytes).map_err(|error| {
            let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|&byte| byte == b'\n').count();
            Error::Invalid(format!("{name}:{line}: this is not UTF-8, as TOML must be; save the file as UTF-8"))
        })?;
        let mut source = Self::new(name, &text);
        if file.metadata().map_err(unreadable)?.is_file() {
            source.path = Some(std::path::absolute(path).map_err(unreadable)?);
        }
        Ok(source)
    }

    /// Wraps the text of a file that another process has read, after checking its size.
    pub fn received(name: &str, text: &str) -> Result<Self, Error> {
        if text.len() as u64 > MAX_FILE_BYTES || name.len() > MAX_RULE_BYTES {
            return Err(Error::Invalid(format!(
                "the manifest is larger than the limit of {} KiB",
                MAX_FILE_BYTES >> 10
            )));
        }
        Ok(Self::new(text::printable(name), text))
    }

    /// Converts a JSON object with the structure of a manifest to TOML. The object may omit `version`.
    pub fn from_json(manifest: &serde_json::Map<String, serde_json::Value>) -> Result<Self, Error> {
        let mut manifest = manifest.clone();
        manifest.entry("version").or_insert(1.into());
        let text = toml::to_string(&manifest)
            .map_err(|_| Error::Invalid("a manifest cannot hold a null; leave the key out".into()))?;
        Self::received("manifest", &text)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Returns the file's name and its text.
    pub fn into_parts(self) -> (String, String) {
        (self.name, self.text)
    }

    pub fn new(name: String, text: &str) -> Self {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        Self { name, path: None, newlines: text.match_indices('\n').map(|(at, _)| at).collect(), text }
    }

    /// Returns the position of a byte offset, as `FILE:LINE`.
    pub(crate) fn origin(&self, offset: usize) -> String {
        format!("{}:{}", self.name, self.newlines.partition_point(|&newline| newline < offset) + 1)
    }

    /// Returns an error that quotes the line of `span`. The part of `message` after its first `; ` is shown as advice.
    pub fn error(&self, span: Range<usize>, message: &str) -> Error {
        let message = text::printable(message);
        let (problem, advice) = match message.split_once("; ") {
            Some((problem, advice)) => (problem, Some(advice)),
            None => (&*message, None),
        };
        let start = self.text.floor_char_boundary(span.start);
        let line_end = self.text[start..].find('\n').map_or(self.text.len(), |length| start + length);
        let end = self.text.floor_char_boundary(span.end).clamp(start, line_end);
        // Replace each unprintable character with one `?` per byte, so that the span's offsets stay valid.
        let shown: String = (self.text.chars())
            .flat_map(|c| {
                let hidden = !matches!(c, '\n' | '\t' | ' '..='~') && text::printable(&c.to_string()).starts_with('\\');
                if hidden { std::iter::repeat_n('?', c.len_utf8()) } else { std::iter::repeat_n(c, 1) }
            })
            .collect();
        let snippet = Snippet::source(&shown).path(&self.name).annotation(AnnotationKind::Primary.span(start..end));
        let report = (Level::ERROR.no_name().primary_title(problem))
            .element(snippet)
            .elements(advice.map(|advice| Level::HELP.message(advice)));
        Error::InFile(Renderer::plain().render(&[report]))
    }

    /// Deserializes a TOML file that is not a manifest.
    pub fn parse<T: serde::de::DeserializeOwned>(&self) -> Result<T, Error> {
        self.table()?;
        toml::from_str(&self.text).map_err(|error| self.error(error.span().unwrap_or(0..0), error.message()))
    }

    pub(crate) fn table(&self) -> Result<DeTable<'_>, Error> {
        DeTable::parse(&self.text).map(Spanned::into_inner).map_err(|error| {
            let span = error.span().unwrap_or(0..0);
            // A carriage return or a no-break space is invisible in the quoted line, so the message names it.
            let advice = if self.text.contains('\r') {
                "; save the file with LF or CRLF line endings"
            } else if self.text.contains('\u{a0}') {
                "; the file has a no-break space, which TOML does not take for a space"
            } else {
                ""
            };
            self.error(span, &format!("this is not valid TOML: {}{advice}", error.message()))
        })
    }
}
