//! Draws a prompt over what a program shows, and restores that afterwards.
//!
//! Over the normal screen, the prompt uses the terminal's alternate screen, so the terminal itself restores everything.
//! A full-screen program is on the alternate screen already. For that case its output is parsed as it passes, and the
//! rows that the prompt has covered are drawn again.

use std::fmt::Write as _;
use std::num::NonZeroU16;

use vt100::Parser;

/// The size of a terminal that does not say.
const USUAL_SIZE: (NonZeroU16, NonZeroU16) = (NonZeroU16::new(24).unwrap(), NonZeroU16::new(80).unwrap());
/// The most rows or columns that are kept in memory.
const MAX_SIZE: u16 = 1000;
/// The parser buffers a control string until it ends, so one that is longer than this is cancelled.
const MAX_STRING_BYTES: usize = 1 << 20;
const CANCEL: &str = "\x18";
/// Undoes what a program could have left in force to hide the prompt: an open control string, a synchronized update,
/// positions that count from its margins, another character set, and its colours. It also suspends kitty's keyboard
/// protocol, which encodes every key.
const BEGIN: &str = "\x18\x1b\\\x1b[?2026l\x1b[?6l\x1b[?69l\x0f\x1b(B\x1b[m\x1b[>0u\x07";
const END: &str = "\x1b[<u";
/// Takes away the pictures of kitty's graphics protocol, which can lie over text.
const HIDE_PICTURES: &str = "\x1b_Ga=d,q=2\x1b\\";
/// The starts of the names of terminals that have no such pictures, and would take [`HIDE_PICTURES`] for text.
const WITHOUT_PICTURES: [&str; 3] = ["linux", "screen", "tmux"];
/// A line of double width would show only half of its text.
const SINGLE_WIDTH: &str = "\x1b#5";
/// White on blue as RGB values, which a program cannot redefine as it can the palette.
const COLOURS: &str = "\x1b[0;7m\x1b[0;38;2;255;255;255;48;2;0;60;140m";

pub(crate) struct Screen {
    parser: Parser,
    /// The bytes since the last escape.
    string_bytes: usize,
    /// The number of rows at the bottom that a prompt has covered, if one is shown.
    covered: Option<usize>,
}

fn checked((rows, columns): (u16, u16)) -> (NonZeroU16, NonZeroU16) {
    let usable = |count: u16| NonZeroU16::new(count.min(MAX_SIZE)).filter(|count| count.get() > 1);
    usable(rows).zip(usable(columns)).unwrap_or(USUAL_SIZE)
}

impl Screen {
    pub(crate) fn new(size: (u16, u16)) -> Self {
        let (rows, columns) = checked(size);
        Self { parser: Parser::new(rows, columns, 0), string_bytes: 0, covered: None }
    }

    /// Returns the rows and the columns.
    pub(super) fn size(&self) -> (usize, usize) {
        let (rows, columns) = self.parser.screen().size();
        (rows.get().into(), columns.get().into())
    }

    pub(crate) fn resize(&mut self, size: (u16, u16)) {
        let (rows, columns) = checked(size);
        self.parser.set_size(rows, columns);
        if let Some(covered) = &mut self.covered {
            *covered = rows.get().into();
        }
    }

    /// Follows output that has gone to the terminal.
    pub(crate) fn follow(&mut self, output: &[u8]) {
        self.string_bytes = if output.contains(&0x1b) { 0 } else { self.string_bytes + output.len() };
        if self.string_bytes > MAX_STRING_BYTES {
            self.string_bytes = 0;
            self.parser.process(CANCEL.as_bytes());
        }
        self.parser.process(output);
    }

    /// Returns the output that shows `lines` at the bottom, with the cursor after the last.
    pub(super) fn cover(&mut self, lines: &[String]) -> String {
        let mut output = String::new();
        if self.covered.is_none() {
            if !self.parser.screen().alternate_screen() {
                output.push_str("\x18\x1b[?1049h");
            }
            output.push_str(BEGIN);
            let terminal = std::env::var("TERM").unwrap_or_default();
            if !WITHOUT_PICTURES.iter().any(|start| terminal.starts_with(start)) {
                output.push_str(HIDE_PICTURES);
            }
        }
        let (rows, columns) = self.size();
        let covered = lines.len().max(self.covered.unwrap_or(0)).min(rows);
        self.covered = Some(covered);
        for (index, row) in (rows - covered + 1..=rows).enumerate() {
            let line = (index + lines.len()).checked_sub(covered).map(|index| &lines[index]);
            let _ = match line {
                Some(line) => write!(output, "\x1b[{row};1H{SINGLE_WIDTH}{COLOURS}\x1b[{columns}X{line}"),
                None => write!(output, "\x1b[{row};1H\x1b[m\x1b[2K"),
            };
        }
        output + "\x1b[?25h"
    }

    /// Returns the output that takes the prompt away.
    pub(super) fn restore(&mut self) -> String {
        let Some(covered) = self.covered.take() else { return String::new() };
        let screen = self.parser.screen();
        let mut output = format!("{END}\x1b[m");
        if screen.alternate_screen() {
            let (rows, _) = self.size();
            for (index, row) in screen.rows_formatted(0, screen.size().1.get()).enumerate().skip(rows - covered) {
                let _ = write!(output, "\x1b[{};1H\x1b[m\x1b[2K{row}", index + 1);
            }
            let (row, column) = screen.cursor_position();
            let _ = write!(output, "\x1b[{};{}H", row + 1, column + 1);
            output.push_str(&screen.attributes_formatted());
        } else {
            // This also restores the cursor and the colours.
            output.push_str("\x1b[?1049l");
        }
        output + if screen.hide_cursor() { "\x1b[?25l" } else { "" }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Text, a control character or a control sequence.
    const OUTPUT: &str = "[a 好\u{301}\r\n\t\x08]{1,9}|\x1b[78DEMc]|\x1b\\[\\?(6|7|25|47|1049)[hl]|\
        \x1b\\[([0-9]{0,2}|65535)(;[0-9]{0,2})?[@A-MPSTXbdmr]";

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_prompt_shows_whole_after_any_output_and_resizing(
            steps in prop::collection::vec((OUTPUT, prop::option::weighted(0.1, (2..12_u16, 3..12_u16))), 0..40),
        ) {
            let (mut screen, mut terminal) = (Screen::new((5, 9)), Screen::new((5, 9)));
            for (output, size) in &steps {
                for copy in [&mut screen, &mut terminal] {
                    copy.follow(output.as_bytes());
                    if let Some(size) = *size {
                        copy.resize(size);
                    }
                }
            }
            terminal.follow(screen.cover(&["ab".into(), "cd".into()]).as_bytes());
            let shown: Vec<_> = terminal.parser.screen().rows(0, 2).collect();
            prop_assert_eq!(&shown[shown.len() - 2..], ["ab", "cd"]);
            terminal.follow(screen.restore().as_bytes());
            prop_assert_eq!(terminal.parser.screen().alternate_screen(), screen.parser.screen().alternate_screen());
        }
    }
}
