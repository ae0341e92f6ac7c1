//! `cargo xtask audit`: checks the third-party crates' licences, and looks them up in the RustSec advisories.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use spdx::{Expression, ParseMode};

use crate::cache::Cache;
use crate::checkout::Checkout;
use crate::process::{Run as _, command, is_on_path, progress};

/// The permissive licences, under which agsh can be shipped as MIT or Apache-2.0.
const ALLOWED_LICENCES: [&str; 10] =
    ["0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "CC0-1.0", "ISC", "MIT", "Unicode-3.0", "Zlib"];
const CARGO_AUDIT_VERSION: &str = "0.22.1";

#[derive(clap::Args)]
pub struct Args {
    /// A checkout of the advisory database, for a machine that cannot fetch it
    #[arg(long, value_name = "DIR")]
    database: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let checkout = Checkout::find()?;
    check_licences(&checkout)?;
    progress("Every licence is allowed");
    let mut audit = checkout.command(cargo_audit(&Cache::open()?)?);
    audit.args(["audit", "--deny=warnings"]);
    if let Some(database) = &args.database {
        // cargo-audit finds nothing wrong by a database that is empty.
        let has_advisories = database.join("crates").read_dir().is_ok_and(|mut entries| entries.next().is_some());
        ensure!(has_advisories, "{} is no checkout of the advisory database", database.display());
        audit.args(["--no-fetch", "--db"]).arg(std::path::absolute(database)?);
    }
    audit.run()?;
    progress("No advisory applies");
    Ok(ExitCode::SUCCESS)
}

/// Covers every crate of the workspace's builds and tests. It needs no network, so `cargo xtask lint` calls it too.
pub fn check_licences(checkout: &Checkout) -> Result<()> {
    let mut cargo = checkout.command("cargo");
    let tree = cargo.args(["tree", "--locked", "--workspace", "--prefix=none", "--format={p}|{l}|"]).read()?;
    let mut refused = BTreeSet::new();
    for line in tree.lines() {
        if let [package, licence, _] = line.split('|').collect::<Vec<_>>()[..]
            && !is_allowed(licence)
        {
            refused.insert(format!("{package} has the licence `{licence}`, which is not allowed"));
        }
    }
    ensure!(refused.is_empty(), "{}", Vec::from_iter(refused).join("\n"));
    Ok(())
}

fn is_allowed(licence: &str) -> bool {
    // Old crates write `MIT/Apache-2.0`, which is not strict SPDX.
    let Ok(expression) = Expression::parse_mode(licence, ParseMode::LAX) else { return false };
    expression.evaluate(|required| required.license.id().is_some_and(|id| ALLOWED_LICENCES.contains(&id.name)))
}

fn cargo_audit(cache: &Cache) -> Result<PathBuf> {
    const NAME: &str = "cargo-audit";
    if is_on_path(NAME) {
        return Ok(NAME.into());
    }
    let prefix = if is_on_path("micromamba") {
        cache.conda(NAME, &format!("{NAME}={CARGO_AUDIT_VERSION}"))?
    } else {
        cache.entry(NAME, CARGO_AUDIT_VERSION, |root| {
            progress("Building cargo-audit");
            command("cargo")
                .args(["install", NAME, "--locked", "--version", CARGO_AUDIT_VERSION, "--root"])
                .arg(root)
                .run()
        })?
    };
    Ok(prefix.join("bin").join(NAME))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crate_is_allowed_if_some_choice_of_its_licences_is_permissive() {
        for licence in ["MIT", "MIT/Apache-2.0", "GPL-2.0-only OR MIT", "(MIT OR Apache-2.0) AND Unicode-3.0"] {
            assert!(is_allowed(licence), "{licence}");
        }
        for licence in ["", "GPL-3.0-only", "MIT AND AGPL-3.0-only", "see LICENSE"] {
            assert!(!is_allowed(licence), "{licence}");
        }
    }
}
