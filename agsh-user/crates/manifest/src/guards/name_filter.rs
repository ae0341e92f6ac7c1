//! A fast prefilter for the workspace scan. It uses only the last two components of a path to rule out that the path
//! matches any of a set of patterns, which is the case for nearly every file.

use std::collections::BTreeSet;

use agsh_policy::{Glob, Part, Pattern};
use foldhash::HashSet;

#[derive(Default)]
pub(crate) struct NameFilter<'a> {
    literals: HashSet<&'a [u8]>,
    /// The last component of each pattern that ends in a glob, paired with the component before it.
    globs: BTreeSet<(&'a Part, &'a Glob)>,
    /// Set if some pattern ends with `**`, in which case no name can be ruled out.
    passes_all: bool,
}

impl<'a> NameFilter<'a> {
    pub(crate) fn new(patterns: impl Iterator<Item = &'a Pattern>) -> Self {
        let mut filter = Self::default();
        for pattern in patterns {
            let Pattern::Path(parts) = pattern else { continue };
            match parts.split_last() {
                Some((Part::Literal(name), _)) => {
                    filter.literals.insert(name.as_bytes());
                }
                Some((Part::Glob(glob), before)) => {
                    filter.globs.insert((before.last().unwrap_or(&Part::AnyDepth), glob));
                }
                Some((Part::AnyDepth, _)) => filter.passes_all = true,
                None => {}
            }
        }
        filter
    }

    /// Returns a predicate for the entries of a directory named `parent`. It is false for a name that cannot match.
    pub(crate) fn for_directory(&self, parent: &[u8]) -> impl Fn(&[u8]) -> bool + use<'_, 'a> {
        let fits = |part: &Part| match part {
            Part::Literal(name) => name.as_bytes() == parent,
            Part::Glob(glob) => glob.matches(parent),
            Part::AnyDepth => true,
        };
        let globs: Vec<&Glob> = self.globs.iter().filter(|(part, _)| fits(part)).map(|(_, glob)| *glob).collect();
        move |name| self.passes_all || self.literals.contains(name) || globs.iter().any(|glob| glob.matches(name))
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use agsh_policy::groups::group;
    use agsh_policy::{Author, GROUPS, List, PathVariables, Subject};
    use proptest::collection::vec;
    use proptest::sample::select;
    use proptest::{prop_assert, proptest};

    use super::*;
    use crate::tests::fixtures::seeded;

    const PARTS: &[&str] = &["a", "a.git", "*", "*.git", "a*", "?", "**"];
    const NAMES: &[&str] = &["a", "b", "ab", "a.git", "b.git"];

    proptest! {
        #![proptest_config(seeded(5000))]
        #[test]
        fn every_path_that_matches_is_passed(parts in vec(select(PARTS), 1..4), names in vec(select(NAMES), 1..4)) {
            let pattern = Pattern::try_from(format!("/{}", parts.join("/"))).unwrap();
            let names: Vec<&[u8]> = names.iter().map(|name| name.as_bytes()).collect();
            let (name, before) = names.split_last().unwrap();
            let is_passed = NameFilter::new([&pattern].into_iter()).for_directory(before.last().unwrap_or(&&[][..]))(name);
            prop_assert!(is_passed || !pattern.compare(&Subject::Path(names)).exact);
        }
    }

    /// A single guard that disabled the filter would make each start match every rule against every file.
    #[test]
    fn the_guards_pass_over_ordinary_names() {
        let git_dir = Some(Path::new("/ws/.git"));
        let places = PathVariables { workspace: Path::new("/ws"), home: Path::new("/home/u"), git_dir };
        let lists: Vec<List> =
            GROUPS.iter().flat_map(|(name, _)| group(name, &places, Author::Guard).unwrap()).collect();
        let at_any_depth = lists.iter().flat_map(List::patterns).filter(|it| !it.starts_with(places.home));
        let filter = NameFilter::new(at_any_depth.filter(|it| !it.starts_with(Path::new("/ws/.git"))));
        assert_eq!(
            ["main.rs", "tests", "prod.env"].map(|name| filter.for_directory(b"src")(name.as_bytes())),
            [false, false, true]
        );
        assert!(filter.for_directory(b"a.git")(b"main.rs"));
    }
}
