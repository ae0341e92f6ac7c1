//! Formats events and their parts as text for people.

use agsh_base::text;

use crate::proto::event::Kind;
use crate::proto::{self, Denial, Event, HttpResponse, Identity, Process, Token};

/// An event as one line: number, time, run, kind, and what happened.
pub fn text(event: &Event) -> String {
    let run = if event.run_id.is_empty() { "-" } else { &event.run_id };
    let what = match &event.kind {
        Some(kind) if let Some(denial) = kind.would_deny() => {
            format!("{} {}, which the manifest would deny ({})", kind.name(), details(event, kind), denial.rule)
        }
        Some(kind) => format!("{} {}", kind.name(), details(event, kind)),
        None => "(a kind of event that this agsh does not know)".into(),
    };
    let line = format!("{} {} {run} {what}", event.seq, proto::rfc3339(event.time_unix_nano, 3));
    text::printable(line.trim_end_matches(' '))
}

/// Formats a command line, quoting each argument whose boundaries would otherwise be unclear.
pub fn command(argv: &[String]) -> String {
    if argv.is_empty() {
        return "(verbs only)".into();
    }
    argv.iter().map(|argument| quoted(argument)).collect::<Vec<_>>().join(" ")
}

/// Quotes a name that a run chose if it is empty or contains whitespace or a quote, so that it cannot pass for other
/// parts of the line.
fn quoted(name: &str) -> String {
    if name.is_empty() || name.contains(|c: char| c.is_whitespace() || c == '"') {
        format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\""))
    } else {
        name.into()
    }
}

