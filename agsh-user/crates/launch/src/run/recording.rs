//! Sets up the recording of what a top-level run and its descendants change.

use std::io::{IsTerminal as _, Write as _, stderr};
use std::os::fd::AsFd as _;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agsh_base::error::describe;
use agsh_base::home::{Home, USER_CONFIG};
use agsh_base::output::print_error;
use agsh_base::text;
use agsh_changes::evidence::LogReader;
use agsh_changes::history::History;
use agsh_changes::journal::{Journal, NotKept};
use agsh_changes::recorder::{self, Baseline, Recorder};
use agsh_changes::report;
use agsh_changes::scope::Scope;
use agsh_changes::settings::Settings;
use agsh_changes::store::Store;
use agsh_common::rights::Rights;
use agsh_ipc::launch::Launch;
use agsh_ipc::run::{RunId, Tier};
use agsh_policy::{Evaluator, Kind, List, SealedManifest};
use agsh_sys::wire;

use crate::companion::Companion;

/// A first scan says nothing for this long, and then shows its progress this often.
const QUIET_TIME: Duration = Duration::from_secs(1);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// How many of the paths that cannot be kept are named at the start.
const MAX_NAMED: usize = 5;

/// A recording whose run has not started yet.
pub(crate) struct Recording {
    store: Arc<Store>,
    scope: Scope,
    command: Vec<String>,
    /// `None` for a run that may write nothing in its workspace.
    baseline: Option<Baseline>,
}

/// Where the record of a run is.
#[derive(Clone)]
pub(crate) struct Record {
    store: Arc<Store>,
    workspace: PathBuf,
    run: RunId,
}

fn warn(error: &anyhow::Error) {
    print_error(&format!("warning: this run's changes cannot be undone: {}", describe(error.as_ref())));
}

impl Recording {
    /// Copies into the store what it lacks of the workspace. If the store cannot be used, this says so and returns
    /// `None`, since a run may be needed where there is no home directory.
    pub(crate) fn prepare(launch: &Launch, home: &Home) -> anyhow::Result<Option<Self>> {
        let sealed = &launch.sealed;
        let settings =
            Settings::load(&sealed.survey.user_config.clone().unwrap_or_else(|| sealed.home.join(USER_CONFIG)))?;
        if !settings.enabled {
            return Ok(None);
        }
        let manifests = sealed.sandboxes();
        let may_write = sealed.observing.is_some() || manifests.iter().any(may_write_in_workspace);
        let evaluators = manifests.into_iter().map(Evaluator::in_force).collect::<Result<Vec<_>, _>>()?;
        let prepare = || {
            let store = Arc::new(Store::open(home.changes(nix::unistd::geteuid().as_raw(), &sealed.home), settings)?);
            let scope = scope_of(sealed, launch.tier, &evaluators, &store, home);
            let baseline = may_write.then(|| take_baseline(&store, &scope)).transpose()?;
            anyhow::Ok(Self { store, scope, command: launch.command.clone(), baseline })
        };
        Ok(prepare()
            .inspect_err(|error| {
                if may_write {
                    warn(error);
                }
            })
            .ok())
    }

    /// Starts the thread that serves the run's `workers`. Drop it only once every process of the run is gone.
    pub(crate) fn start(
        self,
        run: RunId,
        workers: Vec<UnixStream>,
        log: Box<dyn LogReader>,
        enforcer: &UnixStream,
    ) -> Option<(Companion, Record)> {
        let Self { store, scope, command, baseline } = self;
        let record = Record { store: Arc::clone(&store), workspace: scope.workspace.clone(), run };
        let start = || {
            anyhow::ensure!(!workers.is_empty(), "agsh's services are of an earlier version; restart them");
            let mut recorder = Recorder::new(store, scope, run.to_string(), command, log, baseline)?;
            let (stopped, stop) = std::io::pipe()?;
            let enforcer = enforcer.try_clone()?;
            let work = move || {
                recorder::serve(&mut recorder, workers, stopped.as_fd());
                // Whoever closes an inotify descriptor last waits some 15 ms for the kernel. The enforcer never reads
                // this copy, and drops it with the connection, after this process has hung up.
                let _ = wire::send_with(&enforcer, &(), recorder.signal().as_slice());
                if let Err(error) = recorder.finish() {
                    print_error(&format!(
                        "warning: the record of this run's changes is incomplete: {}",
                        describe(error.as_ref())
                    ));
                }
            };
            Companion::start(work, move || drop(stop))
        };
        start().inspect_err(warn).ok().map(|thread| (thread, record))
    }
}

