//! Identifies this host in exported events and in `agsh audit verify`.

use std::sync::LazyLock;

use agsh_base::hash::sha256;

/// The name and id by which a collector tells this machine from others.
pub struct Device {
    pub hostname: String,
    pub uid: String,
}

pub static DEVICE: LazyLock<Device> = LazyLock::new(|| {
    let read = |path| std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned()).filter(|id| !id.is_empty());
    let hostname = read("/proc/sys/kernel/hostname").unwrap_or_else(|| "localhost".into());
    // Hash the machine id, because systemd says that it must not be exposed directly.
    let id = sha256(&[b"agsh ", read("/etc/machine-id").as_ref().unwrap_or(&hostname).as_bytes()]);
    Device { hostname, uid: hex::encode(&id[..16]) }
});
