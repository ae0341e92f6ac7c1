//! Reads struct layouts and hook signatures from the kernel's BTF. aya parses BTF too, but keeps
//! members private.

use std::collections::HashMap;
use std::ops::Range;

use agsh_base::error::{Error, Result};

/// A function that a kernel has only if it never skips an LSM program that is already running on the processor. It
/// came with that fix, which is in 6.1.54, 6.2, and later updates of RHEL 9's 5.14.
pub(crate) const RECURSION_FIX_MARKER: &str = "bpf_trampoline_enter";

// Values of `BTF_KIND_*`.
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FUNC: u32 = 12;
/// Only functions with these prefixes are indexed. The kernel has tens of thousands of others.
const FUNCTION_PREFIXES: [&str; 3] = ["bpf_lsm_", "security_", RECURSION_FIX_MARKER];
/// No kernel nests typedefs and anonymous members deeper than this. The limit ends the search in a cyclic type.
const MAX_NESTING: usize = 16;
/// How many members one lookup may visit. Even within [`MAX_NESTING`], types that share members can expand to billions.
const MAX_MEMBERS: usize = 10_000;

pub(crate) struct Btf<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    /// Where each type starts in `types`, by id. Id 0 is `void`.
    starts: Vec<usize>,
    /// The id of each struct, and of each function with one of the [`FUNCTION_PREFIXES`], by kind and name.
    named: HashMap<(u32, &'a [u8]), u32>,
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The fixed-size header of a type, which is the kernel's `struct btf_type`.
struct Type {
    start: usize,
    name: u32,
    kind: u32,
    members: usize,
    has_bit_fields: bool,
    /// For a typedef, a qualifier or a function, the id of the type that it refers to.
    target: u32,
}

impl<'a> Btf<'a> {
    pub(crate) fn of_kernel(bytes: &'a [u8]) -> Result<Self> {
        Self::parse(bytes).ok_or_else(|| Error::new("the kernel's BTF is of a form that agsh cannot read"))
    }

    /// Returns `None` for anything that is not BTF in this machine's byte order.
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        if u16::from_ne_bytes(*bytes.first_chunk()?) != 0xeb9f {
            return None;
        }
        let body = bytes.get(word(bytes, 4)? as usize..)?;
        let section = |at| body.get(word(bytes, at)? as usize..)?.get(..word(bytes, at + 4)? as usize);
        let mut btf =
            Self { types: section(8)?, strings: section(16)?, starts: vec![usize::MAX], named: HashMap::new() };
        let mut start = 0;
        while start < btf.types.len() {
            let id = u32::try_from(btf.starts.len()).ok()?;
            btf.starts.push(start);
            let found = btf.by_id(id)?;
            let rest = btf.strings.get(found.name as usize..)?;
            let is_wanted = || FUNCTION_PREFIXES.iter().any(|start| rest.starts_with(start.as_bytes()));
            if found.kind == STRUCT || (found.kind == FUNC && is_wanted()) {
                let name = btf.string(found.name)?;
                btf.named.entry((found.kind, name)).or_insert(id);
            }
            start += 12 + trailing_bytes(&found)?;
        }
        Some(btf)
    }

    fn by_id(&self, id: u32) -> Option<Type> {
        let start = *self.starts.get(id as usize)?;
        let name = word(self.types, start)?;
        let info = word(self.types, start + 4)?;
        let target = word(self.types, start + 8)?;
        let kind = info >> 24 & 0x7f;
        let members = (info & 0xff_ffff) as usize;
        Some(Type { start, name, kind, members, has_bit_fields: info >> 31 == 1, target })
    }

    fn string(&self, offset: u32) -> Option<&'a [u8]> {
        self.strings.get(offset as usize..)?.split(|&byte| byte == 0).next()
    }

    /// The id of a function, if this kernel has it.
    pub(crate) fn function(&self, name: &str) -> Option<u32> {
        self.named.get(&(FUNC, name.as_bytes())).copied()
    }

    /// How many arguments a function takes.
    pub(crate) fn argument_count(&self, function: &str) -> Option<u64> {
        let declaration = self.by_id(self.function(function)?)?;
        let prototype = self.by_id(declaration.target)?;
        Some(prototype.members as u64)
    }

    /// Returns the value of a constant of any enum. This is a linear search through all types.
    pub(crate) fn enumerator(&self, name: &str) -> Option<u32> {
        let enums = (1..).map_while(|id| self.by_id(id)).filter(|found| found.kind == ENUM);
        let mut places = enums.flat_map(|found| (0..found.members).map(move |index| found.start + 12 + 8 * index));
        let place = places.find(|&at| word(self.types, at).and_then(|it| self.string(it)) == Some(name.as_bytes()))?;
        word(self.types, place + 4)
    }

    /// The offset in bytes of a member, which is named as for [`Self::bit_offset`].
    pub(crate) fn byte_offset(&self, path: &str) -> Option<u64> {
        self.bit_offset(path).map(|bits| bits / 8)
    }

    /// The offset in bits of `struct.member` or `struct.member.member`.
    pub(crate) fn bit_offset(&self, path: &str) -> Option<u64> {
        let mut names = path.split('.');
        let mut id = *self.named.get(&(STRUCT, names.next()?.as_bytes()))?;
        let mut offset = 0;
        for name in names {
            let (member_type, member_offset) = self.member(id, name.as_bytes(), MAX_NESTING, &mut (0..MAX_MEMBERS))?;
            id = member_type;
            offset += member_offset;
        }
        Some(offset)
    }

    /// Returns the type id and the bit offset of a member, which may lie within anonymous structs and unions. Each
    /// member that is visited takes one item from `budget`.
    fn member(&self, id: u32, name: &[u8], depth: usize, budget: &mut Range<usize>) -> Option<(u32, u64)> {
        let owner = self.by_id(id)?;
        let depth = depth.checked_sub(1)?;
        match owner.kind {
            STRUCT | UNION => {}
            // Typedef, volatile, const, restrict and type tag.
            8..=11 | 18 => return self.member(owner.target, name, depth, budget),
            _ => return None,
        }
        (0..owner.members).find_map(|index| {
            budget.next()?;
            let field = |at: usize| word(self.types, owner.start + 12 * (index + 1) + at);
            let member_name = field(0)?;
            let member_type = field(4)?;
            let offset = u64::from(if owner.has_bit_fields { field(8)? & 0xff_ffff } else { field(8)? });
            if member_name == 0 {
                self.member(member_type, name, depth, budget).map(|(id, more)| (id, offset + more))
            } else {
                (self.string(member_name)? == name).then_some((member_type, offset))
            }
        })
    }
}

