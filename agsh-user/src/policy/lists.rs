//! A manifest's lists, which are most of its size. A start passes them through four processes, and most runs have the
//! same lists as the one before, so copies share them and what is worked out from them until one is changed.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, OnceLock};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::pattern::Subject;
use super::rules::List;
use super::sieve::{Place, Sieve};
use crate::error::lock;

/// The lists that this process read last, the latest first.
static RECENT: Mutex<Vec<Lists>> = Mutex::new(Vec::new());
const MAX_RECENT: usize = 4;
/// Larger ones are not worth the memory. Those of the role `engineer` have under 50 KiB.
const MAX_RECENT_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lists(Arc<Shared>);

#[derive(Clone, Debug, Default)]
struct Shared {
    lists: Vec<List>,
    /// Always this process's own writing, so nothing is passed on that was not understood.
    json: OnceLock<Option<Box<RawValue>>>,
    sieve: OnceLock<Sieve>,
}

impl PartialEq for Shared {
    fn eq(&self, other: &Self) -> bool {
        self.lists == other.lists
    }
}

impl Eq for Shared {}

impl Lists {
    /// In order, the patterns that may have something to do with `subject`.
    pub(super) fn near(&self, subject: &Subject) -> impl Iterator<Item = Place> + use<'_> {
        self.0.sieve.get_or_init(|| Sieve::new(self)).near(subject)
    }

    fn json(&self) -> Option<&RawValue> {
        self.0.json.get_or_init(|| serde_json::value::to_raw_value(&self.0.lists).ok()).as_deref()
    }
}

impl From<Vec<List>> for Lists {
    fn from(lists: Vec<List>) -> Self {
        Self(Arc::new(Shared { lists, ..Shared::default() }))
    }
}

impl Deref for Lists {
    type Target = Vec<List>;

    fn deref(&self) -> &Vec<List> {
        &self.0.lists
    }
}

impl DerefMut for Lists {
    fn deref_mut(&mut self) -> &mut Vec<List> {
        let own = Arc::make_mut(&mut self.0);
        (own.json, own.sieve) = Default::default();
        &mut own.lists
    }
}

impl Serialize for Lists {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.json() {
            Some(json) => json.serialize(serializer),
            None => self.0.lists.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Lists {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let recent = lock(&RECENT).clone();
        let known = recent.into_iter().find(|known| known.json().is_some_and(|own| own.get() == json.get()));
        let read = || serde_json::from_str::<Vec<List>>(json.get()).map(Self::from);
        let lists = known.map_or_else(read, Ok).map_err(serde::de::Error::custom)?;
        if json.get().len() <= MAX_RECENT_BYTES {
            let mut recent = lock(&RECENT);
            recent.retain(|other| !Arc::ptr_eq(&other.0, &lists.0));
            recent.insert(0, lists.clone());
            recent.truncate(MAX_RECENT);
        }
        Ok(lists)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::super::rules::{Author, Kind, Rule};
    use super::*;

    #[test]
    fn a_change_to_one_copy_shows_in_all_that_is_made_of_it_and_in_no_other_copy() {
        let denying = |path| List::new(Kind::Deny, Author::Manifest, vec![Rule::built_in(Path::new(path), "")]);
        let sent = |lists: &Lists| serde_json::from_str::<Lists>(&serde_json::to_string(lists).unwrap()).unwrap();
        let lists_near = |lists: &Lists| lists.near(&Subject::path(Path::new("/a/b"))).count();
        let first = sent(&vec![denying("/a")].into());
        let mut second = sent(&first);
        assert_eq!(lists_near(&second), 1);
        second.push(denying("/a/b"));
        assert_eq!([&first, &second].map(|lists| (sent(lists).len(), lists_near(lists))), [(1, 1), (2, 2)]);
    }

    #[test]
    fn what_was_not_understood_is_not_passed_on() {
        let list = r#"{"kind":"Deny","author":"Host","rules":[],"carve_outs":[]"#;
        let read: Lists = serde_json::from_str(&format!(r#"[{list},"later":1}}]"#)).unwrap();
        assert_eq!(serde_json::to_string(&read).unwrap(), format!("[{list}}}]"));
    }
}
