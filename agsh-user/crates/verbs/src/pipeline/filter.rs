//! The `filter` step, which selects the items of a list by matching one field.

use std::time::{Duration, Instant};

use globset::{Glob, GlobSetBuilder};
use grep_matcher::Matcher as _;
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use serde::Deserialize;
use serde_json::Value;

use crate::failure::Failure;
use crate::json;
use crate::pipeline::field::select;

/// Patterns are compiled and matched in the broker, which all runs share, so their number and size are limited.
const MAX_PATTERNS: usize = 32;
const MAX_PATTERN_BYTES: usize = 256;
const MAX_REGEX_BYTES: usize = 256 << 10;
/// Globs and regular expressions are meant for names and single lines. Longer content is for jq, which has its own
/// limits.
const MAX_MATCHED_BYTES: usize = 4 << 10;
/// Matching yields to other tasks after each time slice. It fails after `MAX_TIME`, which equals jq's CPU limit.
const TIME_SLICE: Duration = Duration::from_millis(2);
const MAX_TIME: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FilterArgs {
    field: String,
    include: Option<Value>,
    exclude: Option<Value>,
}

#[derive(Clone)]
pub(crate) struct Filter {
    pub field: String,
    /// Whether the items' schema declares the field. If so, it is not an error for every item to omit it.
    pub is_typed: bool,
    /// `None` includes every item.
    include: Option<Vec<Pattern>>,
    exclude: Vec<Pattern>,
}

/// A pattern's source text and its compiled form. A number or boolean matches only a pattern that spells the same
/// value.
#[derive(Clone)]
struct Pattern(String, PatternKind);

#[derive(Clone)]
enum PatternKind {
    Exact,
    Glob(globset::GlobSet),
    Regex(RegexMatcher),
}

impl Pattern {
    fn new(source: &Value) -> Result<Self, Failure> {
        let invalid = |detail: &dyn std::fmt::Display| Failure::Quoting {
            message: "a pattern is not valid".into(),
            detail: detail.to_string(),
        };
        let Value::String(text) = source else { return Ok(Self(source.to_string(), PatternKind::Exact)) };
        if text.len() > MAX_PATTERN_BYTES {
            return Err(invalid(&format_args!("it is over {MAX_PATTERN_BYTES} bytes")));
        }
        let kind = if text.starts_with('^') || text.ends_with('$') {
            PatternKind::Regex(
                RegexMatcherBuilder::new().size_limit(MAX_REGEX_BYTES).build(text).map_err(|error| invalid(&error))?,
            )
        } else if text.contains(['*', '?', '[', '{']) {
            let glob = Glob::new(text).and_then(|glob| GlobSetBuilder::new().add(glob).build());
            PatternKind::Glob(glob.map_err(|error| invalid(&error))?)
        } else {
            PatternKind::Exact
        };
        Ok(Self(text.clone(), kind))
    }

    fn matches(&self, value: &Value) -> Result<bool, Failure> {
        let Self(source, kind) = self;
        Ok(match (value, kind) {
            // Try an exact match first, because a name such as `[id].tsx` does not match itself as a glob.
            (Value::String(text), _) if text == source => true,
            (Value::String(text), PatternKind::Glob(_) | PatternKind::Regex(_)) if text.len() > MAX_MATCHED_BYTES => {
                return Err(Failure::Error(format!(
                    "a glob or regular expression is matched only with values of up to {MAX_MATCHED_BYTES} bytes; use \
                     jq's select(contains(..)) or select(test(..))"
                )));
            }
            (Value::String(_), PatternKind::Exact) => false,
            (Value::String(text), PatternKind::Glob(glob)) => glob.is_match(text),
            (Value::String(text), PatternKind::Regex(regex)) => regex.is_match(text.as_bytes()) == Ok(true),
            (Value::Bool(_) | Value::Number(_) | Value::Null, _) => {
                serde_json::from_str::<Value>(source).is_ok_and(|expected| expected == *value)
            }
            (Value::Array(items), _) if source != "*" => {
                for item in items {
                    if self.matches(item)? {
                        return Ok(true);
                    }
                }
                false
            }
            // Servers give labels and their like as objects with a name.
            (Value::Object(fields), _) if source != "*" => {
                fields.get("name").map_or(Ok(false), |name| self.matches(name))?
            }
            (Value::Array(_) | Value::Object(_), _) => true,
        })
    }
}

/// Compiles `include` or `exclude`, which is one pattern or a list. Returns `None` if it is absent or an empty list.
fn patterns(source: Option<&Value>) -> Result<Option<Vec<Pattern>>, Failure> {
    let source = match source {
        None => return Ok(None),
        Some(Value::Array(list)) if list.is_empty() => return Ok(None),
        Some(Value::Array(list)) => list.as_slice(),
        Some(single) => std::slice::from_ref(single),
    };
    if source.len() > MAX_PATTERNS {
        return Err(Failure::Error(format!("`include` and `exclude` may each have {MAX_PATTERNS} patterns")));
    }
    source.iter().map(Pattern::new).collect::<Result<_, _>>().map(Some)
}

fn any_matches(patterns: &[Pattern], value: &Value) -> Result<bool, Failure> {
    for pattern in patterns {
        if pattern.matches(value)? {
            return Ok(true);
        }
    }
    Ok(false)
}

impl Filter {
    pub(crate) fn new(FilterArgs { field, include, exclude }: FilterArgs) -> Result<Self, Failure> {
        let include = patterns(include.as_ref())?;
        let exclude = patterns(exclude.as_ref())?.unwrap_or_default();
        Ok(Self { field, is_typed: false, include, exclude })
    }

    fn value<'a>(&self, item: &'a Value) -> Option<&'a Value> {
        select(item, &self.field)
    }

    pub(crate) async fn apply(&self, items: Vec<Value>) -> Result<Vec<Value>, Failure> {
        if let Some(first) = items.first()
            && !self.is_typed
            && items.iter().all(|item| self.value(item).is_none())
        {
            let detail = format!("there is no `{}`; the first has {}", self.field, json::describe_shape(first));
            return Err(Failure::Quoting { message: "no item has the field".into(), detail });
        }
        let mut kept = Vec::new();
        let mut spent = Duration::ZERO;
        let mut slice_start = Instant::now();
        for item in items {
            if slice_start.elapsed() > TIME_SLICE {
                spent += slice_start.elapsed();
                if spent > MAX_TIME {
                    return Err(Failure::Error(format!(
                        "matching took over {} s; use simpler patterns",
                        MAX_TIME.as_secs()
                    )));
                }
                tokio::task::yield_now().await;
                slice_start = Instant::now();
            }
            // Treat a missing field as false, because results omit false flags.
            let value = self.value(&item).unwrap_or(&Value::Bool(false));
            let is_included = match &self.include {
                Some(include) => any_matches(include, value)?,
                None => true,
            };
            if is_included && !any_matches(&self.exclude, value)? {
                kept.push(item);
            }
        }
        Ok(kept)
    }
}
