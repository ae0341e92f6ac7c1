//! Creates directories.

use std::fs;
use std::path::Path;

use agsh_common::rights::Rights;
use agsh_jobs::job::Failure;

use crate::files::failure::failure;
use crate::path_check::PathCheck;

/// Creates `path` and its missing parents, and returns whether any was missing. On failure, the new directories are
/// removed again.
pub(crate) fn make_directory(path_check: &PathCheck, path: &Path) -> Result<bool, Failure> {
    let missing: Vec<_> = path.ancestors().take_while(|above| !above.is_dir()).collect();
    let mut made = Vec::new();
    for directory in missing.into_iter().rev() {
        match path_check
            .check_entry(directory, Rights::WRITE_DIR)
            .and_then(|entry| fs::create_dir(&entry.path).map(|()| entry))
        {
            Ok(entry) => made.push(entry),
            Err(_) if directory.is_dir() => {}
            Err(error) => {
                for entry in made.iter().rev() {
                    let _ = fs::remove_dir(&entry.path);
                }
                return Err(failure("create", directory, Rights::WRITE_DIR)(error));
            }
        }
    }
    Ok(!made.is_empty())
}
