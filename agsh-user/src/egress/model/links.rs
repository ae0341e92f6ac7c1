//! Finds a link in a conversation that the server would fetch. It reads as it goes, and so holds nothing.

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// A picture, a sound or a file may still come within the request, as a `data:` URL.
pub fn has_none(conversation: &RawValue) -> bool {
    Walk { is_link: false }.deserialize(conversation).is_ok()
}

#[derive(Clone, Copy)]
struct Walk {
    /// Whether the value's key says that it is one.
    is_link: bool,
}

impl<'de> DeserializeSeed<'de> for Walk {
    type Value = ();

    fn deserialize<D: serde::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! pass {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $kind)?) -> Result<(), E> {
            Ok(())
        })*
    };
}

impl<'de> Visitor<'de> for Walk {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("JSON")
    }

    pass!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        if self.is_link && !text.starts_with("data:") { Err(E::custom("a link")) } else { Ok(()) }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some(key) = fields.next_key::<String>()?.map(|key| key.to_lowercase()) {
            fields.next_value_seed(Self { is_link: key.ends_with("url") || key.ends_with("uri") })?;
        }
        Ok(())
    }
}
