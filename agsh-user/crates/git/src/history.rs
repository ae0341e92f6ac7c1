//! Snapshots a repository's refs before a run, and compares them afterwards.
//!
//! A run cannot remove an object, but it can move a ref, and git would later prune the commits that become unreachable.
//! So each such commit gets a new ref. The commits that runs have made are also recorded, since a guarded file is never
//! restored from one of them. The records are in the directory `agsh` in the git directory, which no run can write.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use agsh_base::atomic_file::{load, store, store_without_sync};
use agsh_base::error::{Context as _, Error, Result};
use agsh_policy::Repository;
use serde::{Deserialize, Serialize};

use crate::command::Git;
use crate::files::read_small;
use crate::markers::MADE_BY_A_RUN;
use crate::{config, ref_files};

const FORMAT: u32 = 1;
const DIRECTORY: &str = "agsh";
const SNAPSHOT_PREFIX: &str = "before-";
const MADE_BY_RUNS: &str = "made-by-runs.json";
const KNOWN_TIPS: &str = "tips.json";
/// The most commits that one run may add. Beyond that the run's snapshot is kept, so that none of its commits is
/// trusted.
const MAX_COMMITS: usize = 1_000_000;
/// A ref whose reflog keeps the commits that a run has amended or rebased away, until git expires the entries.
const RECENT: &str = "refs/agsh/recent";

#[derive(Default, Serialize, Deserialize)]
struct Snapshot {
    /// The content of the main `HEAD`, saved for repair. Without a valid `HEAD`, git does not recognize the repository.
    head: String,
    /// The object id of each ref, each detached worktree `HEAD` and each stash, by name.
    tips: BTreeMap<String, String>,
}

/// What git has listed last. It holds for as long as the files have this fingerprint.
#[derive(Default, Serialize, Deserialize)]
struct KnownTips {
    fingerprint: String,
    tips: BTreeMap<String, String>,
}

/// The snapshot of a live run. Its file stays locked until the run ends, so a later run can recognize a snapshot whose
/// caller was killed.
pub struct LiveSnapshot {
    git: Git,
    path: PathBuf,
    _lock: File,
}

impl LiveSnapshot {
    /// Processes any snapshots that earlier runs left behind, and takes a new one. Also returns messages for the user
    /// about those earlier runs.
    pub fn begin(git: Git) -> Result<(Self, Vec<String>)> {
        let directory = directory(&git.repository);
        let is_first = !directory.join(MADE_BY_RUNS).exists();
        let _directory_lock = lock_directory(&directory)?;
        let mut notes = Vec::new();
        for path in snapshots(&directory) {
            if File::open(&path).is_ok_and(|file| file.try_lock().is_ok()) {
                notes.extend(process_snapshot(&git, &path));
            }
        }
        let head = read_small(&git.repository.git_dir.join("HEAD")).unwrap_or_default();
        let snapshot = Snapshot { head: String::from_utf8_lossy(&head).into(), tips: tips(&git)? };
        if is_first {
            // If a run created the repository, all its existing commits count as made by runs.
            let all = snapshot.tips.values().filter(|_| is_made_by_a_run(&git.repository));
            store(&directory.join(MADE_BY_RUNS), FORMAT, &commits(&git, all, [], &[])?)?;
        }
        let time = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S.%6f");
        let path = directory.join(format!("{SNAPSHOT_PREFIX}{time}.json"));
        store(&path, FORMAT, &snapshot)?;
        let lock = File::open(&path).and_then(|file| file.lock().map(|()| file));
        Ok((Self { _lock: lock.context(format_args!("cannot lock {}", path.display()))?, git, path }, notes))
    }

    /// Compares the refs with the snapshot. Call this after the run has ended. Returns a message for the user, if there
    /// is one.
    pub fn end(self) -> Option<String> {
        match lock_directory(&directory(&self.git.repository)) {
            Ok(_directory_lock) => process_snapshot(&self.git, &self.path),
            Err(error) => Some(error.to_string()),
        }
    }
}

/// Returns the tips of the history from before the oldest live run, and the commits that earlier runs made, which are
/// not trusted.
pub fn trusted_history(repository: &Repository) -> Result<(Vec<String>, HashSet<String>)> {
    let directory = directory(repository);
    // A snapshot is removed only after its run's commits are recorded. Reading the record second therefore misses no
    // commit.
    let oldest: Snapshot = match snapshots(&directory).first() {
        Some(path) => load(path, FORMAT)?,
        None => Snapshot::default(),
    };
    let tips = oldest.tips.into_values().collect();
    Ok((tips, load(&directory.join(MADE_BY_RUNS), FORMAT)?))
}

/// Returns the directory that holds agsh's records for `repository`.
pub fn directory(repository: &Repository) -> PathBuf {
    repository.git_dir.join(DIRECTORY)
}

