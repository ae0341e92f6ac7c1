//! Writes JSON as `serde_json` does, but looks at text a word at a time. A file that is read over MCP is escaped three
//! times: as a field, and twice as part of the result's text.

use agsh_base::hash::to_hex;
use serde_json::Value;

pub(crate) fn to_string(value: &Value) -> String {
    let mut json = String::new();
    write(value, &mut json);
    json
}

fn write(value: &Value, json: &mut String) {
    match value {
        Value::Null => json.push_str("null"),
        Value::Bool(is_true) => json.push_str(if *is_true { "true" } else { "false" }),
        Value::Number(number) => json.push_str(&number.to_string()),
        Value::String(text) => quote(text, json),
        Value::Array(items) => {
            json.push('[');
            for (index, item) in items.iter().enumerate() {
                json.push_str(if index == 0 { "" } else { "," });
                write(item, json);
            }
            json.push(']');
        }
        Value::Object(fields) => {
            json.push('{');
            for (index, (name, field)) in fields.iter().enumerate() {
                json.push_str(if index == 0 { "" } else { "," });
                quote(name, json);
                json.push(':');
                write(field, json);
            }
            json.push('}');
        }
    }
}

fn quote(mut text: &str, json: &mut String) {
    // Room for the escapes of ordinary code, and for the fields that follow.
    json.reserve(text.len() + text.len() / 4 + 64);
    json.push('"');
    loop {
        let (plain, rest) = text.split_at(plain_bytes(text.as_bytes()));
        json.push_str(plain);
        let Some(&byte) = rest.as_bytes().first() else { break };
        json.push('\\');
        match byte {
            b'"' => json.push('"'),
            b'\\' => json.push('\\'),
            b'\n' => json.push('n'),
            b'\r' => json.push('r'),
            b'\t' => json.push('t'),
            0x08 => json.push('b'),
            0x0c => json.push('f'),
            _ => json.extend(["u00", &to_hex(&[byte])]),
        }
        text = &rest[1..];
    }
    json.push('"');
}

/// How many bytes come before the first quote, backslash or control character.
fn plain_bytes(text: &[u8]) -> usize {
    const EACH: u64 = u64::MAX / 0xff;
    let (words, rest) = text.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        // A byte that is too small wraps around and sets its top bit. That spoils only the bytes after it.
        let below = |word: u64, limit: u64| word.wrapping_sub(EACH * limit);
        let wrapped = below(word, 0x20) | below(word ^ (EACH * 0x22), 1) | below(word ^ (EACH * 0x5c), 1);
        let special = wrapped & !word & (EACH * 0x80);
        if special != 0 {
            return 8 * index + special.trailing_zeros() as usize / 8;
        }
    }
    8 * words.len() + rest.iter().take_while(|&&byte| byte >= 0x20 && byte != b'"' && byte != b'\\').count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn each_character_is_written_as_serde_json_does_wherever_it_stands() {
        for character in ('\0'..='\u{17f}').chain(['\u{2028}', '😀']) {
            for (before, after) in (0..18).flat_map(|before| [(before, 0), (before, 9)]) {
                let text = Value::from(format!("{}{character}{}", " ".repeat(before), "#".repeat(after)));
                assert_eq!(to_string(&text), text.to_string());
            }
        }
    }

    fn values() -> impl Strategy<Value = Value> {
        let text = || "[\\x00-\\x24\\x5b-\\x5dé¢Ü😀]{0,30}";
        let leaves = prop_oneof![
            text().prop_map(Value::from),
            any::<Option<bool>>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
        ];
        leaves.prop_recursive(3, 30, 4, move |inner| {
            let fields = prop::collection::btree_map(text(), inner.clone(), 0..4);
            prop_oneof![prop::collection::vec(inner, 0..4).prop_map(Value::from), fields.prop_map(Value::from_iter)]
        })
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Config::with_cases(500) })]

        #[test]
        fn any_value_is_written_as_serde_json_does(value in values()) {
            prop_assert_eq!(to_string(&value), value.to_string());
        }
    }
}