/// Returns the size of the data after a type's header, or `None` for an unknown kind, which cannot be skipped.
fn trailing_bytes(found: &Type) -> Option<usize> {
    Some(match found.kind {
        // Pointer, forward declaration, typedef, qualifiers, function, float and type tag.
        2 | 7..=12 | 16 | 18 => 0,
        // Integer, variable and declaration tag.
        1 | 14 | 17 => 4,
        // Array.
        3 => 12,
        // Enum and function prototype.
        ENUM | 13 => 8 * found.members,
        // Struct, union, data section and 64-bit enum.
        STRUCT | UNION | 15 | 19 => 12 * found.members,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `struct s { int a; union { int b: 3; }; }` with `b` at bit 5 of the union, a hook of two arguments, and
    /// `enum { a = 4, b = 9 }`.
    pub(crate) fn sample() -> Vec<u8> {
        let strings = b"\0s\0a\0b\0bpf_lsm_hook\0";
        let types: [&[u32]; 6] = [
            &[0, 1 << 24, 4, 32],
            &[0, 1 << 31 | UNION << 24 | 1, 4, 5, 1, 3 << 24 | 5],
            &[1, STRUCT << 24 | 2, 8, 3, 1, 0, 0, 2, 32],
            &[0, 13 << 24 | 2, 1, 0, 1, 0, 1],
            &[7, FUNC << 24, 4],
            &[0, ENUM << 24 | 2, 4, 3, 4, 5, 9],
        ];
        file(&types, strings)
    }

    fn file(types: &[&[u32]], strings: &[u8]) -> Vec<u8> {
        let len = u32::try_from(types.concat().len() * 4).unwrap();
        let header = [0x0001_eb9f, 24, 0, len, len, u32::try_from(strings.len()).unwrap()];
        header
            .iter()
            .chain(&types.concat())
            .flat_map(|word| word.to_ne_bytes())
            .chain(strings.iter().copied())
            .collect()
    }

    #[test]
    fn members_are_found_through_anonymous_unions() {
        let bytes = sample();
        let btf = Btf::parse(&bytes).unwrap();
        assert_eq!([btf.bit_offset("s.a"), btf.bit_offset("s.b"), btf.bit_offset("s.c")], [Some(0), Some(37), None]);
        assert_eq!([btf.argument_count("bpf_lsm_hook"), btf.argument_count("bpf_lsm_other")], [Some(2), None]);
        assert_eq!(["a", "b", "s"].map(|name| btf.enumerator(name)), [Some(4), Some(9), None]);
    }

    #[test]
    fn a_lookup_in_a_struct_that_contains_itself_many_times_ends() {
        let bytes = file(&[&[1, STRUCT << 24 | 0xff, 8], &[0, 1, 0].repeat(0xff)], b"\0s\0");
        assert_eq!(Btf::parse(&bytes).unwrap().bit_offset("s.a"), None);
    }

    #[test]
    fn a_truncated_file_is_refused_and_a_damaged_one_never_panics() {
        let bytes = sample();
        for at in 0..bytes.len() {
            assert!(Btf::parse(&bytes[..at]).is_none());
            for value in [0, 2, 3, 0x7f, 0xff] {
                let mut damaged = bytes.clone();
                damaged[at] = value;
                let _ = Btf::parse(&damaged)
                    .map(|btf| (btf.bit_offset("s.b"), btf.argument_count("bpf_lsm_hook"), btf.enumerator("b")));
            }
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    fn answers(bytes: &[u8]) -> Option<[Option<u64>; 6]> {
        let btf = Btf::parse(bytes)?;
        let [a, b, inner, absent] = ["s.a", "s.b", "s.a.b", "s.\0"].map(|path| btf.bit_offset(path));
        Some([a, b, inner, absent, btf.argument_count("bpf_lsm_hook"), btf.enumerator("b").map(u64::from)])
    }

    /// An impossible name is never found, and bytes appended after the two sections change no answer.
    #[test]
    fn btf() {
        agsh_fuzz::run(&[tests::sample()], "\0\0\0\0 \x02\0\0\0 \x03\0\0\0 \0\0\0\x08 bpf_lsm_", |input| {
            let Some(found) = answers(input) else { return };
            assert_eq!(found[3], None);
            assert_eq!(answers(&[input, b"a\0more"].concat()), Some(found));
        });
    }
}
