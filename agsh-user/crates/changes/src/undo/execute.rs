//! Carries out an undo. All that it will replace is in the store, and in a journal, before it changes anything.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd as _, BorrowedFd};
use std::path::Path;

use agsh_base::error::describe;
use agsh_base::text;
use agsh_jobs::changes::UndoStep;
use agsh_jobs::details::temporary_name;
use agsh_sys::clock;
use agsh_sys::path::proc_fd_path;
use anyhow::{Context as _, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat};
use nix::sys::stat::{Mode, SFlag, fchmod, mkdirat};
use nix::unistd::{UnlinkatFlags, linkat, mkfifoat, symlinkat, unlinkat};

use crate::journal::{Call, Change, Checkpoint, Header, Line, Writer};
use crate::no_follow;
use crate::state::State;
use crate::store::Store;
use crate::undo::observe::{Handle, Observer};
use crate::undo::planner::plan_with;
use crate::undo::select::Undo;
use crate::undo::step::{Left, Plan, Reason, Step};

/// Carries out those steps of `undo` that are in `allowed`. The live run's own journal is to record the result.
pub fn apply(undo: &Undo<'_>, allowed: &BTreeSet<UndoStep>) -> anyhow::Result<Plan> {
    let scope = &undo.history.header.scope;
    let paths: Vec<_> = allowed.iter().map(|step| text::to_path(&step.path)).collect();
    execute(undo, paths.iter().map(AsRef::as_ref), &|step| allowed.contains(&step.rights(scope)), &mut |_| Ok(()))
}

/// Carries out the steps that the user has been shown, and records them under `id` so that they can be undone in turn.
/// Returns the steps that were taken, and all that was left.
pub fn apply_and_record(undo: &Undo<'_>, shown: &Plan, id: &str) -> anyhow::Result<Plan> {
    let paths: BTreeSet<&Path> = shown.steps.iter().map(|step| step.path.as_path()).collect();
    let mut journal = None;
    let mut write_ahead = |steps: &[Step]| {
        journal = Some(write_journal(undo, id, steps)?);
        Ok(())
    };
    let mut done = execute(undo, paths.iter().copied(), &|step| paths.contains(step.path.as_path()), &mut write_ahead)?;
    // A step that was not shown is left for the reason that was, or else has come about since.
    let reasons: BTreeMap<_, _> = shown.left.iter().map(|left| (&left.path, &left.reason)).collect();
    for left in &mut done.left {
        if left.reason == Reason::NotAllowed {
            left.reason = reasons.get(&left.path).map_or(Reason::ChangedByOther, |&reason| reason.clone());
        }
    }
    if let Some(journal) = &mut journal {
        journal.append(&Line::Closed)?;
    }
    Ok(done)
}

fn write_journal(undo: &Undo<'_>, id: &str, steps: &[Step]) -> anyhow::Result<Writer> {
    let scope = undo.history.header.scope.clone();
    let time = clock::now_unix_nano();
    let location = undo.store.workspace_dir(&scope.workspace).new_journal(id, time, true);
    let header = Header { id: id.into(), scope, undoes: Some(undo.history.header.id.clone()), ..Header::default() };
    let mut journal = Writer::create(location, header)?;
    let call = Call {
        id: "1".into(),
        run: id.into(),
        verb: "undo".into(),
        text: undo.run.into(),
        began: time,
        ..Call::default()
    };
    let change = |step: &Step| Change {
        path: step.path.clone(),
        before: step.current.clone(),
        after: step.target.clone(),
        since: 0,
        changed: 0,
        is_indirect: false,
    };
    let by = Some(call.id.clone());
    journal.append(&Line::Began(call))?;
    journal.append(&Line::Checkpoint(Checkpoint {
        time,
        changes: steps.iter().map(change).collect(),
        by,
        ..Checkpoint::default()
    }))?;
    nix::unistd::syncfs(File::open(undo.store.root())?).context("cannot sync the store")?;
    Ok(journal)
}

fn execute<'p>(
    undo: &Undo<'_>,
    paths: impl Iterator<Item = &'p Path>,
    is_allowed: &dyn Fn(&Step) -> bool,
    write_ahead: &mut dyn FnMut(&[Step]) -> anyhow::Result<()>,
) -> anyhow::Result<Plan> {
    let _hold = undo.store.hold()?;
    let mut observer = Observer::new(&undo.history.header.scope, undo.store.settings.max_size);
    for path in paths {
        observer.unlock(path);
    }
    // Time has passed since the first plan, and more can be read now.
    let Plan { mut steps, mut left } = plan_with(undo, &mut observer, is_allowed)?;
    let mut attempt = |step: &Step, result: anyhow::Result<()>| {
        let Err(error) = result else { return true };
        left.push(Left { path: step.path.clone(), reason: Reason::Failed(describe(error.as_ref())) });
        false
    };
    steps.retain(|step| attempt(step, prepare(undo.store, step)));
    if !steps.is_empty() {
        write_ahead(&steps)?;
    }
    // What goes for good goes first, from the bottom up. The rest is put in place from the top down.
    steps.reverse();
    steps.retain(|step| !step.target.is_absent() || attempt(step, remove(&mut observer, step)));
    steps.reverse();
    steps.retain(|step| step.target.is_absent() || attempt(step, restore(undo.store, &mut observer, step)));
    left.sort_by(|first, second| first.path.cmp(&second.path));
    Ok(Plan { steps, left })
}

