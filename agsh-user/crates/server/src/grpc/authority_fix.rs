//! Lets clients built on gRPC's C core (Python, C++, Ruby) connect to the Unix socket with default options.
//!
//! They send the socket's percent-encoded path as `:authority`, and the h2 crate resets a stream whose authority
//! contains `%`. agsh does not use that header, so this module tracks the client's HTTP/2 frames (RFC 9113) and HPACK
//! fields (RFC 7541), and replaces each non-alphanumeric byte of the value with `-` before h2 reads it. No length
//! changes, so the HPACK tables of both sides stay in sync. It validates nothing: h2 still checks all the input.

const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
const PRIORITY_BYTES: usize = 5;
const NAME: &[u8] = b":authority";
/// The index of `:authority` in HPACK's static table.
const NAME_INDEX: usize = 1;

/// A streaming parser for one connection. It must see every byte from the first, in chunks of any size.
pub(crate) struct AuthorityRewriter {
    /// This field and the next three describe the rest of the current frame, in wire order: the pad length byte, bytes
    /// to skip, bytes of the header block, and bytes of padding.
    pad_length_is_next: bool,
    before_block: usize,
    block: usize,
    after_block: usize,
    /// The bytes of the next frame's header that have arrived so far.
    header: Vec<u8>,
    field: Field,
}

impl Default for AuthorityRewriter {
    fn default() -> Self {
        let header = Vec::with_capacity(FRAME_HEADER_BYTES);
        Self {
            pad_length_is_next: false,
            before_block: PREFACE_BYTES,
            block: 0,
            after_block: 0,
            header,
            field: Field::Start,
        }
    }
}

impl AuthorityRewriter {
    pub(crate) fn rewrite(&mut self, bytes: &mut [u8]) {
        for byte in bytes {
            if self.pad_length_is_next {
                self.pad_length_is_next = false;
                self.after_block = self.block.min((*byte).into());
                self.block -= self.after_block;
            } else if self.before_block > 0 {
                self.before_block -= 1;
            } else if self.block > 0 {
                self.block -= 1;
                self.field = self.field.after(byte);
            } else if self.after_block > 0 {
                self.after_block -= 1;
            } else {
                self.header.push(*byte);
                if let [high, middle, low, kind, flags, _, _, _, _] = self.header[..] {
                    self.header.clear();
                    let length = usize::from(high) << 16 | usize::from(middle) << 8 | usize::from(low);
                    self.start_frame(length, kind, flags);
                }
            }
        }
    }

    fn start_frame(&mut self, length: usize, kind: u8, flags: u8) {
        match kind {
            HEADERS => {
                self.pad_length_is_next = flags & PADDED != 0;
                self.before_block = if flags & PRIORITY == 0 { 0 } else { PRIORITY_BYTES };
                self.block = length.saturating_sub(self.before_block + usize::from(self.pad_length_is_next));
                self.field = Field::Start;
            }
            CONTINUATION => self.block = length,
            _ => self.before_block = length,
        }
    }
}

/// The parser's position within a header field. `is_authority` is true while everything so far matches an `:authority`
/// field that is not Huffman-coded.
#[derive(Clone, Copy)]
enum Field {
    Start,
    Number { of: Number, value: usize, shift: u32 },
    NameLength,
    Name { left: usize, is_authority: bool },
    ValueLength { is_authority: bool },
    Value { left: usize, is_authority: bool },
}

/// What an HPACK variable-length integer encodes.
#[derive(Clone, Copy)]
enum Number {
    /// The index of a complete field, or a table size update. No name or value follows either.
    Alone,
    NameIndex,
    NameLength {
        is_authority: bool,
    },
    ValueLength {
        is_authority: bool,
    },
}

