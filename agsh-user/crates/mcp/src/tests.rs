use std::io::{BufRead as _, BufReader, Lines, PipeReader, PipeWriter, Write as _};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use agsh_api::agent_socket::Outcome;
use agsh_api::verb_spec::{Object, VerbSpec};
use serde_json::{Map, Value, json};
use tokio::sync::{Notify, watch};

use crate::lines;
use crate::server::{Error, serve};
use crate::verbs::{self, ProgressSender, Verbs};

/// Fake verbs: `echo` returns its arguments, `wait` does the same once `release` is notified, and any other verb fails.
struct Echo {
    release: Arc<Notify>,
    waits: mpsc::Sender<&'static str>,
    changes: watch::Sender<()>,
}

struct NotifyOnDrop(mpsc::Sender<&'static str>);

impl Drop for NotifyOnDrop {
    fn drop(&mut self) {
        let _ = self.0.send("over");
    }
}

impl Verbs for Echo {
    async fn list(&self) -> Result<Vec<VerbSpec>, String> {
        let schema = Map::from_iter([("type".into(), "object".into())]);
        Ok(vec![VerbSpec {
            name: "echo".into(),
            description: "Returns its arguments.".into(),
            input_schema: schema.clone(),
            output_schema: schema,
            read_only: true,
            destructive: false,
            idempotent: true,
            open_world: false,
            gives_media: false,
        }])
    }

    fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    async fn call(&self, verb: String, arguments: Object, _: verbs::Client, _: Option<ProgressSender>) -> Outcome {
        if verb == "wait" {
            let _guard = NotifyOnDrop(self.waits.clone());
            self.waits.send("begun").unwrap();
            self.release.notified().await;
        } else if verb != "echo" {
            return Outcome { is_error: true, text: Some(format!("no {verb}")), structured: Value::Null, media: None };
        }
        Outcome { is_error: false, text: Some("echoed".into()), structured: arguments.into(), media: None }
    }
}

struct Client {
    input: Option<PipeWriter>,
    output: Lines<BufReader<PipeReader>>,
    release: Arc<Notify>,
    waits: mpsc::Receiver<&'static str>,
    changes: watch::Sender<()>,
    server: JoinHandle<Result<(), Error>>,
}

impl Client {
    fn start() -> Self {
        let (stdin, input) = std::io::pipe().unwrap();
        let (output, stdout) = std::io::pipe().unwrap();
        let release = Arc::new(Notify::new());
        let (sender, waits) = mpsc::channel();
        let changes = watch::Sender::new(());
        let verbs = Echo { release: release.clone(), waits: sender, changes: changes.clone() };
        let server = std::thread::spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(serve(verbs, None, stdin.into(), stdout.into()))
        });
        Self { input: Some(input), output: BufReader::new(output).lines(), release, waits, changes, server }
    }

    fn initialized() -> Self {
        let mut client = Self::start();
        let params =
            json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}});
        assert_eq!(client.request(0, "initialize", &params)["result"]["protocolVersion"], "2025-06-18");
        client.send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
        client
    }

    fn send(&mut self, line: impl std::fmt::Display) {
        self.input.as_ref().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    fn recv(&mut self) -> Value {
        serde_json::from_str(&self.output.next().unwrap().unwrap()).unwrap()
    }

    fn request(&mut self, id: u32, method: &str, params: &Value) -> Value {
        self.send(json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}));
        self.recv()
    }

    /// Closes the server's input, and returns the messages that it sends before it exits.
    fn finish(mut self) -> Vec<Value> {
        self.input = None;
        let rest = self.output.map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect();
        self.server.join().unwrap().unwrap();
        rest
    }
}

/// Builds a `tools/call` request whose id comes last. `value` is inserted verbatim as its only argument.
fn call(id: u32, verb: &str, value: &str) -> String {
    format!(
        r#"{{"method":"tools/call","params":{{"name":"{verb}","arguments":{{"x":{value}}}}},"jsonrpc":"2.0","id":{id}}}"#
    )
}

