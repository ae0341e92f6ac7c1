//! Maps each kind of event to its OCSF class and activity.

use agsh_api::proto::event::Kind;
use agsh_api::proto::{self, Denial, Event, HttpRequest, Process};
use agsh_api::render;
use agsh_base::text;
use serde_json::{Value, json};

use crate::ocsf::mapped::{Activity, Class, Mapped, OTHER, Severity};
use crate::ocsf::objects::{acting_user, endpoint, file, launched, name_or_unknown, process, request, this_host};

const BASE: Class = (0, "Base Event");
const FILE: Class = (1001, "File System Activity");
const KERNEL: Class = (1003, "Kernel Activity");
const PROCESS: Class = (1007, "Process Activity");
const EVENT_LOG: Class = (1008, "Event Log Activity");
const ACCOUNT: Class = (3001, "Account Change");
const AUTHENTICATION: Class = (3002, "Authentication");
const AUTHORIZATION: Class = (3003, "Authorize Session");
const ENTITY: Class = (3004, "Entity Management");
const NETWORK: Class = (4001, "Network Activity");
const HTTP: Class = (4002, "HTTP Activity");
const DNS: Class = (4003, "DNS Activity");
const LIFECYCLE: Class = (6002, "Application Lifecycle");
const API: Class = (6003, "API Activity");

const CREATE: Activity = (1, "Create");
const READ: Activity = (2, "Read");
const UPDATE: Activity = (3, "Update");
const DELETE: Activity = (4, "Delete");

