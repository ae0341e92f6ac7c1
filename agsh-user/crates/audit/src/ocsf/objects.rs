//! Builds OCSF objects from the text in events. A run controls much of that text, so it may be malformed.

use std::net::IpAddr;

use agsh_api::device::DEVICE;
use agsh_api::proto::{Exec, Process};
use agsh_api::render;
use agsh_base::text;
use serde_json::{Value, json};

/// Returns a value for a name that OCSF requires but the event may lack.
pub(crate) fn name_or_unknown(name: &str) -> String {
    if name.is_empty() { "unknown".into() } else { text::clip(name) }
}

/// Returns the actor object for the user `name`. An empty name gives null, and the event's own user is filled in later.
pub(crate) fn acting_user(name: &str) -> Value {
    if name.is_empty() { Value::Null } else { json!({ "user": { "name": name } }) }
}

pub(crate) fn process(process: Option<&Process>) -> Value {
    json!(process.map(|process| json!({ "pid": process.pid, "name": process.name })))
}

/// Returns the process that an exec launches. It keeps the pid of `actor`.
pub(crate) fn launched(actor: Option<&Process>, path: &str, exec: Option<&Exec>) -> Value {
    let program = file(path);
    let mut launched =
        json!({ "pid": actor.map_or(0, |actor| actor.pid), "name": program["name"], "path": path, "file": program });
    let Some(exec) = exec else { return launched };
    let ancestry: Vec<_> =
        exec.ancestry.iter().map(|it| json!({ "pid": it.pid, "name": it.name, "path": it.path })).collect();
    launched["cmd_line"] = json!((!exec.command.is_empty()).then(|| render::command(&exec.command)));
    launched["working_directory"] = json!(exec.cwd);
    launched["parent_process"] = json!(ancestry.first());
    launched["ancestry"] = ancestry.into();
    launched
}

/// Gives a process of a run, its parent and its ancestors the ids by which events link to one another.
pub(crate) fn identify(process: &mut Value, run_id: &str) {
    let Some(pid) = process["pid"].as_u64().filter(|&pid| pid != 0 && !run_id.is_empty()) else { return };
    process["uid"] = format!("{run_id}-{pid}").into();
    if let Some(parent) = process.get_mut("parent_process") {
        identify(parent, run_id);
    }
    for ancestor in process.get_mut("ancestry").and_then(Value::as_array_mut).into_iter().flatten() {
        identify(ancestor, run_id);
    }
}

pub(crate) fn file(path: &str) -> Value {
    let (folder, name) = path.rsplit_once('/').filter(|(_, name)| !name.is_empty()).unwrap_or(("", path));
    json!({ "path": path, "name": name_or_unknown(name), "parent_folder": folder, "type_id": 0, "type": "Unknown" })
}

pub(crate) fn this_host() -> Value {
    json!({ "hostname": DEVICE.hostname })
}

/// Builds an endpoint from `[udp://]HOST:PORT` or from the name of a Unix socket.
pub(crate) fn endpoint(address: &str) -> Value {
    let is_unix = address.starts_with(['/', '@', '.']);
    let parts = if is_unix { None } else { address.trim_start_matches("udp://").rsplit_once(':') };
    match parts.and_then(|(host, port)| Some((host, port.parse().ok()?))) {
        Some((host, port)) => host_and_port(host, Some(port)),
        None => json!({ "name": name_or_unknown(address) }),
    }
}

pub(crate) fn host_and_port(host: &str, port: Option<u16>) -> Value {
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => json!({ "ip": address.to_canonical(), "port": port }),
        Err(_) => json!({ "hostname": name_or_unknown(host), "port": port }),
    }
}

/// Returns the attributes of HTTP Activity that describe the request.
pub(crate) fn request(id: &str, method: Option<&str>, url: &str) -> Value {
    let parsed = url::Url::parse(url).ok().filter(url::Url::has_host);
    let host = parsed.as_ref().and_then(url::Url::host_str);
    let port = parsed.as_ref().and_then(url::Url::port_or_known_default);
    let parts = parsed.as_ref().map(|parts| {
        json!({
            "url_string": url, "scheme": parts.scheme(), "hostname": host, "port": port, "path": parts.path(),
            "query_string": parts.query(),
        })
    });
    json!({
        "src_endpoint": this_host(),
        "dst_endpoint": host.map(|host| host_and_port(host, port)),
        "http_request": { "uid": name_or_unknown(id), "http_method": method, "url": parts },
    })
}
