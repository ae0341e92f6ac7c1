//! Counts the values in a message without making them. One of two bytes can take hundreds once it is made, so a
//! limit on bytes does not bound what a stranger's message costs.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// Fails at the first value beyond `limit`. Lists, maps and keys are values too.
pub fn at_most<'de, D: Deserializer<'de>>(limit: usize, reader: D) -> Result<(), D::Error> {
    Counter { seen: &Cell::new(0), limit }.deserialize(reader)
}

#[derive(Clone, Copy)]
struct Counter<'a> {
    seen: &'a Cell<usize>,
    limit: usize,
}

impl<'de> DeserializeSeed<'de> for Counter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        if self.seen.replace(self.seen.get() + 1) == self.limit {
            return Err(Error::custom(format_args!("over the limit of {} values", self.limit)));
        }
        reader.deserialize_any(self)
    }
}

macro_rules! pass_over {
    ($($method:ident($($type:ty)?)),*) => {
        $(fn $method<E: Error>(self $(, _: $type)?) -> Result<(), E> {
            Ok(())
        })*
    };
}

impl<'de> Visitor<'de> for Counter<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a value")
    }

    pass_over!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));
    pass_over!(visit_str(&str), visit_bytes(&[u8]));

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while map.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }
}
