//! Finds roles by name, and follows `extends`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::PathBuf;

use agsh_base::home::Home;

use crate::error::{Error, suggest};
use crate::syntax::document::Body;
use crate::syntax::source::Source;

/// The name and text of each role in `policies/`.
pub const SHIPPED: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/roles.rs"));
/// The most roles for one run. This also limits how deep `extends` can go.
const MAX_ROLES: usize = 64;
const MAX_NAME_BYTES: usize = 64;

pub fn shipped(name: &str) -> Option<Source> {
    let (name, text) = SHIPPED.iter().find(|(known, _)| *known == name)?;
    Some(Source::new(format!("policies/{name}.toml"), text))
}

/// The roles of one run, each once and after those that it extends.
#[derive(Debug, Default)]
pub struct Roles {
    pub files: Vec<(Source, Body)>,
    seen: BTreeSet<String>,
}

impl Roles {
    /// Adds a role and those that it extends. `error_at` makes an error that points at where the name was written.
    pub fn add(&mut self, name: &str, home: &Home, error_at: &dyn Fn(String) -> Error) -> Result<(), Error> {
        if !self.seen.insert(name.into()) {
            return Ok(());
        }
        if self.seen.len() > MAX_ROLES {
            return Err(error_at(format!("this passes the limit of {MAX_ROLES} roles; merge some")));
        }
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if name.is_empty() || name.len() > MAX_NAME_BYTES || !plain {
            return Err(error_at(format!(
                "`{name}` is not a role's name; use letters, digits, `-` and `_`, not a path"
            )));
        }
        let source = find(name, home)?;
        let unknown =
            || format!("there is no role `{name}`; {}", suggest(name, names(home).iter().map(String::as_str)));
        let source = source.ok_or_else(|| error_at(unknown()))?;
        let body = source.role()?;
        self.add_extended(&source, &body, home)?;
        self.files.push((source, body));
        Ok(())
    }

    pub fn exists(name: &str, home: &Home) -> bool {
        names(home).contains(name)
    }

    /// Returns the files of the operator's roles, and then those of the user's. Each is sorted.
    pub fn files(home: &Home) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for directory in directories(home) {
            let start = files.len();
            let entries = std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
            // Editors keep their locks and backups under hidden names.
            let is_visible = |name: &OsStr| !name.as_encoded_bytes().starts_with(b".");
            let is_role =
                |path: &PathBuf| path.extension() == Some("toml".as_ref()) && path.file_name().is_some_and(is_visible);
            files.extend(entries.filter(is_role));
            files[start..].sort();
        }
        files
    }

    pub fn add_extended(&mut self, source: &Source, body: &Body, home: &Home) -> Result<(), Error> {
        for entry in &body.extends {
            self.add(&entry.text, home, &|problem| source.error(entry.span.clone(), &problem))?;
        }
        Ok(())
    }
}

/// Returns the operator's directory of roles, and then the user's if they have one.
fn directories(home: &Home) -> impl Iterator<Item = PathBuf> {
    let users = home.user_config.iter().map(|config| config.join("roles")).filter(|roles| roles.is_dir());
    std::iter::once(home.config.join("roles")).chain(users)
}

/// Reads a role. A shipped one comes last, so a later release that ships a role of the same name changes nothing.
fn find(name: &str, home: &Home) -> Result<Option<Source>, Error> {
    for directory in directories(home) {
        match Source::read(&directory.join(format!("{name}.toml"))) {
            Err(Error::Unreadable { cause, .. }) if cause.kind() == ErrorKind::NotFound => {}
            read => return read.map(Some),
        }
    }
    Ok(shipped(name))
}

fn names(home: &Home) -> BTreeSet<String> {
    let files = directories(home).flat_map(std::fs::read_dir).flatten().flatten();
    let local = files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".toml")?.to_owned()));
    local.chain(SHIPPED.iter().map(|(name, _)| (*name).to_owned())).collect()
}
