//! The `get_result` verb, which pages through a cached result.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::answer::Hint;
use crate::context::{Call, Context};
use crate::failure::Failure;
use crate::json::describe_shape;
use crate::results::cut;
use crate::verb::{Effect, Verb};

/// The bytes reserved for a page's other fields, so that the page is not truncated again. The field name in its hint is
/// counted separately.
const OVERHEAD_BYTES: usize = 512;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GetResult {
    handle: String,
    field: Option<String>,
    #[serde(default)]
    offset: usize,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Page {
    value: Value,
    total: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_offset: Option<usize>,
    /// The arguments that fetch the next page.
    #[serde(skip)]
    next: Option<Value>,
}

impl Verb for GetResult {
    const NAME: &str = "get_result";
    const DESCRIPTION: &str = "Page through an earlier result that was `cut`. offset counts bytes or items.";
    const EFFECT: Effect = Effect::Reads;
    const LOGGED: &[&str] = &["handle"];
    const ALLOWED_AT_LIMIT: bool = true;
    type Output = Page;

    fn target(&self, _: &Context) -> String {
        self.handle.clone()
    }

    async fn call(self, call: &Call) -> Result<Page, Failure> {
        let Self { handle, field, offset } = self;
        let cached = call.results.get(&handle)?;
        let field =
            field.as_deref().map_or(cached.main_field.as_str(), |field| field.strip_prefix('/').unwrap_or(field));
        let whole = cached.field(field).ok_or_else(|| Failure::Quoting {
            message: format!("{handle} has no such field"),
            detail: format!("it has {}", describe_shape(&cached.whole)),
        })?;
        let total = match whole {
            Value::String(text) => text.len(),
            Value::Array(items) => items.len(),
            Value::Object(fields) => fields.len(),
            _ => 1,
        };
        if offset > total {
            return Err(Failure::Error(format!("the offset {offset} lies past the end, which is at {total}")));
        }
        let limit = call.result_limit.bytes();
        let budget = limit - OVERHEAD_BYTES - cut::size(field).min(limit / 4);
        let (value, end) = page(whole, offset, if call.is_step { usize::MAX } else { budget });
        let next_offset = if end < total { Some(end) } else { None };
        let next = next_offset.map(|offset| json!({ "handle": handle, "field": field, "offset": offset }));
        Ok(Page { value, total, next_offset, next })
    }

    fn suggest(page: &Page, _: &str) -> Vec<Hint> {
        page.next.iter().map(|args| Hint { tool: Self::NAME, args: args.clone(), why: "the next page" }).collect()
    }
}

/// Returns the page that starts at `offset`, and the offset of its end. An item that is too large for a page is
/// returned alone, and is later truncated like any result.
fn page(whole: &Value, offset: usize, budget: usize) -> (Value, usize) {
    match whole {
        Value::String(text) => {
            let start = text.floor_char_boundary(offset);
            let page = cut::head(&text[start..], budget);
            (page.into(), start + page.len())
        }
        Value::Array(items) => {
            let count = cut::count_fitting(items.iter().skip(offset), budget).max(1);
            (items.iter().skip(offset).take(count).cloned().collect(), offset + count)
        }
        Value::Object(fields) => {
            let count = cut::count_fitting(fields.iter().skip(offset), budget).max(1);
            let page = fields.iter().skip(offset).take(count);
            (page.map(|(name, value)| (name.clone(), value.clone())).collect(), offset + count)
        }
        _ => (whole.clone(), 1),
    }
}
