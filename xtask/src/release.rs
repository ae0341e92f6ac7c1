//! Builds the package of an earlier release, for the tests of an upgrade.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context as _, Result};

use crate::package;
use crate::process::{Run as _, command, progress};
use crate::setup::Tools;

/// The first release. All that it stored must open in every later one.
const FIRST: &str = "b22c353";

/// The .deb that this commit's own `cargo xtask package --debug` makes. It takes a clone with that history.
pub fn first_package(tools: &Tools) -> Result<PathBuf> {
    const KEPT_AS: &str = "agsh.deb";
    let entry = tools.cache.entry("first-release", FIRST, |entry| {
        progress(format_args!("Building the release {FIRST}, once"));
        let source = entry.join("source");
        command("git").args(["clone", "--quiet", "--no-checkout"]).arg(&tools.checkout.root).arg(&source).run()?;
        command("git").args(["checkout", "--quiet", FIRST]).current_dir(&source).run()?;
        let mut cargo = command("cargo");
        cargo.args(["xtask", "package", "--debug"]).current_dir(&source);
        cargo.env("CARGO_TARGET_DIR", source.join("target")).env("CARGO_INCREMENTAL", "0").run()?;
        let mut built = fs::read_dir(source.join("target").join(package::DIRECTORY))?.flatten().map(|file| file.path());
        let package = built.find(|path| path.extension().is_some_and(|extension| extension == "deb"));
        fs::rename(package.context("the release made no package")?, entry.join(KEPT_AS))?;
        Ok(fs::remove_dir_all(source)?)
    })?;
    Ok(entry.join(KEPT_AS))
}
