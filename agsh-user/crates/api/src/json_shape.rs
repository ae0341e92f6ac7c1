//! Checks JSON against a description of what is allowed. It holds one object's fields at a time, and no list.

use std::collections::BTreeMap;

use serde::Deserializer as _;
use serde::de::{Error as _, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// Of one object.
pub const MAX_FIELDS: usize = 128;
/// A longer name is not quoted in a refusal, which is logged.
const MAX_QUOTED_BYTES: usize = 48;

/// Any shape allows `null`. No shape contains itself, which bounds the depth of a check.
pub enum Shape {
    /// A string, a number or a boolean.
    Scalar,
    /// Any JSON. The provider acts on none of it.
    Data,
    /// A string that the provider has nothing to fetch for.
    DataUrl,
    /// A file's content, in base64 or as a `data:` URL. Some providers would fetch a link here too.
    Inline,
    /// A scalar, or a list of them.
    Tokens,
    /// A list of this shape.
    List(&'static Self),
    Object(&'static Fields),
    /// An object that is one of these by its `type`. The one named "" has no `type`.
    Typed(&'static [(&'static str, &'static Fields)]),
    /// A string of the first shape, or else the second shape.
    StringOr(&'static Self, &'static Self),
}

/// What an object may have. Each text lists names, with spaces between them.
pub struct Fields {
    pub scalars: &'static str,
    pub data: &'static str,
    pub shaped: &'static [(&'static str, &'static Shape)],
    /// It must have one of these, or the provider would look for its content among what it has stored.
    pub needs: &'static str,
    /// It may have these fields too.
    pub base: Option<&'static Self>,
}

impl Fields {
    pub const NONE: Self = Self { scalars: "", data: "", shaped: &[], needs: "", base: None };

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

    /// Whether an object may have this field, given that the rest of it passes.
    pub fn allows(&self, name: &str, value: &serde_json::Value) -> bool {
        let (Some(shape), Ok(value)) = (self.shape_of(name), serde_json::value::to_raw_value(value)) else {
            return false;
        };
        shape.check(&value).is_ok()
    }

    pub fn check(&self, object: &BTreeMap<String, &RawValue>) -> Result<(), Mismatch> {
        for (name, value) in object {
            match self.shape_of(name) {
                Some(shape) => shape.check(value),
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
    /// Such as `.input[2].file_id`.
    pub path: String,
    pub cause: Cause,
}

pub enum Cause {
    Field,
    Type(String),
    Link,
    Reference,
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

/// SDKs write out the fields that they leave at their defaults.
fn is_unset(value: &RawValue) -> bool {
    ["null", "false", "[]"].contains(&value.get())
}

fn quotable(name: &str) -> &str {
    let is_plain = name.len() <= MAX_QUOTED_BYTES && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    if is_plain { name } else { "?" }
}

impl Shape {
    fn check(&self, value: &RawValue) -> Result<(), Mismatch> {
        let malformed = |_| Mismatch::new(Cause::Form);
        let text = || serde_json::from_str::<String>(value.get()).map_err(malformed);
        let require = |holds: bool, cause| if holds { Ok(()) } else { Err(Mismatch::new(cause)) };
        match self {
            _ if value.get() == "null" => Ok(()),
            Self::Data => Ok(()),
            Self::Tokens if value.get().starts_with('[') => Self::List(&Self::Scalar).check(value),
            Self::Scalar | Self::Tokens => require(!value.get().starts_with(['{', '[']), Cause::Form),
            Self::DataUrl => require(text()?.starts_with("data:"), Cause::Link),
            Self::Inline => require(text().map(|text| text.starts_with("data:") || !text.contains(':'))?, Cause::Link),
            Self::StringOr(string, _) if value.get().starts_with('"') => string.check(value),
            Self::StringOr(_, other) => other.check(value),
            Self::List(shape) => value.deserialize_seq(Items(shape)).map_err(malformed)?,
            Self::Object(fields) => fields.check(&value.deserialize_map(Members).map_err(malformed)?),
            Self::Typed(kinds) => {
                let mut object = value.deserialize_map(Members).map_err(malformed)?;
                let kind = object.remove("type").map(|kind| serde_json::from_str::<Option<String>>(kind.get()));
                let kind = kind.transpose().map_err(malformed)?.flatten().unwrap_or_default();
                let known = kinds.iter().find(|(known, _)| *known == kind);
                known.ok_or_else(|| Mismatch::new(Cause::Type(quotable(&kind).into())))?.1.check(&object)
            }
        }
    }
}

struct Items(&'static Shape);

impl<'de> Visitor<'de> for Items {
    type Value = Result<(), Mismatch>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let (mut checked, mut index) = (Ok(()), 0);
        // The parser wants the list read to its end.
        while let Some(item) = items.next_element::<&RawValue>()? {
            checked =
                checked.and_then(|()| self.0.check(item).map_err(|mismatch| mismatch.within(&format!("[{index}]"))));
            index += 1;
        }
        Ok(checked)
    }
}

/// Reads an object whose names every server reads alike.
pub struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = BTreeMap<String, &'de RawValue>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut fields = BTreeMap::new();
        while let Some((name, value)) = map.next_entry::<String, _>()? {
            // Some servers would take `Model` for `model`, and they differ in which of two equal names counts.
            let is_odd = name.contains(|c: char| !c.is_ascii() || c.is_ascii_uppercase());
            if fields.len() == MAX_FIELDS || is_odd || fields.insert(name, value).is_some() {
                return Err(A::Error::custom("its fields are too many, repeated, or not named in small letters"));
            }
        }
        Ok(fields)
    }
}