/// Summarizes an event in a few words. Text from the run is not escaped, so the caller must make the result printable.
pub fn details(event: &Event, kind: &Kind) -> String {
    match kind {
        Kind::ServiceStarted(service) => format!("agsh {}", service.version),
        Kind::RunStarted(run) => {
            let who = owner(run);
            format!("{who} in {} under {}: {}", quoted(&run.workspace), event.enforcement, command(&run.command))
        }
        Kind::RunEnded(end) => match end.exit_code {
            Some(code) => format!("{}, status {code}", end.reason),
            None => end.reason.clone(),
        },
        Kind::CallStarted(call) => verb_call(call.call_id, &call.verb, &call.target),
        Kind::CallEnded(call) => call_ended(call),
        Kind::KernelAllowed(pass) => {
            kernel_decision(pass.process.as_ref(), &pass.operation, &pass.action, &pass.target, &pass.rule)
                + &arguments(pass.exec.as_deref())
                + &pass.summary.as_deref().map(change_counts).unwrap_or_default()
        }
        Kind::KernelDenied(denied) => {
            let Denial { operation, action, target, rule, .. } = denied.denial.clone().unwrap_or_default();
            kernel_decision(denied.process.as_ref(), &operation, &action, &target, &rule)
                + &arguments(denied.exec.as_deref())
        }
        Kind::NameLookup(lookup) => name_lookup(lookup),
        Kind::HttpRequest(request) => http_request(request),
        Kind::HttpResponse(response) => {
            let outcome =
                outcome(None, &response.error, &format!("{}, {} bytes", response.status, response.bytes_received));
            format!("{} {}: {outcome}", quoted(&response.method), quoted(&response.url))
        }
        Kind::SecretChanged(secret) => {
            format!("{} {} by {}: {}", secret.name, secret.action, secret.by, secret.origins.join(" "))
        }
        Kind::RequestChanged(change) => request_change(change),
        Kind::ModelCall(call) => model_call(call),
        Kind::TriggerChanged(change) => {
            let trigger = change.trigger.clone().unwrap_or_default();
            let work = command(&trigger.terms.clone().unwrap_or_default().command);
            format!("{} {} by {}: {}: {work}", trigger.name, change.action, change.by, trigger_condition(&trigger))
        }
        Kind::TriggerFired(firing) => {
            let why = if firing.reason.is_empty() { String::new() } else { format!(" ({})", firing.reason) };
            format!("{} for {}: {}{why}", firing.name, firing.cause, firing.outcome)
        }
        Kind::ChatChanged(change) => {
            let proto::Terms { identity, workspace, .. } = change.terms.clone().unwrap_or_default();
            format!("{} by {}: as {identity} in {}", change.action, change.by, quoted(&workspace))
        }
        Kind::SwitchThrown(thrown) => format!("{}: {}", thrown.rule, thrown.cause()),
        Kind::ServerChanged(change) => server_change(change),
        Kind::LimitHit(hit) => format!("{}: {}", hit.limit, hit.message),
        Kind::HooksUnreliable(fault) => fault.reason.clone(),
        Kind::EventsLost(lost) => format!("{} denied, {} allowed", lost.denied, lost.allowed),
        Kind::ServiceStopped(stop) => format!("{}, with {} live runs", stop.reason, stop.live_runs),
        Kind::PolicyChanged(change) => policy_change(change),
        Kind::RunRefused(refused) => format!("{}: {}", command(&refused.command), refused.reason),
        Kind::FloorTightened(floor) => floor.rules.join("; "),
        Kind::ExecOutside(outside) => {
            let verdict = if outside.refused { "refused" } else { "allowed" };
            kernel_decision(outside.process.as_ref(), "exec", "", &outside.target, verdict)
                + &arguments(outside.exec.as_deref())
        }
        Kind::HeadSigned(head) => format!("through event {}", head.through_seq),

        Kind::IdentityAdded(change) | Kind::IdentityRemoved(change) => {
            let Identity { name, user, kind, tier, autonomy, .. } = change.identity.clone().unwrap_or_default();
            let bounds = if tier.is_empty() { String::new() } else { format!(" ({tier}, autonomy {autonomy})") };
            format!("{kind} {}{bounds} by {}", qualified_name(&user, &name), change.by)
        }
        Kind::TokenIssued(change) | Kind::TokenRevoked(change) => {
            let Token { id, user, identity, scopes, expires_unix_nano, .. } = change.token.clone().unwrap_or_default();
            let scopes = scopes.join(", ");
            let until = proto::rfc3339(expires_unix_nano, 0);
            format!("{id} of {} ({scopes}; until {until}) by {}", qualified_name(&user, &identity), change.by)
        }
        Kind::TokenRefused(refused) => {
            format!("{} at {}: {}", quoted(&refused.token_id), refused.address, refused.reason)
        }
        Kind::LoggedIn(login) | Kind::LoggedOut(login) => {
            format!("{} from {} with token {}", login.by, login.address, login.token_id)
        }
        Kind::RunPaused(step) | Kind::RunResumed(step) | Kind::RunKilled(step) => format!("by {}", step.by),
        Kind::MessageSent(message) | Kind::MessageRead(message) => {
            let from = party(&message.from_user, &message.from_run_id);
            let to = party(&message.to_user, &message.to_run_id);
            format!("{} bytes from {from} to {to}", message.bytes)
        }
        Kind::InboxChanged(senders) if senders.users.is_empty() => "open to nobody".into(),
        Kind::InboxChanged(senders) => format!("open to {}", senders.users.join(", ")),

        Kind::LogPruned(pruned) => pruning(pruned),
        Kind::UncleanStop(stop) => unclean_stop(stop),
        Kind::DiskLow(disk) => disk_low(disk.free_bytes),
        Kind::EventsMissed(missed) => self::missed(missed),
        Kind::ExportRejected(proto::ExportRejected { exporter, first_seq, last_seq, events, error }) => {
            format!("{exporter}: {events} of the events {first_seq} to {last_seq} ({error})")
        }
    }
}

fn owner(run: &proto::RunStarted) -> String {
    match run.server.as_str() {
        "" if run.engine => format!("the engine of {}", run.parent_run_id),
        "" => run.user.clone(),
        server => format!("the server {server} of {}", run.parent_run_id),
    }
}

pub fn server_change(proto::ServerChanged { server, action, tools, by, error }: &proto::ServerChanged) -> String {
    let tools = text::clip(&tools.join(", "));
    match action.as_str() {
        "failed" => format!("the server {server} failed: {error}"),
        "withheld" => format!("new or changed tools of the server {server} are withheld ({tools}); see `agsh tools`"),
        _ if by.is_empty() => format!("the tools of the server {server} were {action}: {tools}"),
        _ => format!("tools of the server {server} were {action} by {by}: {tools}"),
    }
}

fn name_lookup(lookup: &proto::NameLookup) -> String {
    let outcome =
        outcome(lookup.denial.as_ref(), &lookup.error, &format!("[{}] ({})", lookup.addresses.join(" "), lookup.rule));
    format!("{}: {outcome}", format!("{} {}", quoted(&lookup.name), lookup.record_type).trim_end())
}

fn http_request(request: &proto::HttpRequest) -> String {
    let secret = if request.secret.is_empty() { String::new() } else { format!(" with secret {}", request.secret) };
    let outcome = outcome(request.denial.as_ref(), &request.error, &format!("allowed{secret} ({})", request.rule));
    format!("{} {}: {outcome}", quoted(&request.method), quoted(&request.url))
}

