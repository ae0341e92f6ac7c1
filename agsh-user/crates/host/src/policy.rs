//! The host's policy: the floor and the ceiling that apply to every run.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use agsh_base::binary::Binary;
use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_common::outside::Outside;
use agsh_policy::error::Error;
use agsh_policy::links::Links;
use agsh_policy::{
    Author, Body, EgressSettings, HostFile, Kind, List, Mode, Observing, PathVariables, Rule, SealedManifest, Source,
    denies_at_least, groups, validate, verbs,
};
use agsh_sys::path::normalize;

use crate::ceiling::HostCeiling;
use crate::listeners;

const BUILT_IN: &str = include_str!("../../../../policies/host.toml");

/// The combination of the built-in `host.toml` and the operator's. With `AGSH_HOME` there can be two of the latter, and
/// the machine's holds as well as the installation's.
#[derive(Debug)]
pub struct Host {
    floors: Vec<(Source, Body)>,
    ceilings: Vec<HostCeiling>,
    program: PathBuf,
    pub egress: EgressSettings,
    /// Whether a user who is no approver is kept from answering their runs at the terminal.
    pub approvers_only: bool,
    /// The mode of all runs, and the name of the file that sets it.
    mode: Option<(Mode, String)>,
    /// The name of the file that requires the bpf tier, if one does.
    requires_bpf_tier: Option<String>,
    /// See [`Requirements::programs`](crate::Requirements::programs). Only the installation's own file counts.
    pub programs: BTreeMap<String, Outside>,
    listeners: Option<List>,
}

impl Host {
    pub fn load(home: &Home) -> Result<Self, Error> {
        let mut host = Self::with_file(home, read_if_present(&home.host_policy())?)?;
        if home.moved_to.is_some()
            && let Some(of_machine) = read_if_present(&Home::system().host_policy())?
        {
            host.add_limits(of_machine.clone(), of_machine.host()?)?;
        }
        Ok(host)
    }

    /// Returns the policy that the host would have with `operators` as its `host.toml`.
    pub fn with_file(home: &Home, operators: Option<Source>) -> Result<Self, Error> {
        let (built_in, HostFile { floor, egress, approvers_only, .. }) = built_in()?.clone();
        let mut host = Self {
            floors: vec![(built_in, floor)],
            ceilings: Vec::new(),
            program: cli_path()?,
            egress,
            approvers_only,
            mode: None,
            requires_bpf_tier: None,
            programs: BTreeMap::new(),
            listeners: listeners::denies(home)?,
        };
        if let Some(source) = operators {
            let file = source.host()?;
            host.egress = file.egress.clone();
            host.approvers_only = file.approvers_only;
            host.programs = file.requirements.programs.clone();
            host.add_limits(source, file)?;
        }
        Ok(host)
    }

    /// Adds the parts of a `host.toml` that limit runs.
    fn add_limits(&mut self, source: Source, file: HostFile) -> Result<(), Error> {
        let HostFile { floor, ceiling, mode, requirements, .. } = file;
        // Expand with placeholder variables to report mistakes now.
        List::all_in(&source, &floor, Author::Host, &PathVariables::placeholders())?;
        if self.mode() != Some(Mode::Enforce) {
            self.mode = mode.map(|mode| (mode, source.name().into())).or(self.mode.take());
        }
        if requirements.bpf_tier {
            self.requires_bpf_tier = Some(source.name().into());
        }
        self.floors.push((source.clone(), floor));
        self.ceilings.push(HostCeiling::new(source, ceiling)?);
        Ok(())
    }

    pub fn mode(&self) -> Option<Mode> {
        self.mode.as_ref().map(|(mode, _)| *mode)
    }

    /// Refuses a run of the Landlock tier, if the host requires the other.
    pub fn check_tier(&self, is_bpf_tier: bool) -> Result<(), Error> {
        match &self.requires_bpf_tier {
            Some(file) if !is_bpf_tier => Err(Error::Invalid(format!(
                "this host requires the bpf tier (require.enforcement in {file}); start the run without \
                 `--enforcement landlock` and without AGSH_HOME"
            ))),
            _ => Ok(()),
        }
    }

