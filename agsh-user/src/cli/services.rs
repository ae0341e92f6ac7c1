//! Reaches the enforcer, and starts the services where the caller may.

use std::ffi::CString;
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::AsFd as _;
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::geteuid;

use crate::home::{HOME_VARIABLE, Home};
use crate::sys::spawn::{Place, Spawn};

/// How long new services get to open their sockets. Loading the programs comes after that.
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(5);

/// Returns `None` if no enforcer is listening.
pub fn dial(home: &Home) -> anyhow::Result<Option<UnixStream>> {
    let path = home.launch_socket();
    match UnixStream::connect(&path) {
        Ok(connection) => Ok(Some(connection)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot connect to {}", path.display())),
    }
}

/// Starts the services unless they are running. Root may, and so may anyone under their own `AGSH_HOME`.
/// They load nothing into the kernel until a run needs it.
pub fn ensure(home: &Home) -> anyhow::Result<()> {
    if dial(home)?.is_some() {
        return Ok(());
    }
    if !geteuid().is_root() && home.moved_to.is_none() {
        bail!(
            "agsh's services are not running. Use sudo, or start them with `sudo agsh daemon` or, where the package \
             is installed, `sudo systemctl start agsh`. \
             Without root, set {HOME_VARIABLE} to a directory of yours and pass `--enforcement landlock`"
        );
    }
    let log = home.runtime.join("daemon.log");
    let output =
        std::fs::create_dir_all(&home.runtime).and_then(|()| File::options().create(true).append(true).open(&log));
    let output = output.with_context(|| format!("cannot create {}", log.display()))?;
    let logged_before = usize::try_from(output.metadata()?.len())?;
    let null = File::open("/dev/null").context("cannot open /dev/null")?;
    let setting =
        |dir: &std::path::PathBuf| CString::new([HOME_VARIABLE.as_bytes(), b"=", dir.as_os_str().as_bytes()].concat());
    let daemon = Spawn {
        // By its own name, which is what `ps` will show.
        program: &CString::new(std::env::current_exe()?.as_os_str().as_bytes())?,
        argv: &[c"agsh".into(), c"daemon".into(), c"--on-demand".into()],
        env: &home.moved_to.iter().map(setting).collect::<Result<Vec<_>, _>>()?,
        stdio: [null.as_fd(), output.as_fd(), output.as_fd()],
        cwd: c"/",
        place: Place::Session,
    }
    .start()
    .context("cannot start agsh's services")?;

    let mut deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        if dial(home)?.is_some() {
            return Ok(());
        }
        // Ours may have lost a race with another caller's, which then needs a moment more.
        if matches!(
            waitpid(daemon.pid, Some(WaitPidFlag::WNOHANG)),
            Ok(WaitStatus::Exited(..) | WaitStatus::Signaled(..))
        ) {
            deadline = Instant::now() + Duration::from_secs(2);
        }
        std::thread::sleep(PAUSE);
    }
    let said = std::fs::read(&log).unwrap_or_default();
    bail!(
        "agsh's services did not start: {}",
        String::from_utf8_lossy(said.get(logged_before..).unwrap_or_default()).trim()
    )
}
