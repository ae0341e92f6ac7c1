//! Masks secrets in the data that a server sends back.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};
use std::sync::Arc;

use agsh_api::token::MIN_BYTES;
use agsh_base::error::{Context as _, Result};
use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, Match, MatchKind};
use base64::Engine as _;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

/// Replaces each byte of a secret. The length does not change, so `Content-Length` and any framing stay valid.
const MASK: u8 = b'*';
/// A stream's holdback limit is rounded up to a multiple of this, so that it reveals little about a secret's length.
const HOLDBACK_UNIT: usize = 256;

/// The most bytes by which two matches may overlap and both be found. It also bounds how often a byte is searched
/// again.
const MAX_OVERLAP: usize = 16;
/// The bytes that URL libraries percent-encode: all but the unreserved characters of RFC 3986.
pub(crate) const UNRESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// A value of at least this length does not occur in a text by chance.
const DISTINCTIVE_BYTES: usize = 16;
/// A value of at least this length does not occur in a text by chance, unless it consists only of letters.
const DISTINCTIVE_MIXED_BYTES: usize = 12;

/// Whether any occurrence of `value` must be the secret. An occurrence of `admin` or `1234` could be ordinary data.
pub fn is_distinctive(value: &str) -> bool {
    value.len() >= DISTINCTIVE_BYTES
        || (value.len() >= DISTINCTIVE_MIXED_BYTES && !value.chars().all(char::is_alphabetic))
}

/// A summary of the matches that were masked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Found {
    pub count: u64,
    /// Whether any match could have been ordinary data, because its secret is not distinctive.
    pub is_ambiguous: bool,
}

impl AddAssign for Found {
    fn add_assign(&mut self, more: Self) {
        self.count += more.count;
        self.is_ambiguous |= more.is_ambiguous;
    }
}

pub struct Scrubber {
    encodings: AhoCorasick,
    /// For each pattern of `encodings`, whether its secret is not distinctive.
    is_ambiguous: Vec<bool>,
    /// The most bytes that a [`Stream`] holds back. It is at least the length of the longest pattern.
    holdback: usize,
}

/// Returns the encodings in which servers commonly echo a value. None contains a control character, since no secret
/// does.
fn encodings(value: &str) -> Vec<String> {
    let json = serde_json::Value::from(value).to_string();
    let json = &json[1..json.len() - 1];
    let html = value.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;");
    let url = utf8_percent_encode(value, UNRESERVED).to_string();
    let mut all = vec![
        value.into(),
        value.to_ascii_lowercase(),
        value.to_ascii_uppercase(),
        hex::encode(value),
        hex::encode_upper(value),
    ];
    all.extend([json.into(), json.replace('/', "\\/"), json.replace('=', "\\u003d").replace('+', "\\u002B")]);
    all.push(json.replace('&', "\\u0026").replace('<', "\\u003c").replace('>', "\\u003e"));
    all.extend([
        json.replace('+', "\\u002B"),
        json.replace('+', "\\u002b"),
        json.replace('+', "\\u002b").replace('/', "\\/"),
    ]);
    all.extend([
        html.replace('\'', "&#x27;"),
        html.replace('\'', "&#39;").replace('+', "&#43;"),
        html.replace('+', "&#x2B;"),
    ]);
    all.extend([
        html.replace('/', "&#x2F;"),
        html.replace('/', "&#x2F;").replace('=', "&#x3D;"),
        html.replace('\'', "&#39;"),
        html,
    ]);
    all.push(
        url.split('%')
            .enumerate()
            .map(|(index, part)| match part.split_at_checked(2) {
                Some((digits, rest)) if index > 0 => format!("%{}{rest}", digits.to_ascii_lowercase()),
                _ => part.into(),
            })
            .collect(),
    );
    all.extend([
        url.replace("%20", "+"),
        url.replace("%2F", "/"),
        url.replace("%2F", "/").replace("%3A", ":"),
        url.replace('%', "%25"),
        url,
    ]);
    // Within a longer base64 text, the value can start at any of the three offsets in a group. The characters at either
    // end also depend on the neighbouring bytes, so they are left out.
    for (before, shared) in [(0, 0), (1, 2), (2, 3)] {
        let bytes = [&[0; 2][..before], value.as_bytes()].concat();
        all.extend(
            [STANDARD_NO_PAD, URL_SAFE_NO_PAD].map(|engine| engine.encode(&bytes)[shared..bytes.len() * 4 / 3].into()),
        );
    }
    all
}

