//! Converts events to the Open Cybersecurity Schema Framework (OCSF). This file adds the attributes common to all
//! classes.

mod classes;
mod mapped;
mod objects;

use std::collections::BTreeMap;
use std::sync::Mutex;

use agsh_api::device::DEVICE;
use agsh_api::proto::{self, Event};
use agsh_api::render;
use agsh_base::sync::lock;
use agsh_base::{output, text};
use prost::Message as _;
use serde_json::{Value, json};

use crate::ocsf::mapped::{Class, Mapped, OTHER};

const VERSION: &str = "1.8.0";

/// An event whose JSON is larger than this is truncated. gRPC clients and collectors accept 4 MiB by default, and JSON
/// escapes can make an event six times as long.
const MAX_BYTES: usize = 3 << 20;

/// Converts events to OCSF. It caches user names, since looking one up can involve the network.
#[derive(Default)]
pub struct Mapper(Mutex<BTreeMap<u32, String>>);

impl Mapper {
    fn user(&self, uid: u32) -> Value {
        let look_up = || nix::unistd::User::from_uid(uid.into()).ok().flatten().map(|user| user.name);
        let mut names = lock(&self.0);
        let name = names.entry(uid).or_insert_with(|| look_up().unwrap_or_default());
        json!({ "uid": uid.to_string(), "name": name })
    }

    pub fn map(&self, event: &Event) -> Value {
        let user = self.user(event.uid);
        let kind = event.kind.as_ref();
        let mut mapped = classes::map(event, &user);
        if let Some(denial) = kind.and_then(proto::event::Kind::would_deny) {
            mapped = mapped.observed(denial);
        }
        let Mapped { class, activity, severity, mut fields } = mapped;
        for pointer in ["/process", "/actor/process"] {
            fields.pointer_mut(pointer).into_iter().for_each(|process| objects::identify(process, &event.run_id));
        }
        let actor = &mut fields["actor"];
        if actor["user"].is_null() {
            actor["user"] = user;
        }
        actor["session"] = json!({ "uid": event.run_id });
        // Users choose label names, so labels become tags and not keys. A SIEM would create a column for each key.
        let tags: Vec<_> = event.scope.iter().map(|(name, value)| json!({ "name": name, "value": value })).collect();
        let mut unmapped = json!(kind);
        unmapped["enforcement"] = json!(event.enforcement);
        unmapped["uid"] = json!(event.uid);
        let common = json!({
            "class_uid": class.0, "class_name": class.1,
            "category_uid": class.0 / 1000, "category_name": category(class),
            "activity_id": activity.0, "activity_name": activity.1,
            "type_uid": class.0 * 100 + activity.0,
            "type_name": format!("{}: {}", class.1, if activity.0 == OTHER { "Other" } else { activity.1 }),
            "severity_id": severity as u32, "severity": severity.caption(),
            "time": event.time_unix_nano.div_euclid(1_000_000),
            "message": kind.map(|kind| text::printable(&text::clip(&render::details(event, kind)))),
            "device": { "type_id": 0, "type": "Unknown", "hostname": DEVICE.hostname, "uid": DEVICE.uid },
            "metadata": {
                "version": VERSION, "profiles": ["host", "security_control"],
                "product": { "name": "agsh", "vendor_name": "agsh", "version": env!("CARGO_PKG_VERSION") },
                "uid": event.hash, "sequence": event.seq, "correlation_uid": event.run_id,
                "event_code": kind.map(proto::event::Kind::name), "log_name": "agsh", "tags": tags,
            },
        });
        let mut whole = Mapped { class, activity, severity, fields }.with(common).fields;
        whole["unmapped"] = unmapped;
        if let Some(container) = &event.container {
            whole["device"]["container"] = json!({ "name": container.name, "uid": container.id });
            whole["metadata"]["profiles"] = json!(["host", "security_control", "container"]);
        }
        drop_empty(&mut whole);
        if event.encoded_len() > MAX_BYTES / 32 && output::json(&whole).is_ok_and(|json| json.len() > MAX_BYTES) {
            shorten(&mut whole);
            whole["metadata"]["is_truncated"] = true.into();
        }
        whole
    }
}

