//! Globs for a single path component, and brace expansion.

/// The most patterns that one rule's braces may expand to. Braces multiply, so a short rule could ask for billions.
const MAX_ALTERNATIVES: usize = 256;

/// A character class, which matches one character. `?` is represented as the negation of the empty class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Class {
    ascii: u128,
    /// A negated class also matches every non-ASCII character.
    pub negated: bool,
}

impl Class {
    /// Whether a character of the class can begin with `byte`. Names need not be UTF-8, so a character is any byte plus
    /// the continuation bytes that follow it. Only a name's first character may begin with a continuation byte.
    pub fn begins_with(self, byte: u8, first_in_name: bool) -> bool {
        if byte.is_ascii() {
            (self.ascii >> byte & 1 == 1) != self.negated
        } else {
            self.negated && (first_in_name || !is_continuation(byte))
        }
    }
}

pub fn is_continuation(byte: u8) -> bool {
    byte & 0xc0 == 0x80
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Token {
    Byte(u8),
    Star,
    Class(Class),
}

/// A pattern for one path component or abstract socket name, after brace expansion.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Glob {
    pub text: String,
    pub tokens: Vec<Token>,
}

impl Glob {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut tokens = Vec::with_capacity(text.len());
        let mut rest = text.as_bytes();
        while let Some((&byte, after)) = rest.split_first() {
            rest = after;
            let token = match byte {
                b'*' if tokens.last() == Some(&Token::Star) => {
                    return Err("`**` must be a whole component, as in `a/**/*.key`; within a name, use `*`".into());
                }
                b'*' => Token::Star,
                b'?' => Token::Class(Class { ascii: 0, negated: true }),
                b'[' => Token::Class(parse_class(&mut rest)?),
                b'\\' => match rest.split_off_first() {
                    Some(&escaped) if escaped.is_ascii_punctuation() || escaped == b' ' => Token::Byte(escaped),
                    _ => return Err("a backslash only escapes punctuation; separate directories with `/`".into()),
                },
                0 => return Err("a name cannot hold a NUL character; remove it".into()),
                _ => Token::Byte(byte),
            };
            tokens.push(token);
        }
        Ok(Self { text: text.into(), tokens })
    }

    /// Returns the only name that the glob matches, if it has no wildcard.
    pub fn literal(&self) -> Option<String> {
        let bytes = self.tokens.iter().map(|token| if let Token::Byte(byte) = token { Some(*byte) } else { None });
        String::from_utf8(bytes.collect::<Option<_>>()?).ok()
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        // Fast path: the last byte rejects most names for a glob such as `*.key`, which the loop would try at every
        // offset.
        if matches!(self.tokens.last(), Some(Token::Byte(last)) if name.last() != Some(last)) {
            return false;
        }
        let mut token = 0;
        let mut at = 0;
        // Backtracking only ever needs to extend the most recent star.
        let mut retry = None;
        loop {
            match (self.tokens.get(token), name.get(at)) {
                (None, None) => return true,
                (Some(Token::Star), _) => retry = Some((token, at)),
                (Some(Token::Byte(wanted)), Some(byte)) if wanted == byte => at += 1,
                (Some(Token::Class(class)), Some(&byte)) if class.begins_with(byte, token == 0) => {
                    at += 1;
                    if class.negated {
                        at += name[at..].iter().take_while(|&&byte| is_continuation(byte)).count();
                    }
                }
                _ => match retry {
                    Some((star, end)) if end < name.len() => {
                        token = star;
                        at = end + 1;
                        retry = Some((token, at));
                    }
                    _ => return false,
                },
            }
            token += 1;
        }
    }
}

/// Parses what follows a `[`, up to and including the `]`.
fn parse_class(rest: &mut &[u8]) -> Result<Class, String> {
    let length = class_length(rest).ok_or("this `[` is never closed; add `]`, or write `\\[` for the character")?;
    let (negated, mut members) = match &rest[..length] {
        [b'^' | b'!', members @ ..] => (true, members),
        members => (false, members),
    };
    *rest = &rest[length + 1..];
    if !members.is_ascii() {
        return Err("`[...]` takes only ASCII characters; list others in braces, as in `{é,è}`".into());
    }
    if members.starts_with(b"[:") {
        return Err("named classes are not supported; write a range such as `[0-9]`".into());
    }
    let mut ascii = 0;
    loop {
        let (first, last);
        (first, last, members) = match members {
            [first, b'-', last, more @ ..] => (*first, *last, more),
            [only, more @ ..] => (*only, *only, more),
            [] => return Ok(Class { ascii, negated }),
        };
        if first > last {
            return Err("this range runs backwards; put the lower character first, as in `[a-z]`".into());
        }
        ascii = (first..=last).fold(ascii, |set, member| set | 1 << member);
    }
}

