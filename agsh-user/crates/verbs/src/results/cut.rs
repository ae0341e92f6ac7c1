//! Truncates a JSON value to a byte budget, and records the offset at which each truncated part continues.

use agsh_api::verb_spec::Object;
use serde::Serialize;
use serde_json::Value;

use crate::json;

/// Fields that keep their end as well as their start, because programs print their summary last.
const HEAD_AND_TAIL_FIELDS: [&str; 2] = ["stdout", "stderr"];
/// An object with up to this many fields keeps them all, and divides the budget among them. A larger one is truncated
/// like a list.
const MAX_SHARING_FIELDS: usize = 32;
/// A budget smaller than this is not divided among fields, which bounds the number of cuts.
const MIN_SHARED_BYTES: usize = 4 << 10;

/// Describes one part of a value that was truncated.
#[derive(Debug, Serialize)]
pub(crate) struct Cut {
    /// A JSON Pointer without its first slash, such as `results/3/content`.
    pub field: String,
    /// This and `total` count the bytes of a string, the items of an array, or the fields of an object.
    pub next_offset: usize,
    pub total: usize,
}

/// Returns the length of `value` as JSON.
pub(crate) fn size(value: &(impl Serialize + ?Sized)) -> usize {
    size_up_to(value, usize::MAX)
}

/// Like [`size`], but stops early and returns `limit + 1` if the length exceeds `limit`. This keeps the cost of
/// truncation independent of the value's size.
fn size_up_to(value: &(impl Serialize + ?Sized), limit: usize) -> usize {
    struct Counter {
        bytes: usize,
        limit: usize,
    }
    impl std::io::Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.bytes += bytes.len();
            if self.bytes > self.limit { Err(std::io::ErrorKind::StorageFull.into()) } else { Ok(bytes.len()) }
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let mut counter = Counter { bytes: 0, limit };
    serde_json::to_writer(&mut counter, value).map_or(limit.saturating_add(1), |()| counter.bytes)
}

/// Estimates the memory that `value` uses. For small values, that is far more than their length as JSON.
pub(crate) fn memory_size(value: &Value) -> usize {
    /// The size of one `BTreeMap` node, which has space for eleven fields.
    const OBJECT_BYTES: usize = 640;
    let heap_bytes = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(memory_size).sum(),
        Value::Object(fields) => {
            OBJECT_BYTES + fields.iter().map(|(name, value)| name.len() + memory_size(value)).sum::<usize>()
        }
        _ => 0,
    };
    size_of::<Value>() + heap_bytes
}

/// Returns whether `value` is at most `budget` bytes as JSON. String lengths are checked first, because the serializer
/// cannot stop in the middle of a long string.
pub(crate) fn fits(value: &Value, budget: usize) -> bool {
    fn text_fits(value: &Value, budget: &mut usize) -> bool {
        let own = value.as_str().map_or(1, str::len);
        if own > *budget {
            return false;
        }
        *budget -= own;
        match value {
            Value::Array(items) => items.iter().all(|item| text_fits(item, budget)),
            Value::Object(fields) => fields.values().all(|field| text_fits(field, budget)),
            _ => true,
        }
    }
    let mut remaining = budget;
    text_fits(value, &mut remaining) && (surely_fits(value, budget) || size_up_to(value, budget) <= budget)
}

/// A fast path for [`fits`]: returns true if `value` is a flat object that would fit even if every byte needed
/// escaping.
fn surely_fits(value: &Value, budget: usize) -> bool {
    /// An upper bound on the length of a number plus a field's quotes and punctuation.
    const OVERHEAD_BYTES: usize = 32;
    let Some(fields) = value.as_object() else { return false };
    let mut worst_case = "{}".len();
    for (name, field) in fields {
        if field.is_array() || field.is_object() {
            return false;
        }
        let text_bytes = name.len() + field.as_str().map_or(0, str::len);
        worst_case += r"\u0000".len() * text_bytes + OVERHEAD_BYTES;
    }
    worst_case <= budget
}

/// Returns the byte length of the longest prefix of `text` that fits in `budget` once escaped as JSON.
fn bytes_that_fit(text: impl Iterator<Item = char>, budget: usize) -> usize {
    let mut used = 0;
    let fits = |c: &char| {
        used += size(c) - 2;
        used <= budget
    };
    text.take_while(fits).map(char::len_utf8).sum()
}

/// Returns the prefix of `text` that fits in `budget`. It ends at a line break, unless that would drop more than half
/// of it.
pub(crate) fn head(text: &str, budget: usize) -> &str {
    let fitting = &text[..bytes_that_fit(text.chars(), budget)];
    match fitting.rfind('\n') {
        Some(end) if fitting.len() < text.len() && end >= fitting.len() / 2 => &fitting[..=end],
        _ => fitting,
    }
}

/// Returns how many of the leading `items` fit in `budget` without truncation.
pub(crate) fn count_fitting<T: Serialize>(items: impl Iterator<Item = T>, budget: usize) -> usize {
    let mut used = 0;
    let fits = |item: &T| {
        used += size_up_to(item, budget) + 1;
        used <= budget
    };
    items.take_while(fits).count()
}

fn child_pointer(field: &str, key: &str) -> String {
    let key = key.replace('~', "~0").replace('/', "~1");
    if field.is_empty() { key } else { format!("{field}/{key}") }
}

