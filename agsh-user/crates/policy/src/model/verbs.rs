//! The verbs of this release, and which of them a manifest gives.

use agsh_patterns::pattern::Pattern;

use crate::model::rules::{Kind, List};
use crate::model::sealed::SealedManifest;

/// What a run must have been granted for a verb to be of any use to it.
#[derive(Clone, Copy)]
enum Needs {
    Nothing,
    Reading,
    Writing,
    Programs,
    Connections,
    Requests,
    Secrets,
    Recipients,
    Senders,
}

/// Each verb, with the lowest autonomy that may use it and the grant that makes it useful.
const VERBS: &[(&str, u64, Needs)] = &[
    ("read_file", 0, Needs::Reading),
    ("write_file", 1, Needs::Writing),
    ("edit_file", 1, Needs::Writing),
    ("list_dir", 0, Needs::Reading),
    ("file_info", 0, Needs::Reading),
    ("find_files", 0, Needs::Reading),
    ("search_text", 0, Needs::Reading),
    ("make_dir", 1, Needs::Writing),
    ("move_path", 1, Needs::Writing),
    ("remove_path", 1, Needs::Writing),
    ("list_changes", 1, Needs::Writing),
    ("undo_changes", 1, Needs::Writing),
    ("exec_command", 1, Needs::Programs),
    ("start_job", 1, Needs::Programs),
    ("get_job", 1, Needs::Programs),
    ("list_jobs", 1, Needs::Programs),
    ("write_job", 1, Needs::Programs),
    ("kill_process", 1, Needs::Programs),
    ("http_get", 0, Needs::Requests),
    ("http_post", 1, Needs::Requests),
    ("http_request", 1, Needs::Requests),
    ("get_secret", 2, Needs::Secrets),
    ("open_socket", 1, Needs::Connections),
    ("socket_send", 1, Needs::Connections),
    ("socket_receive", 1, Needs::Connections),
    ("close_socket", 1, Needs::Connections),
    ("get_capabilities", 0, Needs::Nothing),
    ("get_session", 0, Needs::Nothing),
    ("set_cwd", 0, Needs::Reading),
    ("set_env", 1, Needs::Programs),
    ("get_history", 0, Needs::Nothing),
    ("report", 0, Needs::Nothing),
    ("pipeline", 0, Needs::Nothing),
    ("get_result", 0, Needs::Nothing),
    ("request_capability", 2, Needs::Nothing),
    ("get_request", 2, Needs::Nothing),
    ("spawn_agent", 2, Needs::Programs),
    ("wait_agent", 2, Needs::Programs),
    ("grant_child", 2, Needs::Programs),
    ("send_message", 1, Needs::Recipients),
    ("read_messages", 0, Needs::Senders),
];

pub fn names() -> impl Iterator<Item = &'static str> + Clone {
    VERBS.iter().map(|(name, ..)| *name)
}

/// Returns the lowest autonomy that may use `verb`, or `None` if there is no such verb.
pub fn autonomy_for(verb: &str) -> Option<u64> {
    VERBS.iter().find(|(name, ..)| *name == verb).map(|(_, autonomy, _)| *autonomy)
}

/// Returns the verbs that are useful to `sealed`, given the grants in `declared`.
pub fn useful<'a>(sealed: &'a SealedManifest, declared: &'a [List]) -> impl Iterator<Item = &'static str> + 'a {
    let lists = |kinds: &'static [Kind]| declared.iter().filter(move |list| kinds.contains(&list.kind));
    let any = move |kinds| lists(kinds).any(|list| !list.rules.is_empty());
    let is_device = |pattern: &Pattern| {
        pattern.split().is_some_and(|(prefix, _)| prefix.starts_with("/dev") && !prefix.starts_with("/dev/shm"))
    };
    let met = move |needs| match needs {
        Needs::Nothing => true,
        Needs::Reading => any(&[Kind::Read, Kind::Listing, Kind::Write, Kind::Private, Kind::Exec, Kind::Libraries]),
        // Every program writes to devices such as /dev/null, so those grants do not justify the verbs that write.
        Needs::Writing => !lists(&[Kind::Write]).flat_map(List::patterns).all(is_device),
        Needs::Programs => any(&[Kind::Exec]),
        Needs::Connections => any(&[Kind::Connect, Kind::Unix]),
        Needs::Requests => !sealed.http.is_empty(),
        Needs::Secrets => !sealed.secrets().is_empty(),
        Needs::Recipients => !sealed.messages_send.is_empty(),
        Needs::Senders => !sealed.messages_receive.is_empty(),
    };
    VERBS.iter().filter(move |(_, _, needs)| met(*needs)).map(|(name, ..)| *name)
}