#[test]
fn a_client_that_initializes_lists_and_calls() {
    let mut client = Client::initialized();
    let hints = json!({"readOnlyHint": true, "openWorldHint": false});
    let tool = json!({
        "name": "echo", "description": "Returns its arguments.",
        "inputSchema": {"type": "object"}, "outputSchema": {"type": "object"}, "annotations": hints,
    });
    assert_eq!(client.request(1, "tools/list", &json!({}))["result"], json!({"tools": [tool]}));
    assert_eq!(
        client.request(2, "tools/call", &json!({"name": "echo", "arguments": {"x": 1}}))["result"],
        json!({"content": [{"type": "text", "text": "echoed"}], "structuredContent": {"x": 1}, "isError": false})
    );
    assert_eq!(
        client.request(3, "tools/call", &json!({"name": "unlisted"}))["result"],
        json!({"content": [{"type": "text", "text": "no unlisted"}], "isError": true})
    );
}

fn meta_of_2026() -> Value {
    json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}})
}

#[test]
fn a_2026_client_discovers_lists_and_calls() {
    let meta = meta_of_2026();
    let mut client = Client::start();
    let found = client.request(1, "server/discover", &json!({"_meta": meta}));
    assert!(found["result"]["supportedVersions"].as_array().unwrap().contains(&json!("2026-07-28")), "{found}");
    let list = &client.request(2, "tools/list", &json!({"_meta": meta}))["result"];
    assert_eq!(
        [&list["tools"][0]["name"], &list["ttlMs"], &list["cacheScope"]],
        [&json!("echo"), &json!(0), &json!("private")]
    );
    let called = client.request(3, "tools/call", &json!({"_meta": meta, "name": "echo", "arguments": {"x": 1}}));
    assert_eq!(called["result"]["structuredContent"], json!({"x": 1}));
}

#[test]
fn an_initialized_client_is_notified_when_the_verbs_change() {
    let mut client = Client::initialized();
    client.request(1, "tools/list", &json!({}));
    client.changes.send_replace(());
    assert_eq!(client.recv()["method"], "notifications/tools/list_changed");
}

#[test]
fn a_subscribed_2026_client_is_notified_of_changes_and_can_disconnect() {
    let mut client = Client::start();
    let params = json!({"_meta": meta_of_2026(), "notifications": {"toolsListChanged": true}});
    assert_eq!(
        client.request(1, "subscriptions/listen", &params)["method"],
        "notifications/subscriptions/acknowledged"
    );
    while client.changes.receiver_count() == 0 {
        std::thread::yield_now();
    }
    client.changes.send_replace(());
    assert_eq!(client.recv()["method"], "notifications/tools/list_changed");
    assert_eq!(client.finish()[0]["id"], 1);
}

#[test]
fn cancelling_drops_the_call_and_gets_no_reply() {
    let mut client = Client::initialized();
    client.send(call(1, "wait", "1"));
    assert_eq!(client.waits.recv(), Ok("begun"));
    client.send(json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}));
    assert_eq!(client.waits.recv(), Ok("over"));
    assert_eq!(client.finish(), [Value::Null; 0]);
}

#[test]
fn at_the_limit_of_open_requests_a_call_can_be_cancelled_and_a_further_one_waits() {
    let mut client = Client::initialized();
    let cancel = |id| json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}});
    for id in 1..=1024 {
        client.send(call(id, "wait", "1"));
        assert_eq!(client.waits.recv(), Ok("begun"));
    }
    client.send(cancel(1));
    assert_eq!(client.waits.recv(), Ok("over"));
    client.send(call(1025, "wait", "1"));
    assert_eq!(client.waits.recv(), Ok("begun"));
    client.send(call(1026, "echo", "1"));
    client.release.notify_one();
    assert_eq!([client.recv()["id"].clone(), client.recv()["id"].clone()], [2, 1026]);
}

