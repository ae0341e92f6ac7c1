//! Scans the workspace once, breadth first, to find which guarded files exist and which of them are symbolic links.

use std::collections::VecDeque;
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_policy::evaluator::hits;
use agsh_policy::{Hit, Kind, List, MAX_RESTRICTED, Pattern, Rule, SealedManifest, Subject};

use crate::guards::files::entries;
use crate::guards::name_filter::NameFilter;

/// The maximum number of directory entries to scan. This bounds the time that starting a run takes.
const MAX_ENTRIES: usize = 200_000;
/// A directory with one of these names that contains one of [`GENERATED_FILES`] is build output or a Python
/// environment, and its subdirectories are skipped. The marker file alone is not enough, because a run can create one
/// anywhere. It cannot rename a directory in which a guarded file was found.
const GENERATED_NAMES: [&str; 6] = ["target", ".venv", "venv", "env", ".env", ".mypy_cache"];
const GENERATED_FILES: [&str; 2] = ["CACHEDIR.TAG", "pyvenv.cfg"];

/// The result of the scan. In each list, the paths closest to the top of the workspace come first.
#[derive(Default)]
pub(crate) struct Scan {
    /// The paths on which some rule denies a right. Paths beneath them are not listed.
    pub restricted: Vec<PathBuf>,
    /// The symbolic links that a restricting rule covers, or that are a directory component of its pattern.
    pub links: Vec<PathBuf>,
    /// The entries, of any file type, whose name is that of a secret file.
    pub secrets: Vec<PathBuf>,
    /// Directories that contain a `.git` entry.
    pub work_trees: Vec<PathBuf>,
    /// Directories that git would treat as a bare repository.
    pub bare: Vec<PathBuf>,
    /// The directory at which the scan reached a limit, if it did.
    stopped_at: Option<PathBuf>,
}

impl Scan {
    pub(crate) fn of(sealed: &SealedManifest, secret_names: &[List], skipped: &[Rule]) -> Self {
        let mut scan = Self::default();
        let workspace = &sealed.workspace;
        let reaches = |pattern: &Pattern| {
            pattern.split().is_some_and(|(start, _)| start.starts_with(workspace) || workspace.starts_with(&start))
        };
        let restricting = sealed.lists.iter().filter(|list| list.kind.restricts());
        let skipped = || skipped.iter().flat_map(|rule| &rule.patterns);
        let names = NameFilter::new(
            restricting.chain(secret_names).flat_map(List::patterns).chain(skipped()).filter(|it| reaches(it)),
        );
        let is_granted = sealed.lists.iter().filter(|list| list.kind.grants()).flat_map(List::patterns).any(reaches);
        // A rule for the workspace itself, or for a directory above it, covers entries of any name.
        let covers = |hit: &Hit| hit.list.kind.restricts() && !hit.effect.is_protected_ancestor();
        let is_workspace_covered = hits(sealed, &Subject::path(workspace)).iter().any(covers);

        if !is_granted {
            return scan;
        }

        let mut pending = VecDeque::from([workspace.clone()]);
        let mut remaining = MAX_ENTRIES;
        while let Some(directory) = pending.pop_front() {
            let listed = entries(&directory, remaining);
            remaining -= listed.len();
            if remaining == 0 || scan.restricted.len().max(scan.secrets.len()).max(scan.links.len()) >= MAX_RESTRICTED {
                scan.stopped_at = Some(directory);
                break;
            }
            let has = |name: &str| listed.iter().any(|(path, _)| last_name(path) == name.as_bytes());
            let is_bare = has("HEAD") && has("objects") && has("refs");
            let is_generated =
                GENERATED_NAMES.iter().any(|name| directory.ends_with(name)) && GENERATED_FILES.into_iter().any(has);
            let descends = directory == *workspace || !(is_bare || is_generated);
            if has(".git") {
                scan.work_trees.push(directory.clone());
            }
            if is_bare {
                scan.bare.push(directory.clone());
            }
            let may_match = names.for_directory(last_name(&directory));
            let is_covered = is_workspace_covered && directory == *workspace;
            for (path, kind) in listed {
                let mut enters = descends && kind.is_dir() && !matches!(path.to_str(), Some("/proc" | "/sys" | "/dev"));
                if is_covered || kind.is_symlink() || may_match(last_name(&path)) {
                    let subject = Subject::path(&path);
                    let is_restricted = scan.classify(sealed, secret_names, &path, kind);
                    enters &= !is_restricted && !skipped().any(|pattern| pattern.compare(&subject).exact);
                }
                if enters {
                    pending.push_back(path);
                }
            }
        }
        scan
    }

    /// Adds `path` to the lists that it belongs in, and returns whether it is restricted.
    fn classify(
        &mut self,
        sealed: &SealedManifest,
        secret_names: &[List],
        path: &Path,
        kind: std::fs::FileType,
    ) -> bool {
        let subject = Subject::path(path);
        let hits = hits(sealed, &subject);
        let mut restricting = hits.iter().filter(|hit| hit.list.kind.restricts() && hit.list.kind != Kind::NoLinks);
        if kind.is_symlink() && restricting.clone().next().is_some() {
            self.links.push(path.into());
        }
        let is_named = |list: &List| !list.carves_out(&subject) && list.patterns().any(|it| it.compare(&subject).exact);
        if secret_names.iter().any(is_named) {
            self.secrets.push(path.into());
        }
        // A vetted rule applies only to files, so a directory with such a name is not restricted.
        let is_open =
            |hit: &Hit| hit.effect.is_protected_ancestor() || (hit.list.kind == Kind::Vetted && kind.is_dir());
        let is_restricted = restricting.any(|hit| !is_open(hit) && hit.effect.denied != Rights::UNIX);
        if is_restricted && path.to_str().is_some() {
            self.restricted.push(path.into());
        }
        is_restricted
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.stopped_at.is_none()
    }

    pub(crate) fn warning(&self) -> Option<String> {
        let directory = text::from_os(self.stopped_at.as_ref()?);
        Some(format!(
            "stopped looking for secret files and links at {directory}, after {MAX_ENTRIES} files or {MAX_RESTRICTED} \
             finds. Deeper secret files are denied by name, and their links are not followed; start in a smaller directory to cover them"
        ))
    }
}

fn last_name(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}
