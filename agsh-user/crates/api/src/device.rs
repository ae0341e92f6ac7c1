//! This host, as exported events and `agsh audit verify` name it.

use std::sync::LazyLock;

use agsh_base::hash::sha256;

/// This machine, as a fleet's collector tells it from the others.
pub struct Device {
    pub hostname: String,
    pub uid: String,
}

pub static DEVICE: LazyLock<Device> = LazyLock::new(|| {
    let read = |path| std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned()).filter(|id| !id.is_empty());
    let hostname = read("/proc/sys/kernel/hostname").unwrap_or_else(|| "localhost".into());
    // systemd asks that the machine's id is never sent as it is.
    let id = sha256(&[b"agsh ", read("/etc/machine-id").as_ref().unwrap_or(&hostname).as_bytes()]);
    Device { hostname, uid: hex::encode(&id[..16]) }
});