#[test]
fn requests_read_before_the_input_closes_are_answered() {
    let mut client = Client::initialized();
    client.send(call(1, "wait", "1"));
    for id in 2..200 {
        client.send(call(id, "echo", "1"));
    }
    client.input.take().unwrap().write_all(call(200, "echo", "\"no newline\"").as_bytes()).unwrap();
    for _ in 2..=200 {
        assert_eq!(client.recv()["result"]["isError"], false);
    }
    client.release.notify_one();
    assert_eq!(client.finish()[0]["id"], 1);
}

#[test]
fn a_malformed_line_gets_an_error_with_its_id_and_the_session_continues() {
    let long = |bytes| format!("\"{}\"", "x".repeat(bytes));
    let mut client = Client::initialized();
    client.send(call(9, "wait", "1"));
    for (line, id, code) in [
        ("{not json".into(), Value::Null, -32700),
        ("[]".into(), Value::Null, -32600),
        (r#"{"id":1,"method":"ping"}"#.into(), json!(1), -32600),
        (call(2, "echo", r#""\ud800""#), json!(2), -32700),
        (call(3, "echo", &("[".repeat(9999) + &"]".repeat(9999))), json!(3), -32700),
        (call(4, "echo", &long(lines::MAX_MESSAGE_BYTES + 99_999)), json!(4), -32600),
        (call(6, "echo", &long(5 * lines::MAX_MESSAGE_BYTES)), json!(6), -32600),
        (r#"{"jsonrpc":"2.0","id":"7","method":"ping","params":{"cut sho"#.into(), json!("7"), -32700),
        (call(9, "echo", "1"), json!(9), -32600),
    ] {
        client.send(line);
        let reply = client.recv();
        assert_eq!((&reply["id"], &reply["error"]["code"]), (&id, &json!(code)), "{reply}");
    }
    let fitting = lines::MAX_MESSAGE_BYTES - call(5, "unlisted", &long(0)).len();
    client.send(call(5, "unlisted", &long(fitting + 1)));
    assert_eq!(client.recv()["error"]["code"], -32600);
    client.send(call(5, "unlisted", &long(fitting)));
    assert_eq!(client.recv()["result"]["content"][0]["text"], "no unlisted");
}

#[test]
fn blank_lines_responses_and_notifications_get_no_reply() {
    let mut client = Client::start();
    for line in ["", " \r", r#"{"jsonrpc":"2.0","id":1,"result":{}}"#, r#"{"method":"notifications/x"}"#] {
        client.send(line);
    }
    assert_eq!(client.request(2, "ping", &json!({}))["id"], 2);
    assert_eq!(client.finish(), [Value::Null; 0]);
}

#[test]
fn replies_stay_whole_while_the_client_does_not_read() {
    let mut client = Client::initialized();
    let value = |id: u32| "x".repeat(if id % 2 == 1 { 100_000 } else { 1 });
    for id in 1..=6 {
        client.send(call(id, "echo", &json!(value(id)).to_string()));
    }
    // The server still takes requests, although the pipe to the client is full.
    client.send(call(7, "wait", &json!(value(7)).to_string()));
    assert_eq!(client.waits.recv(), Ok("begun"));
    client.release.notify_one();
    let replies = client.finish();
    assert_eq!(replies.len(), 7);
    for reply in replies {
        let id = reply["id"].as_u64().unwrap().try_into().unwrap();
        assert_eq!(reply["result"]["structuredContent"]["x"], value(id));
    }
}

#[test]
fn the_server_ends_when_its_replies_cannot_be_written() {
    let Client { input, output, server, .. } = Client::initialized();
    drop(output);
    writeln!(input.as_ref().unwrap(), "{}", call(1, "echo", "1")).unwrap();
    assert!(server.join().unwrap().is_ok());
}