/// How many bytes lie between a `[` and its `]`. As in a shell, a `]` that comes first is a member.
fn class_length(after_bracket: &[u8]) -> Option<usize> {
    let skip = 1 + usize::from(matches!(after_bracket.first(), Some(b'^' | b'!')));
    Some(skip + after_bracket.get(skip..)?.iter().position(|&byte| byte == b']')?)
}

/// Whether `name` has no special characters, so that as a glob it matches only itself.
pub fn is_plain(name: &str) -> bool {
    name.bytes().all(|byte| IS_PLAIN[usize::from(byte)])
}

/// A lookup table for [`is_plain`], which sealing calls several times for every byte of every pattern.
static IS_PLAIN: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = u8::MAX;
    while byte > 0 {
        table[byte as usize] = !is_special(byte);
        byte -= 1;
    }
    table
};

/// Whether `byte` must be escaped with a backslash to match itself.
const fn is_special(byte: u8) -> bool {
    matches!(byte, b'*' | b'?' | b'[' | b']' | b'{' | b'}' | b'\\')
}

/// Returns a glob that matches exactly `name`, except that invalid UTF-8, which a manifest cannot contain, becomes `*`.
pub fn escape(name: &[u8]) -> String {
    let mut glob = String::with_capacity(name.len());
    let mut after_star = false;
    for chunk in name.utf8_chunks() {
        for c in chunk.valid().chars() {
            if u8::try_from(c).is_ok_and(is_special) {
                glob.push('\\');
            }
            glob.push(c);
            after_star = false;
        }
        if !chunk.invalid().is_empty() && !after_star {
            glob.push('*');
            after_star = true;
        }
    }
    glob
}

/// Expands the braces in `text` into all of their alternatives. `${name}` is left unchanged.
pub fn expand_braces(text: &str) -> Result<Vec<String>, String> {
    let mut done = Vec::new();
    let mut pending = vec![text.to_owned()];
    while let Some(text) = pending.pop() {
        let braces = if is_plain(&text) { None } else { first_braces(text.as_bytes())? };
        let Some(cuts) = braces else {
            done.push(text);
            continue;
        };
        if done.len() + pending.len() + cuts.len() - 1 > MAX_ALTERNATIVES {
            return Err(format!("these braces stand for more than {MAX_ALTERNATIVES} patterns; use a wildcard"));
        }
        let before = &text[..cuts[0]];
        let after = &text[cuts[cuts.len() - 1] + 1..];
        pending.extend(cuts.windows(2).rev().map(|cut| [before, &text[cut[0] + 1..cut[1]], after].concat()));
    }
    Ok(done)
}

/// Returns the offsets of the first `{`, of its top-level commas and of its matching `}`.
fn first_braces(text: &[u8]) -> Result<Option<Vec<usize>>, String> {
    let mut cuts = Vec::new();
    let mut depth = 0;
    let mut at = 0;
    while at < text.len() {
        match &text[at..] {
            [b'\\', ..] => at += 1,
            [b'[', rest @ ..] => at += class_length(rest).map_or(0, |length| length + 1),
            [b'$', b'{', rest @ ..] => at += rest.iter().position(|&byte| byte == b'}').map_or(0, |end| end + 2),
            [b'{', ..] => {
                if depth == 0 {
                    cuts.push(at);
                }
                depth += 1;
            }
            [b',', ..] if depth == 1 => cuts.push(at),
            [b'}', ..] if depth == 0 => return Err("this `}` closes nothing; write `\\}` for the character".into()),
            [b'}', ..] if depth == 1 && cuts.len() == 1 => {
                return Err("braces need a comma, as in `{a,b}`; write `\\{` and `\\}` for the characters".into());
            }
            [b'}', ..] if depth == 1 => {
                cuts.push(at);
                return Ok(Some(cuts));
            }
            [b'}', ..] => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    if depth == 0 {
        Ok(None)
    } else {
        Err("this `{` is never closed; add `}`, or write `\\{` for the character".into())
    }
}
