//! Compares two runs, ignoring times, ids and the paths of their workspaces.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use agsh_api::proto::event::Kind;
use agsh_api::render;
use agsh_base::text;
use agsh_policy::error::Error;
use serde::Serialize;
use similar::{Algorithm, DiffOp};

use crate::calls::{self, Call};
use crate::history::RunHistory;
use crate::{canonical, effects};

/// The maximum number of differences that are listed for each part. The rest are only counted.
const MAX_LISTED: usize = 500;
/// The time limit for aligning the two lists of calls. After it, the remaining calls are aligned more coarsely.
const ALIGN_TIMEOUT: Duration = Duration::from_secs(5);
/// A path that replaces both workspaces while the manifests are compared, and that no real rule contains.
const WORKSPACE_MARKER: &str = "/\u{1}";

#[derive(Serialize)]
pub struct Diff {
    pub a: String,
    pub b: String,
    pub same: bool,
    /// The first difference in behaviour or, if there is none, the first difference between the manifests.
    pub first: Option<Difference>,
    pub differences: Vec<Difference>,
    /// The number of differences that were left out of `differences`.
    pub more: usize,
    pub calls_alike: usize,
    pub notes: Vec<String>,
}

#[derive(Clone, Serialize)]
pub struct Difference {
    /// What differs: `manifest`, `command`, `call`, `effect` or `ending`.
    pub part: &'static str,
    /// The first run's side of the difference. A side is `None` if only the other run has the item.
    pub a: Option<Side>,
    pub b: Option<Side>,
}

#[derive(Clone, Serialize)]
pub struct Side {
    /// The sequence number of the event that shows the difference, if there is one.
    pub seq: Option<u64>,
    pub text: String,
}

fn side(seq: Option<u64>, text: &str) -> Side {
    Side { seq, text: text::clip(text) }
}

pub fn diff(a: &RunHistory, b: &RunHistory) -> Result<Diff, Error> {
    let coverage = effects::Coverage {
        kernel: a.has_kernel_events() && b.has_kernel_events(),
        reads: a.has_reads() && b.has_reads(),
    };
    let effects_of = |history: &RunHistory| {
        canonical::parse(&history.started.manifest, None).map(|sealed| effects::all(history, &sealed, coverage))
    };
    let effects = effects::merge_summed([effects_of(a)?, effects_of(b)?]);
    let mut effects =
        one_sided("effect", effects.map(|it| it.into_iter().map(|(text, seq)| (text, Some(seq))).collect()));
    // Sequence numbers of two runs are not comparable, so effects are sorted by their event's index in its own run.
    let position_of = |history: &RunHistory, side: &Option<Side>| {
        side.as_ref().map(|side| history.events.partition_point(|event| Some(event.seq) < side.seq))
    };
    effects.sort_by_key(|it| position_of(a, &it.a).or(position_of(b, &it.b)));

    let manifest = one_sided("manifest", [manifest_lines(a)?, manifest_lines(b)?]);
    let command =
        changed("command", [a, b].map(|history| (None, history.portable(&render::command(&history.started.command)))));
    let ending = changed("ending", [a, b].map(ending));
    let Alignment { differences: calls, alike, diverged_at } = align(&calls::in_order(a), &calls::in_order(b));

    let is_earlier = |it: &&Difference| {
        [&it.a, &it.b]
            .iter()
            .zip(diverged_at)
            .any(|(side, diverged)| side.as_ref().is_some_and(|side| side.seq < Some(diverged)))
    };
    let first = command
        .iter()
        .chain(effects.iter().find(is_earlier))
        .chain(&calls)
        .chain(&ending)
        .chain(&manifest)
        .next()
        .cloned();
    let parts = [manifest, Vec::from_iter(command), calls, effects, Vec::from_iter(ending)];
    let mut notes = [a.gaps(), b.gaps()].concat();
    notes.dedup();
    if a.uid != b.uid {
        notes.push("each user's digests have a key of their own, so contents and output differ in any case".into());
    }
    if !coverage.kernel {
        notes.push("the landlock tier logs nothing of what programs do, so that was not compared".into());
    } else if !coverage.reads {
        notes.push("reads are compared only if both runs were started with --record".into());
    }
    Ok(Diff {
        a: a.run_id.clone(),
        b: b.run_id.clone(),
        same: first.is_none(),
        first,
        more: parts.iter().map(|part| part.len().saturating_sub(MAX_LISTED)).sum(),
        differences: parts.into_iter().flat_map(|part| part.into_iter().take(MAX_LISTED)).collect(),
        calls_alike: alike,
        notes,
    })
}

fn changed(part: &'static str, [a, b]: [(Option<u64>, String); 2]) -> Option<Difference> {
    (a.1 != b.1).then(|| Difference { part, a: Some(side(a.0, &a.1)), b: Some(side(b.0, &b.1)) })
}

