//! Which crates depend on which, as `cargo tree` reports it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, Result};

use crate::checkout::Checkout;
use crate::process::Run as _;

/// Each crate's direct dependencies, by name. Two versions of a crate count as one.
pub struct Graph(BTreeMap<String, BTreeSet<String>>);

impl Graph {
    /// The crates that are linked into any of the binaries. Cargo builds the binaries together and unifies their
    /// features, so asking about one zone alone could miss a dependency that another zone's features turn on.
    pub fn of_binaries(checkout: &Checkout) -> Result<Self> {
        let mut cargo = checkout.command("cargo");
        cargo.args(["tree", "--locked", "--package=agsh", "--edges=normal,no-proc-macro", "--prefix=depth"]);
        Self::parse(&cargo.read()?)
    }

    /// Reads lines such as `2serde v1.0.0`, in which the number is the depth in the tree.
    pub fn parse(tree: &str) -> Result<Self> {
        let mut dependencies = BTreeMap::<String, BTreeSet<String>>::new();
        let mut ancestors: Vec<&str> = Vec::new();
        for line in tree.lines() {
            let word = line.split(' ').next().unwrap_or_default();
            let name = word.trim_start_matches(|c: char| c.is_ascii_digit());
            let depth = word[..word.len() - name.len()].parse().with_context(|| format!("cannot read `{line}`"))?;
            ancestors.truncate(depth);
            if let Some(&parent) = ancestors.last() {
                dependencies.entry(parent.into()).or_default().insert(name.into());
            }
            dependencies.entry(name.into()).or_default();
            ancestors.push(name);
        }
        Ok(Self(dependencies))
    }

    pub fn crates(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// All that `name` depends on, directly or not.
    pub fn beneath(&self, name: &str) -> BTreeSet<&str> {
        let mut found = BTreeSet::new();
        let mut pending = vec![name];
        while let Some(next) = pending.pop() {
            for dependency in self.0.get(next).into_iter().flatten() {
                if found.insert(dependency.as_str()) {
                    pending.push(dependency);
                }
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crate_that_cargo_abbreviates_keeps_its_dependencies() {
        let graph = Graph::parse("0top v1\n1a v1\n2shared v1\n3leaf v1\n1b v1\n2shared v1 (*)").unwrap();
        assert_eq!(graph.beneath("b"), ["leaf", "shared"].into());
        assert!(graph.beneath("leaf").is_empty());
    }
}
