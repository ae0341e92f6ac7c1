//! Checks the rules for crates that `docs/architecture.md` states.

mod imports;
mod sources;
mod zones;

use anyhow::{Result, ensure};

use crate::checkout::Checkout;
use crate::graph::Graph;

pub fn check(checkout: &Checkout) -> Result<()> {
    let mut problems = zones::problems(checkout, &Graph::of_binaries(checkout)?)?;
    problems.extend(sources::problems(checkout)?);
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}
