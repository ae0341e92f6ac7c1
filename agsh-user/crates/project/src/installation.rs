//! Finds the files that an installed program needs in order to run, however it was installed.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read as _;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use crate::outside;
use crate::project::Project;

/// The most that the kernel reads of a script's first line.
const MAX_SHEBANG_BYTES: u64 = 256;
/// The kernel's limit on scripts whose interpreter is a script.
const MAX_INTERPRETERS: usize = 4;
/// Files that mark the top of an installation: a Python virtual environment, conda's, Homebrew's, Python's, node's,
/// Rust's, Go's, a JDK, Maven's and Gradle's.
const MARKERS: [&str; 10] = [
    "pyvenv.cfg",
    "conda-meta",
    "Cellar",
    "lib/python3",
    "include/node",
    "lib/rustlib",
    "pkg/tool",
    "lib/jvm.cfg",
    "bin/m2.conf",
    "lib/gradle-",
];

/// Where to look for programs, and what must not be granted.
pub(crate) struct Search<'a> {
    pub path: &'a str,
    pub home: &'a Path,
    pub workspace: &'a Path,
}

impl<'a> Search<'a> {
    pub(crate) fn of(project: &'a Project) -> Self {
        Self { path: project.variable("PATH").unwrap_or_default(), home: &project.home, workspace: &project.workspace }
    }

    /// Returns the directories of the user's `PATH`, except those in the workspace, where a run could put a program.
    pub(crate) fn outside_workspace(&self) -> impl Iterator<Item = PathBuf> {
        let holds_home = self.home.starts_with(self.workspace);
        std::env::split_paths(self.path).filter(move |directory| {
            directory.is_absolute() && (holds_home || outside::resolve(directory, self.workspace).is_some())
        })
    }

    /// Returns the first program called `name` in the user's `PATH`.
    pub(crate) fn which(&self, name: &str) -> Option<PathBuf> {
        let directories = std::env::split_paths(self.path).filter(|directory| directory.is_absolute());
        directories
            .map(|directory| directory.join(name))
            .find(|file| file.is_file() && access(file, AccessFlags::X_OK).is_ok())
    }

    /// Returns the real paths that a run must be able to execute for `program` to run.
    pub(crate) fn needs(&self, program: &Path) -> BTreeSet<PathBuf> {
        let mut needed = BTreeSet::new();
        let mut pending = vec![program.to_owned()];
        for _ in 0..=MAX_INTERPRETERS {
            let Some(file) = pending.pop() else { break };
            // An earlier run may have made a link or a script in the workspace, and must not choose what is granted.
            let Some(real) = outside::resolve(&file, self.workspace).filter(|real| real.is_file()) else { continue };
            // A virtual environment's Python is a link out of it.
            let environment = file.ancestors().nth(2).filter(|top| top.join("pyvenv.cfg").exists());
            needed.extend(environment.and_then(|top| top.canonicalize().ok()));
            needed.insert(self.top_of(&real));
            pending.extend(self.interpreter_of(&real));
        }
        needed
    }

    /// Returns the directory of the installation that `file` is part of, or else `file` itself.
    pub(crate) fn top_of(&self, file: &Path) -> PathBuf {
        // `~/.local` and `/usr` are prefixes too, but they hold much else.
        let is_shared =
            |top: &&Path| self.home.join(".local").starts_with(top) || Path::new("/usr/local").starts_with(top);
        let is_top = |top: &&Path| top.ends_with("node_modules") || *top == Path::new("/nix/store") || has_marker(top);
        let tops = file.ancestors().skip(1).take_while(|top| !is_shared(top) && !self.workspace.starts_with(top));
        tops.filter(is_top).last().unwrap_or(file).into()
    }