/// Maps the kind-specific part of an event. `user` is the OCSF object of the user whom the event concerns.
pub(crate) fn map(event: &Event, user: &Value) -> Mapped {
    let Some(kind) = &event.kind else { return Mapped::new(BASE, (0, "Unknown"), json!({})) };
    let run =
        |activity| Mapped::new(LIFECYCLE, activity, json!({ "app": { "name": "agsh run", "uid": event.run_id } }));
    let intervention =
        |what, step: &proto::Intervention| run((OTHER, what)).with(json!({ "actor": acting_user(&step.by) }));
    match kind {
        Kind::ServiceStarted(service) => {
            Mapped::new(LIFECYCLE, (3, "Start"), json!({ "app": { "name": "agsh", "version": service.version } }))
        }
        Kind::ServiceStopped(stop) => service_stop(stop),
        Kind::PolicyChanged(change) => policy_change(change),
        Kind::RunRefused(refused) => run((OTHER, "Refuse")).blocked("", &name_or_unknown(&refused.reason)),
        Kind::FloorTightened(_) => run((8, "Update")).with_severity(Severity::Low),
        Kind::SwitchThrown(_) => run((OTHER, "Drop Rights")).with_severity(Severity::Low),
        Kind::ServerChanged(change) => server_change(change),
        Kind::ExecOutside(outside) => exec_outside(outside),
        Kind::HeadSigned(_) => log_activity((OTHER, "Sign")),
        Kind::HooksUnreliable(_) => {
            Mapped::new(LIFECYCLE, (OTHER, "Hooks Unreliable"), json!({ "app": { "name": "agsh" } }))
                .with_severity(Severity::High)
        }
        Kind::RunStarted(started) => {
            run((3, "Start")).with(json!({ "policy": { "name": "manifest", "uid": started.manifest_sha256 } }))
        }
        Kind::RunEnded(ended) => {
            let ending = run((4, "Stop")).with(json!({ "status_code": ended.exit_code.map(|code| code.to_string()) }));
            let is_clean = ended.exit_code.map_or(ended.reason == "client_gone", |code| code == 0);
            ending.with_status(if is_clean { "" } else { &ended.reason })
        }
        Kind::RunPaused(step) => intervention("Pause", step),
        Kind::RunResumed(step) => intervention("Resume", step),
        Kind::RunKilled(step) => intervention("Kill", step).with_severity(Severity::Low),
        Kind::LimitHit(hit) => run((OTHER, "Limit Hit"))
            .blocked(&format!("limits.{}", hit.limit), &hit.message)
            .with_severity(Severity::Low),
        Kind::CallStarted(call) => {
            verb_call(event, call.call_id, &call.verb, &call.target, call.process.as_ref(), &call.client)
        }
        Kind::CallEnded(call) => call_end(event, call),
        Kind::KernelAllowed(pass) => {
            kernel_decision(pass.process.as_ref(), pass.exec.as_deref(), &pass.operation, &pass.action, &pass.target)
                .allowed(&pass.rule)
        }
        Kind::KernelDenied(denied) => kernel_denial(denied),
        Kind::NameLookup(lookup) => name_lookup(lookup),
        Kind::HttpRequest(sent) => http_request(sent),
        Kind::HttpResponse(reply) => http_response(reply),
        Kind::RequestChanged(change) => capability_request(&change.request.clone().unwrap_or_default(), user),
        Kind::ModelCall(call) => model_call(call),
        Kind::SecretChanged(secret) => entity(change_activity(&secret.action), "secret", &secret.name, &secret.by),
        Kind::ChatChanged(chat) => {
            entity(change_activity(&chat.action), "chat", user["name"].as_str().unwrap_or_default(), &chat.by)
        }
        Kind::TriggerChanged(it) => entity(
            change_activity(&it.action),
            "trigger",
            it.trigger.as_ref().map_or("", |trigger| &trigger.name),
            &it.by,
        ),
        Kind::TriggerFired(firing) => trigger_firing(firing),
        Kind::IdentityAdded(change) => account(CREATE, change),
        Kind::IdentityRemoved(change) => account((6, "Delete"), change),
        Kind::TokenIssued(change) => token(CREATE, change),
        Kind::TokenRevoked(change) => token((11, "Deactivate"), change),
        Kind::TokenRefused(refused) => {
            let holder =
                if refused.token_id.is_empty() { json!({ "name": name_or_unknown("") }) } else { user.clone() };
            login((1, "Logon"), &holder, &refused.token_id, &refused.address)
                .blocked("", &name_or_unknown(&refused.reason))
        }
        Kind::LoggedIn(it) => {
            login((1, "Logon"), &json!({ "name": name_or_unknown(&it.by) }), &it.token_id, &it.address)
        }
        Kind::LoggedOut(it) => {
            login((2, "Logoff"), &json!({ "name": name_or_unknown(&it.by) }), &it.token_id, &it.address)
        }
        Kind::MessageSent(message) => entity(CREATE, "message", &message.id, ""),
        Kind::MessageRead(message) => entity(READ, "message", &message.id, ""),
        Kind::InboxChanged(_) => entity(UPDATE, "inbox", user["name"].as_str().unwrap_or_default(), ""),
        Kind::EventsLost(lost) => log_activity((OTHER, "Events Lost"))
            .with(json!({ "count": lost.denied + lost.allowed }))
            .with_severity(Severity::High),
        Kind::LogPruned(pruned) => pruning(pruned),
        Kind::EventsMissed(missed) => log_activity((OTHER, "Events Missed"))
            .with(json!({ "count": missed.through_seq.saturating_sub(missed.from_seq).saturating_add(1) }))
            .with_severity(Severity::High),
        Kind::DiskLow(_) => log_activity((OTHER, "Disk Low")).with_severity(Severity::Medium),
        Kind::UncleanStop(stop) => Mapped::new(LIFECYCLE, (4, "Stop"), json!({ "app": { "name": "agsh" } }))
            .with_status(&render::unclean_stop(stop))
            .with_severity(if stop.rebooted { Severity::High } else { Severity::Medium }),
        Kind::ExportRejected(rejected) => log_activity((3, "Export"))
            .with(json!({ "count": rejected.events }))
            .with_status(&name_or_unknown(&rejected.error))
            .with_severity(Severity::High),
    }
}