type Lines = BTreeMap<String, Option<u64>>;

/// Returns a difference for each line that only one of the two runs has.
fn one_sided(part: &'static str, [a, b]: [Lines; 2]) -> Vec<Difference> {
    let texts: BTreeSet<_> = a.keys().chain(b.keys()).collect();
    let in_one = texts.into_iter().filter(|text| a.contains_key(*text) != b.contains_key(*text));
    let of = |lines: &Lines, text: &String| lines.get(text).map(|seq| side(*seq, text));
    in_one.map(|text| Difference { part, a: of(&a, text), b: of(&b, text) }).collect()
}

fn ending(history: &RunHistory) -> (Option<u64>, String) {
    for event in history.events.iter().rev() {
        if let Some(kind @ Kind::RunEnded(_)) = &event.kind {
            return (Some(event.seq), render::details(event, kind));
        }
    }
    (None, "not ended".into())
}

/// Returns each entry of the run's manifest as a line, with placeholders for the workspace and the home directory.
fn manifest_lines(history: &RunHistory) -> Result<Lines, Error> {
    let sealed = canonical::parse(&history.started.manifest, Some(Path::new(WORKSPACE_MARKER)))?;
    let mut form: serde_json::Map<_, _> = serde_json::from_str(&history.started.manifest).unwrap_or_default();
    form.retain(|key, _| !["workspace", "home", "kept", "private", "rules"].contains(&key.as_str()));
    let mut lines = sealed.entries();
    if let Some(digest) = history.started.variables_sha256.get(..calls::SHOWN_DIGITS) {
        lines.push(format!("env.set values sha256:{digest}"));
    }
    flatten("", &form.into(), &mut lines);
    let home = text::from_os(&sealed.home);
    let portable = |line: &String| {
        text::replace_path(&history.portable(line).replace(WORKSPACE_MARKER, "${workspace}"), &home, "~")
    };
    Ok(lines
        .iter()
        .map(|line| (portable(line), None))
        .chain([(format!("enforcement {}", history.enforcement), None)])
        .collect())
}

fn flatten(key: &str, value: &serde_json::Value, lines: &mut Vec<String>) {
    use serde_json::Value::{Array, Null, Object, String as Text};
    match value {
        Null => {}
        Array(items) => {
            for item in items {
                flatten(key, item, lines);
            }
        }
        Object(fields) => {
            for (name, field) in fields {
                flatten(format!("{key}.{name}").trim_start_matches('.'), field, lines);
            }
        }
        Text(text) => lines.push(format!("{key} {text}")),
        other => lines.push(format!("{key} {other}")),
    }
}

struct Alignment {
    differences: Vec<Difference>,
    alike: usize,
    /// For each run, the sequence number at which its first differing call started, or `u64::MAX` if there is none.
    diverged_at: [u64; 2],
}

fn align(a: &[Call], b: &[Call]) -> Alignment {
    let asked = |calls: &'_ [Call]| {
        calls.iter().map(|call| format!("{:?}", (&call.verb, &call.target, &call.arguments))).collect::<Vec<_>>()
    };
    let steps = similar::capture_diff_slices_deadline(
        Algorithm::Myers,
        &asked(a),
        &asked(b),
        Some(Instant::now() + ALIGN_TIMEOUT),
    );
    let mut alignment = Alignment { differences: Vec::new(), alike: 0, diverged_at: [u64::MAX; 2] };
    for (_, ours, theirs) in steps.iter().map(DiffOp::as_tag_tuple) {
        let mut left = ours.start;
        let mut right = theirs.start;
        while left < ours.end || right < theirs.end {
            // Within a range of differing calls, calls with the same verb are paired with each other.
            let pair = match (a[..ours.end].get(left), b[..theirs.end].get(right)) {
                (Some(one), Some(other)) if one.verb != other.verb && ours.end - left >= theirs.end - right => {
                    (Some(one), None)
                }
                (Some(one), Some(other)) if one.verb != other.verb => (None, Some(other)),
                pair => pair,
            };
            if pair.0.zip(pair.1).is_some_and(|(one, other)| Call { seq: other.seq, ..one.clone() } == *other) {
                alignment.alike += 1;
            } else {
                if alignment.differences.is_empty() {
                    alignment.diverged_at =
                        [a.get(left), b.get(right)].map(|call| call.map_or(u64::MAX, |call| call.seq));
                }
                let show = |call: Option<&Call>, other| call.map(|call| side(Some(call.seq), &call.describe(other)));
                alignment.differences.push(Difference {
                    part: "call",
                    a: show(pair.0, pair.1),
                    b: show(pair.1, pair.0),
                });
            }
            left += usize::from(pair.0.is_some());
            right += usize::from(pair.1.is_some());
        }
    }
    alignment
}