/// Checks that the store has both what the step brings back and what it replaces.
fn prepare(store: &Store, step: &Step) -> anyhow::Result<()> {
    if let Some(content) = step.target.content() {
        store.objects.open(content)?;
    }
    ensure!(!matches!(step.current, State::NotKept { .. }), "it is too large to be copied into the store first");
    if let Some(content) = step.current.content() {
        ensure!(
            store.objects.has(content) || content.size <= store.free_bytes(),
            "the store's disk has no room for it"
        );
        let copy = || store.objects.put(&no_follow::regular_file(&step.path)?.0, content.size);
        ensure!(copy().context("cannot copy it into the store first")? == content, "it is being changed");
    }
    Ok(())
}

/// Removes what the plan found at the step's path, unless that has changed since.
fn remove(observer: &mut Observer<'_>, step: &Step) -> anyhow::Result<()> {
    if step.current.is_absent() {
        return Ok(());
    }
    let (parent, name) = no_follow::parent(&step.path)?;
    let is_directory = step.current.is_directory();
    if !is_directory && !observer.is_unchanged(&step.path, &no_follow::status_in(parent.as_fd(), name)?) {
        bail!("{}", Reason::ChangedByOther);
    }
    let flags = if is_directory { UnlinkatFlags::RemoveDir } else { UnlinkatFlags::NoRemoveDir };
    unlinkat(parent, name, flags).context("cannot remove it")?;
    observer.forget(&step.path);
    Ok(())
}

fn restore(store: &Store, observer: &mut Observer<'_>, step: &Step) -> anyhow::Result<()> {
    let (parent, name) = no_follow::parent(&step.path).context("cannot open its directory")?;
    let parent = parent.as_fd();
    // Each of these calls fails if something has appeared at the name.
    match &step.target {
        State::File { mode, content } | State::GitIndex { mode, content, .. } => {
            let new = NewFile::write(parent, store.objects.open(*content)?, *mode).context("cannot write it")?;
            remove(observer, step)?;
            new.place(Path::new(name))?;
        }
        State::Directory { mode } => {
            if step.replaces() {
                remove(observer, step)?;
                mkdirat(parent, name, Mode::S_IRWXU)?;
            }
            observer.lock_later(&step.path, *mode)?;
        }
        State::Link { target } => {
            remove(observer, step)?;
            symlinkat(&text::to_path(target), parent, name)?;
        }
        State::Pipe { mode } => {
            remove(observer, step)?;
            mkfifoat(parent, name, Mode::empty())?;
            Handle::open_as(&step.path, SFlag::S_IFIFO)?.set_mode(*mode)?;
        }
        State::Absent | State::Rebuildable | State::NotKept { .. } => bail!("there is no copy of it"),
    }
    Ok(())
}

/// A complete file that is not in its place yet. It has no name, so that a live run cannot change or swap it, and so
/// give a guarded file new content.
struct NewFile<'a> {
    directory: BorrowedFd<'a>,
    file: File,
    /// Set on a file system that has no unnamed files, such as NFS.
    temporary: Option<String>,
}

impl<'a> NewFile<'a> {
    fn write(directory: BorrowedFd<'a>, mut content: File, mode: u32) -> io::Result<Self> {
        let flags = OFlag::O_WRONLY | OFlag::O_CLOEXEC;
        let mut temporary = None;
        let file = match openat(directory, ".", flags | OFlag::O_TMPFILE, Mode::S_IRUSR) {
            Err(Errno::EOPNOTSUPP) => {
                let name = temporary.insert(temporary_name(clock::now_unix_nano().cast_unsigned()));
                openat(directory, name.as_str(), flags | OFlag::O_CREAT | OFlag::O_EXCL, Mode::S_IRUSR)?
            }
            opened => opened?,
        };
        let mut new = Self { directory, file: file.into(), temporary };
        io::copy(&mut content, &mut new.file)?;
        fchmod(&new.file, Mode::from_bits_truncate(mode))?;
        Ok(new)
    }

    fn place(&self, name: &Path) -> nix::Result<()> {
        match &self.temporary {
            Some(temporary) => nix::fcntl::renameat(self.directory, temporary.as_str(), self.directory, name),
            None => linkat(AT_FDCWD, &proc_fd_path(&self.file), self.directory, name, AtFlags::AT_SYMLINK_FOLLOW),
        }
    }
}

impl Drop for NewFile<'_> {
    fn drop(&mut self) {
        if let Some(temporary) = &self.temporary {
            let _ = unlinkat(self.directory, temporary.as_str(), UnlinkatFlags::NoRemoveDir);
        }
    }
}
