//! What commands write: lines, tables and errors.

use std::io::{self, ErrorKind};

use anyhow::Context as _;

use crate::text;

/// Writes a line to standard error.
pub fn complain(message: &str) {
    // There is nowhere to report that this failed.
    let _ = print(&mut io::stderr(), &format!("agsh: {}", text::printable(message)));
}

/// Writes an error of agsh's own, whose lines are its own too, to standard error.
pub fn report(error: &anyhow::Error) {
    let lines: Vec<_> = format!("{error:#}").lines().map(text::printable).collect();
    let _ = print(&mut io::stderr(), &format!("agsh: {}", lines.join("\n")));
}

/// Lines of aligned columns, one for each row whatever its cells hold.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| text::printable(&cell)));
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        // Not the formatter's padding, which panics at a width over 65,535.
        let cells =
            row.iter().zip(widths).map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.chars().count()));
        cells.collect::<Vec<_>>().join("  ").trim_end_matches(' ').to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Writes a line, and returns whether anyone is still reading. A closed pipe is not an error: `head` closes it.
pub fn print(out: &mut impl io::Write, line: &str) -> anyhow::Result<bool> {
    match out.write_all(format!("{line}\n").as_bytes()) {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write the output"),
    }
}