fn request_change(change: &proto::RequestChanged) -> String {
    let proto::CapabilityRequest { id, status, decided_by, rights, .. } = change.request.clone().unwrap_or_default();
    let by = if decided_by.is_empty() { String::new() } else { format!(" ({decided_by})") };
    format!("{id} {status}{by}: {}", rights.join("; "))
}

fn arguments(exec: Option<&proto::Exec>) -> String {
    let exec = exec.filter(|exec| !exec.command.is_empty());
    exec.map(|exec| format!(": {}{}", command(&exec.command), if exec.truncated { " ..." } else { "" }))
        .unwrap_or_default()
}

fn policy_change(proto::PolicyChanged { path, action, error, .. }: &proto::PolicyChanged) -> String {
    let problem = if error.is_empty() { String::new() } else { format!(", and is not valid: {error}") };
    format!("{} was {action}{problem}", quoted(path))
}

/// Says what a call is about: a command with its arguments, both paths of a move, or else its target.
pub fn call_subject(call: &proto::CallStarted) -> String {
    #[derive(Default, serde::Deserialize)]
    #[serde(default)]
    struct Arguments {
        argv: Vec<String>,
        to: Option<String>,
    }
    match serde_json::from_str(&call.arguments).unwrap_or_default() {
        Arguments { argv, .. } if !argv.is_empty() => text::command_line(&argv),
        Arguments { to: Some(to), .. } if call.verb == "move_path" => format!("{} -> {to}", call.target),
        _ => call.target.clone(),
    }
}

/// Says how a command or a request went wrong, although its call succeeded. It is empty if nothing did.
pub fn call_failure(call: &proto::CallEnded) -> String {
    let result: serde_json::Value = serde_json::from_str(&call.result).unwrap_or_default();
    match (result["exit_code"].as_i64(), result["status"].as_u64()) {
        _ if result["timed_out"] == true => "timed out".into(),
        (Some(code), _) if code != 0 => format!("exited {code}"),
        (_, Some(status @ 400..)) => format!("status {status}"),
        _ => String::new(),
    }
}

fn call_ended(call: &proto::CallEnded) -> String {
    let why = match &call.denial {
        Some(denial) => format!(" ({})", denial.rule),
        None if call.error.is_empty() => String::new(),
        None => format!(" ({})", call.error),
    };
    let millis = call.duration_nanos / 1_000_000;
    format!("{}: {} in {millis} ms{why}", verb_call(call.call_id, &call.verb, &call.target), call.outcome)
}

fn model_call(call: &proto::ModelCall) -> String {
    let about = if call.estimated { "about " } else { "" };
    let tokens = format!("{about}{} tokens in and {} out", call.input_tokens, call.output_tokens);
    let which = if call.fallback { " (the fallback)" } else { "" };
    format!("{}{which}: {}", quoted(&call.model), outcome(call.denial.as_ref(), &call.error, &tokens))
}

/// Describes when a trigger fires.
pub fn trigger_condition(trigger: &proto::Trigger) -> String {
    let when = trigger.when.clone().unwrap_or_default();
    let matches = when.matches.iter().map(|(field, pattern)| format!("{field}={pattern}"));
    let words = [when.kind, when.cron, when.time_zone, trigger.webhook_path.clone()].into_iter();
    let words = words.chain(when.paths).chain(when.events).chain(matches).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join(" ")
}

pub fn unclean_stop(stop: &proto::UncleanStop) -> String {
    let last = stop.last_seq;
    if stop.rebooted {
        format!("the host stopped without warning after event {last}; up to a second of later events may be lost")
    } else {
        format!("the services stopped without warning after event {last}")
    }
}

pub fn disk_low(free_bytes: u64) -> String {
    format!("the log's disk has {} MiB left; once it is full, calls and new runs are refused", free_bytes >> 20)
}

pub fn missed(missed: &proto::EventsMissed) -> String {
    format!("retention dropped events {} to {} before they were read", missed.from_seq, missed.through_seq)
}

pub fn pruning(pruned: &proto::LogPruned) -> String {
    let mut parts = vec![format!("dropped {} events up to {} by {}", pruned.events, pruned.through_seq, pruned.reason)];
    parts.extend(
        pruned.unexported.iter().map(|it| format!("{} had not exported those from {}", it.exporter, it.from_seq)),
    );
    if !pruned.problem.is_empty() {
        parts.push(pruned.problem.clone());
    }
    parts.join("; ")
}