fn kernel_denial(denied: &proto::KernelDenied) -> Mapped {
    let denial = denied.denial.clone().unwrap_or_default();
    let Denial { operation, action, target, .. } = &denial;
    kernel_decision(denied.process.as_ref(), denied.exec.as_deref(), operation, action, target)
        .denied(&denial, denied.quiet)
}

fn call_end(event: &Event, call: &proto::CallEnded) -> Mapped {
    let ended = verb_call(event, call.call_id, &call.verb, &call.target, call.process.as_ref(), &call.client);
    with_outcome(
        ended.with(json!({ "duration": call.duration_nanos / 1_000_000 })),
        call.denial.as_ref(),
        &call.error,
        "",
    )
}

/// While the services are stopped, the events of live runs wait in the kernel, and can be lost.
fn service_stop(stop: &proto::ServiceStopped) -> Mapped {
    let severity = if stop.reason == "idle" { Severity::Informational } else { Severity::Low };
    Mapped::new(LIFECYCLE, (4, "Stop"), json!({ "app": { "name": "agsh" } })).with_status("").with_severity(severity)
}

fn policy_change(change: &proto::PolicyChanged) -> Mapped {
    let severity = if change.error.is_empty() { Severity::Medium } else { Severity::High };
    entity(change_activity(&change.action), "policy", &change.path, "")
        .with_status(&change.error)
        .with_severity(severity)
}

fn server_change(change: &proto::ServerChanged) -> Mapped {
    let server = |activity| entity(activity, "MCP server", &change.server, &change.by);
    match change.action.as_str() {
        "pinned" => server(CREATE),
        "forgotten" => server(DELETE),
        "withheld" => server(UPDATE).with_status(&render::server_change(change)).with_severity(Severity::Medium),
        "failed" => server((OTHER, "Fail")).with_status(&name_or_unknown(&change.error)),
        _ => server(UPDATE),
    }
}

fn exec_outside(outside: &proto::ExecOutside) -> Mapped {
    let launch = kernel_decision(outside.process.as_ref(), outside.exec.as_deref(), "exec", "exec", &outside.target);
    if outside.refused {
        return launch.blocked("require.refuse_outside", "it was started outside a run");
    }
    launch.with_decision((3, "Observed"), (17, "Logged"), "require.log_outside").with_severity(Severity::High)
}

/// Adds the outcome of an action: denied, failed with `error`, or allowed by `rule` and successful.
fn with_outcome(mapped: Mapped, denial: Option<&Denial>, error: &str, rule: &str) -> Mapped {
    match denial {
        Some(denial) => mapped.denied(denial, false),
        None if error.is_empty() => mapped.allowed(rule).with_status(""),
        None => mapped.with_status(error),
    }
}

fn verb_call(event: &Event, id: u64, verb: &str, target: &str, caller: Option<&Process>, client: &str) -> Mapped {
    let activity = match (verb, verb.split('_').next().unwrap_or_default()) {
        ("file_info" | "http_get" | "socket_receive", _)
        | (_, "read" | "list" | "find" | "search" | "get" | "wait") => READ,
        (_, "make" | "start" | "spawn" | "open") => CREATE,
        (_, "write" | "edit" | "move" | "set") => UPDATE,
        (_, "remove" | "kill" | "close") => DELETE,
        _ => (OTHER, "Call"),
    };
    let call = json!({ "uid": format!("{}-{id}", event.run_id) });
    let fields = json!({
        "api": { "operation": name_or_unknown(verb), "service": { "name": "agsh" }, "request": call },
        "actor": { "process": process(caller), "app_name": client },
        "src_endpoint": this_host(),
        "resources": [{ "name": target }],
    });
    Mapped::new(API, activity, fields)
}

fn model_call(call: &proto::ModelCall) -> Mapped {
    let fields = json!({
        "api": { "operation": "model_call", "service": { "name": name_or_unknown(&call.model) } },
        "src_endpoint": this_host(),
        "resources": [{ "name": name_or_unknown(&call.url) }],
        "duration": call.duration_nanos / 1_000_000,
    });
    with_outcome(Mapped::new(API, (OTHER, "Model Call"), fields), call.denial.as_ref(), &call.error, "")
}