/// Creates `directory` if needed, and locks it until the returned file is dropped.
fn lock_directory(directory: &Path) -> Result<File> {
    let created = fs::create_dir(directory).or_else(|error| match error.kind() {
        ErrorKind::AlreadyExists => Ok(()),
        _ => Err(error),
    });
    let locked = created.and_then(|()| File::open(directory)).and_then(|file| file.lock().map(|()| file));
    locked.context(format_args!("cannot lock {}", directory.display()))
}

/// Returns the paths of the snapshots, oldest first.
fn snapshots(directory: &Path) -> BTreeSet<PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| time_of(path).is_some()).collect()
}

fn time_of(snapshot: &Path) -> Option<&str> {
    snapshot.file_name()?.to_str()?.strip_prefix(SNAPSHOT_PREFIX)?.strip_suffix(".json")
}

/// Whether a run created the repository. One without a readable config counts too, since git did not create it.
fn is_made_by_a_run(repository: &Repository) -> bool {
    let entries = read_small(&repository.git_dir.join("config")).ok().and_then(|text| config::parse(&text));
    entries.is_none_or(|entries| entries.iter().any(|entry| entry.key == MADE_BY_A_RUN.as_bytes()))
}

/// Returns the tips. Most runs move no ref, and then git is not started.
fn tips(git: &Git) -> Result<BTreeMap<String, String>> {
    let path = directory(&git.repository).join(KNOWN_TIPS);
    let before = ref_files::fingerprint(&git.repository);
    if let Ok(known) = load::<KnownTips>(&path, FORMAT)
        && before.as_ref() == Some(&known.fingerprint)
    {
        return Ok(known.tips);
    }
    let (tips, is_whole) = list_tips(git)?;
    // A missing object can turn up without any change to the refs.
    if let Some(fingerprint) =
        ref_files::fingerprint(&git.repository).filter(|after| is_whole && before.as_ref() == Some(after))
    {
        let _ = store_without_sync(&path, FORMAT, &KnownTips { fingerprint, tips: tips.clone() });
    }
    Ok(tips)
}

/// Asks git for the tips. Also returns whether each ref had its object.
fn list_tips(git: &Git) -> Result<(BTreeMap<String, String>, bool)> {
    let git_dir = &git.repository.git_dir;
    let mut tips = BTreeMap::new();
    for line in git.lines(&["for-each-ref", "--format=%(objectname) %(refname)"], "")? {
        if let Some((id, name)) = line.split_once(' ') {
            tips.insert(name.to_owned(), id.to_owned());
        }
    }
    if tips.contains_key("refs/stash") {
        let stashes = git.lines(&["rev-list", "--walk-reflogs", "refs/stash"], "")?;
        tips.extend(stashes.into_iter().enumerate().skip(1).map(|(number, id)| (format!("refs/stash-{number}"), id)));
    }
    let worktrees = fs::read_dir(git_dir.join("worktrees")).into_iter().flatten().flatten().map(|entry| entry.path());
    for (number, own_dir) in std::iter::once(git_dir.clone()).chain(worktrees).enumerate() {
        if let Some(id) = detached_head(&own_dir) {
            tips.insert(format!("refs/detached-{number}"), id);
        }
    }
    // Drop the tips whose objects are missing. A run could point a ref at a commit that only the next run will write.
    let ids: String = tips.values().flat_map(|id| [id, "\n"]).collect();
    let missing = git.lines(&["cat-file", "--batch-check=%(objectname)", "--buffer"], &ids)?;
    let missing: HashSet<&str> = missing.iter().filter_map(|line| line.strip_suffix(" missing")).collect();
    tips.retain(|_, id| !missing.contains(id.as_str()));
    Ok((tips, missing.is_empty()))
}

fn detached_head(own_dir: &Path) -> Option<String> {
    let id = String::from_utf8(read_small(&own_dir.join("HEAD")).ok()?).ok()?.trim_end().to_owned();
    (matches!(id.len(), 40 | 64) && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(id)
}

/// Returns the commits that are reachable from `from` but not from `not`. `flags` are passed to `git rev-list`, and can
/// exclude more.
fn commits<'a>(
    git: &Git,
    from: impl IntoIterator<Item = &'a String>,
    not: impl IntoIterator<Item = &'a String>,
    flags: &[&str],
) -> Result<Vec<String>> {
    let mut input: String = from.into_iter().flat_map(|id| [id, "\n"]).collect();
    if input.is_empty() {
        return Ok(Vec::new());
    }
    input.extend(not.into_iter().flat_map(|id| ["^", id, "\n"]));
    let max_count = format!("--max-count={MAX_COMMITS}");
    let found = git.lines(&[&["rev-list", &max_count, "--ignore-missing", "--stdin"], flags].concat(), &input)?;
    if found.len() == MAX_COMMITS {
        return Err(Error::new(format!("cannot note over {MAX_COMMITS} commits of a run")));
    }
    Ok(found)
}

