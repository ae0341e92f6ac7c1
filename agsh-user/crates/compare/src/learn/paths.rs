//! Learns the grants for files and programs. Each is granted by its exact path, except that a directory is granted as a
//! whole if the run created it or if there are too many paths to list.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt as _;
use std::path::{Path, PathBuf};

use agsh_common::rights::Rights;
use agsh_git::repository;
use agsh_manifest::{AccessQuery, query};
use agsh_policy::decision::{kind_granting, quote};
use agsh_policy::{Effect, Kind, Pattern, glob};

use crate::learn::draft::Draft;
use crate::learn::learner::Learner;
use crate::temp_names::temp_name_glob;

/// The maximum number of paths in one list. Beyond it, files are replaced by their directories.
const MAX_PATHS: usize = 100;
/// The maximum number of sibling names that are joined in one `{a,b}` pattern.
const NAMES_PER_LINE: usize = 6;
const WIDENED: &str = "too many of its files to list; this also covers those that the run did not use";

/// Maps each path to grant to whether it was widened, so that it covers more than the run used.
type PathVariables = BTreeMap<PathBuf, bool>;

impl Learner<'_> {
    pub(super) fn add_paths(&self, draft: &mut Draft, has_git: bool) {
        let workspace = &self.original().workspace;
        let git_dir =
            repository::discover(workspace, &[]).map_or_else(|| workspace.join(".git"), |found| found.git_dir);
        let mut lists = BTreeMap::<Kind, PathVariables>::new();
        let mut uses_git = false;
        for query in &self.trace.allowed {
            let AccessQuery::Path(path, need) = query else { continue };
            uses_git |= path.starts_with(&git_dir);
            if query::decide(&self.baseline, query, self.original()).is_ok_and(|decision| decision.allowed) {
                continue;
            }
            let (kind, place) = match (kind_granting(*need).0, self.original().private_dir_of(path)) {
                (Kind::Read | Kind::Write, Some(dir)) => (Kind::Private, dir),
                (kind, Some(dir)) => (kind, dir),
                // git writes files with different names each time, so its whole directory is granted.
                (Kind::Write, _) if path.starts_with(&git_dir) => (Kind::Write, &*git_dir),
                (Kind::Read, _) if path.is_dir() && !self.trace.created.contains(self.created_root(path)) => {
                    (Kind::Listing, &**path)
                }
                (kind, _) => (kind, self.created_root(path)),
            };
            lists.entry(kind).or_default().insert(place.into(), false);
        }
        // The BPF programs deny a rename that would give a file a new right, or change any right of a directory. So the
        // source gets the same grants as the destination.
        for (from, to) in self.trace.moves.iter().map(|(from, to)| (self.created_root(from), self.created_root(to))) {
            let is_directory = to.is_dir();
            for places in lists.values_mut() {
                if places.contains_key(to) || (is_directory && places.contains_key(from)) {
                    places.extend([from, to].map(|place| (place.into(), false)));
                }
            }
        }
        if lists.get(&Kind::Listing).is_some_and(|places| places.len() > MAX_PATHS) {
            let listed = lists.remove(&Kind::Listing).into_iter().flat_map(PathVariables::into_keys);
            lists.entry(Kind::Read).or_default().extend(listed.map(|place| (place, true)));
        }
        // The kinds are ordered so that each list is final before the lists whose entries it can make redundant.
        for kind in [Kind::Private, Kind::Unix, Kind::Write, Kind::Exec, Kind::Libraries, Kind::Read, Kind::Listing] {
            let mut places = lists.remove(&kind).unwrap_or_default();
            let covers =
                |other: Kind| other != Kind::Private && Effect::of(other).granted.contains(Effect::of(kind).granted);
            places.retain(|place, _| {
                let mut others = lists.iter().filter(|(other, _)| covers(**other) && !other.is_exact());
                !others.any(|(_, wider)| {
                    place.ancestors().any(|above| wider.contains_key(above) && !self.hides(above, place))
                })
            });
            self.shorten(kind, &mut places);
            self.write_list(draft, kind, &places);
            lists.insert(kind, places);
        }
        if has_git && !uses_git {
            draft.add_toml(Kind::Deny.key(), quote("${git_dir}"), Some("the role git would let it be read"));
        }
    }

    /// Returns whether `above` is a private directory with `place` beneath it. A grant of a private directory does not
    /// cover the host paths that are mounted back into it.
    fn hides(&self, above: &Path, place: &Path) -> bool {
        self.original().private.iter().any(|dir| dir == above) && above != place
    }

    /// Returns the highest ancestor of `path` that the run created, or else `path` itself.
    fn created_root<'a>(&self, path: &'a Path) -> &'a Path {
        path.ancestors().filter(|above| self.trace.created.contains(*above)).last().unwrap_or(path)
    }

    /// Replaces paths by a common parent directory until the list has at most [`MAX_PATHS`] entries. It prefers the
    /// deepest directory that replaces many paths, and uses only directories that the original manifest granted.
    fn shorten(&self, kind: Kind, places: &mut PathVariables) {
        if kind.is_exact() {
            return;
        }
        let all: BTreeSet<_> = places.keys().cloned().collect();
        places.retain(|place, _| {
            !place.ancestors().skip(1).any(|above| all.contains(above) && !self.hides(above, place))
        });
        let need = Effect::of(kind).granted.without(Rights::WRITE);
        while places.len() > MAX_PATHS {
            let mut counts: BTreeMap<&Path, usize> = BTreeMap::new();
            for dir in places.keys().flat_map(|place| place.ancestors().skip(1)) {
                *counts.entry(dir).or_default() += 1;
            }
            let mut choices: Vec<_> = counts.into_iter().filter(|(_, count)| *count > 1).collect();
            let worthwhile = places.len() / 8;
            choices.sort_by_key(|(dir, count)| (*count.min(&worthwhile), dir.components().count()));
            let was_granted = |(dir, _): &(&Path, usize)| {
                self.original().private_dir_of(dir).is_none() && self.original.decide_aliased(dir, &[], need).allowed
            };
            let Some(dir) = choices.into_iter().rfind(was_granted).map(|(dir, _)| dir.to_owned()) else { return };
            places.retain(|place, _| !place.starts_with(&dir));
            places.insert(dir, true);
        }
    }

    fn write_list(&self, draft: &mut Draft, kind: Kind, places: &PathVariables) {
        let mut siblings: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
        for (place, &is_widened) in places {
            let text = self.format_path(place);
            match text.rsplit_once('/') {
                Some((dir, name)) if !is_widened && !name.is_empty() && !name.contains(',') => {
                    siblings.entry(dir.into()).or_default().insert(name.into());
                }
                _ => draft.add_toml(kind.key(), quote(&text), is_widened.then_some(WIDENED)),
            }
        }
        for (dir, names) in siblings {
            for names in Vec::from_iter(names).chunks(NAMES_PER_LINE) {
                let names = if let [name] = names { name.clone() } else { format!("{{{}}}", names.join(",")) };
                draft.add(kind.key(), &format!("{dir}/{names}"));
            }
        }
    }

    fn format_path(&self, place: &Path) -> String {
        let is_temporary = self.trace.created.contains(place) && self.trace.removed.contains(place);
        let text = match (place.parent(), place.file_name().and_then(|name| name.to_str())) {
            (Some(dir), Some(name)) if is_temporary => {
                format!(
                    "{}/{}",
                    self.format_pattern(&Pattern::literal(dir)).trim_end_matches('/'),
                    temp_name_glob(name)
                )
            }
            _ if place.starts_with("/proc") => {
                let names = place.iter().skip(1).map(std::ffi::OsStr::as_bytes);
                let format_name = |name: &[u8]| {
                    if name.iter().all(u8::is_ascii_digit) { "[0-9]*".into() } else { glob::escape(name) }
                };
                format!("/{}", names.map(format_name).collect::<Vec<_>>().join("/"))
            }
            _ => self.format_pattern(&Pattern::literal(place)),
        };
        // The parser trims trailing whitespace from a rule, so a slash is appended to preserve it.
        if text.ends_with(char::is_whitespace) { text + "/" } else { text }
    }
}
