//! Checks each crate's source: its size, its ban on unsafe code, and that its files do not import each other in a
//! cycle.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};

use super::imports;
use crate::checkout::{CRATES, Checkout};

/// With tests. One person can still read a crate of this size through.
const MAX_LINES: usize = 10_000;
const CRATE_WITH_UNSAFE_CODE: &str = "sys";

pub fn problems(checkout: &Checkout) -> Result<Vec<String>> {
    let mut problems = Vec::new();
    for directory in entries(&checkout.root.join(CRATES))? {
        let name = directory.file_name().unwrap_or_default().to_string_lossy();
        let mut files = BTreeMap::new();
        read_tree(&directory.join("src"), Path::new(""), &mut files)?;
        let lines: usize = files.values().map(|text| text.lines().count()).sum();
        if lines > MAX_LINES {
            problems.push(format!("agsh-{name} has {lines} lines, and may have {MAX_LINES}; split it"));
        }
        let forbids_unsafe = files.get("lib.rs").is_some_and(|text| text.contains("\n#![forbid(unsafe_code)]\n"));
        if !forbids_unsafe && name != CRATE_WITH_UNSAFE_CODE {
            problems.push(format!("agsh-{name} lacks #![forbid(unsafe_code)]"));
        }
        if let Some(cycle) = imports::find_cycle(&files)? {
            problems.push(format!("files of agsh-{name} import each other in a cycle: {}", cycle.join(" -> ")));
        }
    }
    Ok(problems)
}

fn entries(directory: &Path) -> Result<Vec<PathBuf>> {
    let list = || fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>();
    let mut paths = list().with_context(|| format!("cannot list {}", directory.display()))?;
    paths.sort();
    Ok(paths)
}

/// Adds each Rust file under `top/relative` to `files`, by its path from `top`.
fn read_tree(top: &Path, relative: &Path, files: &mut BTreeMap<String, String>) -> Result<()> {
    for path in entries(&top.join(relative))? {
        let relative = path.strip_prefix(top)?;
        if path.is_dir() {
            read_tree(top, relative, files)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
            files.insert(relative.to_string_lossy().into_owned(), text);
        }
    }
    Ok(())
}
