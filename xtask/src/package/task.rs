//! Builds the binaries, and has each package made.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::formats::{self, Packer};
use super::tree;
use crate::arch::Arch;
use crate::process::progress;
use crate::setup::{Tier, Tools};
use crate::{apt, build};

/// Where the packages are made, under the target directory.
pub const DIRECTORY: &str = "package";

#[derive(clap::Args)]
pub struct Args {
    /// Build only for this processor
    #[arg(long)]
    arch: Option<Arch>,
    /// Use the build that the tests use, which is quicker to make and slower to run
    #[arg(long)]
    debug: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let chosen = args.arch.as_ref().map_or(Arch::ALL.as_slice(), std::slice::from_ref);
    let directory = build(&Tools::set_up(Tier::Build)?, chosen, args.debug)?;
    for name in chosen.iter().flat_map(|&arch| formats::names(arch)) {
        progress(format_args!("Made {}", directory.join(name).display()));
    }
    let [deb, ..] = formats::names(args.arch.unwrap_or(Arch::HOST));
    println!("{}", directory.join(deb).display());
    Ok(ExitCode::SUCCESS)
}

/// Returns the directory of the packages.
pub fn build(tools: &Tools, chosen: &[Arch], is_debug: bool) -> Result<PathBuf> {
    apt::install(&tools.cache, &["binutils", "rpm", "xz-utils"])?;
    let directory = tools.checkout.target.join(DIRECTORY);
    // This one writes the manual pages and the completions.
    let agsh = build::binaries(tools, Arch::HOST, !is_debug && chosen.contains(&Arch::HOST))?.join("agsh");
    for &arch in chosen {
        let built = build::binaries(tools, arch, !is_debug)?;
        progress(format_args!("Packing agsh for {arch}"));
        let work = directory.join(format!("{arch}.partial"));
        let _ = fs::remove_dir_all(&work);
        let root = work.join("root");
        tree::lay_out(&tools.checkout, arch, &built, &agsh, &root)?;
        let packer = Packer { packaging: tools.checkout.root.join("packaging"), root, work, arch, is_debug };
        packer.pack_all(&directory)?;
        fs::remove_dir_all(packer.work)?;
    }
    Ok(directory)
}
