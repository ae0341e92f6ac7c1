//! Fuzz targets for the messages that the broker and the caller read from a worker, which they do not trust.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt as _;

use agsh_api::async_wire;
use agsh_base::text;
use agsh_ipc::control::ToCaller;
use agsh_sys::wire;
use futures_util::FutureExt as _;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::details::{FileRead, JobOutput, Listing};
use crate::job::{Job, Reply};

fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut frame = Vec::new();
    async_wire::send_async(&mut frame, message).now_or_never().unwrap().unwrap();
    frame
}

fn receive<T: DeserializeOwned>(stream: &mut &[u8]) -> Option<T> {
    async_wire::receive_async(stream).now_or_never().unwrap().ok()
}

/// Checks that an accepted message consumes exactly its stated length, is rejected when truncated, and survives a round
/// trip.
fn check<T: Serialize + DeserializeOwned>(stream: &[u8]) {
    let mut rest = stream;
    let Some(message) = receive::<T>(&mut rest) else { return };
    let used = stream.len() - rest.len();
    assert_eq!(used, 4 + u32::from_le_bytes(*stream.first_chunk().unwrap()) as usize);
    assert!(receive::<T>(&mut &stream[..used - 1]).is_none());
    let again = frame(&message);
    assert_eq!(frame(&receive::<T>(&mut &again[..]).unwrap()), again);
}

#[test]
fn worker_message() {
    let done = |value| json!({ "Done": { "origin": 1, "result": { "Ok": value } } });
    let since = json!({ "secs": 1, "nanos": 2 });
    let state = json!({ "job_id": "j", "command": "c", "pid": 1, "running": true, "origin": 1, "since": since });
    let seeds = [
        done(json!({ "content": "é", "binary": { "type": "a/b" }, "size": 1, "truncated": false })),
        done(json!({ "entries": [["a", "file"]], "truncated": true })),
        done(json!({ "state": state, "output": "", "next_offset": 0, "more": false, "lost": 0 })),
        json!({ "Done": { "origin": 1, "result": { "Err": { "message": "m", "refused": ["/a", 1] } } } }),
        json!({ "Progress": "p" }),
        json!({ "Ended": { "reason": "exited", "exit_code": 1 } }),
        json!({ "Socket": { "Open": { "Tcp": [{ "V4": [[127, 0, 0, 1], 80] }] } } }),
    ];
    // The UTF-8 encodings of these words end in MessagePack's type bytes for maps, arrays and strings, after a lead
    // byte that is a type byte too.
    let words = "\u{80} \u{81} \u{91} \u{a1} \u{100} \u{6c1} \u{741} \u{7ff} \0 Closing";
    agsh_fuzz::run(&seeds.map(|seed| wire::pack(&seed).unwrap()), words, |input| {
        let framed = [&u32::try_from(input.len()).unwrap().to_le_bytes(), input, b"next"].concat();
        for stream in [input, &framed] {
            check::<Reply<FileRead>>(stream);
            check::<Reply<Listing>>(stream);
            check::<Reply<JobOutput>>(stream);
            check::<ToCaller>(stream);
            check::<Job>(stream);
        }
    });
}

/// Any path survives a round trip through its text form, and `printable` removes all control characters and is
/// idempotent.
#[test]
fn worker_text() {
    agsh_fuzz::run(&[&b"/caf\xc3\xa9/\xff\\x5c\\xff\x1b[2J"[..]], "\\ \\x 5c ff FF \u{202e} \u{9b} \n", |input| {
        let spelled = text::from_path(OsStr::from_bytes(input));
        assert_eq!(text::to_path(&spelled).as_os_str().as_bytes(), input);
        let shown = text::printable(&spelled);
        assert!(!shown.contains(char::is_control) && text::printable(&shown) == shown);
    });
}