    fn interpreter_of(&self, script: &Path) -> Option<PathBuf> {
        let mut start = Vec::new();
        File::open(script).ok()?.take(MAX_SHEBANG_BYTES).read_to_end(&mut start).ok()?;
        let start = String::from_utf8_lossy(start.strip_prefix(b"#!")?).into_owned();
        let mut lines = start.lines();
        let mut words = lines.next()?.split_whitespace();
        let interpreter = Path::new(words.next()?);
        if interpreter.ends_with("env") {
            return self.which(words.find(|word| !word.starts_with('-') && !word.contains('='))?);
        }
        // pip and uv start a script with /bin/sh if the path of its Python is long or has a space.
        let python = lines.next().and_then(|line| line.strip_prefix("'''exec' ")?.split(" \"$0\"").next());
        Some(python.map_or(interpreter, |python| Path::new(python.trim_matches(['"', '\'']))).into())
    }
}

fn has_marker(directory: &Path) -> bool {
    MARKERS.iter().any(|marker| {
        // A name in `lib` can have a version at its end.
        let Some(start) = marker.strip_prefix("lib/") else { return directory.join(marker).exists() };
        let mut entries = std::fs::read_dir(directory.join("lib")).into_iter().flatten().flatten();
        entries.any(|entry| entry.file_name().as_encoded_bytes().starts_with(start.as_bytes()))
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt as _, symlink};

    use super::*;

    /// Makes a home with `files`, each a program or a link, and returns what `agent` needs, relative to it.
    fn needs(files: &[(&str, &str)]) -> Vec<String> {
        let top = tempfile::tempdir().unwrap();
        let home = top.path().canonicalize().unwrap();
        for (name, content) in files {
            let path = home.join(name);
            let content = content.replace('~', home.to_str().unwrap());
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            if let Some(target) = content.strip_prefix("-> ") {
                symlink(target, path).unwrap();
            } else {
                std::fs::write(&path, content).unwrap();
                std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755)).unwrap();
            }
        }
        let path = ["project/bin", ".local/bin", "node/bin"].map(|it| home.join(it).display().to_string()).join(":");
        let search = Search { path: &path, home: &home, workspace: &home.join("project") };
        let needed = search.needs(&search.which("agent").unwrap());
        needed.iter().map(|path| path.strip_prefix(&home).unwrap().display().to_string()).collect()
    }

    #[test]
    fn each_kind_of_installation_is_found_with_its_interpreter() {
        assert_eq!(
            needs(&[(".local/bin/agent", "-> ~/.local/share/a/1.0"), (".local/share/a/1.0", "")]),
            [".local/share/a/1.0"]
        );
        let from_npm = [
            (".local/bin/agent", "-> ~/.local/lib/node_modules/a/node_modules/b/cli.js"),
            (".local/lib/node_modules/a/node_modules/b/cli.js", "#!/usr/bin/env -S node --flag\n"),
            (".local/lib/python3.11/x", ""),
            ("node/bin/node", ""),
            ("node/include/node/node.h", ""),
        ];
        assert_eq!(needs(&from_npm), [".local/lib/node_modules", "node"]);
        for first_lines in ["#!~/my venv/bin/python\n", "#!/bin/sh\n'''exec' \"~/my venv/bin/python\" \"$0\" \"$@\"\n"]
        {
            let venv = if first_lines.contains("exec") { "my venv" } else { "venv" };
            let (script, python, marker) =
                (format!("{venv}/bin/agent"), format!("{venv}/bin/python"), format!("{venv}/pyvenv.cfg"));
            let from_pipx = [
                (".local/bin/agent", &*format!("-> ~/{script}")),
                (&script, &first_lines.replace("my venv", venv)),
                (&python, "-> ~/python/bin/python3"),
                (&marker, ""),
                ("python/bin/python3", ""),
                ("python/lib/python3.12/os.py", ""),
            ];
            assert_eq!(BTreeSet::from_iter(needs(&from_pipx)), ["python".into(), venv.into()].into());
        }
    }

    #[test]
    fn nothing_in_the_workspace_chooses_what_is_granted() {
        let linked = [(".local/bin/agent", "-> ~/project/a"), ("project/a", "-> ~/private/tool"), ("private/tool", "")];
        assert!(needs(&linked).is_empty());
        assert!(needs(&[("project/bin/agent", "-> ~/private/tool"), ("private/tool", "")]).is_empty());
        assert!(
            needs(&[(".local/bin/agent", "-> ~/project/a"), ("project/a", "#!~/private/tool"), ("private/tool", "")])
                .is_empty()
        );
    }
}
