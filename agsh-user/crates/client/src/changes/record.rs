//! Finds the record of a run, and reads it together with the log.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use agsh_base::error::describe;
use agsh_base::home::{Home, RUN_VARIABLE};
use agsh_base::text;
use agsh_changes::evidence::{Evidence, LogReader as _};
use agsh_changes::history::History;
use agsh_changes::journal::Journal;
use agsh_changes::settings::Settings;
use agsh_changes::store::Store;
use agsh_changes::tracker;
use agsh_ipc::run::RunId;
use agsh_launch::{PolicyFlags, UserDirectories};
use anyhow::{Context as _, ensure};
use nix::unistd::geteuid;

use crate::changes::log::GrpcLog;

/// The flags that choose a run.
#[derive(clap::Args)]
pub(crate) struct RunChoice {
    /// The project's directory, whose latest run is meant if none is named [default: the current one].
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// The run's user, by name or uid. Only root may name another user.
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

pub(crate) struct Record {
    pub store: Arc<Store>,
    pub history: History,
    /// The run that was asked for. It is the journal's own, or a descendant.
    pub run: String,
    /// Why the log could not say who made each change.
    pub log_error: Option<String>,
}

impl RunChoice {
    /// Under root, this process permanently becomes the run's user first.
    pub(crate) fn open(&self, run: Option<&str>) -> anyhow::Result<Record> {
        ensure!(std::env::var_os(RUN_VARIABLE).is_none(), "inside a run, use the verbs list_changes and undo_changes");
        let log = GrpcLog { home: Home::from_env(), may_start_services: true };
        // Only root can start the host's services, and it is about to be dropped.
        if geteuid().is_root() {
            let _ = agsh_launch::services::ensure(&log.home);
        }
        let UserDirectories { home, config } =
            PolicyFlags { user: self.user.clone(), ..PolicyFlags::default() }.become_user()?;
        let store = Store::open(log.home.changes(geteuid().as_raw(), &home), Settings::load(&config)?)?;
        if let Some(run) = run {
            return Record::of(store, run, &log, true);
        }
        let given = self.workspace.as_deref().unwrap_or(Path::new("."));
        // The run may have removed its workspace.
        let workspace =
            given.canonicalize().or_else(|_| std::path::absolute(given)).context("cannot find the workspace")?;
        let latest = store.latest_run(&workspace);
        let latest =
            latest.with_context(|| format!("no run that could write in {} is on record", text::from_os(&workspace)))?;
        Record::of(store, &latest.id, &log, true)
    }
}

impl Record {
    /// With `may_complete`, the record of a run whose caller was killed is completed from the workspace. That takes all
    /// of the user's groups.
    pub(crate) fn of(store: Store, run: &str, log: &GrpcLog, may_complete: bool) -> anyhow::Result<Self> {
        let run = run.trim().to_ascii_lowercase();
        ensure!(RunId::parse(&run).is_some(), "`{}` is not the id of a run, which has 12 hex digits", text::clip(&run));
        let file = store.find(&run).or_else(|| store.find(&log.topmost(&run).ok()?)).with_context(|| {
            format!(
                "no changes of run {run} are on record: it could write nothing, was not recorded, or has been pruned"
            )
        })?;
        let store = Arc::new(store);
        let file = if may_complete { tracker::recover(&store, &file)? } else { file };
        let journal = Journal::read(&file)?;
        let evidence = if file.is_undo { Ok(Evidence::default()) } else { log.evidence(&file.id) };
        let log_error = evidence.as_ref().err().map(|error| describe(error.as_ref()));
        // An engine's changes count as those of the run that it drives.
        let engine = evidence.iter().flat_map(|it| &it.runs).find(|member| member.id == run && member.is_engine);
        let run = engine.map_or(run.clone(), |engine| engine.parent.clone());
        Ok(Self { store, history: History::new(journal, evidence.unwrap_or_default()), run, log_error })
    }

    /// Returns "run ID" or "undo ID".
    pub(crate) fn name(&self) -> String {
        format!("{} {}", if self.history.header.undoes.is_some() { "undo" } else { "run" }, self.run)
    }
}
