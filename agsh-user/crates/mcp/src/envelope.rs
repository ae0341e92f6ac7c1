//! Finds the JSON-RPC id of a message that is too long or too malformed to parse, so that an error can be sent in
//! reply.
//!
//! The scanner takes the message in chunks and keeps only the id, so it handles any length and nesting depth. It tracks
//! strings and nesting, and validates nothing.

use rmcp::model::RequestId;

/// The most that is buffered of an id or a top-level key, in bytes of JSON source.
const MAX_TOKEN_BYTES: usize = 64 << 10;

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "each is a separate thing that was seen")]
pub(crate) struct Envelope {
    id: Option<RequestId>,
    /// Whether the message has an `id` key, even one whose value cannot be parsed.
    has_id: bool,
    has_method: bool,
    is_response: bool,
    depth: u64,
    state: State,
    /// The top-level bytes read since the last `{`, `:` or `,`.
    token: Vec<u8>,
    /// Whether `token` is the value of the `id` key.
    is_at_id: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Outside,
    InString,
    AfterBackslash,
}

impl Envelope {
    pub(crate) fn push(&mut self, mut chunk: &[u8]) {
        loop {
            // Skip to the next quote or backslash, since nearly all of a long message is string content.
            if self.state == State::InString && self.depth != 1 {
                chunk = &chunk[memchr::memchr2(b'"', b'\\', chunk).unwrap_or(chunk.len())..];
            }
            let Some((&byte, rest)) = chunk.split_first() else { return };
            self.push_byte(byte);
            chunk = rest;
        }
    }

    fn push_byte(&mut self, byte: u8) {
        match (self.state, byte) {
            (State::AfterBackslash, _) | (State::Outside, b'"') => self.state = State::InString,
            (State::InString, b'\\') => self.state = State::AfterBackslash,
            (State::InString, b'"') => self.state = State::Outside,
            (State::Outside, b'{' | b'[') => {
                self.depth += 1;
                return;
            }
            (State::Outside, b':') if self.depth == 1 => return self.end_name(),
            (State::Outside, b',') if self.depth == 1 => return self.end_value(),
            (State::Outside, b'}' | b']') => {
                if self.depth == 1 {
                    self.end_value();
                }
                self.depth = self.depth.saturating_sub(1);
                return;
            }
            (State::Outside, b' ' | b'\t' | b'\r' | b'\n') => return,
            _ => {}
        }
        if self.depth == 1 && self.token.len() <= MAX_TOKEN_BYTES {
            self.token.push(byte);
        }
    }

    fn end_name(&mut self) {
        let name: String = serde_json::from_slice(&self.token).unwrap_or_default();
        self.is_at_id = name == "id";
        self.has_method |= name == "method";
        self.is_response |= name == "result" || name == "error";
        self.token.clear();
    }

    fn end_value(&mut self) {
        if std::mem::take(&mut self.is_at_id) {
            self.id = serde_json::from_slice(&self.token).ok();
            self.has_id = true;
        }
        self.token.clear();
    }

    /// Returns false for a notification or a response, which JSON-RPC forbids replying to.
    pub(crate) fn expects_response(&self) -> bool {
        let is_notification = self.has_method && !self.has_id && self.depth == 0;
        !is_notification && !self.is_response
    }

    pub(crate) fn into_id(self) -> Option<RequestId> {
        self.id
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde_json::{Value, json};

    use super::*;

    const TEXT: &str = r#"(id|"|\\|[{}\[\]:, é]){0,6}"#;

    fn values() -> impl Strategy<Value = Value> {
        prop_oneof![TEXT.prop_map(Value::from), any::<i32>().prop_map(Value::from)].prop_recursive(3, 20, 4, |inner| {
            let fields = prop::collection::btree_map(TEXT, inner.clone(), 0..4);
            prop_oneof![prop::collection::vec(inner, 0..4).prop_map(Value::from), fields.prop_map(Value::from_iter)]
        })
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_id_is_found_wherever_it_stands_and_however_the_message_is_cut(
            id in prop_oneof![TEXT.prop_map(Value::from), any::<i64>().prop_map(Value::from)],
            (before, after) in (values(), values()),
            size in 1..40_usize,
        ) {
            let message = json!({ "before": before, "id": id, "method": "m", "params": after });
            for text in [message.to_string(), format!("{message:#}")] {
                let mut envelope = Envelope::default();
                for chunk in text.as_bytes().chunks(size) {
                    envelope.push(chunk);
                }
                prop_assert!(envelope.expects_response());
                prop_assert_eq!(&json!(envelope.into_id()), &id);
            }
        }
    }
}
