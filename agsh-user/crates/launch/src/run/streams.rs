//! Lets a run open its standard streams by name, as in `echo note >/dev/stderr`.
//!
//! That opens the stream's file anew, which the kernel refuses if the manifest does not grant that file. So in place of
//! such a file the run gets something that has no path: a pipe for its output, and a copy in memory for its input.

use std::fs::File;
use std::io::{self, PipeReader, Read as _, Seek as _, SeekFrom, Write as _};
use std::os::fd::{AsFd as _, AsRawFd as _, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt as _;
use std::thread::JoinHandle;

use agsh_common::rights::Rights;
use agsh_policy::{Evaluator, SealedManifest};
use anyhow::{Context as _, anyhow};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

/// A larger input is passed on as it is, and cannot be opened by name.
const MAX_COPIED_BYTES: u64 = 64 << 20;

pub(crate) struct Streams<'a> {
    stdio: [BorrowedFd<'a>; 3],
    replaced: [Option<OwnedFd>; 3],
    relays: Vec<JoinHandle<io::Result<()>>>,
}

impl<'a> Streams<'a> {
    /// The signals that are forwarded to the run must be blocked, since this starts threads.
    pub(crate) fn open(stdio: [BorrowedFd<'a>; 3], sealed: &SealedManifest) -> anyhow::Result<Self> {
        let mut streams = Self { stdio, replaced: Default::default(), relays: Vec::new() };
        let mut evaluator = None;
        let mut relayed = None;
        for (slot, need) in [Rights::READ, Rights::WRITE, Rights::WRITE].into_iter().enumerate() {
            let mut file = File::from(stdio[slot].try_clone_to_owned()?);
            let status = file.metadata()?;
            if !status.is_file() {
                continue;
            }
            let path = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
            let evaluator = match &evaluator {
                Some(evaluator) => evaluator,
                None => evaluator.insert(Evaluator::in_force(sealed.clone())?),
            };
            if evaluator.decide_on_host(&path, need).allowed {
                continue;
            }
            streams.replaced[slot] = if slot == 0 {
                // A file of /proc has no size, and may never end.
                (1..=MAX_COPIED_BYTES).contains(&status.len()).then(|| copy_to_memory(&mut file).ok()).flatten()
            } else if relayed == Some((status.dev(), status.ino())) {
                // One pipe keeps the order of what is written to both.
                streams.replaced[1].as_ref().map(OwnedFd::try_clone).transpose()?
            } else {
                relayed = Some((status.dev(), status.ino()));
                let (reader, writer) = io::pipe()?;
                streams.relays.push(std::thread::Builder::new().spawn(move || relay(reader, file))?);
                Some(writer.into())
            };
        }
        Ok(streams)
    }

    pub(crate) fn for_run(&self, slot: usize) -> BorrowedFd<'_> {
        self.replaced[slot].as_ref().map_or(self.stdio[slot], OwnedFd::as_fd)
    }

    /// After the run has ended, waits until all of its output is written, and leaves the input where it stopped reading.
    pub(crate) fn finish(self) -> anyhow::Result<()> {
        let [input, output, errors] = self.replaced;
        drop((output, errors));
        if let Some(copy) = input {
            File::from(self.stdio[0].try_clone_to_owned()?)
                .seek(SeekFrom::Start(File::from(copy).stream_position()?))?;
        }
        for relay in self.relays {
            relay.join().map_err(|_| anyhow!("a thread panicked"))?.context("cannot write the run's output")?;
        }
        Ok(())
    }
}

/// Copies a run's output to `file`. `io::copy` would use `splice`, which keeps its own position in the file while it
/// waits, and on overlayfs holds the file's lock too. Other writers of the same log would be overwritten or blocked.
fn relay(mut output: PipeReader, mut file: File) -> io::Result<()> {
    let mut chunk = vec![0; 64 << 10];
    loop {
        match output.read(&mut chunk) {
            Ok(0) => return Ok(()),
            Ok(len) => file.write_all(&chunk[..len])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// Returns a read-only copy of the whole file, at the same position.
fn copy_to_memory(file: &mut File) -> io::Result<OwnedFd> {
    let position = SeekFrom::Start(file.stream_position()?);
    let mut copy = File::from(memfd_create(c"stdin", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
    file.rewind()?;
    let copied = io::copy(&mut (&*file).take(MAX_COPIED_BYTES), &mut copy);
    file.seek(position)?;
    copied?;
    copy.seek(position)?;
    fcntl(&copy, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK))?;
    Ok(copy.into())
}
