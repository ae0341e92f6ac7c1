//! Tells a user why the kernel has refused a program outside a run. The kernel itself can only give an error number.

use std::fs::File;
use std::io::Write as _;
use std::os::unix::fs::{MetadataExt as _, OpenOptionsExt as _};

use agsh_base::text;
use agsh_common::event::{Action, Record};
use agsh_common::exec::Details;
use agsh_ipc::batch::RawEvent;
use agsh_sys::clock;
use agsh_sys::stat::Stat;
use nix::sys::stat::minor;
use zerocopy::FromBytes as _;

/// An older event has waited for the services, and its terminal may be someone else's by now.
const MAX_AGE_NANOS: u64 = 5_000_000_000;

/// If `event` is such a refusal, writes a line to the terminal of the process.
pub(crate) fn point_to_agsh(event: &RawEvent) -> Option<()> {
    let (record, rest) = Record::read_from_prefix(&event.bytes).ok()?;
    if record.action != Action::ExecOutside as u8 || record.flags & Record::DENIED == 0 {
        return None;
    }
    if clock::since_boot_nanos().saturating_sub(record.time_nanos) > MAX_AGE_NANOS {
        return None;
    }
    let (details, text) = Details::read_from_prefix(rest).ok()?;
    // The process has mostly exited already, and its shell has the same terminal.
    let pids = [record.pid.into(), details.ancestors[0].pid].into_iter().filter_map(|pid| i32::try_from(pid).ok());
    let device = pids.filter_map(|pid| Stat::read(pid).ok()).map(|stat| stat.terminal).find(|&device| device != 0)?;
    let mut options = File::options();
    options.write(true).custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK);
    let mut terminal = options.open(format!("/dev/pts/{}", minor(device))).ok()?;
    terminal.metadata().ok().filter(|found| found.rdev() == device && found.uid() == record.detail)?;
    let path = text.split(|&byte| byte == 0).next()?;
    let name = text::printable(&text::clip(&text::from_bytes(path.rsplit(|&byte| byte == b'/').next()?)));
    let line = format!(
        "\r\nagsh: this host runs {name} only in a sandbox; use `agsh {name}`, or `agsh run --role ROLE -- {name}`\r\n"
    );
    terminal.write_all(line.as_bytes()).ok()
}