fn kernel_decision(
    actor: Option<&Process>,
    exec: Option<&proto::Exec>,
    operation: &str,
    action: &str,
    target: &str,
) -> Mapped {
    let on_file = |activity| Mapped::new(FILE, activity, json!({ "file": file(target) }));
    let mapped = match (operation, action) {
        ("exec", "exec") => {
            let fields =
                json!({ "process": launched(actor, target, exec), "launch_type_id": 3, "launch_type": "Exec" });
            Mapped::new(PROCESS, (1, "Launch"), fields)
        }
        ("exec", _) => on_file((OTHER, "Map Executable")),
        ("read", "read_attributes") => on_file((8, "Get Attributes")),
        ("read", _) => on_file(READ),
        ("write", "create" | "link") => on_file(CREATE),
        ("write", "link_from") => on_file((OTHER, "Link From")),
        ("write", "summary") => on_file((OTHER, "Summary")),
        ("write", "remove") => on_file(DELETE),
        ("write", "rename" | "rename_to") => on_file((5, "Rename")),
        ("write", "set_attributes") => on_file((6, "Set Attributes")),
        ("write", _) => on_file(UPDATE),
        ("connect" | "unix" | "listen", _) => {
            let (activity, direction) = if operation == "listen" { ((7, "Listen"), 1) } else { ((1, "Open"), 2) };
            let protocol = match operation {
                "unix" => None,
                _ if target.starts_with("udp://") => Some("udp"),
                _ => Some("tcp"),
            };
            let connection =
                json!({ "direction_id": if protocol.is_some() { direction } else { 4 }, "protocol_name": protocol });
            let source = (operation != "listen").then(this_host);
            let fields =
                json!({ "src_endpoint": source, "dst_endpoint": endpoint(target), "connection_info": connection });
            Mapped::new(NETWORK, activity, fields)
        }
        ("process", _) => {
            let pid = target.split(' ').find_map(|word| word.parse::<u32>().ok()).unwrap_or(0);
            Mapped::new(PROCESS, (3, "Open"), json!({ "process": { "pid": pid } }))
        }
        _ => Mapped::new(
            KERNEL,
            (4, "Invoke"),
            json!({ "kernel": { "name": name_or_unknown(action), "type_id": 2, "type": "System Call" } }),
        ),
    };
    mapped.with(json!({ "actor": { "process": process(actor) } }))
}

fn name_lookup(lookup: &proto::NameLookup) -> Mapped {
    let answers: Vec<_> = lookup.addresses.iter().map(|address| json!({ "rdata": address })).collect();
    let query = json!({ "hostname": name_or_unknown(&lookup.name), "type": lookup.record_type });
    let mapped =
        Mapped::new(DNS, (6, "Traffic"), json!({ "src_endpoint": this_host(), "query": query, "answers": answers }))
            .with(json!({ "actor": { "process": process(lookup.process.as_ref()) } }));
    match &lookup.denial {
        Some(denial) => mapped.denied(denial, lookup.quiet),
        None => with_outcome(mapped, None, &lookup.error, &lookup.rule),
    }
}

fn http(id: &str, method: &str, url: &str) -> Mapped {
    let known = (1..).zip(["Connect", "Delete", "Get", "Head", "Options", "Post", "Put", "Trace", "Patch"]);
    let activity = known.into_iter().find(|(_, name)| name.to_ascii_uppercase() == method);
    Mapped::new(HTTP, activity.unwrap_or((OTHER, "Other")), request(id, activity.map(|_| method), url))
}

fn http_request(sent: &HttpRequest) -> Mapped {
    let actor = json!({ "actor": { "process": process(sent.process.as_ref()) } });
    let mapped = http(&sent.request_id, &sent.method, &sent.url).with(actor);
    match &sent.denial {
        Some(denial) => mapped.denied(denial, sent.quiet),
        None => with_outcome(mapped, None, &sent.error, &sent.rule),
    }
}

