//! Verbs that work on files.

pub(crate) mod change;
pub(crate) mod read;
pub(crate) mod search;

use crate::context::Entry;
use crate::verb::entry;

pub(crate) fn entries() -> Vec<Entry> {
    vec![
        entry::<read::ReadFile>(),
        entry::<change::WriteFile>(),
        entry::<change::EditFile>(),
        entry::<read::ListDir>(),
        entry::<read::FileInfo>(),
        entry::<search::FindFiles>(),
        entry::<search::SearchText>(),
        entry::<change::MakeDir>(),
        entry::<change::MovePath>(),
        entry::<change::RemovePath>(),
    ]
}