/// Returns `USER`, or `USER/IDENTITY` for one of a user's identities.
pub fn qualified_name(user: &str, identity: &str) -> String {
    if identity.is_empty() { user.into() } else { format!("{user}/{identity}") }
}

/// Names the sender or the recipient of a message.
pub fn party(user: &str, run_id: &str) -> String {
    if run_id.is_empty() { user.into() } else { format!("{user}'s run {run_id}") }
}

fn outcome(denial: Option<&Denial>, error: &str, success: &str) -> String {
    match denial {
        Some(denial) => format!("denied ({})", denial.rule),
        None if error.is_empty() => success.into(),
        None => format!("error ({error})"),
    }
}

fn verb_call(id: u64, verb: &str, target: &str) -> String {
    if target.is_empty() {
        format!("#{id} {}", quoted(verb))
    } else {
        format!("#{id} {} {}", quoted(verb), quoted(target))
    }
}

fn kernel_decision(process: Option<&Process>, operation: &str, action: &str, target: &str, rule: &str) -> String {
    let who = process.map_or_else(|| "-".into(), |process| format!("{}[{}]", quoted(&process.name), process.pid));
    let what =
        if action.is_empty() || action == operation { operation.into() } else { format!("{operation}/{action}") };
    format!("{who} {what} {} ({rule})", quoted(target))
}

fn change_counts(proto::ChangeSummary { created, changed, moved, removed, .. }: &proto::ChangeSummary) -> String {
    format!(": {created} created, {changed} changed, {moved} moved, {removed} removed")
}

/// The error for a reply that the proxy withholds because it matches a secret that is too short to be distinctive.
pub const WITHHELD: &str = "the reply has the text of a short secret, which may be ordinary data, so agsh can neither \
                        mask it nor pass it on. Use a longer secret, or an HTTP verb, whose result says what was masked";

/// Returns the notice for a user or an agent that a reply contained a secret.
pub fn scrubbing_notice(response: &HttpResponse) -> String {
    let what = if response.error == WITHHELD {
        WITHHELD
    } else {
        "the reply had a secret in it, which agsh replaced with `*`"
    };
    format!("{} {}: {what}", response.method, response.url)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use agsh_base::output::json;

    fn denied(target: &str) -> Event {
        let denial = Denial {
            operation: "read".into(),
            action: "open".into(),
            target: target.into(),
            rule: "no rule grants this".into(),
            ..Denial::default()
        };
        let process = Some(Process { pid: 42, name: "cat".into() });
        Event {
            seq: 7,
            time_unix_nano: 1_700_000_000_120_000_000,
            run_id: "r1".into(),
            uid: 1000,
            enforcement: "bpf".into(),
            scope: [("repo".into(), "app".into())].into(),
            hash: "ab".into(),
            container: None,
            rule_id: String::new(),
            kind: Some(Kind::KernelDenied(proto::KernelDenied {
                process,
                denial: Some(denial),
                call_id: 3,
                ..Default::default()
            })),
        }
    }

    #[test]
    fn json_has_the_fields_of_the_kind_at_the_top() {
        let line: Value = serde_json::from_str(&json(&denied("/x")).unwrap()).unwrap();
        let expected = json!({
            "seq": 7, "time": "2023-11-14T22:13:20.120000000Z", "run_id": "r1", "uid": 1000, "enforcement": "bpf",
            "scope": {"repo": "app"}, "hash": "ab", "kind": "kernel_denied", "quiet": false,
            "call_id": 3, "command_pid": 0,
            "process": {"pid": 42, "name": "cat"},
            "denial": {
                "operation": "read", "action": "open", "target": "/x", "rule": "no rule grants this",
                "message": "", "suggestion": "", "source": "",
            },
        });
        assert_eq!(line, expected);
    }

    #[test]
    fn json_escapes_control_characters_and_round_trips() {
        let target = "é\n\x7f\u{9b}\u{202e}";
        let line = json(&denied(target)).unwrap();
        assert!(line.contains(r"é\n\u007f\u009b\u202e"), "{line}");
        assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["denial"]["target"], target);
    }

    #[test]
    fn text_is_one_line_whatever_the_run_named_its_file() {
        let start = "7 2023-11-14T22:13:20.120Z r1 kernel_denied cat[42] read/open";
        assert_eq!(text(&denied("/x")), format!("{start} /x (no rule grants this)"));
        assert_eq!(text(&denied("/x\n8 \x1b[2J")), format!(r#"{start} "/x\n8 \u{{1b}}[2J" (no rule grants this)"#));
    }
}
