use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

const CHAT: &str = "/chat/completions";
const RESPONSES: &str = "/responses";

fn refusal(path: &str, body: &impl ToString) -> Option<String> {
    let route = Route::find(&format!("/v1{path}").parse().unwrap()).unwrap();
    ModelRequest::parse(route, body.to_string().as_bytes()).err().map(|problem| problem.message)
}

/// A request as Codex sends it. Schemas and call arguments may contain any field name.
fn codex() -> Value {
    let schema = json!({ "type": "object", "properties": { "file_id": { "type": "string" }, "URL": {} } });
    let function =
        json!({ "type": "function", "name": "f", "description": "d", "strict": false, "parameters": schema });
    let custom = json!({ "type": "custom", "name": "exec", "format": { "type": "grammar", "syntax": "lark" } });
    let namespace = json!({ "type": "namespace", "name": "n", "description": "d", "tools": [function, custom] });
    let picture = json!({ "type": "input_image", "image_url": "data:image/png;base64,AA", "detail": "high" });
    json!({
        "model": "m", "instructions": "i", "tool_choice": "auto", "parallel_tool_calls": true, "store": false,
        "stream": true, "include": ["reasoning.encrypted_content"], "reasoning": { "effort": "low" },
        "prompt_cache_key": "k", "text": { "verbosity": "low" }, "client_metadata": { "x-codex-installation-id": "1" },
        "tools": [function, { "type": "tool_search", "execution": "client", "parameters": schema }],
        "input": [
            { "type": "additional_tools", "role": "developer", "id": "at_1", "tools": [namespace] },
            { "type": "message", "role": "user", "content": [{ "type": "input_text", "text": "t" }, picture],
              "internal_chat_message_metadata_passthrough": { "turn_id": "1" } },
            { "type": "reasoning", "id": "rs_1", "summary": [{ "type": "summary_text", "text": "s" }], "content": null,
              "encrypted_content": "e" },
            { "type": "tool_search_call", "call_id": "1", "execution": "client", "arguments": { "url": "https://a.test" } },
            { "type": "tool_search_output", "call_id": "1", "status": "completed", "execution": "client", "tools": [namespace] },
            { "type": "function_call", "call_id": "2", "name": "f", "namespace": "n", "arguments": "{}" },
            { "type": "function_call_output", "call_id": "2", "output": [picture] },
            { "type": "custom_tool_call", "call_id": "3", "name": "exec", "input": "i" },
            { "type": "custom_tool_call_output", "call_id": "3", "output": "o" },
            { "type": "agent_message", "author": "a", "recipient": "b", "content": [{ "type": "input_text", "text": "t" }] },
            { "role": "assistant", "phase": "commentary", "content": [{ "type": "output_text", "text": "t", "annotations": [] }] },
        ],
    })
}

/// A request as Hermes sends it, with an earlier answer whose default fields the SDK has written out.
fn hermes() -> Value {
    let call = json!({ "id": "1", "type": "function", "function": { "name": "f", "arguments": "{}" } });
    json!({
        "model": "m", "max_tokens": 9, "stream": true, "stream_options": { "include_usage": true }, "think": false,
        "options": { "num_ctx": 9 }, "reasoning_effort": "low", "background": false,
        "tools": [{ "type": "function", "function": { "name": "f", "description": "d", "parameters": {} } }],
        "tool_choice": { "type": "function", "function": { "name": "f" } },
        "messages": [
            { "role": "system", "content": [{ "type": "text", "text": "t", "cache_control": { "type": "ephemeral" } }] },
            { "role": "user", "content": [
                { "type": "image_url", "image_url": { "url": "data:,", "detail": "low" } },
                { "type": "file", "file": { "filename": "a.pdf", "file_data": "AAAA" } },
            ] },
            { "role": "assistant", "content": null, "audio": null, "annotations": [], "reasoning_content": " ", "tool_calls": [call] },
            { "role": "tool", "name": "f", "tool_call_id": "1", "content": "c" },
        ],
    })
}

#[test]
fn requests_from_known_agents_and_sdks_are_allowed() {
    for (path, body) in [
        (RESPONSES, codex()),
        (CHAT, hermes()),
        (RESPONSES, json!({ "input": "t", "tools": [{ "type": "shell", "environment": { "type": "local" } }] })),
        ("/completions", json!({ "prompt": ["a", "b"], "suffix": "s" })),
        ("/embeddings", json!({ "input": [[1, 2], [3]], "encoding_format": "base64" })),
    ] {
        assert_eq!(refusal(path, &body), None);
    }
}

