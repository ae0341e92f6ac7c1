//! The directories that live runs have made, and into which nothing has come from elsewhere.

use std::collections::BTreeMap;

/// The most directories that are remembered for all runs together, and the longest path of one.
const MAX_DIRECTORIES: usize = 8192;
const MAX_PATH_BYTES: usize = 512;
/// How long a rename may take after its event, and how many such renames are told apart.
pub(crate) const RENAME_NANOS: u64 = 60_000_000_000;
const MAX_ARRIVALS: usize = 256;
const DEVICE_BYTES: usize = size_of::<u32>();

/// A file's device, its path within that file system, and a slash. So all that is beneath it starts with its place.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place(Vec<u8>);

impl Place {
    /// The place that holds all others.
    pub(crate) const EVERYWHERE: Self = Self(Vec::new());

    /// `name` is a record's path, which has the leaf first.
    pub(crate) fn of(device: u32, name: &[u8]) -> Self {
        let mut place = Vec::with_capacity(DEVICE_BYTES + 1 + name.len());
        place.extend(device.to_be_bytes());
        let mut end = name.len();
        for start in memchr::memrchr_iter(b'/', name).map(|slash| slash + 1).chain([0]) {
            place.extend_from_slice(&name[start..end]);
            place.push(b'/');
            end = start.saturating_sub(1);
        }

        Self(place)
    }

    /// Returns the part of the path that is beneath `directory`, which must hold it.
    pub(crate) fn inside(&self, directory: &Self) -> &[u8] {
        self.0.get(directory.0.len()..self.0.len() - 1).unwrap_or_default()
    }

    pub(crate) fn path_len(&self) -> usize {
        self.0.len() - DEVICE_BYTES - 1
    }

    /// Whether the path is within one of git's directories.
    pub(crate) fn is_gits(&self) -> bool {
        memchr::memchr_iter(b'.', &self.0).any(|dot| self.0[dot..].starts_with(b".git/"))
    }

    pub(crate) fn holds(&self, other: &Self) -> bool {
        other.0.starts_with(&self.0)
    }
}

#[derive(Default)]
pub(crate) struct Directories {
    /// The cgroup id of each directory's run. None is beneath another.
    makers: BTreeMap<Place, u64>,
    /// The places to which a directory may be moving just now, each with the time of its event.
    arrivals: Vec<(u64, Place)>,
}

impl Directories {
    /// Returns the directory that is at or above `place`, with its run.
    pub(crate) fn around(&self, place: &Place) -> Option<(&Place, u64)> {
        let (directory, run) = self.makers.range(..=place).next_back()?;
        directory.holds(place).then_some((directory, *run))
    }

    pub(crate) fn add(&mut self, place: Place, run: u64, now_nanos: u64) {
        self.forget(&place);
        self.expire_arrivals(now_nanos);
        let may_be_replaced = self.arrivals.iter().any(|(_, arrival)| arrival.holds(&place));
        if !may_be_replaced && self.makers.len() < MAX_DIRECTORIES && place.path_len() <= MAX_PATH_BYTES {
            self.makers.insert(place, run);
        }
    }

    /// Notes the event of a directory's move to `place`. An event comes before its system call does anything. So the
    /// event of a `mkdir` that fails can come after it, and name what the move then brings.
    pub(crate) fn expect_arrival(&mut self, mut place: Place, now_nanos: u64) {
        self.expire_arrivals(now_nanos);
        if self.arrivals.len() == MAX_ARRIVALS {
            self.arrivals.clear();
            place = Place::EVERYWHERE;
        }
        self.arrivals.push((now_nanos, place));
    }

    fn expire_arrivals(&mut self, now_nanos: u64) {
        self.arrivals.retain(|(time, _)| now_nanos < time + RENAME_NANOS);
    }

    /// Forgets the directories at, above and beneath `place`.
    pub(crate) fn forget(&mut self, place: &Place) {
        let beneath = self.makers.range(place..).map(|(directory, _)| directory).take_while(|it| place.holds(it));
        let around = self.around(place).map(|(directory, _)| directory);
        for directory in beneath.chain(around).cloned().collect::<Vec<_>>() {
            self.makers.remove(&directory);
        }
    }

    pub(crate) fn forget_run(&mut self, run: u64) {
        self.makers.retain(|_, maker| *maker != run);
    }
}
