//! `--fail-on-denial` and `--report`, by which a CI job learns what its run was denied.

use std::fs::File;
use std::io::Write as _;
use std::os::unix::fs::MetadataExt as _;
use std::path::{Path, PathBuf};

use agsh_base::home::Home;
use agsh_base::output::{self, print_error};
use agsh_ipc::run::RunId;
use anyhow::{Context as _, ensure};
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

use crate::broker_client::BrokerClient;
use crate::denial_report::DenialReport;

/// The exit status of a run that succeeded in spite of a denial.
const EXIT_DENIED: u8 = 123;

#[derive(clap::Args, Clone, Default)]
pub struct VerdictFlags {
    /// Exit with 123 if the run succeeds, but it or a child was denied something, or would have been.
    #[arg(long)]
    fail_on_denial: bool,
    /// Write the run's denials to this file, as JSON.
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

/// Where the report goes. It is opened before the run starts, which could plant a link on the way to it.
enum Destination {
    /// A terminal or a pipe.
    Stream(File),
    File {
        directory: File,
        path: PathBuf,
    },
}

pub struct Verdict {
    fails_on_denial: bool,
    destination: Option<Destination>,
}

impl VerdictFlags {
    pub(crate) fn is_wanted(&self) -> bool {
        self.fail_on_denial || self.report.is_some()
    }

    /// Call this as the run's user, before the run's command starts.
    pub fn prepare(&self) -> anyhow::Result<Option<Verdict>> {
        let open = |path: &PathBuf| Destination::open(path).with_context(|| format!("cannot write {}", path.display()));
        let destination = self.report.as_ref().map(open).transpose()?;
        Ok(self.is_wanted().then_some(Verdict { fails_on_denial: self.fail_on_denial, destination }))
    }
}

impl Verdict {
    /// Writes the report once the run has ended, and returns the exit status.
    pub fn give(self, home: &Home, run: RunId, exit_code: u8, broker: &dyn BrokerClient) -> anyhow::Result<u8> {
        let report =
            DenialReport { exit_code, ..broker.read_denials(home, run).context("cannot read the run's denials")? };
        if let Some(destination) = self.destination {
            destination.write(&(output::json(&report)? + "\n")).context("cannot write the report")?;
        }
        if !self.fails_on_denial || exit_code != 0 {
            return Ok(exit_code);
        }
        if report.denials.is_empty() && report.unlisted == 0 {
            if !report.has_kernel_denials {
                print_error(
                    "warning: Landlock does not report its denials, so only those of verbs and of the proxy were counted",
                );
            }
            return Ok(0);
        }
        print_error(&format!("failing, because of --fail-on-denial; see `agsh audit tail --denied --run {run}`"));
        Ok(EXIT_DENIED)
    }
}

impl Destination {
    fn open(path: &Path) -> anyhow::Result<Self> {
        if path.starts_with("/dev") && !path.starts_with("/dev/shm") {
            return Ok(Self::Stream(File::options().append(true).open(path)?));
        }
        let path = std::path::absolute(path)?;
        let destination = Self::File { directory: File::open(path.parent().context("it names no file")?)?, path };
        // An earlier run's report must not pass for this one's.
        destination.write("")?;
        Ok(destination)
    }

    fn write(&self, text: &str) -> anyhow::Result<()> {
        let (directory, path) = match self {
            Self::Stream(stream) => return Ok((&*stream).write_all(text.as_bytes())?),
            Self::File { directory, path } => (directory, path),
        };
        let (parent, name) = path.parent().zip(path.file_name()).context("it names no file")?;
        let identity = |found: std::fs::Metadata| (found.dev(), found.ino());
        ensure!(
            parent.metadata().map(identity).ok() == Some(identity(directory.metadata()?)),
            "the run has replaced its directory"
        );
        let _ = unlinkat(directory, name, UnlinkatFlags::NoRemoveDir);
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        Ok(File::from(openat(directory, name, flags, Mode::from_bits_truncate(0o666))?).write_all(text.as_bytes())?)
    }
}
