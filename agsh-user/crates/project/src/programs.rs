//! `detect = ["programs"]`: the programs in the user's `PATH`, wherever they are installed.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::installation::Search;
use crate::project::Project;
use crate::rules::Rules;

/// The most installations that are granted, since each takes room in the kernel's table. Those of the first directories
/// in `PATH` come first.
const MAX_INSTALLATIONS: usize = 64;
/// The most programs that are looked at in one directory.
const MAX_PROGRAMS: usize = 256;
/// The roles grant the programs beneath these.
const SYSTEM: [&str; 6] = ["/usr/bin", "/usr/sbin", "/usr/lib", "/usr/libexec", "/usr/share", "/nix/store"];

/// Returns the first program called `name` in the user's `PATH`, and the real paths that it needs in order to run.
pub fn find(project: &Project, name: &str) -> Option<(PathBuf, BTreeSet<PathBuf>)> {
    let search = Search::of(project);
    let program = search.which(name)?;
    let needs = search.needs(&program);
    Some((program, needs))
}

pub fn rules(project: &Project) -> Rules {
    let search = Search::of(project);
    let mut granted = BTreeSet::<PathBuf>::new();
    let is_new = |granted: &BTreeSet<PathBuf>, path: &Path| {
        !SYSTEM.iter().any(|system| path.starts_with(system)) && !granted.iter().any(|top| path.starts_with(top))
    };
    for directory in search.outside_workspace() {
        let Ok(real) = directory.canonicalize() else { continue };
        // A PATH that names the home, or a directory above the workspace, must not open all of that.
        if !is_new(&granted, &real) || project.home.starts_with(&real) || project.workspace.starts_with(&real) {
            continue;
        }
        let top = search.top_of(&real.join("program"));
        // All that an installation's own directory of programs needs is in that installation, or is its interpreter.
        let count = if top.starts_with(&real) { MAX_PROGRAMS } else { 0 };
        let programs = std::fs::read_dir(&directory).into_iter().flatten().flatten().take(count);
        let programs: BTreeSet<_> = programs.map(|entry| entry.path()).chain([directory.join("python")]).collect();
        let own = if count == 0 { top } else { real };
        for path in std::iter::once(own).chain(programs.iter().flat_map(|program| search.needs(program))) {
            if granted.len() < MAX_INSTALLATIONS && is_new(&granted, &path) {
                granted.insert(path);
            }
        }
    }
    Rules { exec: granted, ..Rules::default() }
}
