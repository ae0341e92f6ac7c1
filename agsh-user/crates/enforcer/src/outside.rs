//! Tells a user why the kernel has refused a program outside a run. The kernel itself can only give an error number.

use std::fs::File;
use std::io::{ErrorKind, Write as _};
use std::os::fd::AsFd as _;
use std::os::unix::fs::{MetadataExt as _, OpenOptionsExt as _};
use std::sync::{LazyLock, mpsc};

use agsh_base::text;
use agsh_common::event::{Action, Record};
use agsh_common::exec::Details;
use agsh_ipc::batch::RawEvent;
use agsh_sys::clock;
use agsh_sys::stat::Stat;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::minor;
use zerocopy::FromBytes as _;

/// An older event has waited for the services, and its user has moved on.
const MAX_AGE_NANOS: u64 = 60_000_000_000;
/// How many lines may wait for their terminals. Further ones are dropped.
const MAX_WAITING: usize = 16;
/// How often a busy terminal is tried, and how long each wait for it is at most.
const MAX_TRIES: usize = 5;
const WAIT_MILLIS: u16 = 1000;

/// Leads to a thread that does the writing, so that a stopped terminal delays no event.
static WRITER: LazyLock<mpsc::SyncSender<(File, String)>> = LazyLock::new(|| {
    let (sender, lines) = mpsc::sync_channel::<(File, String)>(MAX_WAITING);
    let _ = std::thread::Builder::new().spawn(move || {
        for (terminal, line) in lines {
            write_when_free(&terminal, &line);
        }
    });
    sender
});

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
    // The process has mostly exited already, and its shell has the same terminal. A younger process only has its id.
    let pids = [record.pid.into(), details.ancestors[0].pid].into_iter().filter_map(|pid| i32::try_from(pid).ok());
    let processes = pids.filter_map(|pid| Stat::read(pid).ok()).filter(|stat| stat.start_nanos() <= record.time_nanos);
    let device = processes.map(|stat| stat.terminal).find(|&device| device != 0)?;
    let mut options = File::options();
    options.write(true).custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK);
    let terminal = options.open(format!("/dev/pts/{}", minor(device))).ok()?;
    terminal.metadata().ok().filter(|found| found.rdev() == device && found.uid() == record.detail)?;
    let path = text.split(|&byte| byte == 0).next()?;
    let name = text::printable(&text::clip(&text::from_bytes(path.rsplit(|&byte| byte == b'/').next()?)));
    let line = format!(
        "\r\nagsh: this host runs {name} only in a sandbox; use `agsh {name}`, or `agsh run --role ROLE -- {name}`\r\n"
    );
    WRITER.try_send((terminal, line)).ok()
}

/// A write fails while another process is writing to the terminal, and the shell prints its own error just now.
fn write_when_free(mut terminal: &File, line: &str) {
    let mut rest = line.as_bytes();
    for _ in 0..MAX_TRIES {
        match terminal.write(rest) {
            Ok(len) if len < rest.len() => rest = &rest[len..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => return,
        }
        let _ = poll(&mut [PollFd::new(terminal.as_fd(), PollFlags::POLLOUT)], WAIT_MILLIS);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read as _;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_line_waits_for_a_busy_terminal() {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        while near.write(&[0; 4096]).is_ok() {}
        let terminal = File::from(std::os::fd::OwnedFd::from(near));
        let writer = std::thread::spawn(move || write_when_free(&terminal, "the line"));
        std::thread::sleep(std::time::Duration::from_millis(50));
        let mut shown = Vec::new();
        far.read_to_end(&mut shown).unwrap();
        writer.join().unwrap();
        assert!(shown.ends_with(b"\0the line"));
    }
}
