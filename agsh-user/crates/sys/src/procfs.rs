//! Reads the small text files in which the kernel and container runtimes describe a process and its host.

use std::fs;

use agsh_base::text;

/// Returns a file's text. A file that is missing or cannot be read is empty.
pub fn read(path: &str) -> String {
    text::from_bytes(&fs::read(path).unwrap_or_default())
}

/// What one line of `mountinfo` says.
#[derive(Debug, PartialEq, Eq)]
pub struct Mount<'a> {
    pub device: &'a str,
    /// The path within the file system that the mount shows.
    pub root: &'a str,
    /// Whether it receives propagation from another mount.
    pub is_slave: bool,
}

/// Returns the last mount on `point`, which hides the others there.
pub fn mount_at<'a>(mountinfo: &'a str, point: &str) -> Option<Mount<'a>> {
    let line = mountinfo.lines().rfind(|line| line.split(' ').nth(4) == Some(point))?;
    let mut fields = line.split(' ').skip(2);
    let device = fields.next()?;
    let root = fields.next()?;
    let is_slave = fields.take_while(|field| *field != "-").any(|field| field.starts_with("master:"));
    Some(Mount { device, root, is_slave })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_mount_on_a_point_counts() {
        let mountinfo = "1 0 8:1 / /a rw master:1 - ext4 /dev/a rw\n\
                         2 1 0:9 /sub /a rw shared:2 - tmpfs master:1 rw\n\
                         3 1 0:7 / /a/b rw shared:3 master:1 - bpf bpf rw\n";
        assert_eq!(mount_at(mountinfo, "/a"), Some(Mount { device: "0:9", root: "/sub", is_slave: false }));
        assert_eq!(mount_at(mountinfo, "/a/b"), Some(Mount { device: "0:7", root: "/", is_slave: true }));
        assert_eq!(mount_at(mountinfo, "/"), None);
    }
}
