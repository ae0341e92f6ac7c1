//! Explains an event record from the kernel: what was attempted, on which target, and which rule decided it.

use std::path::PathBuf;
use std::time::Duration;

use agsh_api::proto::{KernelAllowed, Process};
use agsh_api::rules::{BUILT_IN, BY_NAME, NOT_LOOKED_UP, OWN_SOCKET};
use agsh_base::text;
use agsh_common::event::{Action, Cause, Record};
use agsh_common::marks::Marks;
use agsh_common::net::NetRequest;
use agsh_common::rights::Rights;
use agsh_egress::Requester;
use agsh_jobs::details::is_temporary_name;
use agsh_policy::{Access, Decision, Evaluator};
use agsh_verbs::Refusal;
use nix::libc;
use zerocopy::TryFromBytes as _;

use crate::run::Run;
use crate::{execs, observing};

pub(crate) enum Explained {
    Allowed(KernelAllowed),
    /// The kernel has reported it only because the run observes, and the manifest grants it.
    Routine,
    /// `quiet` marks a harmless probe that the role expects. `recoverable` marks a kind of denial that programs often
    /// work around, which matters only if the command then fails.
    Denied {
        requester: Requester,
        refusal: Refusal,
        quiet: bool,
        recoverable: bool,
    },
}

/// Whether the record shows the worker being allowed to prepare a file that is unnamed (`O_TMPFILE`) or has a temporary
/// name. Such events are not logged, since the one that gives the file its real name tells the same.
pub(crate) fn is_about_a_staged_file(run: &Run, record: &Record, name: &[u8]) -> bool {
    // A record lists a path's components leaf first. The kernel names an unnamed file `#` and its inode number.
    let last = name.split(|&byte| byte == b'/').next().unwrap_or_default();
    let is_unnamed = last.strip_prefix(b"#").is_some_and(|number| number.iter().all(u8::is_ascii_digit))
        && [Action::Open as u8, Action::SetAttributes as u8, Action::LinkFrom as u8].contains(&record.action);
    record.flags & (Record::PATH | Record::DENIED) == Record::PATH
        && is_from_worker(run, record)
        && (is_unnamed || is_temporary_name(last))
}

pub(crate) fn is_from_worker(run: &Run, record: &Record) -> bool {
    record.pid == run.record().worker.pid.cast_unsigned() || record.flags & Record::BY_WORKER != 0
}

/// Returns the process, the call and the command that an event is to name. What the worker does for a client or for the
/// proxy counts as done by that client, or by the program that connected.
fn requester(run: &Run, record: &Record) -> Requester {
    let process = Some(Process { pid: record.pid, name: execs::up_to_nul(&record.process_name) });
    let origins = &run.context.services.worker.origins;
    let time = Duration::from_nanos(record.time_nanos);
    if record.pid == run.record().worker.pid.cast_unsigned() {
        let found = origins.find(record.origin, time).unwrap_or_default();
        return Requester { process: found.process.or(process), ..found };
    }
    let thread = (record.flags & Record::UNDER_THREAD != 0).then_some(record.command);
    let call_id = origins.find_process(record.origin, thread, time).map_or(0, |found| found.call_id);
    let command_pid = if call_id == 0 && thread.is_none() { record.command } else { 0 };
    Requester { process, call_id, command_pid, ..Requester::default() }
}

