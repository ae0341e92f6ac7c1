//! Bounds on an argument of an outside server's tool.

use serde::{Deserialize, Serialize};
use serde_json::{Number, Value, json};

use crate::command::Word;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Bound {
    /// agsh supplies this value, and the model does not see the argument.
    Pinned(Value),
    OneOf(Vec<Value>),
    Match(Vec<Word>),
    Range(Option<Number>, Option<Number>),
}

impl Bound {
    /// Reads a bound as a manifest has it: a table with one kind of bound, or else the value to pin.
    pub fn parse(written: Value) -> Result<Self, String> {
        let Value::Object(mut table) = written else { return Ok(Self::Pinned(written)) };
        let list = |value: Value| if let Value::Array(items) = value { items } else { vec![value] };
        let number = |value: Option<Value>| match value {
            None => Ok(None),
            Some(Value::Number(number)) => Ok(Some(number)),
            Some(_) => Err("`min` and `max` take numbers; drop the quotes".to_owned()),
        };
        let word = |value: Value| match value {
            Value::String(text) => Word::try_from(text),
            _ => Err("`match` takes patterns; write them in quotes".into()),
        };
        let bound = if let Some(values) = table.remove("one_of") {
            Some(Self::OneOf(list(values)))
        } else if let Some(patterns) = table.remove("match") {
            Some(Self::Match(list(patterns).into_iter().map(word).collect::<Result<_, _>>()?))
        } else {
            let min = number(table.remove("min"))?;
            let max = number(table.remove("max"))?;
            (min.is_some() || max.is_some()).then_some(Self::Range(min, max))
        };
        bound.filter(|_| table.is_empty()).ok_or_else(|| {
            "this is not a bound; write a value, or one of { one_of = [..] }, { match = [..] } and \
             { min = 1, max = 9 }. For one tool's argument, write \"TOOL.ARGUMENT\" in quotes"
                .into()
        })
    }

    /// The inverse of [`Self::parse`].
    pub fn written(&self) -> Value {
        match self {
            Self::Pinned(value) => value.clone(),
            Self::OneOf(values) => json!({ "one_of": values }),
            Self::Match(patterns) => json!({ "match": patterns }),
            Self::Range(min, max) => {
                let ends = [("min", min), ("max", max)].into_iter();
                ends.filter_map(|(key, number)| Some((key, Value::from(number.clone()?)))).collect()
            }
        }
    }

    /// A list is allowed if all its items are. An empty one is not, since to many servers it means "all".
    pub fn allows(&self, value: &Value) -> bool {
        match (self, value) {
            (Self::Pinned(pinned), _) => pinned == value,
            (_, Value::Array(items)) => !items.is_empty() && items.iter().all(|item| self.allows(item)),
            (Self::OneOf(values), _) => values.contains(value),
            (Self::Match(patterns), Value::String(text)) => {
                !leaves_its_prefix(text) && patterns.iter().any(|pattern| pattern.matches(text))
            }
            (Self::Range(min, max), Value::Number(number)) => {
                min.as_ref().is_none_or(|min| min.as_f64() <= number.as_f64())
                    && max.as_ref().is_none_or(|max| number.as_f64() <= max.as_f64())
            }
            _ => false,
        }
    }
}

/// Whether a server that takes `text` for a path or a URL could end up outside what its start names.
fn leaves_its_prefix(text: &str) -> bool {
    let decoded = percent_encoding::percent_decode_str(text).decode_utf8_lossy();
    decoded.contains(char::is_control) || decoded.split(['/', '\\', '?', '#']).any(|part| part == "..")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_allows_what_it_names_and_nothing_else() {
        for (written, allowed, refused) in [
            (json!("acme/app"), json!(["acme/app"]), json!(["acme/other", ["acme/app"], null])),
            (json!({ "one_of": [1, "a"] }), json!([1, "a", [1, "a"]]), json!(["1", [], [1, 2], {}])),
            (
                json!({ "match": ["acme/*"] }),
                json!(["acme/app", "acme/a..b"]),
                json!(["other/app", "acme/../other", "acme/%2e%2E/other", "acme/.\t./other", 1]),
            ),
            (json!({ "min": 1, "max": 9 }), json!([1, 9, 2.5]), json!([0, 9.5, "5"])),
        ] {
            let bound = Bound::parse(written.clone()).unwrap();
            assert_eq!(bound.written(), written);
            assert!(allowed.as_array().unwrap().iter().all(|value| bound.allows(value)), "{written}");
            assert!(!refused.as_array().unwrap().iter().any(|value| bound.allows(value)), "{written}");
        }
    }

    #[test]
    fn a_table_that_is_no_bound_is_refused() {
        for written in [json!({}), json!({ "oneof": [1] }), json!({ "one_of": [1], "max": 2 }), json!({ "max": "2" })] {
            assert!(Bound::parse(written.clone()).is_err(), "{written}");
        }
    }
}