impl Record {
    /// Prints a line about what the run has changed, if it has changed anything.
    pub(crate) fn print_summary(&self, log: &dyn LogReader) {
        let run = self.run.to_string();
        let file = self.store.workspace_dir(&self.workspace).journals().into_iter().rfind(|file| file.id == run);
        let Some(Ok(journal)) = file.as_ref().map(Journal::read) else { return };
        if journal.changes().next().is_none() {
            return;
        }
        let history = History::new(journal, log.evidence(&run).unwrap_or_default());
        if let Some(counts) = report::count_in_words(&history.header.scope, &report::listed_changes(&history, &run)) {
            print_error(&format!("run {run} {counts}; see `agsh changes`, or go back with `agsh undo`"));
        }
    }
}

fn may_write_in_workspace(sealed: &SealedManifest) -> bool {
    let patterns = sealed.lists.iter().filter(|list| list.kind == Kind::Write).flat_map(List::patterns);
    let mut prefixes = patterns.filter_map(|pattern| Some(pattern.split()?.0));
    prefixes.any(|prefix| prefix.starts_with(&sealed.workspace) || sealed.workspace.starts_with(prefix))
}

fn scope_of(sealed: &SealedManifest, tier: Tier, evaluators: &[Evaluator], store: &Store, home: &Home) -> Scope {
    let workspace = &sealed.workspace;
    let has = |path: &Path, rights| evaluators.iter().any(|evaluator| evaluator.rights(path).contains(rights));
    let own =
        [store.root(), &home.state, &home.runtime].map(|path| path.canonicalize().unwrap_or_else(|_| path.into()));
    let mut excluded = Vec::from(own);
    let mut git_dirs = Vec::new();
    for repository in
        sealed.survey.repositories.iter().filter(|it| has(&it.git_dir.join("refs/heads/main"), Rights::WRITE))
    {
        let git_dir = &repository.git_dir;
        git_dirs.extend([git_dir.clone(), repository.own_dir.clone()]);
        if !git_dir.starts_with(workspace) {
            let worktrees = std::fs::read_dir(git_dir.join("worktrees")).into_iter().flatten().flatten();
            excluded.extend(worktrees.map(|entry| entry.path()).filter(|path| *path != repository.own_dir));
        }
        // The kernel keeps the run from changing or removing an object.
        if tier == Tier::Bpf && !has(&git_dir.join("objects/00/0"), Rights::REMOVE) {
            excluded.extend([git_dir.join("objects"), git_dir.join("lfs")]);
        }
    }
    // Nor can it touch a secret file, which therefore needs no second copy on the disk.
    if tier == Tier::Bpf {
        excluded.extend(sealed.survey.stand_ins.iter().map(|stand_in| stand_in.path.clone()));
        let is_hidden = |path: &&PathBuf| !has(path, Rights::READ) && !has(path, Rights::WRITE) && path.is_file();
        excluded.extend(sealed.survey.restricted.iter().filter(is_hidden).cloned());
    }
    excluded.sort();
    git_dirs.dedup();
    let top = sealed.survey.repositories.first().map(|first| &first.work_tree).filter(|top| workspace.starts_with(top));
    Scope {
        workspace: workspace.clone(),
        top: top.unwrap_or(workspace).clone(),
        git_dirs,
        excluded,
        rebuildable: store.settings.rebuildable.clone(),
    }
}

fn take_baseline(store: &Arc<Store>, scope: &Scope) -> anyhow::Result<Baseline> {
    let is_terminal = stderr().is_terminal();
    let mut due = Instant::now() + QUIET_TIME;
    let mut has_shown = false;
    let mut show = |done: usize, total: usize| {
        if Instant::now() < due {
            return;
        }
        // A log gets a line now and then, and a terminal gets one line that changes.
        due = Instant::now() + PROGRESS_INTERVAL * if is_terminal { 1 } else { 40 };
        has_shown = true;
        let end = if is_terminal { '\r' } else { '\n' };
        let _ = write!(
            stderr(),
            "agsh: copying the workspace, so that changes can be undone: {done} of {total} files{end}"
        );
    };
    let baseline = Baseline::take(Arc::clone(store), scope.clone(), &mut show);
    if has_shown && is_terminal {
        let _ = write!(stderr(), "\x1b[K");
    }
    let not_kept = baseline.as_ref().map_or(&[][..], |baseline| &baseline.not_kept);
    if !not_kept.is_empty() {
        let name = |NotKept { path, why }: &NotKept| format!("{} ({why})", text::from_os(scope.relative(path)));
        let named: Vec<_> = not_kept.iter().take(MAX_NAMED).map(name).collect();
        let more = if not_kept.len() > MAX_NAMED {
            format!(" and {} more", not_kept.len() - MAX_NAMED)
        } else {
            String::new()
        };
        print_error(&format!("warning: `agsh undo` will not be able to restore {}{more}", named.join(", ")));
    }
    baseline
}
