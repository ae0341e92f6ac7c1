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
/// another character set, and its colours. It also suspends kitty's keyboard protocol, which encodes every key.
const BEGIN: &str = "\x18\x1b\\\x1b[?2026l\x0f\x1b(B\x1b[m\x1b[>0u\x07";
const END: &str = "\x1b[<u";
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
        }
        let (rows, columns) = self.size();
        let covered = lines.len().max(self.covered.unwrap_or(0)).min(rows);
        self.covered = Some(covered);
        for (index, row) in (rows - covered + 1..=rows).enumerate() {
            let line = (index + lines.len()).checked_sub(covered).map(|index| &lines[index]);
            let _ = match line {
                Some(line) => write!(output, "\x1b[{row};1H{COLOURS}\x1b[{columns}X{line}"),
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