impl Scrubber {
    /// Builds a scrubber for `values`, each of which must have at least [`MIN_BYTES`] bytes.
    pub fn new<'a>(values: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let mut all = BTreeMap::new();
        for value in values {
            let long_enough = encodings(value).into_iter().filter(|text| text.len() >= MIN_BYTES);
            all.extend(long_enough.map(|text| (text, !is_distinctive(value))));
        }
        let encodings = AhoCorasick::builder()
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .match_kind(MatchKind::LeftmostLongest)
            .build(all.keys())
            .context("cannot prepare to scrub replies")?;
        let holdback = encodings.max_pattern_len().next_multiple_of(HOLDBACK_UNIT);
        Ok(Self { encodings, is_ambiguous: all.into_values().collect(), holdback })
    }

    /// Returns the ranges of a complete text that hold secrets.
    pub fn find(&self, text: &[u8]) -> Vec<Range<usize>> {
        self.matches(text).map(|found| found.range()).collect()
    }

    /// Returns all matches. Each search starts inside the previous match, so that overlapping matches are found too.
    fn matches(&self, text: &[u8]) -> impl Iterator<Item = Match> {
        std::iter::successors(self.encodings.find(text), move |last| {
            let from = (last.start() + 1).max(last.end().saturating_sub(MAX_OVERLAP));
            self.encodings.find(Input::new(text).range(from..))
        })
    }

    /// Returns a complete text with its secrets masked, and a summary of the matches.
    pub fn scrub(&self, text: &[u8]) -> (Vec<u8>, Found) {
        let (clean, found, _) = self.scrub_start(text, text.len(), 0);
        (clean, found)
    }

    /// Scrubs `text[..cut]`. The first `masked` bytes are the tail of a match from an earlier call. The third result is
    /// how far the last match extends past `cut`.
    fn scrub_start(&self, text: &[u8], cut: usize, mut masked: usize) -> (Vec<u8>, Found, usize) {
        let mut clean = text[..cut].to_vec();
        let mut all = Found::default();
        clean[..masked.min(cut)].fill(MASK);
        for found in self.matches(text).take_while(|found| found.start() < cut) {
            let is_new = found.start() >= masked;
            all += Found {
                count: is_new.into(),
                is_ambiguous: found.end() > masked && self.is_ambiguous[found.pattern()],
            };
            clean[found.start()..found.end().min(cut)].fill(MASK);
            masked = masked.max(found.end());
        }
        (clean, all, masked.saturating_sub(cut))
    }
}

/// Scrubs a body that arrives in chunks.
///
/// A secret can span chunks, so some bytes must be held back. Holding back only what looks like a prefix of a secret
/// would be an oracle: a run that controls a server could learn the secret one byte at a time. The stream therefore
/// always holds back the end of the last unfinished line, whatever it contains.
pub struct Stream {
    scrubber: Arc<Scrubber>,
    held: Vec<u8>,
    masked: usize,
}

impl Stream {
    pub fn new(scrubber: Arc<Scrubber>) -> Self {
        Self { scrubber, held: Vec::new(), masked: 0 }
    }

