//! Turns the command line into a request for the enforcer: a sealed launch or, inside a run, a request for a child.

use std::path::PathBuf;

use agsh_base::error::{Error, describe};
use agsh_base::home::Home;
use agsh_base::output::print_error;
use agsh_base::text;
use agsh_host::Host;
use agsh_ipc::launch::{Attempt, Launch, Spawn};
use agsh_ipc::refusal::Refusal;
use agsh_ipc::run::Tier;
use agsh_ipc::{host_checks, privileges};
use agsh_manifest::guards;
use agsh_policy::{Observing, SealedManifest, Source};
use anyhow::{Context as _, ensure};
use nix::unistd::{User, geteuid};

use crate::broker_client::BrokerClient;
use crate::detected::Detected;
use crate::flags::{MergedFlags, PolicyFlags, Purpose};
use crate::run::environment::CallerEnv;
use crate::run::sealed_launch::SealedLaunch;
use crate::run::verdict::VerdictFlags;
use crate::run::work::{Work, require_model};
use crate::user::drop_root;
use crate::{choices, plan, services};

#[derive(clap::Args, Clone, Default)]
pub struct RunFlags {
    #[command(flatten)]
    pub policy: PolicyFlags,
    /// The kernel mechanism that enforces the manifest [default: bpf].
    #[arg(long, value_parser = choices::tier())]
    enforcement: Option<Tier>,
    /// Run as this agent identity, whose tier and autonomy then cap the manifest.
    #[arg(long, value_name = "NAME")]
    pub identity: Option<String>,
    /// Keep no copy of the workspace, so that `agsh changes` and `agsh undo` know nothing of this run.
    #[arg(long)]
    no_undo: bool,
    #[command(flatten)]
    pub verdict: VerdictFlags,
    /// The request for a child, as JSON. The `spawn_agent` verb passes it.
    #[arg(long, hide = true)]
    order: Option<String>,
    /// A past run's sealed manifest, which is used in place of any that the flags name.
    #[arg(skip)]
    past_manifest: Option<Box<SealedManifest>>,
    /// If set, the run gets none of the caller's variables except `PATH`, whatever the manifest's `env.pass` says.
    #[arg(skip)]
    withholds_variables: bool,
}

impl RunFlags {
    /// Returns the flags for `agsh replay --execute`.
    pub fn for_replay(
        policy: PolicyFlags,
        tier: Tier,
        mut past_manifest: Option<SealedManifest>,
        passes_variables: bool,
    ) -> Self {
        if let Some(sealed) = &mut past_manifest {
            sealed.recording = policy.record;
        }
        Self {
            policy,
            enforcement: Some(tier),
            past_manifest: past_manifest.map(Box::new),
            withholds_variables: !passes_variables,
            ..Self::default()
        }
    }

    /// Whether no flag asks for a new run.
    pub fn is_empty(&self) -> bool {
        self.policy.is_empty() && self.identity.is_none() && !self.verdict.is_wanted()
    }

    /// Builds the request for a child run, whose manifest is sealed later by the enforcer's helper. Also returns the
    /// tier that the caller asked for, if any.
    pub(super) fn for_child(&self, work: &Work) -> anyhow::Result<(Spawn, Option<Tier>, CallerEnv)> {
        let MergedFlags { policy, enforcement, env } = self.policy.merge_task_file()?;
        ensure!(!matches!(work, Work::Plan { .. }), "a plan cannot be started from inside a run; use spawn_agent");
        ensure!(
            policy.user.is_none() && self.identity.is_none(),
            "a child has its parent's user and identity; drop --user and --identity"
        );
        ensure!(
            policy.repository.is_empty(),
            "a child reaches the repositories that its parent does; drop --repository"
        );
        ensure!(policy.allow.is_empty(), "a child's rights are those of its manifest; drop the --allow flags");
        ensure!(policy.agent.is_none(), "an agent's login cannot be read from inside a run; use `agsh run`");
        ensure!(!self.no_undo, "a child's changes are recorded with its parent's; drop --no-undo");
        ensure!(!policy.observe, "a child observes only if its parent does; drop --observe");
        ensure!(
            !self.verdict.is_wanted(),
            "a run cannot read the log; give --fail-on-denial and --report to the topmost run"
        );
        let spawn = match &self.order {
            Some(order) => serde_json::from_str(order).context("--order is malformed")?,
            None => Spawn {
                manifest: policy.read()?.manifest.map(Source::into_parts),
                roles: policy.role.clone(),
                workspace: std::path::absolute(policy.workspace.as_deref().unwrap_or(".".as_ref()))?,
                scope: policy.scope(),
                recording: policy.record,
                ..Spawn::default()
            },
        };
        Ok((Spawn { command: work.for_log(), ..spawn }, self.enforcement.or(enforcement), CallerEnv::capture(env)?))
    }

    /// Seals a top-level launch, and starts the services if they are not running.
    ///
    /// Under root, this process permanently becomes the run's user before it parses the manifest or looks at the
    /// workspace. Until then it parses the task file, which can name the user, the tier and the manifest, and it reads
    /// the manifest's text. Either file may be one that only root can read.
    pub(super) fn seal(&self, work: &Work, home: &Home, broker: &dyn BrokerClient) -> anyhow::Result<SealedLaunch> {
        self.try_seal(work, home, broker).inspect_err(|error| {
            let workspace =
                std::path::absolute(self.policy.workspace.as_deref().unwrap_or(".".as_ref())).unwrap_or_default();
            services::report_refusal(home, &Attempt::new(&work.for_log(), &workspace), &describe(error.as_ref()));
        })
    }