    /// Decides whether a run that has no parent observes. The Landlock tier could not log what it let through, so its
    /// runs never do.
    pub fn choose_mode(&self, asked: Option<Observing>, is_bpf_tier: bool) -> Result<Option<Observing>, Error> {
        Ok(match (asked, &self.mode) {
            (Some(Observing::User), Some((Mode::Enforce, file))) => {
                return Err(Error::Invalid(format!(
                    "this host enforces every run (rollout.mode in {file}); drop --observe"
                )));
            }
            (Some(Observing::User), _) if !is_bpf_tier => {
                return Err(Error::Invalid("--observe needs the bpf tier, since Landlock reports nothing".into()));
            }
            (Some(Observing::User), _) => Some(Observing::User),
            (_, Some((Mode::Observe, _))) if is_bpf_tier => Some(Observing::Host),
            _ => None,
        })
    }

    /// Returns the rules of the operator's floor that `held` lacks, with the targets of root-owned symlinks added.
    pub fn floor_missing_from(&self, held: &[&List], places: &PathVariables) -> Result<Vec<List>, Error> {
        let mut missing = Vec::new();
        for (source, floor) in &self.floors[1..] {
            missing.extend(List::all_in(source, floor, Author::Host, places)?);
        }
        for list in &mut missing {
            let alone = |rule: &Rule| List { rules: vec![rule.clone()], ..list.clone() };
            list.rules = list
                .rules
                .iter()
                .filter(|rule| !held.iter().any(|held| denies_at_least(held, &alone(rule))))
                .cloned()
                .collect();
        }
        missing.retain(|list| !list.rules.is_empty());
        let mut links = Links::default();
        for rule in missing.iter_mut().flat_map(|list| &mut list.rules) {
            let real: Vec<_> = rule.patterns.iter().filter_map(|pattern| links.trusted(pattern)).collect();
            let new: Vec<_> = real.into_iter().filter(|real| !rule.patterns.contains(real)).collect();
            rule.patterns.extend(new);
        }
        Ok(missing)
    }

    /// Validates `sealed`, adds any missing floor and guard lists, and applies the ceiling. It trusts nothing in
    /// `sealed`, and accesses no file.
    pub fn apply_host_policy(&self, sealed: &mut SealedManifest, user_home: &Path, home: &Home) -> Result<(), Error> {
        validate::check(sealed)?;
        let user_home = normalize(user_home);
        validate::check_path("the user's home directory", &user_home)?;
        let floor =
            self.floor(&PathVariables { workspace: &sealed.workspace, home: &user_home, git_dir: None }, home)?;
        for list in floor.iter().chain(guards(&sealed.workspace, &user_home)?.iter()) {
            if !sealed.lists.iter().any(|held| denies_at_least(held, list)) {
                sealed.lists.push(list.clone());
            }
        }
        self.apply_ceiling(sealed, &user_home, home)
    }

    /// Caps the limits and verbs of `sealed`, and checks it against the ceiling. `sealed` must already have the floor's
    /// lists.
    pub fn apply_ceiling(&self, sealed: &mut SealedManifest, user_home: &Path, home: &Home) -> Result<(), Error> {
        for (_, floor) in &self.floors {
            sealed.limits.cap(&floor.limits);
        }
        validate::check(sealed)?;
        sealed.ceiling = None;
        let autonomy = self.ceilings.iter().map(HostCeiling::autonomy).fold(sealed.limits.autonomy(), Ord::min);
        sealed.verbs.retain(|verb| verbs::autonomy_for(verb) <= Some(autonomy));
        let mut applied = Vec::new();
        for ceiling in &self.ceilings {
            let own_grants = self.own_grants(home).into_iter().chain([Self::trust_grant(home)]).collect();
            applied.extend(ceiling.apply(sealed, user_home, own_grants)?);
        }
        sealed.ceiling = applied.last().cloned();
        if sealed.observing.is_some() {
            let in_force = sealed.in_force();
            applied.iter().try_for_each(|ceiling| ceiling.check(&in_force))?;
        }
        Ok(())
    }

    /// Checks whether a live run may be widened to `sealed`. This trusts the manifest's home directory, so the enforcer
    /// checks again with the one from the user's account.
    pub fn check_ceiling(&self, sealed: &mut SealedManifest, home: &Home) -> Result<(), Error> {
        self.apply_host_policy(sealed, &sealed.home.clone(), home)
    }

