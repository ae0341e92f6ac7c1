//! Validates a trigger's condition, and turns it into the [`Source`] to wait for.

use std::time::Duration;

use agsh_api::proto::When;
use agsh_api::proto::event::Kind;
use agsh_base::text::quoted;
use agsh_sys::clock;
use globset::{Glob, GlobMatcher};
use serde_json::Value;

use crate::schedule::Schedule;

const DEFAULT_PER_HOUR: u32 = 60;
const MAX_PER_HOUR: u32 = 3600;
const DEFAULT_DEBOUNCE_SECONDS: u64 = 2;
const MAX_DEBOUNCE_SECONDS: u64 = 3600;
/// The limit on a trigger's watched paths, and on the fields that it matches.
const MAX_ITEMS: usize = 16;
const MAX_GLOB_BYTES: usize = 256;
/// No trigger may wait for this kind of event. It belongs to no run, so the depth of a chain of firings could not be
/// tracked through it.
const EXCLUDED_KIND: &str = "trigger_fired";

pub enum Source {
    Cron(Box<Schedule>),
    /// Watches files. The duration is how long they must stay unchanged before a firing.
    Watch(Duration),
    Webhook,
    Events(Vec<String>, Matches),
}

/// The conditions on an event: for each field, its JSON Pointer and the glob that it must match.
pub struct Matches(Vec<(String, GlobMatcher)>);

impl Matches {
    pub fn matches_event(&self, event: &Value) -> bool {
        self.0.iter().all(|(pointer, glob)| match event.pointer(pointer) {
            None => false,
            Some(Value::String(text)) => glob.is_match(text),
            Some(other) => glob.is_match(other.to_string()),
        })
    }
}

pub fn with_defaults(mut when: When) -> When {
    if when.max_per_hour == 0 {
        when.max_per_hour = DEFAULT_PER_HOUR;
    }
    if when.kind == "watch" && when.debounce_seconds == 0 {
        when.debounce_seconds = DEFAULT_DEBOUNCE_SECONDS;
    }
    when
}

fn require(holds: bool, problem: impl Into<String>) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem.into()) }
}

impl Source {
    pub fn of(when: &When) -> Result<Self, String> {
        require(when.max_per_hour <= MAX_PER_HOUR, format!("a trigger may fire {MAX_PER_HOUR} times an hour at most"))?;
        require(
            when.paths.len().max(when.matches.len()) <= MAX_ITEMS,
            format!("a trigger may have {MAX_ITEMS} paths, or fields to match"),
        )?;
        match when.kind.as_str() {
            "cron" => {
                let schedule = Schedule::parse(&when.cron, &when.time_zone)?;
                require(
                    schedule.after(clock::now_unix_nano()).is_some(),
                    format!("the schedule {} never comes", quoted(&when.cron)),
                )?;
                Ok(Self::Cron(Box::new(schedule)))
            }
            "watch" => {
                require(
                    when.debounce_seconds <= MAX_DEBOUNCE_SECONDS,
                    "a trigger waits an hour at most for files to be quiet",
                )?;
                Ok(Self::Watch(Duration::from_secs(when.debounce_seconds)))
            }
            "webhook" => Ok(Self::Webhook),
            "event" => Self::of_events(when),
            other => Err(format!("{} is no kind of trigger; use cron, watch, webhook or event", quoted(other))),
        }
    }

    fn of_events(when: &When) -> Result<Self, String> {
        let usable = || Kind::NAMES.iter().copied().filter(|&name| name != EXCLUDED_KIND);
        let wrong = if when.events.is_empty() {
            Some("nothing".into())
        } else {
            when.events.iter().find(|kind| usable().all(|name| name != *kind)).map(|kind| quoted(kind))
        };
        if let Some(wrong) = wrong {
            return Err(format!(
                "a trigger cannot wait for {wrong}; the kinds are {}",
                usable().collect::<Vec<_>>().join(", ")
            ));
        }
        let compile = |(field, glob): (&String, &String)| {
            require(glob.len() <= MAX_GLOB_BYTES, format!("a glob may have {MAX_GLOB_BYTES} bytes"))?;
            let glob = Glob::new(glob).map_err(|error| format!("{} is not a glob: {}", quoted(glob), error.kind()))?;
            Ok((format!("/{}", field.replace('.', "/")), glob.compile_matcher()))
        };
        Ok(Self::Events(when.events.clone(), Matches(when.matches.iter().map(compile).collect::<Result<_, String>>()?)))
    }
}