/// Returns `None` for a record that this version's BPF programs cannot have written. With `skip_rules`, the rule for a
/// path is not looked up, which saves time.
pub(crate) fn explain(run: &Run, record: &Record, name: &[u8], skip_rules: bool) -> Option<Explained> {
    let action = Action::try_read_from_bytes(&[record.action]).ok()?;
    let cause = Cause::try_read_from_bytes(&[record.cause]).ok()?;
    let requester = requester(run, record);
    let allowed = |Requester { process, call_id, command_pid, .. }, operation: &str, action, target, rule| {
        let operation = operation.into();
        let action = name_of(action).into();
        KernelAllowed { process, operation, action, target, rule, call_id, command_pid, ..KernelAllowed::default() }
    };
    let denied = record.flags & Record::DENIED != 0;
    // A program's dynamic loader is opened for execution like the program, but is only mapped.
    let action =
        if action == Action::Exec && !denied && record.need == Rights::MAP { Action::MapExecutable } else { action };
    // When a file verb exchanges a file with a temporary one, the effect is that new content arrives at its name.
    let is_exchange = action == Action::RenameFrom && !denied && record.need.contains(Rights::WRITE);
    let action = if is_exchange && is_from_worker(run, record) { Action::RenameTo } else { action };
    let file = FileTarget::of(run, record, action, name);
    // No layer has decided what was allowed, and a switch may have been thrown since.
    let marks = record.marks();
    let (marks, causes) =
        if denied { (marks, run.switches.causes(0)) } else { (Marks::new(0, marks.serial()), Vec::new()) };
    let in_force = run.evaluator_for(record.time_nanos, marks, causes)?;
    let observed = in_force.observed().filter(|_| !denied && cause == Cause::Rules);
    // This is the fast path for the most common event, an allowed access to a file.
    if !denied
        && !skip_rules
        && let Some(file @ FileTarget { shown: Some(shown), .. }) = &file
        && let Some((operation, rule)) = observed.unwrap_or(&in_force).cite_grant(&file.aliases, file.need)
    {
        if observed.is_some() && file.is_routine(run) {
            return Some(Explained::Routine);
        }
        return Some(Explained::Allowed(allowed(requester, operation, action, text::from_os(shown), rule)));
    }
    let decide = |evaluator| target_and_decision(evaluator, record, action, name, file.as_ref(), skip_rules);
    let (target, decision) = decide(&in_force);
    let operation = decision.as_ref().map_or_else(|| operation(action, record), |decision| decision.operation);
    let action_name = name_of(action);

    if !denied {
        // Without a decision, the manifest may have denied it.
        let unknown = (observed.is_some() && file.is_some() && decision.is_none()).then(|| {
            Refusal::ungrantable(operation, action_name, target.clone(), NOT_LOOKED_UP, "its rule is not known.")
        });
        let observed =
            observed.filter(|_| decision.as_ref().is_some_and(|it| it.allowed) && !is_route_probe(action, record));
        let would_deny = observed.and_then(|manifest| observing::would_deny(action_name, decide(manifest).1?));
        let would_deny = would_deny.or(unknown.map(observing::spared));
        if in_force.observed().is_some()
            && would_deny.is_none()
            && !skip_rules
            && file.as_ref().is_some_and(|file| file.is_routine(run))
        {
            return Some(Explained::Routine);
        }
        let rule = match decision {
            _ if cause == Cause::OwnSocket => OWN_SOCKET.into(),
            _ if cause == Cause::Name => BY_NAME.into(),
            Some(decision) if decision.allowed => decision.rule,
            None => NOT_LOOKED_UP.into(),
            // Only the worker may write where the rules do not allow it.
            _ if record.need.contains(Rights::WRITE) => "vetted by agsh".into(),
            _ => "granted under another name of the same file".into(),
        };
        return Some(Explained::Allowed(KernelAllowed {
            would_deny,
            ..allowed(requester, operation, action, target, rule)
        }));
    }
    // Linking a file that may not be read amounts to reading it, so that denial cites the rule too.
    let by_rule = |decision: &Decision| {
        !decision.allowed
            && (cause == Cause::Rules || (cause == Cause::ChangesRights && record.need.contains(Rights::READ)))
    };
    if let Some(decision) = decision.filter(by_rule) {
        let quiet = decision.quiet || is_route_probe(action, record);
        let refusal = Refusal::by_rule(action_name, decision);
        return Some(Explained::Denied { requester, refusal, quiet, recoverable: false });
    }
    let operation = if matches!(cause, Cause::ChangesRights | Cause::LeavesSwitch) { "write" } else { operation };
    let rule = if cause == Cause::Rules { NOT_LOOKED_UP } else { BUILT_IN };
    let refusal = Refusal::ungrantable(operation, action_name, target, rule, advice(action, cause));
    let recoverable = matches!(cause, Cause::ChangesRights | Cause::Pinned | Cause::LeavesSwitch)
        || matches!(action, Action::Ioctl | Action::CreateSocket | Action::SocketOption);
    let quiet = is_route_probe(action, record) || (action == Action::CreateSocket && is_device_monitor(record.detail));
    Some(Explained::Denied { requester, refusal, quiet, recoverable })
}

