//! Reads struct layouts and hook signatures from the kernel's BTF. aya parses BTF too, but keeps
//! members private.

use std::collections::HashMap;
use std::ops::Range;

use agsh_base::error::{Error, Result};

use crate::attachment::SIGN_OF_NO_SKIPPING;

const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FUNC: u32 = 12;
/// How the names of the functions that can be looked up start. The kernel has tens of thousands of others.
const FUNCTIONS: [&str; 3] = ["bpf_lsm_", "security_", SIGN_OF_NO_SKIPPING];
/// Typedefs and anonymous members nest no deeper than this in any kernel. A cycle would.
const MAX_NESTING: usize = 16;
/// Members looked at for one name. Within that depth, types that share their members can still have billions.
const MAX_MEMBERS: usize = 10_000;

pub(crate) struct Btf<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    /// Where each type starts in `types`, by id. Id 0 is `void`.
    starts: Vec<usize>,
    /// The ids of structs and of [`FUNCTIONS`].
    named: HashMap<(u32, &'a [u8]), u32>,
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The fixed part of a type.
struct Type {
    start: usize,
    name: u32,
    kind: u32,
    members: usize,
    has_bit_fields: bool,
    /// For a typedef, a qualifier or a function, what it refers to.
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
            let is_wanted = || FUNCTIONS.iter().any(|start| rest.starts_with(start.as_bytes()));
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
        let (info, target) = (word(self.types, start + 4)?, word(self.types, start + 8)?);
        let (kind, members) = (info >> 24 & 0x7f, (info & 0xff_ffff) as usize);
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
    pub(crate) fn arguments(&self, function: &str) -> Option<u64> {
        Some(self.by_id(self.by_id(self.function(function)?)?.target)?.members as u64)
    }

    /// The value of a constant of any enum. It goes through all types.
    pub(crate) fn enumerator(&self, name: &str) -> Option<u32> {
        let enums = (1..).map_while(|id| self.by_id(id)).filter(|found| found.kind == ENUM);
        let mut places = enums.flat_map(|found| (0..found.members).map(move |index| found.start + 12 + 8 * index));
        let place = places.find(|&at| word(self.types, at).and_then(|it| self.string(it)) == Some(name.as_bytes()))?;
        word(self.types, place + 4)
    }

    /// The offset in bits of `struct.member` or `struct.member.member`.
    pub(crate) fn bit_offset(&self, path: &str) -> Option<u64> {
        let mut names = path.split('.');
        let id = *self.named.get(&(STRUCT, names.next()?.as_bytes()))?;
        let found = names.try_fold((id, 0), |(id, offset), name| {
            self.member(id, name.as_bytes(), MAX_NESTING, &mut (0..MAX_MEMBERS)).map(|(id, more)| (id, offset + more))
        });
        found.map(|(_, offset)| offset)
    }

    /// The type and bit offset of a member, which may lie within anonymous structs and unions.
    fn member(&self, id: u32, name: &[u8], depth: usize, budget: &mut Range<usize>) -> Option<(u32, u64)> {
        let (owner, depth) = (self.by_id(id)?, depth.checked_sub(1)?);
        match owner.kind {
            STRUCT | UNION => {}
            // Typedef, volatile, const, restrict and type tag.
            8..=11 | 18 => return self.member(owner.target, name, depth, budget),
            _ => return None,
        }
        (0..owner.members).find_map(|index| {
            budget.next()?;
            let field = |at: usize| word(self.types, owner.start + 12 * (index + 1) + at);
            let (member_name, member_type) = (field(0)?, field(4)?);
            let offset = u64::from(if owner.has_bit_fields { field(8)? & 0xff_ffff } else { field(8)? });
            if member_name == 0 {
                self.member(member_type, name, depth, budget).map(|(id, more)| (id, offset + more))
            } else {
                (self.string(member_name)? == name).then_some((member_type, offset))
            }
        })
    }
}

/// The size of what follows a type's fixed part. A kind that is unknown here cannot be skipped.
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
        // Also data section and 64-bit enum.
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
        assert_eq!([btf.arguments("bpf_lsm_hook"), btf.arguments("bpf_lsm_other")], [Some(2), None]);
        assert_eq!(["a", "b", "s"].map(|name| btf.enumerator(name)), [Some(4), Some(9), None]);
    }

    #[test]
    fn a_struct_that_holds_itself_many_times_is_given_up_on() {
        let bytes = file(&[&[1, STRUCT << 24 | 0xff, 8], &[0, 1, 0].repeat(0xff)], b"\0s\0");
        assert_eq!(Btf::parse(&bytes).unwrap().bit_offset("s.a"), None);
    }

    #[test]
    fn a_cut_file_is_refused_and_a_damaged_one_never_panics() {
        let bytes = sample();
        for at in 0..bytes.len() {
            assert!(Btf::parse(&bytes[..at]).is_none());
            for value in [0, 2, 3, 0x7f, 0xff] {
                let mut damaged = bytes.clone();
                damaged[at] = value;
                let _ = Btf::parse(&damaged)
                    .map(|btf| (btf.bit_offset("s.b"), btf.arguments("bpf_lsm_hook"), btf.enumerator("b")));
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
        Some([a, b, inner, absent, btf.arguments("bpf_lsm_hook"), btf.enumerator("b").map(u64::from)])
    }

    /// A name that cannot be there is not found, and nothing outside the two sections is read.
    #[test]
    fn btf() {
        agsh_fuzz::run(&[tests::sample()], "\0\0\0\0 \x02\0\0\0 \x03\0\0\0 \0\0\0\x08 bpf_lsm_", |input| {
            let Some(found) = answers(input) else { return };
            assert_eq!(found[3], None);
            assert_eq!(answers(&[input, b"a\0more"].concat()), Some(found));
        });
    }
}