/// Compares the refs with the snapshot at `path`, removes the snapshot, and returns any message for the user. On
/// failure the snapshot is kept, so that nothing newer than it is trusted.
fn process_snapshot(git: &Git, path: &Path) -> Option<String> {
    let compared = load(path, FORMAT).and_then(|before| compare(git, &before, time_of(path).unwrap_or_default()));
    match compared.and_then(|note| fs::remove_file(path).map(|()| note).context("cannot remove a snapshot")) {
        Ok(note) => note,
        Err(error) => Some(format!("{error}. The refs from before the run are in {}", path.display())),
    }
}

/// Repairs `HEAD`, records the run's commits, reverts its replace refs, and preserves the history that it dropped.
fn compare(git: &Git, before: &Snapshot, time: &str) -> Result<Option<String>> {
    let git_dir = &git.repository.git_dir;
    let head = git_dir.join("HEAD");
    let is_valid = |text: &[u8]| text.starts_with(b"ref: refs/") || detached_head(git_dir).is_some();
    if !before.head.is_empty() && !read_small(&head).is_ok_and(|text| is_valid(&text)) {
        let _ = fs::remove_file(&head);
        fs::write(&head, &before.head).context(format_args!("cannot repair {}", head.display()))?;
    }
    let now = tips(git)?;
    if now == before.tips {
        return Ok(None);
    }

    let record = directory(&git.repository).join(MADE_BY_RUNS);
    let mut made = commits(git, now.values(), before.tips.values(), &[])?;
    made.extend(load::<Vec<String>>(&record, FORMAT)?);
    store(&record, FORMAT, &made)?;

    // Revert new replace refs. With one, git would substitute another object for a guarded file's, and check that out.
    let replacements =
        now.iter().filter(|(name, id)| name.starts_with("refs/replace/") && before.tips.get(*name) != Some(id));
    let undo = |(name, _)| {
        before.tips.get(name).map_or_else(|| format!("delete {name}\n"), |id| format!("update {name} {id}\n"))
    };
    update_refs(git, &replacements.map(undo).collect::<String>())?;
    keep_dropped(git, before, &now, time)
}

fn update_refs(git: &Git, updates: &str) -> Result<()> {
    if !updates.is_empty() {
        git.lines(&["update-ref", "--create-reflog", "--stdin"], updates)?;
    }
    Ok(())
}

/// Keeps the commits and tags that the run left unreachable from being pruned. Returns a message if any needed a new
/// ref.
fn keep_dropped(git: &Git, before: &Snapshot, now: &BTreeMap<String, String>, time: &str) -> Result<Option<String>> {
    let is_local = |name: &str| !name.starts_with("refs/remotes/");
    let moved = before.tips.iter().filter(|(name, id)| now.get(*name) != Some(id) && is_local(name));
    let ids = || moved.clone().map(|(_, id)| id);
    let local = now.iter().filter(|(name, _)| is_local(name)).map(|(_, id)| id);
    let dropped: HashSet<_> = commits(git, ids(), local, &[])?.into_iter().collect();
    let left_behind = ids().filter(|id| dropped.contains(*id));
    let gone: HashSet<_> = commits(git, left_behind, now.values(), &["--not", "--reflog"])?.into_iter().collect();
    // An annotated tag is not a commit, so it is in neither `dropped` nor `gone`.
    let is_lost = |name: &str, id: &String| {
        gone.contains(id) || (name.starts_with("refs/tags/") && !now.values().any(|it| it == id))
    };

    // After an amend or a rebase, git's own reflog has the old commits. A run can rewrite that reflog, so they are
    // added to agsh's too.
    let recent: BTreeSet<&String> = ids().filter(|id| dropped.contains(*id) && !gone.contains(*id)).collect();
    if !recent.is_empty() {
        // The ref finally points to the empty tree, so that `git log --all` shows none of these commits.
        let empty = git.lines(&["hash-object", "-w", "-t", "tree", "--stdin"], "")?;
        let steps = recent.into_iter().chain(&empty).flat_map(|id| ["start\nupdate ", RECENT, " ", id, "\ncommit\n"]);
        update_refs(git, &steps.collect::<String>())?;
    }

    let lost: Vec<_> = moved.clone().filter(|(name, id)| is_lost(name, id)).collect();
    let Some((first, _)) = lost.first() else { return Ok(None) };
    let prefix = format!("refs/agsh/{time}");
    let mut updates = String::new();
    for (name, id) in &lost {
        let _ = writeln!(updates, "update {prefix}/{} {id}", name.trim_start_matches("refs/"));
    }
    update_refs(git, &updates)?;
    let others = if lost.len() > 1 { format!(" and {} more", lost.len() - 1) } else { String::new() };
    let work_tree = git.repository.work_tree.display();
    Ok(Some(format!("the run dropped {first}{others} in {work_tree}; that history is kept under {prefix}")))
}