/// Returns the file or the address that a record is about.
pub(crate) fn target(run: &Run, record: &Record, name: &[u8]) -> Option<String> {
    let action = Action::try_read_from_bytes(&[record.action]).ok()?;
    let file = FileTarget::of(run, record, action, name);
    Some(target_and_decision(&run.base_evaluator, record, action, name, file.as_ref(), true).0)
}

/// Whether the record is of a `connect` to port 0, at which nothing can listen. `getaddrinfo` makes one for each
/// address that it finds, only to sort them.
fn is_route_probe(action: Action, record: &Record) -> bool {
    action == Action::Connect && record.flags & Record::ADDRESS != 0 && record.port == 0
}

/// Whether a socket is the one on which libudev waits for new devices. Browsers open it at each start, and work
/// without.
fn is_device_monitor(socket: u32) -> bool {
    i64::from(socket >> 24) == i64::from(libc::AF_NETLINK)
        && i64::from(socket & 0xffff) == i64::from(libc::NETLINK_KOBJECT_UEVENT)
}

/// Returns the event's target as text and, if the manifest's rules apply to it, their decision.
fn target_and_decision(
    evaluator: &Evaluator,
    record: &Record,
    action: Action,
    name: &[u8],
    file: Option<&FileTarget>,
    skip_rules: bool,
) -> (String, Option<Decision>) {
    let decided = |decision: Decision| (decision.target.clone(), Some(decision));
    if record.flags & Record::ADDRESS != 0 {
        let request = NetRequest { address: record.address, port: record.port.into(), flags: record.detail };
        return decided(evaluator.decide(&Access::Net(request)));
    }
    if record.flags & Record::ABSTRACT != 0 {
        return decided(evaluator.decide(&Access::Abstract(name.into())));
    }
    let Some(FileTarget { path, aliases, shown, need }) = file else {
        return (other_target(action, record.detail), None);
    };
    match shown {
        Some(shown) if skip_rules => (text::from_os(shown), None),
        Some(shown) => decided(evaluator.decide_file(shown, aliases, *need, record.flags & Record::DIRECTORY != 0)),
        None => (format!("...{}", text::from_bytes(path)), None),
    }
}

/// The file that a record is about.
struct FileTarget {
    /// The path within the file's own file system.
    path: Vec<u8>,
    /// Every path at which the run's mounts show the file.
    aliases: Vec<PathBuf>,
    /// The alias to report. One in the workspace is preferred.
    shown: Option<PathBuf>,
    need: Rights,
}

impl FileTarget {
    /// Whether a run that is enforced would have no event for this access, if it is allowed.
    fn is_routine(&self, run: &Run) -> bool {
        let sealed = &run.record().sealed;
        let is_scratch = |path: &PathBuf| sealed.private_dir_of(path).is_some() || path.starts_with("/dev");
        let only_reads = (Rights::READ | Rights::MAP).contains(self.need);
        let only_changes = !self.need.intersects(Rights::EXEC | Rights::UNIX);
        sealed.recording.is_none() && (only_reads || (only_changes && self.shown.as_ref().is_some_and(is_scratch)))
    }

    fn of(run: &Run, record: &Record, action: Action, name: &[u8]) -> Option<Self> {
        if record.flags & Record::PATH == 0 {
            return None;
        }
        let path = execs::path_in_file_system(name);
        let aliases =
            if record.flags & Record::CUT == 0 { run.mounts.aliases(record.detail, &path) } else { Vec::new() };
        // Opening a program asks the kernel only for the right to map it, but the right that its caller lacks is
        // `exec`.
        let need = match record.need {
            _ if action == Action::Exec => Rights::EXEC,
            Rights::NONE => Rights::WRITE,
            need => need,
        };
        let in_workspace = aliases.iter().find(|alias| alias.starts_with(&run.record().sealed.workspace));
        Some(Self { shown: in_workspace.or(aliases.first()).cloned(), path, aliases, need })
    }
}

fn other_target(action: Action, detail: u32) -> String {
    match action {
        Action::Signal | Action::Trace | Action::Schedule | Action::ChangeMarks | Action::Connect if detail != 0 => {
            format!("process {detail} of the host")
        }
        Action::CreateSocket => {
            format!("family {}, type {}, protocol {}", detail >> 24, detail >> 16 & 0xff, detail & 0xffff)
        }
        Action::SourceRoute => "a socket".into(),
        Action::SocketOption => format!("level {}, option {}", detail >> 16, detail & 0xffff),
        Action::TerminalInput | Action::Ioctl => "a terminal".into(),
        _ => "the system".into(),
    }
}

