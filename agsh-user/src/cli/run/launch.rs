//! Seals a manifest as the run's user, and has the enforcer start the run.

use std::ffi::{CString, OsString};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, User, geteuid, initgroups, setegid, seteuid, setresgid, setresuid};

use super::{environment, proxy};
use crate::cli::flags::PolicyFlags;
use crate::cli::task::Task;
use crate::cli::{client, identity, services};
use crate::enforcer::kernel::{host, refusal};
use crate::enforcer::messages::{Launch, MAX_COMMAND_BYTES, Reply, Request, RunId, Spawn, Tier};
use crate::home::{Home, RUN_VARIABLE};
use crate::policy::{Sealed, Source};
use crate::worker::messages::{FromCaller, Start, ToCaller};
use crate::{text, wire};

/// How long the caller waits for the end to be logged and the run to be cleared away.
const FINISH_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct RunFlags {
    #[command(flatten)]
    pub policy: PolicyFlags,
    /// What holds the run to its manifest [default: bpf].
    #[arg(long, value_enum, value_name = "TIER")]
    enforcement: Option<Tier>,
    /// Run as this agent identity, whose tier and autonomy then cap the manifest.
    #[arg(long, value_name = "NAME")]
    pub identity: Option<String>,
    /// What `spawn_agent` was asked for, in JSON.
    #[arg(long, hide = true)]
    order: Option<String>,
}

/// A run that is confined, and lasts until this is dropped.
pub struct Launched {
    pub run: RunId,
    pub sealed: Sealed,
    /// The line to the worker. It passes through no service.
    pub control: UnixStream,
    /// The run's terminal, if one was asked for.
    pub master: Option<OwnedFd>,
    env: Vec<(OsString, OsString)>,
    enforcer: UnixStream,
}

/// A request for a run that has been sent, with the manifest and tier unless the enforcer settles those.
type Asked = (UnixStream, Option<(Box<Sealed>, Tier)>);

/// Inside a run, the enforcer seals the manifest and starts a child.
fn ask_for_child(
    flags: &RunFlags,
    policy: &PolicyFlags,
    home: &Home,
    command: Vec<String>,
    terminal: bool,
) -> anyhow::Result<Asked> {
    ensure!(
        policy.user.is_none() && flags.identity.is_none(),
        "a child has its parent's user and identity; drop --user and --identity"
    );
    let spawn = match &flags.order {
        Some(order) => serde_json::from_str(order).context("the order is malformed")?,
        None => Spawn {
            manifest: policy.read()?.manifest.map(Source::into_parts),
            roles: policy.role.clone(),
            workspace: std::path::absolute(policy.workspace.as_deref().unwrap_or(".".as_ref()))?,
            scope: policy.scope(),
            ..Spawn::default()
        },
    };
    let enforcer = UnixStream::connect(home.spawn_socket()).context("cannot reach agsh's services")?;
    let _ = wire::send(&enforcer, &Spawn { command, terminal, ..spawn });
    Ok((enforcer, None))
}

/// Under root, this process becomes the run's user for good.
fn ask(
    flags: &RunFlags,
    policy: &PolicyFlags,
    tier: Tier,
    home: &Home,
    command: Vec<String>,
    terminal: bool,
) -> anyhow::Result<Asked> {
    let (sources, user) = (policy.read()?, policy.user()?);
    let root = geteuid().is_root();
    if root {
        act_as(&user)?;
    }
    let mut sealed = policy.seal(&sources, &user, home)?;
    if root {
        seteuid(Uid::from_raw(0)).and_then(|()| setegid(Gid::from_raw(0))).context("cannot return to root")?;
    }
    // Only root may be sure of seeing all that the checks look at. For others the enforcer makes them.
    if let Some(error) = (root && tier == Tier::Bpf).then(|| refusal(&host::checks())).flatten() {
        return Err(error.into());
    }
    ensure!(!user.uid.is_root(), "a run is never root; name its user with --user NAME");
    services::ensure(home)?;
    if root {
        // The enforcer takes the run's user from the connection, so root must be gone before it is made.
        setresgid(user.gid, user.gid, user.gid)
            .and_then(|()| setresuid(user.uid, user.uid, user.uid))
            .context("cannot give up root")?;
    }

    let agent = flags.identity.as_ref().map(|name| identity::cap(home, name, &mut sealed)).transpose()?;
    let enforcer = services::dial(home)?.context("agsh's services have stopped")?;
    let launch = Launch { sealed: sealed.clone(), tier, command, scope: policy.scope(), agent, terminal };
    // A refusal can come before the request is read, so it is looked for even if sending fails.
    let _ = wire::send(&enforcer, &Request::Launch(Box::new(launch)));
    Ok((enforcer, Some((Box::new(sealed), tier))))
}

