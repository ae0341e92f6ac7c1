//! Counts the values in a message without building them. A value that takes two bytes on the wire can take hundreds in
//! memory, so a limit on bytes alone does not bound the cost of an untrusted message.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// Fails as soon as the input has more than `limit` values. Lists, maps and map keys count as values too.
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
        self.seen.set(self.seen.get() + 1);
        if self.seen.get() > self.limit {
            return Err(Error::custom(format_args!("over the limit of {} values", self.limit)));
        }
        reader.deserialize_any(self)
    }
}

macro_rules! ignore_scalars {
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

    ignore_scalars!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));
    ignore_scalars!(visit_str(&str), visit_bytes(&[u8]));

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while map.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }
}
