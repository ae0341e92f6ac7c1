//! Walks a directory tree, and honours git's ignore files. Only ripgrep's matchers are used, because its walker would
//! bypass the path check, and would block on an ignore file that is a FIFO.

use std::io::{self, Read as _};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_jobs::details::{Found, Kind, SearchScope};
use agsh_jobs::job::Failure;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use ignore::overrides::{Override, OverrideBuilder};

use crate::files::failure::failure;
use crate::files::list::{entries, kind_of};
use crate::files::open::open_to_read;
use crate::limiter::JobLimiter;
use crate::path_check::PathCheck;
use crate::state::Worker;

/// The most entries that are read from one directory. They are all held in memory to be sorted.
const MAX_DIRECTORY_ENTRIES: usize = 200_000;
/// Limits on ignore files and globs, since each pattern is compiled to a regex. Real ones are far smaller.
const MAX_IGNORE_FILE_BYTES: u64 = 256 << 10;
const MAX_PATTERN_BYTES: usize = 1024;
/// Limits on a search's results. They keep it to half of what a pipeline can pass between its steps.
const MAX_FOUND_ITEMS: usize = 10_000;
const MAX_FOUND_BYTES: usize = 8 << 20;
/// Patterns from later files take precedence.
const IGNORE_FILES: [&str; 3] = [".git/info/exclude", ".gitignore", ".ignore"];

/// The ignore patterns of one directory, with a link to those of its ancestors.
struct Layer {
    directory: PathBuf,
    patterns: Gitignore,
    above: Layers,
}

type Layers = Option<Rc<Layer>>;

fn add_layer(path_check: &PathCheck, directory: &Path, above: Layers) -> Layers {
    // A nested repository does not inherit the ignore rules of the outer one.
    let above = if above.is_some() && directory.join(".git").exists() { None } else { above };
    let mut patterns = GitignoreBuilder::new(".");
    for file in IGNORE_FILES.iter().map(|name| directory.join(name)).filter(|file| file.is_file()) {
        let mut bytes = Vec::new();
        let _ = open_to_read(path_check, &file)
            .and_then(|(file, _)| file.take(MAX_IGNORE_FILE_BYTES).read_to_end(&mut bytes));
        for line in String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines() {
            // Invalid patterns are skipped, as git skips them.
            if line.len() <= MAX_PATTERN_BYTES {
                let _ = patterns.add_line(None, line);
            }
        }
    }
    match patterns.build() {
        Ok(patterns) if !patterns.is_empty() => Some(Rc::new(Layer { directory: directory.into(), patterns, above })),
        _ => above,
    }
}

fn is_ignored(layers: &Layers, path: &Path, is_directory: bool) -> bool {
    let layers = std::iter::successors(layers.as_deref(), |layer| layer.above.as_deref());
    let mut verdicts =
        layers.map(|layer| layer.patterns.matched(path.strip_prefix(&layer.directory).unwrap_or(path), is_directory));
    path.ends_with(".git") || verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
}

/// Loads the ignore files of the ancestors of `root`, up to the top of its repository or of the workspace, whichever is
/// nearer.
fn layers_above(worker: &Worker, root: &Path) -> Layers {
    let workspace = &worker.rules.workspace;
    let top = root.ancestors().position(|above| above.join(".git").exists() || above == workspace)?;
    let above: Vec<_> = root.ancestors().take(top + 1).skip(1).collect();
    above.into_iter().rev().fold(None, |layers, directory| add_layer(&worker.children.path_check, directory, layers))
}

