//! Copy-on-write storage for a manifest's rule lists, which are most of its size.
//!
//! Starting a run clones a manifest often and passes it through four processes. Clones share the lists and the data
//! derived from them, until one clone is changed.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, OnceLock};

use agsh_base::sync::lock;
use agsh_patterns::pattern::Subject;
use agsh_sys::wire;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::ByteBuf;

use crate::error::Error;
use crate::model::prefilter::{PatternIndex, Prefilter};
use crate::model::rules::List;

/// The lists that this process has decoded last, each with its bytes. Consecutive runs mostly have the same.
static RECENT: Mutex<Vec<(ByteBuf, Lists)>> = Mutex::new(Vec::new());
/// Enough for a run and its engine, with the shipped roles.
const MAX_RECENT: usize = 2;
const MAX_RECENT_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lists(Arc<Shared>);

#[derive(Clone, Debug, Default)]
struct Shared {
    lists: Vec<List>,
    /// The encoded lists. This process always encodes them itself, so it never forwards a field that it did not parse.
    packed: OnceLock<Vec<u8>>,
    prefilter: OnceLock<Prefilter>,
    /// Set once the lists have passed [`Lists::check_once`].
    checked: OnceLock<()>,
}

impl PartialEq for Shared {
    fn eq(&self, other: &Self) -> bool {
        self.lists == other.lists
    }
}

impl Eq for Shared {}

impl Lists {
    /// Returns, in order, the indexes of the patterns that may match `subject`, an ancestor of it, or a path beneath
    /// it.
    pub(crate) fn candidates(&self, subject: &Subject) -> impl Iterator<Item = PatternIndex> + use<'_> {
        self.0.prefilter.get_or_init(|| Prefilter::new(self)).candidates(subject)
    }

    /// Runs `check` on the lists, unless they have already passed and have not changed since.
    pub(crate) fn check_once(&self, check: fn(&[List]) -> Result<(), Error>) -> Result<(), Error> {
        if self.0.checked.get().is_none() {
            check(self)?;
            self.0.checked.get_or_init(|| ());
        }
        Ok(())
    }

    fn packed(&self) -> std::io::Result<&[u8]> {
        if let Some(packed) = self.0.packed.get() {
            return Ok(packed);
        }
        let packed = wire::pack(&self.0.lists)?;
        Ok(self.0.packed.get_or_init(|| packed))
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
        own.packed = OnceLock::new();
        own.prefilter = OnceLock::new();
        own.checked = OnceLock::new();
        &mut own.lists
    }
}

/// A binary format holds the lists as one nested byte string, which can be sent again without being encoded again.
impl Serialize for Lists {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return self.0.lists.serialize(serializer);
        }
        serializer.serialize_bytes(self.packed().map_err(serde::ser::Error::custom)?)
    }
}

impl<'de> Deserialize<'de> for Lists {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return Vec::deserialize(deserializer).map(Self::from);
        }
        let packed = ByteBuf::deserialize(deserializer)?;
        if let Some((_, same)) = lock(&RECENT).iter().find(|(bytes, _)| *bytes == packed) {
            return Ok(same.clone());
        }
        let lists: Vec<List> = wire::unpack_at_most(&packed, wire::MAX_VALUES).map_err(serde::de::Error::custom)?;
        let lists = Self::from(lists);
        if packed.len() <= MAX_RECENT_BYTES {
            let mut recent = lock(&RECENT);
            recent.truncate(MAX_RECENT - 1);
            recent.insert(0, (packed, lists.clone()));
        }
        Ok(lists)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::model::rules::{Author, Kind, Rule};

    #[test]
    fn a_change_resets_the_derived_data_of_only_that_copy() {
        let denying = |path| List::new(Kind::Deny, Author::Manifest, vec![Rule::built_in(Path::new(path), "")]);
        let sent = |lists: &Lists| wire::unpack::<Lists>(&wire::pack(lists).unwrap()).unwrap();
        let count_candidates = |lists: &Lists| lists.candidates(&Subject::path(Path::new("/a/b"))).count();
        let first = sent(&vec![denying("/a")].into());
        let mut second = sent(&first);
        assert_eq!(count_candidates(&second), 1);
        second.push(denying("/a/b"));
        assert_eq!([&first, &second].map(|lists| (sent(lists).len(), count_candidates(lists))), [(1, 1), (2, 2)]);
    }

    #[test]
    fn unknown_fields_are_not_forwarded() {
        let send = |list| wire::pack(&ByteBuf::from(wire::pack(&[list]).unwrap())).unwrap();
        let known = serde_json::json!({ "kind": "Deny", "author": "Host", "rules": [], "carve_outs": [] });
        let mut later = known.clone();
        later["later"] = 1.into();
        let [known, later] =
            [known, later].map(|list| wire::pack(&wire::unpack::<Lists>(&send(list)).unwrap()).unwrap());
        assert_eq!(known, later);
    }

    #[test]
    fn a_changed_copy_is_checked_again() {
        let check = |lists: &[List]| if lists.is_empty() { Ok(()) } else { Err(Error::Invalid(String::new())) };
        let mut lists = Lists::from(Vec::new());
        assert!(lists.check_once(check).is_ok());
        lists.push(List::new(Kind::Deny, Author::Manifest, Vec::new()));
        assert!(lists.check_once(check).is_err() && lists.check_once(check).is_err());
    }
}
