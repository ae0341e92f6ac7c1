//! Finds which past runs a proposed `host.toml` would have refused or broken, and by which rule.

use std::collections::{BTreeMap, BTreeSet};

use agsh_api::proto::ExecOutside;
use agsh_api::proto::event::Kind;
use agsh_api::rules;
use agsh_base::home::Home;
use agsh_common::outside::Outside;
use agsh_host::Host;
use agsh_manifest::{AccessQuery, query};
use agsh_policy::error::Error;
use agsh_policy::{Author, Evaluator, Mode, PathVariables, SealedManifest};
use serde::Serialize;

use crate::attempts::{self, Verdict};
use crate::canonical;
use crate::history::RunHistory;

/// How many runs, and how many of the things that they did, are named for each rule.
const MAX_EXAMPLES: usize = 5;
/// The most rules that are told apart.
const MAX_RULES: usize = 10_000;

#[derive(Default, Serialize)]
pub struct Report {
    pub runs: u64,
    /// How many of those would have been refused or broken.
    pub affected: u64,
    /// How many have no record of what their programs read.
    pub without_reads: u64,
    /// How many have no record of anything that their programs did.
    pub without_kernel_events: u64,
    /// How many could not be read whole.
    pub incomplete: u64,
    pub rules: Vec<RuleImpact>,
}

#[derive(Default, Serialize)]
pub struct RuleImpact {
    pub rule: String,
    pub rule_id: String,
    /// "refused" if the run or the program would not have started, and "denied" otherwise.
    pub effect: &'static str,
    /// For each user, the number of their runs.
    pub users: BTreeMap<String, u64>,
    /// The first few.
    pub runs: Vec<String>,
    pub examples: BTreeSet<String>,
}

pub struct Impact<'a> {
    host: &'a Host,
    home: &'a Home,
    report: Report,
    by_rule: BTreeMap<String, RuleImpact>,
}

/// For each rule, its effect and some of what it is against.
type Findings = BTreeMap<String, (&'static str, BTreeSet<String>)>;

fn note(findings: &mut Findings, rule: &str, effect: &'static str, example: String) {
    let (_, examples) = findings.entry(rule.into()).or_insert((effect, BTreeSet::new()));
    if examples.len() < MAX_EXAMPLES {
        examples.insert(example);
    }
}

impl<'a> Impact<'a> {
    pub fn new(host: &'a Host, home: &'a Home) -> Self {
        Self { host, home, report: Report::default(), by_rule: BTreeMap::new() }
    }

    /// Counts a run whose events could not be read.
    pub fn add_unreadable(&mut self) {
        self.report.runs += 1;
        self.report.incomplete += 1;
    }

    pub fn add_run(&mut self, history: &RunHistory) {
        let Ok(findings) = self.check(history) else { return self.add_unreadable() };
        let report = &mut self.report;
        report.runs += 1;
        report.affected += u64::from(!findings.is_empty());
        report.without_kernel_events += u64::from(!history.has_kernel_events());
        report.without_reads += u64::from(history.has_kernel_events() && !history.has_reads());
        report.incomplete += u64::from(!history.is_whole());
        self.add(findings, &history.started.user, Some(&history.run_id));
    }

    pub fn add_exec_outside(&mut self, user: &str, exec: &ExecOutside) {
        let name = exec.target.rsplit('/').next().unwrap_or_default();
        if !exec.refused && user != "root" && self.host.programs.get(name) == Some(&Outside::Refuse) {
            let mut findings = Findings::new();
            note(&mut findings, &format!("require.refuse_outside \"{name}\""), "refused", exec.target.clone());
            self.add(findings, user, None);
        }
    }

    fn add(&mut self, findings: Findings, user: &str, run_id: Option<&str>) {
        for (rule, (effect, examples)) in findings {
            let rule = if self.by_rule.len() < MAX_RULES || self.by_rule.contains_key(&rule) {
                rule
            } else {
                "further rules".into()
            };
            let new = |rule: &String| RuleImpact {
                rule: rule.clone(),
                rule_id: rules::id(rule),
                effect,
                ..RuleImpact::default()
            };
            let impact = self.by_rule.entry(rule).or_insert_with_key(new);
            *impact.users.entry(user.into()).or_default() += 1;
            impact.runs.extend(run_id.filter(|_| impact.runs.len() < MAX_EXAMPLES).map(String::from));
            impact.examples.extend(examples.into_iter().take(MAX_EXAMPLES.saturating_sub(impact.examples.len())));
        }
    }

    /// The rules that affect the most runs come first.
    pub fn finish(self) -> Report {
        let mut rules: Vec<_> = self.by_rule.into_values().collect();
        rules.sort_by_key(|impact| std::cmp::Reverse(impact.users.values().sum::<u64>()));
        Report { rules, ..self.report }
    }

    fn check(&self, history: &RunHistory) -> Result<Findings, Error> {
        let mut findings = Findings::new();
        if self.host.check_tier(history.has_kernel_events()).is_err() {
            note(&mut findings, "require.enforcement \"bpf\"", "refused", "a run of the landlock tier".into());
        }
        if self.host.mode() != Some(Mode::Observe) {
            for denial in history.kinds().filter_map(|(_, kind)| Kind::would_deny(kind)) {
                let what = format!("{} {}", denial.operation, denial.target);
                note(&mut findings, "the run's own manifest, once it is enforced", "denied", what);
            }
        }
        let original = canonical::parse(&history.started.manifest, None)?;
        let proposed = Evaluator::new(self.under_proposal(&original, &mut findings)?)?;
        let (attempts, _) = attempts::read(history, &original.workspace);
        let allowed = attempts.into_iter().filter(|it| matches!(it.verdict, Verdict::Allowed | Verdict::Inferred));
        for query in allowed.map(|it| it.query).collect::<BTreeSet<_>>() {
            match (query::decide(&proposed, &query, &original), &query) {
                (Ok(decision), _) if decision.floor && !decision.rule.starts_with("built-in") => {
                    note(&mut findings, &decision.rule, "denied", query.to_string());
                }
                (Ok(decision), AccessQuery::Verb(verb)) if !decision.allowed && original.verbs.contains(verb) => {
                    note(&mut findings, "ceiling.verbs or ceiling.autonomy", "denied", query.to_string());
                }
                _ => {}
            }
        }
        Ok(findings)
    }

    /// Returns `original` with the proposed floor in place of its own, and notes if the ceiling would refuse it.
    fn under_proposal(&self, original: &SealedManifest, findings: &mut Findings) -> Result<SealedManifest, Error> {
        let mut sealed = original.clone();
        sealed.lists.retain(|list| list.author != Author::Host);
        // The log does not say whether the verbs were listed. If they were not, the ceiling only narrows them.
        sealed.verbs.retain(|verb| self.host.allows_verb(verb));
        let places = PathVariables { workspace: &original.workspace, home: &original.home, git_dir: None };
        sealed.lists.extend(self.host.floor_missing_from(&[], &places)?);
        match self.host.apply_host_policy(&mut sealed, &original.home, self.home) {
            Err(Error::AboveCeiling { rule, ceiling, .. }) => {
                note(findings, &ceiling, "refused", rule.trim_start_matches("as sealed: ").into());
            }
            applied => applied?,
        }
        Ok(sealed)
    }
}