impl Launched {
    pub fn start(flags: &RunFlags, home: &Home, command: &[OsString], terminal: bool) -> anyhow::Result<Self> {
        let Task { flags: policy, enforcement, env: task_env } = flags.policy.with_task()?;
        let (command, wanted) = (for_log(command), flags.enforcement.or(enforcement));
        // The variable only chooses what to try. The enforcer asks the kernel which run this process is in.
        let (enforcer, known) = match std::env::var_os(RUN_VARIABLE) {
            Some(_) => ask_for_child(flags, &policy, home, command, terminal)?,
            None => ask(flags, &policy, wanted.unwrap_or_default(), home, command, terminal)?,
        };
        let (reply, mut fds) =
            wire::receive_with(&enforcer).context("agsh's services stopped before the run started")?;
        let (run, not_enforced, gateway, settled, control) = match (reply, fds.pop()) {
            (Reply::Started { run, not_enforced, gateway, settled }, Some(control)) => {
                (run, not_enforced, gateway, settled, UnixStream::from(control))
            }
            (Reply::Refused(reason), _) => bail!(reason),
            _ => bail!("the enforcer did not start the run"),
        };
        let is_child = known.is_none();
        let (sealed, tier) = known.or(settled).context("the enforcer did not say what the run holds")?;
        ensure!(wanted.is_none_or(|wanted| wanted == tier), "a child has its parent's tier, which is {}", tier.name());
        let temporary = (tier == Tier::Landlock).then(|| run.temporary_directory());
        let proxy = proxy::variables(&sealed, gateway.as_ref(), &run.trust_file(home));
        let mut env = environment::for_run(&sealed, home, temporary.as_deref(), proxy)?;
        env.retain(|(name, _)| name.to_str().is_none_or(|name| !task_env.contains_key(name)));
        env.extend(task_env.into_iter().map(|(name, value)| (name.into(), value.into())));
        // Whoever started the parent has been told, and a child's are in the log.
        for gap in not_enforced.into_iter().filter(|_| !is_child) {
            client::complain(&format!("not enforced by {}: {gap}", tier.name()));
        }
        let (ToCaller::Ready, mut fds) = wire::receive_with(&control).context("the run ended before it started")?
        else {
            bail!("the run's worker failed to start");
        };
        Ok(Self { run, sealed: *sealed, control, master: fds.pop(), env, enforcer })
    }

    /// Has the worker start `argv`, which may be empty, and take calls.
    pub fn begin(&self, argv: Vec<OsString>, stdio: &[BorrowedFd<'_>], on_terminal: [bool; 3]) -> anyhow::Result<()> {
        let mask = umask(Mode::empty());
        umask(mask);
        let (open_files, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let start = Start { argv, env: self.env.clone(), on_terminal, umask: mask.bits(), open_files };
        wire::send_with(&self.control, &FromCaller::Start(start), stdio).context("the run ended before it started")
    }

    /// Ends the run, and waits until that is in the log, if the services are there to write it.
    pub fn finish(self) {
        drop(self.control);
        let _ =
            self.enforcer.set_read_timeout(Some(FINISH_TIMEOUT)).and_then(|()| wire::receive::<Reply>(&self.enforcer));
    }
}

/// The groups stay the user's from here on.
fn act_as(user: &User) -> anyhow::Result<()> {
    initgroups(&CString::new(user.name.as_str())?, user.gid)
        .and_then(|()| setegid(user.gid))
        .and_then(|()| seteuid(user.uid))
        .with_context(|| format!("cannot act as {}", user.name))
}

/// As many words as the log keeps.
fn for_log(command: &[OsString]) -> Vec<String> {
    const ROOM_FOR_A_NOTE: usize = 64;
    let mut room = MAX_COMMAND_BYTES - ROOM_FOR_A_NOTE;
    let fits = |word: &String| room.checked_sub(word.len() + 1).map(|left| room = left).is_some();
    let mut words: Vec<_> = command.iter().map(text::from_os).take_while(fits).collect();
    if words.len() < command.len() {
        words.push(format!("[{} more arguments]", command.len() - words.len()));
    }
    words
}