#[test]
fn a_tool_that_the_provider_runs_is_refused_wherever_it_is_offered() {
    let lists = ["/tools", "/input/0/tools", "/input/0/tools/0/tools", "/input/4/tools", "/input/4/tools/0/tools"];
    for tool in [
        json!({ "type": "web_search" }),
        json!({ "type": "mcp", "server_url": "https://a.test" }),
        json!({ "type": "shell" }),
        json!({ "type": "shell", "environment": { "type": "container_auto" } }),
        json!({ "type": "not_invented_yet" }),
        json!({ "name": "f" }),
    ] {
        for list in lists {
            let mut body = codex();
            body.pointer_mut(list).unwrap().as_array_mut().unwrap().push(tool.clone());
            assert!(refusal(RESPONSES, &body).is_some(), "{tool} in {list}");
        }
    }
}

#[test]
fn stored_or_linked_content_is_refused_with_its_json_path() {
    let user = |part: Value| json!({ "role": "user", "content": [part] });
    for (key, item, place) in [
        ("input", json!({ "type": "item_reference", "id": "msg_1" }), "`input[0]` has the type `item_reference`"),
        ("input", json!({ "id": "msg_1" }), "`input[0]` leaves"),
        ("input", json!({ "type": null, "id": "msg_1", "role": "user" }), "`input[0]` leaves"),
        ("input", json!({ "type": "reasoning", "id": "rs_1", "summary": [] }), "`input[0]` leaves"),
        ("input", json!({ "type": "mcp_approval_response", "approve": true }), "`input[0]` has the type"),
        ("input", json!({ "type": "configuration_update", "tools": {} }), "`input[0].tools`"),
        ("input", user(json!({ "type": "input_file", "file_id": "file-1" })), "`input[0].content[0].file_id`"),
        (
            "input",
            user(json!({ "type": "input_file", "file_url": "https://a.test" })),
            "link in `input[0].content[0].file_url`",
        ),
        ("messages", user(json!({ "type": "file", "file": { "file_id": "file-1" } })), ".file.file_id`"),
        ("messages", user(json!({ "type": "file", "file": { "file_data": "https://a.test" } })), "link in"),
        ("messages", json!({ "role": "assistant", "audio": { "id": "audio_1" } }), "`messages[0].audio`"),
        ("messages", json!({ "role": "user", "hunter2": 1 }), "`messages[0].?`"),
    ] {
        let said = refusal(if key == "input" { RESPONSES } else { CHAT }, &json!({ key: [item] })).unwrap_or_default();
        assert!(said.contains(place), "{item}: {said}");
    }
    assert!(refusal(RESPONSES, &json!({ "prompt": { "id": "pmpt_1" } })).is_some());
}

#[test]
fn a_name_that_servers_could_read_differently_is_refused() {
    for (more, passes) in [
        (r#""name": "f""#, true),
        (r#""type": "function""#, false),
        (r#""Type": "web_search""#, false),
        (r#""\u0074ype": "web_search""#, false),
    ] {
        let body = format!(r#"{{"tools": [{{"type": "function", {more}}}]}}"#);
        assert_eq!(refusal(RESPONSES, &body).is_none(), passes, "{more}");
    }
}

#[test]
fn an_object_has_a_limited_number_of_fields() {
    for (count, passes) in [(MAX_FIELDS, true), (MAX_FIELDS + 1, false)] {
        let message: Value = (0..count).map(|number| (format!("f{number}"), Value::Null)).collect();
        assert_eq!(refusal(CHAT, &json!({ "messages": [message] })).is_none(), passes);
    }
}

/// Collects the JSON pointer of every object that the provider interprets as part of the protocol.
fn objects(value: &Value, at: &str, all: &mut Vec<String>) {
    const PROTOCOL: [&str; 10] =
        ["content", "file", "function", "image_url", "input", "messages", "output", "summary", "tool_calls", "tools"];
    if let Some(items) = value.as_array() {
        items.iter().enumerate().for_each(|(index, item)| objects(item, &format!("{at}/{index}"), all));
    } else if let Some(fields) = value.as_object() {
        all.push(at.into());
        for (name, field) in fields.iter().filter(|(name, _)| PROTOCOL.contains(&name.as_str())) {
            objects(field, &format!("{at}/{name}"), all);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn an_unknown_field_is_refused_everywhere_unless_it_is_null(is_chat: bool, place: prop::sample::Index, name in "file_id|container|x[a-z_]{1,9}") {
        let (path, mut body) = if is_chat { (CHAT, hermes()) } else { (RESPONSES, codex()) };
        let mut all = Vec::new();
        objects(&body, "", &mut all);
        for (value, passes) in [(Value::Null, true), (json!("a"), false), (json!({}), false)] {
            body.pointer_mut(place.get::<String>(&all)).unwrap()[&name] = value;
            prop_assert_eq!(refusal(path, &body).is_none(), passes);
        }
    }
}