fn operation(action: Action, record: &Record) -> &'static str {
    match action {
        Action::Exec | Action::MapExecutable => "exec",
        Action::Signal | Action::Trace | Action::Schedule | Action::ChangeMarks => "process",
        _ if record.need == Rights::UNIX => "unix",
        _ if record.need == Rights::READ => "read",
        _ if record.flags & Record::PATH != 0 => "write",
        _ => "system",
    }
}

fn name_of(action: Action) -> &'static str {
    match action {
        Action::Open => "open",
        Action::Create => "create",
        Action::Remove => "remove",
        Action::RenameFrom => "rename",
        Action::RenameTo => "rename_to",
        Action::Link => "link",
        Action::LinkFrom => "link_from",
        Action::SetAttributes => "set_attributes",
        Action::ReadAttributes => "read_attributes",
        Action::Watch => "watch",
        Action::Ioctl => "ioctl",
        Action::Exec | Action::ExecDetails | Action::ExecOutside => "exec",
        Action::MapExecutable => "map_executable",
        Action::Connect => "connect",
        Action::Send => "send",
        Action::Bind => "bind",
        Action::Listen => "listen",
        Action::CreateSocket => "create_socket",
        Action::SourceRoute => "source_route",
        Action::Signal => "signal",
        Action::Trace => "trace",
        Action::Schedule => "schedule",
        Action::TerminalInput => "inject_input",
        Action::Mount => "mount",
        Action::UserNamespace => "user_namespace",
        Action::Bpf => "bpf",
        Action::Receive => "receive",
        Action::SocketOption => "socket_option",
        Action::ChangeMarks => "set_limit",
    }
}

fn advice(action: Action, cause: Cause) -> &'static str {
    match (cause, action) {
        (Cause::ChangesRights, _) => "the manifest gives other rights at the new name. Copy it there instead.",
        (Cause::Pinned, _) => {
            "this directory leads to a protected file, so it stays where it is and takes no ACL. Copy what you need from it."
        }
        (Cause::NoLinks, _) => "git would write through a symbolic link there later, outside the sandbox. Use a copy.",
        (Cause::HardLinked, _) => {
            "the file has another hard link, perhaps in a package manager's cache, which would change too. \
             Replace it with a copy first: cp -p FILE FILE.new && mv FILE.new FILE."
        }
        (Cause::FoldedNames, _) => {
            "it lies in a case-insensitive directory, where any name could stand for a denied one. \
             Work in a case-sensitive directory, or grant this one with no deny inside it."
        }
        (Cause::UnknownDevice, _) => "its file system was not mounted in the run at its start. Start a new run.",
        (Cause::NoPath, _) => "its path is over 2,048 levels deep, or cannot be traced to a root. Use a shorter path.",
        (Cause::Anonymous, _) => "a memory file can never be run as code. Write it to a path that exec.allow covers.",
        (Cause::Gateway, _) => {
            "that is the resolver and proxy of another run, or this run has no name to look up. Declare the host in net.connect."
        }
        (Cause::Unrestricted, _) => {
            "that process has rights which this one lacks, and could use them for it. Start your own."
        }
        (Cause::LeavesSwitch, _) => {
            "reading it throws a switch of [[after]], and would not under the new name. Copy it instead."
        }
        (_, Action::ChangeMarks) => {
            "agsh keeps the limit on file locks for itself, and Linux ignores it. Leave it as it is."
        }
        (Cause::Rules, _) => "the manifest does not allow it. `agsh why` names the rule.",
        (_, Action::Signal | Action::Trace | Action::Schedule) => {
            "a run can act only on the processes that it started."
        }
        (_, Action::CreateSocket) => "a run may make only Unix, TCP and UDP sockets. Use one of those.",
        (_, Action::Connect | Action::Send) => {
            "a datagram to no address can be steered to any local one. Name the address."
        }
        (_, Action::SocketOption | Action::SourceRoute) => {
            "it could send packets past the rules on addresses. Do without it."
        }
        (_, Action::Ioctl) => "it has effects that agsh cannot check. Use plain file calls.",
        (_, Action::UserNamespace) => "a sandbox cannot be nested in a run. Switch the program's own sandbox off.",
        _ => "no manifest can grant this. Do it outside the run.",
    }
}