    /// Returns the deny lists that every run gets. Symlinks in them are not resolved.
    pub fn floor(&self, places: &PathVariables, home: &Home) -> Result<Vec<List>, Error> {
        let places = PathVariables { git_dir: None, ..*places };
        let mut lists = Vec::new();
        for (source, floor) in &self.floors {
            lists.extend(List::all_in(source, floor, Author::Host, &places)?);
        }
        lists.extend(self.listeners.clone());
        let state = Rule::built_in(&home.state, "agsh's log and state are out of every run's reach");
        let settings = Rule::built_in(&home.settings(), "it can hold a collector's password");
        let runtime = Rule::built_in(&home.runtime, "a run reaches agsh only through the agent door");
        let config = Rule::built_in(&home.config, "a run may not change the host's policy");
        let mut open = vec![
            Rule::built_in(&home.agent_socket(), "the agent door"),
            Rule::built_in(&home.spawn_socket(), "for children"),
            Rule::built_in(&home.trust(), "certificates"),
        ];
        for rule in &mut open {
            rule.text.insert(0, '!');
        }
        let changes = home.all_changes().map(|path| Rule::built_in(&path, "the copies from which changes are undone"));
        // Without root, the key's file belongs to the run's own user.
        let key = (home.moved_to.is_some()).then(|| Rule::built_in(&home.keys(), "the key that signs the log"));
        lists.extend([
            List::new(Kind::Deny, Author::BuiltIn, [state, settings].into_iter().chain(changes).chain(key).collect()),
            List { carve_outs: open, ..List::new(Kind::Deny, Author::BuiltIn, vec![runtime.clone()]) },
            List::new(Kind::DenyWrite, Author::BuiltIn, vec![config, runtime]),
        ]);
        Ok(lists)
    }

    /// Returns the built-in grants that every run needs in order to use the verbs.
    pub fn own_grants(&self, home: &Home) -> [List; 3] {
        let grant = |kind, path: &Path, reason| List::new(kind, Author::BuiltIn, vec![Rule::built_in(path, reason)]);
        [
            grant(Kind::Exec, &self.program, "the worker and `agsh mcp` run inside the sandbox"),
            grant(Kind::Unix, &home.agent_socket(), "verbs are called through the agent door"),
            grant(Kind::Unix, &home.spawn_socket(), "the enforcer starts children for a run that may have them"),
        ]
    }

    /// Updates the built-in exec grant of a stored manifest, since agsh may have moved after the manifest was sealed.
    pub fn renew_own_grants(&self, sealed: &mut SealedManifest, home: &Home) {
        for list in sealed.lists.iter_mut().filter(|list| (list.kind, list.author) == (Kind::Exec, Author::BuiltIn)) {
            [*list, _, _] = self.own_grants(home);
        }
        for other in sealed.engine.as_deref_mut().into_iter().chain(sealed.server_rights.values_mut()) {
            self.renew_own_grants(other, home);
        }
    }

    /// Returns the built-in grant to read the certificates of the run's proxy.
    pub fn trust_grant(home: &Home) -> List {
        List::new(
            Kind::Read,
            Author::BuiltIn,
            vec![Rule::built_in(&home.trust(), "programs must trust the run's proxy")],
        )
    }

    pub fn allows_verb(&self, verb: &str) -> bool {
        self.ceilings.iter().all(|ceiling| ceiling.allows_verb(verb))
    }
}

fn read_if_present(path: &Path) -> Result<Option<Source>, Error> {
    match Source::read(path) {
        Err(Error::Unreadable { cause, .. }) if cause.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some),
    }
}

/// Returns the built-in `host.toml`. Every start needs it, so it is parsed only once per process.
fn built_in() -> Result<&'static (Source, HostFile), Error> {
    static READ: OnceLock<(Source, HostFile)> = OnceLock::new();
    if let Some(read) = READ.get() {
        return Ok(read);
    }
    let source = Source::new("policies/host.toml".into(), BUILT_IN);
    let file = source.host()?;
    Ok(READ.get_or_init(|| (source, file)))
}

/// Returns [`groups::lists`], which depends only on the two paths. Consecutive runs mostly have the same.
fn guards(workspace: &Path, home: &Path) -> Result<Arc<Vec<List>>, Error> {
    type Latest = (PathBuf, PathBuf, Arc<Vec<List>>);
    static LATEST: Mutex<Option<Latest>> = Mutex::new(None);
    if let Some((.., lists)) = lock(&LATEST).as_ref().filter(|latest| latest.0 == workspace && latest.1 == home) {
        return Ok(lists.clone());
    }
    let lists = Arc::new(groups::lists(workspace, home)?);
    *lock(&LATEST) = Some((workspace.into(), home.into(), lists.clone()));
    Ok(lists)
}

fn cli_path() -> Result<PathBuf, Error> {
    let path = Binary::Cli.path().map_err(|cause| Error::unreadable(Path::new("/proc/self/exe"), cause))?;
    validate::check_path("the path of agsh", &path)?;
    Ok(path)
}
