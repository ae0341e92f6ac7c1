//! Turns the outcome of an evaluation into a [`Decision`], with its message and its advice.

use std::fmt::Write as _;

use agsh_base::text;
use serde::Serialize;

use crate::evaluate::hits::Hit;
pub use crate::model::effect::kind_granting;
use crate::model::http::HttpRule;
use crate::model::rules::{Author, Kind};
use agsh_patterns::target::Target;

pub const NO_RULE: &str = "no rule grants this";
const ONLY_BY_PROXY: &str =
    "That host is reached only through the run's proxy. Use an HTTP verb, or a program that obeys HTTPS_PROXY.";

/// Whether an operation is allowed, by which rule, and what to do if it is not.
#[derive(Clone, Debug, Serialize)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own in `agsh why --json`")]
pub struct Decision {
    pub allowed: bool,
    /// `read`, `write`, `exec`, `connect`, `listen`, `unix` or `http`.
    pub operation: &'static str,
    pub target: String,
    /// The deciding rule, as in `FILE:LINE: fs.deny "pattern"`, or [`NO_RULE`].
    pub rule: String,
    /// A rule denies the operation, so adding a grant would not help.
    pub by_deny: bool,
    pub reason: Option<String>,
    /// The denying rule belongs to the host's floor.
    pub floor: bool,
    /// The denying rule is a guard.
    pub guard: bool,
    /// A quiet rule marks the denial as a harmless probe that need not be shown.
    pub quiet: bool,
    /// The manifest line that would allow the operation.
    pub suggestion: Option<String>,
    /// The needed grant as a JSON manifest fragment, unless the floor or the ceiling forbids it.
    pub request: Option<serde_json::Value>,
    /// The whole decision in sentences that are safe to print.
    pub message: String,
    /// `message` without its advice. Set only if approving `request` would allow the operation in a live run.
    #[serde(skip)]
    pub finding: Option<String>,
}

impl Decision {
    /// Says what a denial comes from, as an event's `source` does.
    pub fn source(&self) -> &'static str {
        match self {
            Self { floor: true, .. } => "floor",
            Self { guard: true, .. } => "guard",
            Self { rule, .. } if rule.contains(": after.") => "after",
            Self { rule, .. } if rule.contains(": programs.") => "programs",
            Self { rule, .. } if rule == NO_RULE => "no_grant",
            _ => "manifest",
        }
    }

    /// Turns this decision into a denial, because the destination is an origin of `rule`'s secret and so needs the
    /// proxy.
    pub fn refuse_as_proxied(&mut self, rule: &HttpRule) {
        self.allowed = false;
        self.by_deny = true;
        self.rule = rule.cite();
        self.reason = None;
        self.finding = None;
        self.message =
            text::printable(&format!("agsh denied connect to {}: {}. {ONLY_BY_PROXY}", self.target, self.rule));
    }

    /// Turns this decision into a denial, because the file is on a case-insensitive file system. There the kernel gives
    /// a file only the rights that every possible file has.
    pub fn refuse_for_folding(&mut self) {
        self.allowed = false;
        self.rule = NO_RULE.into();
        self.reason = None;
        self.finding = None;
        self.message = text::printable(&format!(
            "agsh denied {} of {}: its file system takes several spellings for one name, so a right holds there \
             only if every possible file on it has that right. Move the files to a case-sensitive file system.",
            self.operation, self.target
        ));
    }

    /// Returns the denial of an HTTP request.
    pub fn deny_request(method: &str, target: &Target, rule: String, advice: &str) -> Self {
        let message = text::printable(&format!("agsh denied {method} {target}: {rule}. {advice}"));
        Self { message, ..Self::new(false, "http", format!("{method} {target}"), rule) }
    }

    /// Returns a decision without a message or advice.
    pub fn new(allowed: bool, operation: &'static str, target: String, rule: String) -> Self {
        Self {
            allowed,
            operation,
            target,
            rule,
            message: String::new(),
            by_deny: false,
            reason: None,
            floor: false,
            guard: false,
            quiet: false,
            suggestion: None,
            request: None,
            finding: None,
        }
    }
}

