//! Checks JSON against an allowlist of shapes. Values stay unparsed until they are checked, and lists are never
//! collected.

use std::collections::BTreeMap;

use serde::Deserializer as _;
use serde::de::{Error as _, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// The most fields in one object.
pub const MAX_FIELDS: usize = 128;
/// The longest field name that an error may quote. Errors are logged, and a longer name could be a user's content.
const MAX_QUOTED_BYTES: usize = 48;

/// The allowed form of a JSON value. Every shape also allows `null`. No shape is recursive, which bounds the depth of a
/// check.
pub enum Shape {
    /// A string, a number or a boolean.
    Scalar,
    /// Any JSON. Used for values that cannot make the provider take an action.
    Data,
    /// A `data:` URL, which the provider does not need to fetch.
    DataUrl,
    /// A file's content, in base64 or as a `data:` URL. Links are refused, because some providers would fetch them.
    Inline,
    /// A scalar, or a list of them.
    Tokens,
    /// A list of this shape.
    List(&'static Self),
    Object(&'static Fields),
    /// An object whose `type` field selects its allowed fields. The entry "" is for an object without a `type`.
    Typed(&'static [(&'static str, &'static Fields)]),
    /// A string is checked against the first shape, and any other value against the second.
    StringOr(&'static Self, &'static Self),
}

/// The fields that an object may have. Each string is a space-separated list of names.
pub struct Fields {
    pub scalars: &'static str,
    pub data: &'static str,
    pub shaped: &'static [(&'static str, &'static Shape)],
    /// The object must have at least one of these fields. Without any, the provider would look up stored content.
    pub needs: &'static str,
    /// Further fields that the object may have.
    pub base: Option<&'static Self>,
}

impl Fields {
    pub const NONE: Self = Self { scalars: "", data: "", shaped: &[], needs: "", base: None };

    pub const fn scalars(scalars: &'static str) -> Self {
        Self { scalars, ..Self::NONE }
    }

    fn shape_of(&self, name: &str) -> Option<&Shape> {
        let is_in = |names: &str| names.split_whitespace().any(|known| known == name);
        if let Some((_, shape)) = self.shaped.iter().find(|(known, _)| *known == name) {
            Some(shape)
        } else if is_in(self.scalars) {
            Some(&Shape::Scalar)
        } else if is_in(self.data) {
            Some(&Shape::Data)
        } else {
            self.base?.shape_of(name)
        }
    }

    /// Whether the field `name` is allowed with this value. The object's other fields are not considered.
    pub fn allows(&self, name: &str, value: &serde_json::Value) -> bool {
        let (Some(shape), Ok(value)) = (self.shape_of(name), serde_json::value::to_raw_value(value)) else {
            return false;
        };
        shape.check(&value, Members::Lowercase).is_ok()
    }

    /// Checks an object that `members` has read. The objects inside it are read in the same way.
    pub fn check(&self, object: &BTreeMap<String, &RawValue>, members: Members) -> Result<(), Mismatch> {
        for (name, value) in object {
            match self.shape_of(name) {
                Some(shape) => shape.check(value, members),
                None if is_unset(value) => Ok(()),
                None => Err(Mismatch::new(Cause::Field)),
            }
            .map_err(|mismatch| mismatch.within(&format!(".{}", quotable(name))))?;
        }
        let has = |name| object.get(name).is_some_and(|value| value.get() != "null");
        if self.needs.is_empty() || self.needs.split_whitespace().any(has) {
            Ok(())
        } else {
            Err(Mismatch::new(Cause::Reference))
        }
    }
}

pub struct Mismatch {
    /// The path of the offending value, such as `.input[2].file_id`.
    pub path: String,
    pub cause: Cause,
}

pub enum Cause {
    /// The field is not on the allowlist.
    Field,
    /// The object's `type` is not on the allowlist.
    Type(String),
    /// The value is a link that the provider would fetch.
    Link,
    /// The object has none of the fields in [`Fields::needs`].
    Reference,
    /// The value is malformed or has the wrong JSON type.
    Form,
}

impl Mismatch {
    fn new(cause: Cause) -> Self {
        Self { path: String::new(), cause }
    }

    fn within(mut self, outer: &str) -> Self {
        self.path.insert_str(0, outer);
        self
    }
}

/// Whether `value` is a default that has no effect. SDKs serialize such fields even when they are not used.
fn is_unset(value: &RawValue) -> bool {
    ["null", "false", "[]"].contains(&value.get())
}

/// Anthropic ends the types of its tools with a date. Any other digit could be part of a password.
fn quotable(name: &str) -> &str {
    let is_date = |end: &str| end.len() == 8 && end.starts_with("20") && end.bytes().all(|byte| byte.is_ascii_digit());
    let words = name.rsplit_once('_').filter(|(_, end)| is_date(end)).map_or(name, |(words, _)| words);
    let is_plain =
        name.len() <= MAX_QUOTED_BYTES && words.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    if is_plain { name } else { "?" }
}

impl Shape {
    fn check(&self, value: &RawValue, members: Members) -> Result<(), Mismatch> {
        let malformed = |_| Mismatch::new(Cause::Form);
        let text = || serde_json::from_str::<String>(value.get()).map_err(malformed);
        let require = |holds: bool, cause| if holds { Ok(()) } else { Err(Mismatch::new(cause)) };
        match self {
            _ if value.get() == "null" => Ok(()),
            Self::Data => Ok(()),
            Self::Tokens if value.get().starts_with('[') => Self::List(&Self::Scalar).check(value, members),
            Self::Scalar | Self::Tokens => require(!value.get().starts_with(['{', '[']), Cause::Form),
            Self::DataUrl => require(text()?.starts_with("data:"), Cause::Link),
            Self::Inline => require(text().map(|text| text.starts_with("data:") || !text.contains(':'))?, Cause::Link),
            Self::StringOr(string, _) if value.get().starts_with('"') => string.check(value, members),
            Self::StringOr(_, other) => other.check(value, members),
            Self::List(shape) => value.deserialize_seq(Items(shape, members)).map_err(malformed)?,
            Self::Object(fields) => fields.check(&value.deserialize_map(members).map_err(malformed)?, members),
            Self::Typed(kinds) => {
                let mut object = value.deserialize_map(members).map_err(malformed)?;
                let kind = object.remove("type").map(|kind| serde_json::from_str::<Option<String>>(kind.get()));
                let kind = kind.transpose().map_err(malformed)?.flatten().unwrap_or_default();
                match kinds.iter().find(|(known, _)| *known == kind) {
                    Some((_, fields)) => fields.check(&object, members),
                    None => Err(Mismatch::new(Cause::Type(quotable(&kind).into()))),
                }
            }
        }
    }
}

struct Items(&'static Shape, Members);

impl<'de> Visitor<'de> for Items {
    type Value = Result<(), Mismatch>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut checked = Ok(());
        let mut index = 0;
        // `serde_json` fails unless the list is read to its end, so keep reading after a mismatch.
        while let Some(item) = items.next_element::<&RawValue>()? {
            if checked.is_ok() {
                checked = self.0.check(item, self.1).map_err(|mismatch| mismatch.within(&format!("[{index}]")));
            }
            index += 1;
        }
        Ok(checked)
    }
}

/// Deserializes an object's fields, and refuses names that servers could interpret differently.
#[derive(Clone, Copy)]
pub enum Members {
    /// Refuses a name that has a capital.
    Lowercase,
    /// Converts camel case to snake case, for a protocol that takes both.
    EitherCase,
}

fn to_snake_case(name: &str) -> String {
    let mut converted = String::new();
    for letter in name.chars() {
        if letter.is_ascii_uppercase() {
            converted.push('_');
        }
        converted.push(letter.to_ascii_lowercase());
    }
    converted
}

impl<'de> Visitor<'de> for Members {
    type Value = BTreeMap<String, &'de RawValue>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut fields = BTreeMap::new();
        while let Some((name, value)) = map.next_entry::<String, _>()? {
            let name = match self {
                Self::Lowercase => name,
                Self::EitherCase => to_snake_case(&name),
            };
            // Some servers match names case-insensitively, and servers differ in which of two duplicate names wins.
            let is_odd = name.contains(|c: char| !c.is_ascii() || c.is_ascii_uppercase());
            if fields.len() == MAX_FIELDS || is_odd || fields.insert(name, value).is_some() {
                return Err(A::Error::custom("its fields are too many, repeated, or not named in small letters"));
            }
        }
        Ok(fields)
    }
}
