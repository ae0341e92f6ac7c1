//! Tells the user's own files and variables from those that a run could have chosen.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

/// The kernel's limit on the links in one path.
const MAX_LINKS: usize = 40;

/// Returns the real path of `path`, if it exists and no step on the way is in `workspace`. A run can replace any step
/// there with a link of its own.
pub fn resolve(path: &Path, workspace: &Path) -> Option<PathBuf> {
    let mut unresolved = std::path::absolute(path).ok()?;
    'links: for _ in 0..=MAX_LINKS {
        let mut real = PathBuf::new();
        let mut components = unresolved.components();
        while let Some(component) = components.next() {
            if component == Component::ParentDir {
                real.pop();
            } else {
                real.push(component);
            }
            if real.starts_with(workspace) {
                return None;
            }
            if let Ok(target) = real.read_link() {
                unresolved = real.with_file_name(target).join(components.as_path());
                continue 'links;
            }
        }
        return real.exists().then_some(real);
    }
    None
}

/// Whether a directory of `PATH` holds the dependencies of some repository, in which another run may have worked.
pub fn is_of_a_repository(directory: &Path, home: &Path) -> bool {
    let has_dependencies = directory.ends_with("node_modules/.bin") || directory.with_file_name("pyvenv.cfg").exists();
    let mut above = directory.ancestors().take_while(|top| !home.starts_with(top));
    has_dependencies && above.any(|top| top.join(".git").exists())
}

/// Removes each variable that names a place where a run could have put settings or code: one in `workspace`, or one
/// whose real path `is_writable` accepts.
pub fn keep_safe_variables(
    variables: &mut BTreeMap<String, String>,
    workspace: &Path,
    is_writable: impl Fn(&Path) -> bool,
) {
    // A run could create what does not exist yet.
    let is_safe = |path: &Path| {
        let existing = path.ancestors().find(|step| step.symlink_metadata().is_ok());
        existing.and_then(|step| resolve(step, workspace)).is_some_and(|real| !is_writable(&real))
    };
    variables.retain(|_, value| {
        let mut paths = value.split([':', ' ', '=']).map(Path::new).filter(|word| word.is_absolute());
        !value.contains(&*workspace.to_string_lossy()) && paths.all(is_safe)
    });
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_path_that_passes_through_the_workspace_does_not_resolve() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        let workspace = top.join("project");
        std::fs::create_dir_all(workspace.join("sub")).unwrap();
        std::fs::create_dir(top.join("bin")).unwrap();
        std::fs::write(top.join("file"), "").unwrap();
        for (link, target) in [
            ("bin/direct", "../file"),
            ("linked", "bin"),
            ("project/link", "../file"),
            ("bin/through", "../project/link"),
            ("bin/back", "../project/sub/../../file"),
            ("bin/loop", "loop"),
        ] {
            symlink(target, top.join(link)).unwrap();
        }
        assert_eq!(resolve(&top.join("linked/direct"), &workspace), Some(top.join("file")));
        for name in ["through", "back", "loop", "missing"] {
            assert_eq!(resolve(&top.join("linked").join(name), &workspace), None, "{name}");
        }

        let values = ["bin/direct", "bin/missing", "bin/through", "project/new"];
        let mut variables = values.map(|it| (it.into(), format!("/usr:{}", top.join(it).display()))).into();
        keep_safe_variables(&mut variables, &workspace, |_| false);
        assert_eq!(variables.keys().collect::<Vec<_>>(), values[..2].iter().collect::<Vec<_>>());
    }
}