    /// Adds a chunk. Returns the scrubbed bytes that can be forwarded now, and a summary of the matches in them.
    pub fn push(&mut self, piece: &[u8], is_last: bool) -> (Vec<u8>, Found) {
        self.held.extend_from_slice(piece);
        let most = if is_last { 0 } else { self.scrubber.holdback };
        let cut =
            self.held.len() - self.held.iter().rev().take(most).take_while(|byte| !byte.is_ascii_control()).count();
        let (clean, found, masked) = self.scrubber.scrub_start(&self.held, cut, self.masked);
        self.masked = masked;
        self.held.drain(..cut);
        (clean, found)
    }
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::STANDARD;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn streamed(secret: &str, pieces: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let mut stream = Stream::new(Arc::new(Scrubber::new([secret]).unwrap()));
        let mut output: Vec<_> = pieces.iter().map(|piece| stream.push(piece, false).0).collect();
        output.push(stream.push(b"", true).0);
        output
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn only_secrets_are_masked_for_any_chunk_size(secret in "[xy]{4,7}", body in "([xy]{0,400}\n?){0,3}", size in 1..300_usize) {
            let pieces: Vec<_> = body.as_bytes().chunks(size).map(Vec::from).collect();
            let mut expected = body.clone().into_bytes();
            for start in (0..body.len()).filter(|&start| body[start..].starts_with(&secret)) {
                expected[start..start + secret.len()].fill(MASK);
            }
            prop_assert_eq!(streamed(&secret, &pieces).concat(), expected);
        }

        #[test]
        fn no_piece_is_changed_before_a_match_is_reported(secret in "[xy]{4,18}", body in "[xy]{0,600}", size in 1..300_usize) {
            let body = format!("{body}{secret}{body}");
            let mut stream = Stream::new(Arc::new(Scrubber::new([secret.as_str()]).unwrap()));
            let mut all = Found::default();
            let mut passed = Vec::new();
            for piece in body.as_bytes().chunks(size).chain([&[][..]]) {
                let (clean, found) = stream.push(piece, piece.is_empty());
                all += found;
                passed.extend(clean);
                prop_assert_eq!(all.count == 0, body.as_bytes().starts_with(&passed));
                prop_assert_eq!(all.is_ambiguous, all.count > 0 && secret.len() < DISTINCTIVE_BYTES);
            }
        }

        #[test]
        fn the_amount_held_back_does_not_depend_on_the_secret(secret in "[xy]{4,40}", pieces in prop::collection::vec("[xy\n]{0,9}", 0..60)) {
            let pieces: Vec<_> = pieces.into_iter().map(String::into_bytes).collect();
            let sizes = |secret| streamed(secret, &pieces).iter().map(Vec::len).collect::<Vec<_>>();
            prop_assert_eq!(sizes(&secret), sizes("another"));
        }

        #[test]
        fn a_secret_in_base64_is_masked_at_any_offset(secret in "[!-~]{12,40}", before in "[a-z]{0,5}") {
            let encoded = STANDARD.encode(format!("{before}{secret}end"));
            let (clean, found) = Scrubber::new([secret.as_str()]).unwrap().scrub(encoded.as_bytes());
            prop_assert_eq!(found.count, 1);
            prop_assert!(clean.iter().filter(|&&byte| byte != MASK).count() <= (before.len() + 3) * 4 / 3 + 6);
        }
    }

    #[test]
    fn a_secret_escaped_by_a_common_framework_is_masked() {
        let scrubber = Scrubber::new(["aB/c+D="]).unwrap();
        for text in ["aB%2fc%2bD%3d", "aB%2Fc%2BD%3D", "aB/c&#43;D=", "aB&#x2F;c+D&#x3D;", "aB/c\\u002bD=", "aB\\/c+D="]
        {
            assert_eq!(
                scrubber.scrub(text.as_bytes()),
                (vec![MASK; text.len()], Found { count: 1, is_ambiguous: true }),
                "{text}"
            );
        }
    }

    #[test]
    fn an_event_of_a_stream_is_passed_on_at_once() {
        assert_eq!(streamed("token", &[b"data: token\n\ndata: to".to_vec()]), [&b"data: *****\n\n"[..], b"data: to"]);
    }
}
