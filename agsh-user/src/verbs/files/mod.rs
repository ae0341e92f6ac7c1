//! Verbs on files.

mod change;
mod read;
mod search;

use super::{Entry, entry};

pub fn entries() -> Vec<Entry> {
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