impl Field {
    fn after(self, byte: &mut u8) -> Self {
        // In the first byte of a length, the top bit marks Huffman coding. In the later bytes of an integer, it is the
        // continuation bit.
        let top_is_clear = *byte & 0x80 == 0;
        match self {
            Self::Start => match *byte {
                0x80.. => Number::Alone.begin(*byte, 0x7f),
                0x40..0x80 => Number::NameIndex.begin(*byte, 0x3f),
                0x20..0x40 => Number::Alone.begin(*byte, 0x1f),
                0x00..0x20 => Number::NameIndex.begin(*byte, 0x0f),
            },
            Self::Number { of, value, shift } => {
                let value = value.saturating_add(usize::from(*byte & 0x7f).checked_shl(shift).unwrap_or(0));
                if top_is_clear { of.end(value) } else { Self::Number { of, value, shift: shift.saturating_add(7) } }
            }
            Self::NameLength => Number::NameLength { is_authority: top_is_clear }.begin(*byte, 0x7f),
            Self::Name { left, is_authority } => Self::name(left - 1, is_authority && NAME[NAME.len() - left] == *byte),
            Self::ValueLength { is_authority } => {
                Number::ValueLength { is_authority: is_authority && top_is_clear }.begin(*byte, 0x7f)
            }
            Self::Value { left, is_authority } => {
                if is_authority && !byte.is_ascii_alphanumeric() {
                    *byte = b'-';
                }
                Self::value(left - 1, is_authority)
            }
        }
    }

    fn name(left: usize, is_authority: bool) -> Self {
        if left == 0 { Self::ValueLength { is_authority } } else { Self::Name { left, is_authority } }
    }

    fn value(left: usize, is_authority: bool) -> Self {
        if left == 0 { Self::Start } else { Self::Value { left, is_authority } }
    }
}

impl Number {
    fn begin(self, byte: u8, mask: u8) -> Field {
        let value = usize::from(byte & mask);
        if byte & mask == mask { Field::Number { of: self, value, shift: 0 } } else { self.end(value) }
    }

    fn end(self, value: usize) -> Field {
        match self {
            Self::Alone => Field::Start,
            Self::NameIndex if value == 0 => Field::NameLength,
            Self::NameIndex => Field::ValueLength { is_authority: value == NAME_INDEX },
            Self::NameLength { is_authority } => Field::name(value, is_authority && value == NAME.len()),
            Self::ValueLength { is_authority } => Field::value(value, is_authority),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&u32::try_from(payload.len()).unwrap().to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
    }

    /// Builds a client's byte stream, with `mark` at each position that must be rewritten and `%` at positions that
    /// must not be.
    fn connection(mark: u8) -> Vec<u8> {
        let named = [b"\x40\x0a:authority\x03a".as_slice(), &[mark], b"b"].concat();
        let long = [b"\x01\x7f\x49".as_slice(), &[mark; 200]].concat();
        let others = b"\x3f\xe1\x1f\x83\x00\x0a:authoritx\x01%\x44\x02/%\x41\x82%%";
        let padded = [b"\x03\x41\x02%%%".as_slice(), others, &named[..5], b"\x41\x01%"].concat();
        [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
            frame(HEADERS, 0, &[&named[..], others, &long].concat()),
            frame(0, 0, b"\x41\x01%"),
            frame(HEADERS, PADDED | PRIORITY, &padded),
            frame(CONTINUATION, 0, &named[5..]),
        ]
        .concat()
    }

    #[test]
    fn only_the_authority_changes_however_the_bytes_are_split() {
        for size in 1..=connection(b'%').len() {
            let mut rewriter = AuthorityRewriter::default();
            let mut bytes = connection(b'%');
            for piece in bytes.chunks_mut(size) {
                rewriter.rewrite(piece);
            }
            assert_eq!(bytes, connection(b'-'), "in pieces of {size}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_garbled_header_block_does_not_reach_into_the_next_frame(block: Vec<u8>) {
            let data = frame(0, 0, b"\x41\x01%");
            let mut bytes = [vec![0; PREFACE_BYTES], frame(HEADERS, 0, &block), data.clone()].concat();
            AuthorityRewriter::default().rewrite(&mut bytes);
            prop_assert!(bytes.ends_with(&data));
        }
    }
}
