//! An agent's settings file, in any of the usual formats, as a JSON value.

use std::fs::File;
use std::io::Read as _;
use std::path::Path;

use anyhow::{Context as _, anyhow, ensure};
use serde_json::{Map, Value};

/// Claude Code's state file grows to tens of megabytes.
const MAX_FILE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    /// JSON, which may have comments and trailing commas.
    Json,
    Toml,
    Yaml,
    Dotenv,
}

impl Format {
    pub(crate) fn of(path: &Path) -> Self {
        match path.to_string_lossy().rsplit('.').next() {
            Some("toml") => Self::Toml,
            Some("yml" | "yaml") => Self::Yaml,
            Some("env") => Self::Dotenv,
            _ => Self::Json,
        }
    }

    /// The format of a run's copy. JSON is also YAML, and has no aliases with which a run could make a small file huge.
    pub(crate) fn of_copy(name: &str) -> Self {
        if Self::of(name.as_ref()) == Self::Toml { Self::Toml } else { Self::Json }
    }

    /// Reads a file whose top is an object, or that is empty. No error quotes the file, since it may hold a key.
    pub(crate) fn read(self, file: File) -> anyhow::Result<Value> {
        ensure!(file.metadata()?.is_file(), "it is not a regular file");
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is over {} MiB", MAX_FILE_BYTES >> 20);
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!is_malformed, "it is not UTF-8");
        let invalid = |format: &str, line: usize| anyhow!("it is not valid {format}, at line {line}");
        let line_at = |offset: usize| text.as_bytes()[..offset.min(text.len())].split(|&byte| byte == b'\n').count();
        let value: Value = match self {
            Self::Json => jsonc_parser::parse_to_serde_value(&text, &jsonc_parser::ParseOptions::default())
                .map_err(|error| invalid("JSON", error.line_display()))?,
            Self::Toml => toml::from_str(&text)
                .map_err(|error| invalid("TOML", line_at(error.span().map_or(0, |span| span.start))))?,
            Self::Yaml => serde_yaml_ng::from_str(&text)
                .map_err(|error| invalid("YAML", error.location().map_or(1, |place| place.line())))?,
            // Like the agents' own parsers, skip a line that is not an assignment.
            Self::Dotenv => dotenvy::from_read_iter(text.as_bytes()).flatten().collect(),
        };
        ensure!(value.is_object() || value.is_null(), "it does not hold a table of settings");
        Ok(if value.is_null() { Map::new().into() } else { value })
    }

    /// Any format but TOML is written as JSON, which is also YAML.
    pub(crate) fn write(self, value: &Value) -> anyhow::Result<String> {
        Ok(if self == Self::Toml { toml::to_string(value)? } else { serde_json::to_string_pretty(value)? })
    }
}

/// Reads one of the user's real files, in the format that its name says.
pub(crate) fn read(file: &Path) -> anyhow::Result<Value> {
    let read = File::open(file).map_err(Into::into).and_then(|opened| Format::of(file).read(opened));
    read.with_context(|| format!("cannot read {}", file.display()))
}

/// Splits a pointer such as `/a/b` into its keys.
pub(crate) fn keys(pointer: &str) -> Vec<String> {
    pointer.split('/').skip(1).map(String::from).collect()
}

/// Returns the field at `keys`, and creates it and the objects above it if need be.
pub(crate) fn slot<'a>(document: &'a mut Value, keys: &[String]) -> &'a mut Value {
    keys.iter().fold(document, |parent, key| {
        if !parent.is_object() {
            *parent = Map::new().into();
        }
        &mut parent[key]
    })
}