    /// As [`Self::seal`], for the runs that a trigger or a chat will start.
    pub fn seal_for_later(&self, work: &Work, home: &Home, broker: &dyn BrokerClient) -> anyhow::Result<SealedLaunch> {
        ensure!(!self.verdict.is_wanted(), "no command waits for these runs; drop --fail-on-denial and --report");
        self.try_seal(work, home, broker)
    }

    fn try_seal(&self, work: &Work, home: &Home, broker: &dyn BrokerClient) -> anyhow::Result<SealedLaunch> {
        let MergedFlags { mut policy, enforcement, env } = self.policy.merge_task_file()?;
        if let Work::Plan { plan, .. } = work {
            plan::policy::merge_into_flags(plan, &mut policy);
        }
        let tier = self.enforcement.or(enforcement).unwrap_or_default();
        let sources = if self.past_manifest.is_none() { Some(policy.read()?) } else { None };
        let user = policy.user()?;
        let was_root = geteuid().is_root();
        if was_root {
            prepare_host_as_root(&user, tier, home)?;
            drop_root(&user)?;
        }

        let host = Host::load(home)?;
        host.check_tier(tier == Tier::Bpf)?;
        policy.observing = host.choose_mode(policy.observe.then_some(Observing::User), tier == Tier::Bpf)?;
        let (mut sealed, mut detected) = if let Some(sources) = &sources {
            policy.seal(sources, &user, home, Purpose::Start)?
        } else {
            let mut sealed = self.past_manifest.as_deref().cloned().context("the run has no manifest")?;
            sealed.observing = policy.observing;
            guards::renew_guards(&mut sealed)?;
            (sealed, Detected::default())
        };
        let program = agent_program(&detected, policy.agent.as_deref(), work, &sealed)?;
        // The caller chose any URL in the command, as in `git clone URL`, so it counts like `--repository`.
        if let Work::Command(argv) = work {
            let words = argv.iter().filter_map(|word| word.to_str());
            sealed.allow_repositories(
                words.filter(|word| word.starts_with("https://") && !word.contains(char::is_whitespace)),
            )?;
        }
        if let Work::Plan { plan, .. } = work {
            plan::policy::amend_manifest(plan, &mut sealed);
        }
        // An ordinary user reaches the services only now, so that a mistake in the manifest is reported without them.
        let connection = if was_root { None } else { Some(services::ensure(home)?) };

        let agent = match &self.identity {
            Some(name) => Some(broker.cap_to_identity(home, name, &mut sealed)?),
            None => None,
        };
        let command = work.for_log();
        let scope = policy.scope();
        let launch = Launch { sealed, tier, command, scope, agent, terminal: false, is_engine: work.is_engine() };
        // Refuse work that would otherwise fail only after its run had started.
        match work {
            Work::Command(_) => {}
            Work::Prompt { .. } | Work::Chat => require_model(&launch.sealed)?,
            Work::Plan { plan, .. } => plan::policy::check_tasks(plan, &launch, &user.dir, home)?,
        }
        let mut caller_env = CallerEnv::capture(env)?;
        if self.withholds_variables {
            caller_env.keep_only_path();
        }
        Ok(SealedLaunch {
            launch,
            caller_env,
            logins: detected.take_logins(),
            program,
            manifest_file: detected.manifest_file,
            is_unrecorded: self.no_undo,
            connection,
        })
    }
}

/// Returns where the user's `PATH` has the agent that the work starts, if it starts one. `role` is the name in
/// `agsh NAME`.
fn agent_program(
    detected: &Detected,
    role: Option<&str>,
    work: &Work,
    sealed: &SealedManifest,
) -> anyhow::Result<Option<PathBuf>> {
    let Work::Command(argv) = work else { return Ok(None) };
    let agent = match role {
        Some(role) => Some(detected.agents.iter().find(|agent| agent.role == role).with_context(|| {
            format!("the role `{role}` describes no agent; to use it, write `agsh run --role {role} -- COMMAND`")
        })?),
        None => detected.agents.iter().find(|agent| argv.first().is_some_and(|word| *word == *agent.program)),
    };
    let Some(agent) = agent else { return Ok(None) };
    let name = text::printable(&agent.program);
    let program = agent.found_at.clone().with_context(|| format!("{name} is not in your PATH; install it first"))?;
    if !agent.has_server() && sealed.requests().next().is_none() {
        print_error(&format!("warning: {name} has no login or key that agsh can use; log in with {name} itself first"));
    }
    Ok(Some(program))
}

/// Does the steps of a launch that need root: checks the host, and starts the services.
fn prepare_host_as_root(user: &User, tier: Tier, home: &Home) -> anyhow::Result<()> {
    // An ordinary user may be unable to read the files that these checks look at, and leaves them to the enforcer.
    if tier == Tier::Bpf {
        Refusal::unless_passed(host_checks::checks_of_caller(home)).map_err(Error::from)?;
    }
    if !home.launch_socket().exists() {
        privileges::require_basic()?;
    }
    ensure!(!user.uid.is_root(), "a run is never root; name its user with --user NAME");
    // Close the connection. It has root's credentials, and the enforcer would take the run's user from those.
    services::ensure(home)?;
    Ok(())
}
