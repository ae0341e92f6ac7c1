//! Exports events as JSON lines to a file that is rotated by size.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write as _};
use std::os::unix::fs::{FileExt as _, OpenOptionsExt as _};
use std::path::PathBuf;

use agsh_base::error::{Context as _, Result};
use agsh_base::output;
use agsh_ipc::settings::Rotation;

/// Lets the directory's group read the file. In the Debian package, that is the auditors' group.
const MODE: u32 = 0o640;

pub(crate) fn line(ocsf: &serde_json::Value) -> Vec<u8> {
    // Serializing a `Value` cannot fail.
    (output::json(ocsf).unwrap_or_default() + "\n").into_bytes()
}

/// Appends `lines` and syncs them. The file is reopened for each batch, so other tools may move or remove it.
pub(crate) fn append(rotation: &Rotation, lines: &[Vec<u8>]) -> Result<()> {
    write(rotation, lines).context(format_args!("cannot write {}", rotation.path.display()))
}

fn write(rotation: &Rotation, lines: &[Vec<u8>]) -> io::Result<()> {
    let (mut file, mut len) = open(rotation)?;
    let bytes = lines.concat();
    if len > 0 && len + bytes.len() as u64 > rotation.max_bytes {
        rotate(rotation)?;
        (file, len) = open(rotation)?;
    }
    // Undo a partial write. The whole batch is retried, and each retry would otherwise add duplicates to a full disk.
    if let Err(error) = file.write_all(&bytes).and_then(|()| file.sync_data()) {
        let _ = file.set_len(len);
        return Err(error);
    }
    if len == 0
        && let Some(directory) = rotation.path.parent()
    {
        File::open(directory)?.sync_all()?;
    }
    Ok(())
}

/// Opens the file, truncates any partial last line left by a crash, and returns the file with its length.
fn open(rotation: &Rotation) -> io::Result<(File, u64)> {
    if let Some(directory) = rotation.path.parent() {
        fs::create_dir_all(directory)?;
    }
    let mut options = File::options();
    options.read(true).append(true).create(true).mode(MODE).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let file = options.open(&rotation.path)?;
    let found = file.metadata()?;
    if !found.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut len = found.len();
    let mut block = [0; 4096];
    while len > 0 {
        let block = &mut block[..usize::try_from(len).unwrap_or(usize::MAX).min(4096)];
        file.read_exact_at(block, len - block.len() as u64)?;
        let torn = block.iter().rev().take_while(|&&byte| byte != b'\n').count();
        len -= torn as u64;
        if torn < block.len() {
            break;
        }
    }
    if len < found.len() {
        file.set_len(len)?;
    }
    Ok((file, len))
}

/// Rotates the files, so that `NAME.1` is the newest full one. A crash midway leaves a gap in the numbers, which the
/// next rotation fills.
fn rotate(rotation: &Rotation) -> io::Result<()> {
    let numbered = |number| match number {
        0 => rotation.path.clone(),
        _ => PathBuf::from(format!("{}.{number}", rotation.path.display())),
    };
    let free = (1..rotation.keep).find(|&number| !numbered(number).exists()).unwrap_or(rotation.keep);
    (0..free).rev().try_for_each(|number| match fs::rename(numbered(number), numbered(number + 1)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        renamed => renamed,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_files_are_kept_and_a_partial_line_is_removed() {
        let directory = tempfile::TempDir::new().unwrap();
        let rotation = Rotation { path: directory.path().join("e"), max_bytes: 4, keep: 2 };
        let read = |name| fs::read_to_string(directory.path().join(name)).unwrap_or_default();
        for number in 1..=7 {
            append(&rotation, &[format!("{number}\n").into()]).unwrap();
        }
        assert_eq!(["e", "e.1", "e.2", "e.3"].map(read), ["7\n", "5\n6\n", "3\n4\n", ""]);
        fs::write(&rotation.path, format!("7\n{}", "x".repeat(10_000))).unwrap();
        append(&rotation, &[b"8\n".into()]).unwrap();
        assert_eq!(read("e"), "7\n8\n");
    }

    #[test]
    fn only_a_regular_file_is_written() {
        let rotation = Rotation { path: "/dev/null".into(), max_bytes: 4, keep: 2 };
        assert!(append(&rotation, &[]).unwrap_err().to_string().ends_with("not a regular file"));
    }
}