fn http_response(reply: &proto::HttpResponse) -> Mapped {
    http(&reply.request_id, &reply.method, &reply.url).with_status(&reply.error).with(json!({
        "http_response": (reply.status != 0).then(|| json!({ "code": reply.status })),
        "traffic": { "bytes_out": reply.bytes_sent, "bytes_in": reply.bytes_received },
        "duration": reply.duration_nanos / 1_000_000,
    }))
}

fn pruning(pruned: &proto::LogPruned) -> Mapped {
    let is_routine = pruned.unexported.is_empty() && pruned.problem.is_empty();
    let severity = if is_routine { Severity::Informational } else { Severity::High };
    log_activity((2, "Delete")).with(json!({ "count": pruned.events })).with_severity(severity)
}

fn capability_request(request: &proto::CapabilityRequest, user: &Value) -> Mapped {
    let rights: Vec<_> = request.rights.iter().map(|right| text::clip(right)).collect();
    let fields = json!({
        "user": user, "session": { "uid": request.run_id }, "actor": acting_user(&request.decided_by),
        "privileges": if rights.is_empty() { vec![name_or_unknown("")] } else { rights },
    });
    let (action, disposition) = match request.status.as_str() {
        "pending" => ((3, "Observed"), (14, "Delayed")),
        "approved" => ((1, "Allowed"), (8, "Approved")),
        "refused" => ((2, "Denied"), (25, "Rejected")),
        "expired" | "revoked" => ((4, "Modified"), (24, "Access Revoked")),
        _ => ((3, "Observed"), (16, "No Action")),
    };
    Mapped::new(AUTHORIZATION, (1, "Assign Privileges"), fields)
        .with_decision(action, disposition, "")
        .with_severity(Severity::Low)
}

fn trigger_firing(firing: &proto::TriggerFired) -> Mapped {
    let mapped = entity((OTHER, "Fire"), "trigger", &firing.name, "");
    match firing.outcome.as_str() {
        "fired" => mapped.with_status(""),
        "queued" => mapped.with(json!({ "status_id": OTHER, "status": "Queued" })),
        outcome => mapped.with_status(&format!("{outcome}: {}", firing.reason)),
    }
}

fn change_activity(action: &str) -> Activity {
    match action {
        "added" => CREATE,
        "removed" => DELETE,
        _ => UPDATE,
    }
}

fn entity(activity: Activity, kind: &str, name: &str, actor: &str) -> Mapped {
    let entity = json!({ "type_id": OTHER, "type": kind, "name": name_or_unknown(name) });
    Mapped::new(ENTITY, activity, json!({ "entity": entity, "actor": acting_user(actor) }))
}

fn token(activity: Activity, change: &proto::TokenChange) -> Mapped {
    entity(activity, "token", change.token.as_ref().map_or("", |token| &token.id), &change.by)
}

fn account(activity: Activity, change: &proto::IdentityChange) -> Mapped {
    let proto::Identity { user, name, kind, .. } = change.identity.clone().unwrap_or_default();
    let account =
        json!({ "name": name_or_unknown(&render::qualified_name(&user, &name)), "type_id": OTHER, "type": kind });
    Mapped::new(ACCOUNT, activity, json!({ "user": account, "actor": acting_user(&change.by) }))
}

fn login(activity: Activity, user: &Value, token_id: &str, address: &str) -> Mapped {
    let fields = json!({
        "user": user, "actor": { "user": user }, "service": { "name": "agsh" }, "src_endpoint": endpoint(address),
        "session": { "credential_uid": token_id },
    });
    Mapped::new(AUTHENTICATION, activity, fields).with_status("")
}

fn log_activity(activity: Activity) -> Mapped {
    Mapped::new(EVENT_LOG, activity, json!({ "log_name": "agsh", "log_type_id": 2, "log_type": "Application" }))
}
