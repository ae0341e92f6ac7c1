//! Reads just enough of git's index to tell whether two versions stage the same thing.
//!
//! `git status` rewrites the index to refresh its cached file times, and shell prompts and editors run it all the time.

use agsh_base::hash::Sha256;

use crate::state::Digest;

const HEADER_BYTES: usize = 12;
/// An entry starts with ten 32-bit fields of `stat` data, of which only the mode is staged.
const STAT_BYTES: usize = 40;
const MODE: std::ops::Range<usize> = 24..28;
const FLAG_EXTENDED: u16 = 0x4000;
const NAME_LENGTH_MASK: u16 = 0xfff;
/// The sizes of an object id with SHA-1 and with SHA-256. The index does not say which it has.
const ID_SIZES: [usize; 2] = [20, 32];

/// Returns a hash of each entry's mode, object, flags and path, or `None` if `index` is not a complete index.
pub(crate) fn staged(index: &[u8]) -> Option<Digest> {
    ID_SIZES.into_iter().find_map(|id_bytes| hash_entries(index, id_bytes))
}

fn hash_entries(index: &[u8], id_bytes: usize) -> Option<Digest> {
    let number = |at: usize| Some(u32::from_be_bytes(*index.get(at..)?.first_chunk()?));
    let version = number(4).filter(|version| index.starts_with(b"DIRC") && (2..=4).contains(version))?;
    let mut rest = index.get(HEADER_BYTES..)?;
    let mut hash = Sha256::default();
    let mut name_bytes = 0_usize;
    for _ in 0..number(8)? {
        let flags = u16::from_be_bytes(*rest.get(STAT_BYTES + id_bytes..)?.first_chunk()?);
        let mut at = STAT_BYTES + id_bytes + if flags & FLAG_EXTENDED == 0 { 2 } else { 4 };
        // Version 4 says how many bytes to drop from the previous path, and then what to append. That is hashed as it
        // stands, since the whole paths can be far longer than the file.
        let dropped = if version == 4 { read_varint(rest, &mut at)? } else { name_bytes };
        let end = at + rest.get(at..)?.iter().position(|&byte| byte == 0)?;
        name_bytes = name_bytes.checked_sub(dropped)? + (end - at);
        if name_bytes == 0 || name_bytes.min(NAME_LENGTH_MASK.into()) != usize::from(flags & NAME_LENGTH_MASK) {
            return None;
        }
        hash.update(rest.get(MODE)?);
        hash.update(rest.get(STAT_BYTES..=end)?);
        rest = rest.get(if version == 4 { end + 1 } else { (end + 1).next_multiple_of(8) }..)?;
    }
    // A split index keeps most of its entries in another file.
    if rest.starts_with(b"link") { None } else { Some(Digest(hash.finish())) }
}

/// Reads git's variable-length number, in which each further byte also adds one.
fn read_varint(bytes: &[u8], at: &mut usize) -> Option<usize> {
    let mut value = 0_usize;
    loop {
        let byte = *bytes.get(*at)?;
        *at += 1;
        value |= usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}
