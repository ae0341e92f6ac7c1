//! Watches a trigger's files with the rights of its user, because no service may access a user's files.

use std::collections::BTreeSet;
use std::io::Read as _;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_ipc::unattended::Report;
use agsh_policy::links::real_path;
use agsh_policy::{Evaluator, SealedManifest};
use agsh_sys::wire;
use anyhow::{Context as _, bail, ensure};
use notify::event::ModifyKind;
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};

/// How many events may wait to be reported. Beyond this, the kernel's inotify queue fills up and reports an overflow.
const MAX_QUEUED_EVENTS: usize = 1024;

/// Resolves the symlinks in `paths`. The run must be allowed to read each of them, because it is told the names of the
/// files that changed.
pub fn resolve(paths: &[PathBuf], sealed: &SealedManifest) -> anyhow::Result<Vec<PathBuf>> {
    let evaluator = Evaluator::new(sealed.clone())?;
    let real = |path: &PathBuf| {
        let real = real_path(&std::path::absolute(path)?)?;
        ensure!(
            real.parent().is_none_or(Path::is_dir),
            "cannot watch {}: its directory does not exist",
            text::from_os(path)
        );
        let decision = evaluator.decide_on_host(&real, Rights::READ);
        ensure!(decision.allowed, "a trigger can watch only what its run may read: {}", decision.message);
        Ok(real)
    };
    paths.iter().map(real).collect()
}

/// Reports changes to the broker until it disconnects. After an error the broker starts a new watcher, which is also
/// how a directory that was replaced gets watched again.
pub(crate) fn serve(socket: &UnixStream, sealed: SealedManifest, watched: &[PathBuf]) -> anyhow::Result<()> {
    let evaluator = Evaluator::new(sealed)?;
    let (sender, events) = mpsc::sync_channel(MAX_QUEUED_EVENTS);
    let config = Config::default().with_follow_symlinks(false).with_event_kinds(EventKindMask::CORE);
    let on_event = move |event| {
        let _ = sender.send(event);
    };
    let mut inotify = RecommendedWatcher::new(on_event, config).context("cannot watch")?;
    // For a file, watch its directory, because editors save by replacing the file.
    let roots: Vec<_> =
        watched.iter().map(|path| if path.is_dir() { path } else { path.parent().unwrap_or(path) }).collect();
    for (root, path) in roots.iter().zip(watched) {
        let mode = if root == path { RecursiveMode::Recursive } else { RecursiveMode::NonRecursive };
        inotify.watch(root, mode).with_context(|| format!("cannot watch {}", text::from_os(path)))?;
    }
    let mut broker = socket.try_clone()?;
    // The broker sends nothing more, so this read returns only when it disconnects.
    std::thread::Builder::new().spawn(move || {
        let _ = broker.read(&mut [0]);
        std::process::exit(0)
    })?;
    wire::send(socket, &Report::Watching)?;

    // Ignore changes under `.git`, where even `git status` writes, and changes to files that the run may not read.
    let is_relevant = |path: &PathBuf| {
        let mut rests = watched.iter().filter_map(|watched| path.strip_prefix(watched).ok());
        rests.any(|rest| rest.iter().all(|name| name != ".git")) && evaluator.decide_on_host(path, Rights::READ).allowed
    };
    while let Ok(first) = events.recv() {
        let mut changed = BTreeSet::new();
        let mut is_stale = false;
        for event in [first].into_iter().chain(events.try_iter().take(MAX_QUEUED_EVENTS)) {
            let event: Event = event.context("cannot go on watching")?;
            let paths = if event.need_rescan() { watched } else { &event.paths };
            changed.extend(paths.iter().filter(|path| is_relevant(path)).map(text::from_path));
            // The watches must be set up again if a watched directory is gone, or if a watched name has become one.
            let is_replaced = |(root, watched_path): (&&Path, &PathBuf)| {
                let is_gone = matches!(event.kind, EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_)));
                paths.iter().any(|path| {
                    (path == root && is_gone) || (path == watched_path && root != watched_path && watched_path.is_dir())
                })
            };
            is_stale |= roots.iter().zip(watched).any(is_replaced);
        }
        if !changed.is_empty() {
            wire::send(socket, &Report::Changed(changed.into_iter().collect()))?;
        }
        ensure!(!is_stale, "a directory that is watched was made, moved or removed");
    }
    bail!("the watcher stopped")
}
