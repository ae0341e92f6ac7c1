//! Patterns for a command's words, such as `git push **`.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::glob::{Glob, expand_braces};

/// The limits on a pattern. The worker matches each pattern against every command of the run.
const MAX_WORDS: usize = 32;
const MAX_BYTES: usize = 512;

/// A glob for a whole word, in which `/` is an ordinary character.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Word {
    text: String,
    /// One for each alternative of the braces.
    globs: Vec<Glob>,
}

impl Word {
    pub fn matches(&self, word: impl AsRef<[u8]>) -> bool {
        self.globs.iter().any(|glob| glob.matches(word.as_ref()))
    }
}

impl TryFrom<String> for Word {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("this passes the limit of {MAX_BYTES} bytes; shorten it"));
        }
        let globs = expand_braces(&text)?.iter().map(|text| Glob::parse(text)).collect::<Result<_, _>>()?;
        Ok(Self { text, globs })
    }
}

impl From<Word> for String {
    fn from(word: Word) -> Self {
        word.text
    }
}

impl fmt::Display for Word {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

/// A program's name, and patterns for its arguments.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct CommandPattern {
    program: Word,
    /// `None` stands for `**`, which matches any number of arguments.
    arguments: Vec<Option<Word>>,
}

impl CommandPattern {
    /// Whether the pattern matches a command. `names` are the names that the program goes by, without directories.
    ///
    /// Options that the pattern does not mention are skipped, each with or without the word after it, since only the
    /// program knows which options take a value. So `git push **` also matches `git -C dir push`.
    pub fn matches(&self, names: &[&[u8]], arguments: &[impl AsRef<[u8]>]) -> bool {
        if !names.iter().any(|name| self.program.matches(name)) {
            return false;
        }
        // `reached[count]` says that the words of the pattern so far can match the first `count` arguments.
        let mut reached = vec![false; arguments.len() + 1];
        reached[0] = true;
        for word in &self.arguments {
            skip_options(&mut reached, arguments);
            let before = std::mem::replace(&mut reached, vec![false; arguments.len() + 1]);
            for count in 0..reached.len() {
                reached[count] = match word {
                    None => before[count] || (count > 0 && reached[count - 1]),
                    Some(word) => count > 0 && before[count - 1] && word.matches(&arguments[count - 1]),
                };
            }
        }
        skip_options(&mut reached, arguments);
        reached[arguments.len()]
    }
}

fn skip_options(reached: &mut [bool], arguments: &[impl AsRef<[u8]>]) {
    for (index, argument) in arguments.iter().enumerate() {
        let argument = argument.as_ref();
        if reached[index] && argument.starts_with(b"-") {
            let may_take_a_value = !argument.contains(&b'=');
            let end = (index + 2 + usize::from(may_take_a_value)).min(reached.len());
            reached[index + 1..end].fill(true);
        }
    }
}

/// Returns the last component of a program's path.
pub fn name_of(program: &[u8]) -> &[u8] {
    program.rsplit(|&byte| byte == b'/').next().unwrap_or(program)
}

impl TryFrom<String> for CommandPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut is_escaped = false;
        let is_separator = |c: char| {
            let separates = c.is_whitespace() && !is_escaped;
            is_escaped = c == '\\' && !is_escaped;
            separates
        };
        let words: Vec<&str> = text.split(is_separator).filter(|word| !word.is_empty()).collect();
        let Some((program, arguments)) = words.split_first() else {
            return Err("this is empty; write a command such as \"git push **\"".into());
        };
        if words.len() > MAX_WORDS {
            return Err(format!("this passes the limit of {MAX_WORDS} words; use `**`"));
        }
        if program.contains('/') || *program == "**" {
            return Err("a command starts with a program's name; leave its directory out, or write `*` for any".into());
        }
        if words.iter().any(|word| word.starts_with(['"', '\'']) || ["|", "&&", "||", ";"].contains(word)) {
            return Err("no shell reads this; write one command without quotes, and `\\ ` for a space in a word".into());
        }
        let argument = |word: &&str| (*word != "**").then(|| Word::try_from((*word).to_owned())).transpose();
        Ok(Self {
            program: Word::try_from((*program).to_owned())?,
            arguments: arguments.iter().map(argument).collect::<Result<_, _>>()?,
        })
    }
}

impl From<CommandPattern> for String {
    fn from(pattern: CommandPattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for CommandPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.program.fmt(formatter)?;
        for word in &self.arguments {
            write!(formatter, " {}", word.as_ref().map_or("**", |word| &word.text))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn matches(pattern: &str, command: &str) -> bool {
        let words: Vec<_> = command.split(',').collect();
        CommandPattern::try_from(pattern.to_owned()).unwrap().matches(&[name_of(words[0].as_bytes())], &words[1..])
    }

    #[test]
    fn a_pattern_matches_its_command_whatever_options_come_between() {
        for (pattern, command, expected) in [
            ("git push **", "git,push", true),
            ("git push **", "/usr/bin/git,push,origin,main", true),
            ("git push **", "git,-C,dir,--no-pager,-c,a=b,push", true),
            ("git push **", "git,commit,-m,push", false),
            ("git push **", "git,--git-dir=x,log,push", false),
            ("git push **", "gitk,push", false),
            ("git push ** {-f,--force*} **", "git,push,origin,--force-with-lease", true),
            ("git push ** {-f,--force*} **", "git,push,origin", false),
            ("npm ci", "npm,ci,--silent", true),
            ("npm ci", "npm,ci,more", false),
            ("  npm\tci ", "npm,ci", true),
            ("sh -c make\\ *", "sh,-c,make a/b", true),
        ] {
            assert_eq!(matches(pattern, command), expected, "{pattern} on {command}");
        }
    }

    #[test]
    fn what_a_shell_would_read_is_refused() {
        for text in ["", "/usr/bin/git push", "git push && ls", "sh -c 'make all'", "git push**", "** push"] {
            assert!(CommandPattern::try_from(text.to_owned()).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn an_added_option_never_escapes_a_pattern(
            words in prop::collection::vec("[a-c]|-[a-c]", 0..6),
            wild in any::<u8>(),
            at in any::<prop::sample::Index>(),
            option in prop::sample::select(&["-x", "-x,value", "--name=value"][..]),
        ) {
            let written = words.iter().enumerate().map(|(index, word)| if wild >> index & 1 == 0 { word } else { "**" });
            let pattern = ["tool"].into_iter().chain(written).collect::<Vec<_>>().join(" ");
            let mut command = words.clone();
            command.insert(at.index(words.len() + 1), option.into());
            let command = format!("tool,{}", command.join(","));
            prop_assert!(matches(&pattern, &command));
            prop_assert_eq!(CommandPattern::try_from(pattern.clone()).unwrap().to_string(), pattern);
        }
    }
}