fn category(class: Class) -> &'static str {
    match class.0 / 1000 {
        1 => "System Activity",
        3 => "Identity & Access Management",
        4 => "Network Activity",
        6 => "Application Activity",
        _ => "Uncategorized",
    }
}

fn shorten(value: &mut Value) {
    const MAX_ITEMS: usize = 16;
    match value {
        Value::String(text) => *text = text::clip(text),
        Value::Array(items) => {
            items.truncate(MAX_ITEMS);
            items.iter_mut().for_each(shorten);
        }
        Value::Object(fields) => fields.values_mut().for_each(shorten),
        _ => {}
    }
}

/// Removes empty values, because OCSF omits an attribute where protobuf has a default. Returns whether anything is
/// left.
fn drop_empty(value: &mut Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.is_empty(),
        // Keep empty strings in arrays, since an empty argument of a command is significant.
        Value::Array(items) => {
            items.retain_mut(|item| drop_empty(item) || item.is_string());
            !items.is_empty()
        }
        Value::Object(fields) => {
            fields.retain(|_, field| drop_empty(field));
            !fields.is_empty()
        }
        Value::Bool(_) | Value::Number(_) => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use agsh_api::proto::event::Kind;
    use agsh_api::proto::{CallStarted, TriggerFired};

    /// Returns an empty event of each kind, found by trying the schema's field numbers.
    fn blanks() -> impl Iterator<Item = Event> {
        (16..1000).filter_map(|number| {
            let mut bytes = Vec::new();
            prost::encoding::bytes::encode(number, &Vec::<u8>::new(), &mut bytes);
            Event::decode(bytes.as_slice()).ok().filter(|event| event.kind.is_some())
        })
    }

    #[test]
    fn every_kind_has_a_class_and_a_row_in_the_reference() {
        assert_eq!(blanks().count(), Kind::NAMES.len());
        let reference = include_str!("../../../../../docs/events.md");
        for event in blanks() {
            let mapped = Mapper::default().map(&event);
            let name = event.kind.unwrap().name();
            assert_eq!(mapped["metadata"]["event_code"], name);
            let class = mapped["class_uid"].as_u64().unwrap();
            let has_both = |row: &str| row.contains(&format!("`{name}`")) && row.contains(&class.to_string());
            assert!(class != 0 && reference.lines().any(has_both), "docs/events.md must give {name} the class {class}");
        }
    }

    #[test]
    fn no_event_is_too_long_for_a_client() {
        for (bytes, is_cut) in [(1 << 10, false), (1 << 20, true)] {
            let call = CallStarted { arguments: "\x7f".repeat(bytes), ..Default::default() };
            let mapped = Mapper::default().map(&Event { kind: Some(Kind::CallStarted(call)), ..Event::default() });
            assert!(output::json(&mapped).unwrap().len() < MAX_BYTES);
            assert_eq!(mapped["metadata"]["is_truncated"] == true, is_cut);
        }
    }

    #[test]
    fn a_queued_firing_is_not_a_failure() {
        for (outcome, status_id) in [("fired", 1), ("queued", OTHER), ("skipped", 2), ("failed", 2)] {
            let firing = TriggerFired { outcome: outcome.into(), ..Default::default() };
            let mapped = Mapper::default().map(&Event { kind: Some(Kind::TriggerFired(firing)), ..Event::default() });
            assert_eq!(mapped["status_id"], status_id, "{outcome}");
        }
    }

    #[test]
    fn a_kind_from_a_later_release_is_a_base_event() {
        let mapped = Mapper::default().map(&Event { seq: 3, hash: "ab".into(), ..Event::default() });
        assert_eq!((&mapped["type_uid"], &mapped["metadata"]["uid"]), (&json!(0), &json!("ab")));
    }
}