/// Truncates the object `whole` so that it fits in `budget`, together with the list of cuts and a hint for the first
/// cut.
pub(crate) fn fit_with_cuts(whole: &Value, budget: usize) -> (Object, Vec<Cut>) {
    /// The size of the key `cut`, and of the hint apart from its field and offset.
    const OVERHEAD_BYTES: usize = 128;
    let mut share = budget;
    loop {
        let mut cuts = Vec::new();
        let shown = fit(whole, share, "", &mut cuts);
        let taken = size(&shown) + cuts.first().map_or(0, |first| size(&cuts) + size(first) + OVERHEAD_BYTES);
        if taken <= budget || share == 0 {
            return (json::object(shown), cuts);
        }
        // Shrink by a minimum step. Truncation drops whole lines and items, so a smaller step might change nothing.
        share = share.saturating_sub((taken - budget).clamp(budget / 64, budget / 4));
    }
}

/// Truncates `value` to about `budget` bytes, and appends to `cuts`. `field` is the pointer to `value` in the result.
fn fit(value: &Value, budget: usize, field: &str, cuts: &mut Vec<Cut>) -> Value {
    let cut = |next_offset, total| Cut { field: field.into(), next_offset, total };
    match value {
        _ if fits(value, budget) => value.clone(),
        Value::String(text) if HEAD_AND_TAIL_FIELDS.contains(&field) => {
            let start = head(text, budget / 2);
            let end = &text[text.len() - bytes_that_fit(text[start.len()..].chars().rev(), budget / 2)..];
            cuts.push(cut(start.len(), text.len()));
            format!("{start}\n[agsh cut {} bytes here]\n{end}", text.len() - start.len() - end.len()).into()
        }
        Value::String(text) => {
            let start = head(text, budget);
            cuts.push(cut(start.len(), text.len()));
            start.into()
        }
        Value::Array(items) => {
            let count = count_fitting(items.iter().take_while(|item| fits(item, budget)), budget);
            let shown = match items.first() {
                // If not even the first item fits whole, show as much of it as does.
                Some(first) if count == 0 => vec![fit(first, budget, &child_pointer(field, "0"), cuts)],
                _ => items[..count].to_vec(),
            };
            if shown.len() < items.len() {
                cuts.push(cut(shown.len(), items.len()));
            }
            shown.into()
        }
        Value::Object(fields) => {
            let names = fields.keys().map(|name| size(name) + 2).sum::<usize>();
            if fields.len() <= MAX_SHARING_FIELDS && budget >= MIN_SHARED_BYTES && names <= budget / 16 {
                return fit_fields(fields, budget - names, field, cuts).into();
            }
            let count = count_fitting(fields.iter(), budget);
            cuts.push(cut(count, fields.len()));
            fields.iter().take(count).map(|(name, value)| (name.clone(), value.clone())).collect()
        }
        _ => value.clone(),
    }
}

/// Divides `budget` among `fields`. The smallest go first, so that larger ones can use what they leave.
fn fit_fields(fields: &Object, mut budget: usize, field: &str, cuts: &mut Vec<Cut>) -> Object {
    let mut by_size: Vec<_> = fields.iter().collect();
    by_size.sort_by_cached_key(|(_, value)| if fits(value, budget) { size(value) } else { usize::MAX });
    let mut shown = Object::new();
    for (name, value) in by_size {
        let value = fit(value, budget / (fields.len() - shown.len()), &child_pointer(field, name), cuts);
        budget = budget.saturating_sub(size(&value));
        shown.insert(name.clone(), value);
    }
    shown
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const BUDGET: usize = 5000;

    #[test]
    fn many_small_objects_weigh_far_more_than_their_json() {
        let value = Value::from(vec![serde_json::json!({ "": 0 }); 1000]);
        assert!(size(&value) < 8000 && memory_size(&value) > 600_000);
    }

    fn values() -> impl Strategy<Value = Value> {
        let text = ("[aé\n\"\u{1}😀]{0,6}", 0..900_usize).prop_map(|(piece, times)| Value::from(piece.repeat(times)));
        prop_oneof![text, any::<i32>().prop_map(Value::from)].prop_recursive(3, 60, 8, |inner| {
            let fields = prop::collection::btree_map("[a/~]{1,3}", inner.clone(), 0..8);
            prop_oneof![prop::collection::vec(inner, 0..8).prop_map(Value::from), fields.prop_map(Value::from_iter)]
        })
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::with_cases(100)
        })]

        #[test]
        fn what_is_shown_fits_and_the_cuts_account_for_the_rest(value in values()) {
            let whole = serde_json::json!({ "x": value });
            let (shown, cuts) = fit_with_cuts(&whole, BUDGET);
            prop_assert!(size(&shown) + size(&cuts) <= BUDGET + "[]".len(), "{}", size(&shown));
            let mut shown = Value::Object(shown);
            for Cut { field, next_offset, .. } in cuts {
                let pointer = format!("/{field}");
                match (shown.pointer_mut(&pointer).unwrap(), whole.pointer(&pointer).unwrap()) {
                    (Value::String(start), Value::String(all)) => start.push_str(&all[next_offset..]),
                    (Value::Array(start), Value::Array(all)) => start.extend_from_slice(&all[next_offset..]),
                    (Value::Object(start), Value::Object(all)) => {
                        start.extend(all.clone().into_iter().skip(next_offset));
                    }
                    other => panic!("{other:?}"),
                }
            }
            prop_assert_eq!(shown, whole);
        }
    }
}