fn globs(scope: &SearchScope) -> Result<Override, Failure> {
    let invalid = |why: &dyn std::fmt::Display| Failure::new(format!("a glob is not valid: {why}"));
    let mut globs = OverrideBuilder::new(".");
    let wanted = scope.glob.iter().map(|glob| ("", glob));
    for (sign, glob) in wanted.chain(scope.exclude.iter().map(|glob| ("!", glob))) {
        if glob.len() > MAX_PATTERN_BYTES {
            return Err(invalid(&format_args!("it is over {MAX_PATTERN_BYTES} bytes")));
        }
        let glob = glob.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(glob);
        globs.add(&format!("{sign}{glob}")).map_err(|error| invalid(&error))?;
    }
    globs.build().map_err(|error| invalid(&error))
}

/// Collects a search's results up to the limits.
pub(crate) struct Collector<T> {
    found: Found<T>,
    bytes: usize,
}

impl<T> Collector<T> {
    /// Adds `item`, whose strings total `bytes`. Returns `Break` if a limit is reached.
    pub(crate) fn add(&mut self, item: T, bytes: usize) -> ControlFlow<()> {
        self.bytes += bytes;
        if self.found.items.len() == MAX_FOUND_ITEMS || self.bytes > MAX_FOUND_BYTES {
            self.found.truncated = true;
            return ControlFlow::Break(());
        }
        self.found.items.push(item);
        ControlFlow::Continue(())
    }
}

/// Calls `visit` on every entry in `scope`, in name order, without following symlinks beneath the root. Entries that
/// cannot be read are counted and skipped.
pub(crate) fn walk<T>(
    worker: &Worker,
    limiter: &JobLimiter<'_>,
    scope: &SearchScope,
    mut visit: impl FnMut(&Path, Kind, &mut Collector<T>) -> io::Result<ControlFlow<()>>,
) -> Result<Found<T>, Failure> {
    let path_check = &worker.children.path_check;
    let globs = globs(scope)?;
    let given = text::to_path(&scope.path);
    let failed = failure("search", &given, Rights::READ);
    let root =
        path_check.check_existing(&given, Rights::READ).and_then(|root| root.path.canonicalize()).map_err(&failed)?;
    let kind = kind_of(root.metadata().map_err(&failed)?.file_type());
    let mut collector = Collector { found: Found { items: Vec::new(), truncated: false, skipped: 0 }, bytes: 0 };
    if kind != Kind::Directory {
        return visit(&root, kind, &mut collector).map(|_| collector.found).map_err(&failed);
    }
    let mut pending = vec![(root.clone(), kind, 0, if scope.ignored { None } else { layers_above(worker, &root) })];
    while let Some((path, kind, depth, layers)) = pending.pop() {
        limiter.check().map_err(&failed)?;
        limiter.check_memory(2 * collector.bytes as u64).map_err(&failed)?;
        if depth > 0 {
            let is_directory = kind == Kind::Directory;
            let verdict = globs.matched(path.strip_prefix(&root).unwrap_or(&path), is_directory);
            if verdict.is_ignore() || (!scope.ignored && is_ignored(&layers, &path, is_directory)) {
                continue;
            }
            if verdict.is_whitelist() || globs.num_whitelists() == 0 {
                match visit(&path, kind, &mut collector) {
                    Ok(ControlFlow::Continue(())) => {}
                    Ok(ControlFlow::Break(())) => break,
                    Err(_) => collector.found.skipped += 1,
                }
            }
        }
        if kind == Kind::Directory && scope.depth.is_none_or(|limit| depth < limit) {
            match entries(path_check, &path, MAX_DIRECTORY_ENTRIES) {
                Ok((names, truncated)) => {
                    collector.found.truncated |= truncated;
                    let layers = if scope.ignored { None } else { add_layer(path_check, &path, layers) };
                    pending.extend(
                        names.into_iter().rev().map(|(name, kind)| (path.join(name), kind, depth + 1, layers.clone())),
                    );
                }
                Err(error) if depth == 0 => return Err(failed(error)),
                Err(_) => collector.found.skipped += 1,
            }
        }
    }
    // If the limiter aborted the last visit, that was counted as a skipped file. Report it as an error instead.
    limiter.check().map_err(&failed)?;
    Ok(collector.found)
}