/// Why an operation is allowed or denied.
pub(crate) enum Cause<'a> {
    Granted(Option<Hit<'a>>),
    NoGrant,
    /// The file is the host's, and is hidden because the run has a private copy of this directory.
    Hidden(String),
    Denied(Hit<'a>),
    Vetted(Hit<'a>),
    DirectoryOnly(Hit<'a>),
}

/// The operation being decided, with what is needed to advise on a denial.
pub(crate) struct Query {
    pub operation: &'static str,
    pub target: String,
    pub kind: Kind,
    /// The text of a rule that matches only the target.
    pub entry: String,
    /// The grant to suggest, or what to do instead.
    pub suggested: Result<(Kind, String), &'static str>,
    pub within_ceiling: bool,
    pub may_unguard: bool,
}

impl Query {
    pub(crate) fn new(operation: &'static str, target: String, kind: Kind, entry: String) -> Self {
        Self {
            operation,
            target,
            kind,
            suggested: Ok((kind, entry.clone())),
            entry,
            within_ceiling: true,
            may_unguard: false,
        }
    }

    pub(crate) fn into_decision(self, cause: &Cause, quiet: bool) -> Decision {
        let (allowed, hit) = match cause {
            Cause::Granted(hit) => (true, *hit),
            Cause::NoGrant | Cause::Hidden(_) => (false, None),
            Cause::Denied(hit) | Cause::Vetted(hit) | Cause::DirectoryOnly(hit) => (false, Some(*hit)),
        };
        let by_deny = !allowed && hit.is_some();
        let guard = by_deny && hit.is_some_and(|hit| hit.list.author.is_guard());
        let layer = hit.map(|hit| hit.list.author).filter(|author| author.is_layer());
        let floor = by_deny && !guard && layer.is_none() && hit.is_some_and(|hit| hit.list.author != Author::Manifest);
        let proxied = layer.is_none() && hit.is_some_and(|hit| hit.list.kind == Kind::Proxied);
        let can_ask = !allowed
            && !floor
            && !proxied
            && layer != Some(Author::Program)
            && self.within_ceiling
            && (!guard || self.may_unguard);
        // An approval overrides a deny only if it names exactly the denied path.
        let suggested = if by_deny { Ok((self.kind, self.entry.clone())) } else { self.suggested };
        let mut instead = None;
        let mut suggestion = None;
        let mut request = None;
        match suggested {
            Ok((kind, entry)) if can_ask => {
                let entry = keep_trailing_space(entry);
                if !by_deny {
                    suggestion = Some(format!("{} = [{}]", kind.key(), quote(&entry)));
                }
                if let Some((table, list)) = kind.key().split_once('.') {
                    request = Some(serde_json::json!({ table: { list: [entry] } }));
                }
            }
            Err(alternative) if !allowed => instead = Some(alternative),
            _ => {}
        }
        let rule = hit.map_or_else(|| NO_RULE.into(), |hit| hit.list.cite(hit.rule));
        let reason = hit.and_then(|hit| hit.rule.reason.clone());

        let verdict = if allowed { "allows" } else { "denied" };
        let action = match self.kind {
            Kind::Connect => "connect to".into(),
            Kind::Listen => "listen on".into(),
            Kind::Unix => "connect to the Unix socket".into(),
            Kind::Libraries => "exec (as a library) of".into(),
            _ => format!("{} of", self.operation),
        };
        let because = reason.as_ref().map(|reason| format!(" ({})", reason.trim_end_matches('.'))).unwrap_or_default();
        let mut advice = match instead {
            Some(alternative) => alternative.into(),
            None => advice(cause, floor, suggestion.as_deref()),
        };
        if guard && matches!(cause, Cause::Denied(_)) {
            advice = if self.may_unguard {
                let line = format!("unguard = [{}]", quote(&keep_trailing_space(self.entry)));
                format!("This is a guard, which no grant lifts. Do it outside agsh, or add {line} to the manifest.")
            } else {
                "This is a guard, and this host lets no manifest lift it; do it outside agsh.".into()
            };
        }
        let finding = format!("agsh {verdict} {action} {}: {rule}{because}.", self.target);
        let message = format!("{finding} {advice}");
        let approval_helps = request.is_some() && matches!(cause, Cause::NoGrant | Cause::Denied(_));
        Decision {
            allowed,
            operation: self.operation,
            rule,
            by_deny,
            reason,
            floor,
            guard,
            quiet: quiet && !allowed,
            suggestion,
            request,
            message: text::printable(message.trim_end()),
            finding: approval_helps.then(|| text::printable(&finding)),
            target: self.target,
        }
    }
}

/// Appends a suffix that matches nothing more to an entry that ends in whitespace, which parsing would otherwise trim.
fn keep_trailing_space(mut entry: String) -> String {
    if entry.ends_with(char::is_whitespace) {
        entry.push_str(if entry.starts_with('@') { "{,}" } else { "/" });
    }
    entry
}

pub(crate) fn layer_advice(author: Author) -> &'static str {
    if author == Author::Switch {
        "Only a person can give that back; do it in a run that has not thrown this switch."
    } else {
        "That holds for this program and all that it starts; do it from another, or change that rule and start a new run."
    }
}

fn advice(cause: &Cause, floor: bool, suggestion: Option<&str>) -> String {
    let grant = match suggestion {
        Some(line) => format!("To allow it, add {line} to the manifest and start a new run."),
        None => "This host's ceiling lets no manifest grant it; ask the operator.".into(),
    };
    match cause {
        Cause::Granted(_) => "",
        Cause::NoGrant => return grant,
        Cause::Hidden(dir) => {
            return format!("The run has its own {dir}, and does not see the host's files there. {grant}");
        }
        Cause::Denied(hit) | Cause::DirectoryOnly(hit) if hit.list.author.is_layer() => layer_advice(hit.list.author),
        Cause::Denied(hit) if hit.list.kind == Kind::Proxied => ONLY_BY_PROXY,
        Cause::Denied(_) if floor => "This is the host's floor, which no manifest lifts; do it outside agsh.",
        Cause::Denied(_) => "A deny beats every grant; do it outside agsh, or change that rule and start a new run.",
        Cause::Vetted(_) => {
            "agsh writes this file only through git's own commands, and only with settings that start no program \
             and leave your remotes alone. Use git for it, or make the change outside agsh."
        }
        Cause::DirectoryOnly(_) => {
            "This name is on the way to what that rule protects, so it can only be a directory: a link or a file \
             there would lead around the rule. Make a directory, or use another name."
        }
    }
    .into()
}

/// Quotes `entry` as a one-line TOML string, and escapes every character that a terminal would interpret.
pub fn quote(entry: &str) -> String {
    let mut quoted = String::from('"');
    for c in entry.chars() {
        if matches!(c, '"' | '\\') {
            quoted.extend(['\\', c]);
        } else if text::printable(c.encode_utf8(&mut [0; 4])).starts_with('\\') {
            let _ = write!(quoted, "\\u{:04X}", u32::from(c));
        } else {
            quoted.push(c);
        }
    }
    quoted + "\""
}
