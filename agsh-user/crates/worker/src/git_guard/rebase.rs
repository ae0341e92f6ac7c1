//! Checks the todo list that `git rebase --continue` executes.

/// Every rebase command except `exec`, with its abbreviation.
const COMMANDS: &str = "pick p revert edit e reword r fixup f squash s break b label l reset t merge m \
                        update-ref u noop drop d";

pub(crate) fn starts_no_program(todo: &[u8]) -> bool {
    let is_harmless = |line: &[u8]| {
        let word = line.trim_ascii_start().split(u8::is_ascii_whitespace).next().unwrap_or_default();
        // Every command starts with a letter, so a line that starts with punctuation is harmless, whatever the comment
        // character is.
        word.first().is_none_or(u8::is_ascii_punctuation) || COMMANDS.split(' ').any(|known| known.as_bytes() == word)
    };
    !todo.contains(&0) && todo.split(|&byte| byte == b'\n').all(is_harmless)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exec_is_refused_however_it_is_spelled() {
        assert!(starts_no_program(b"pick 1a2b exec it\r\n\n# x, exec <command>\n; exec\n\tf 3c4d\nbreak"));
        for line in ["exec make", "x make", " \texec\tmake", "\rx make", "execmake", "\0\nx make", "future make"] {
            assert!(!starts_no_program(format!("pick 1a2b\n{line}\n").as_bytes()), "{line:?}");
        }
    }
}
