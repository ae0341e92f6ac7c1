//! Output of the command line: lines, tables, JSON and errors.

use std::fmt::Write as _;
use std::io::{self, ErrorKind};

use anyhow::Context as _;

use crate::error::describe;
use crate::text;

/// Writes `message` to standard error as a single line, with control characters escaped.
pub fn print_error(message: &str) {
    // There is nowhere to report that this failed.
    let _ = print(&mut io::stderr(), &format!("agsh: {}", text::printable(message)));
}

/// Writes an error and its causes to standard error. Line breaks are kept, so the error must be one of agsh's own.
pub fn report(error: &anyhow::Error) {
    let lines: Vec<_> = describe(error.as_ref()).lines().map(text::printable).collect();
    let _ = print(&mut io::stderr(), &format!("agsh: {}", lines.join("\n")));
}

/// Formats a table with aligned columns. Cells are escaped, so each row takes exactly one line.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| text::printable(&cell)));
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        // The cells are padded manually, because the formatter panics at a width over 65,535.
        let cells =
            row.iter().zip(widths).map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.chars().count()));
        cells.collect::<Vec<_>>().join("  ").trim_end_matches(' ').to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Writes a line, and returns false if the reader has closed the pipe. That is not an error, since `head` does it.
pub fn print(out: &mut impl io::Write, line: &str) -> anyhow::Result<bool> {
    match out.write_all(format!("{line}\n").as_bytes()) {
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write the output"),
    }
}

/// Asks a question on standard error, and returns whether the answer is yes.
pub fn confirm(question: &str) -> anyhow::Result<bool> {
    use std::io::{BufRead as _, Read as _, Write as _, stderr, stdin};
    const MAX_ANSWER_BYTES: u64 = 64;
    write!(stderr(), "{question} [y/N] ")?;
    let mut answer = Vec::new();
    stdin().lock().take(MAX_ANSWER_BYTES).read_until(b'\n', &mut answer).context("cannot read the answer")?;
    if !answer.ends_with(b"\n") {
        writeln!(stderr())?;
    }
    Ok([&b"y"[..], b"yes"].iter().any(|word| answer.trim_ascii().eq_ignore_ascii_case(word)))
}

/// Formats `message` as one line of JSON that is also safe to show on a terminal.
pub fn json(message: &impl serde::Serialize) -> serde_json::Result<String> {
    let raw = serde_json::to_string(message)?;
    let mut line = String::with_capacity(raw.len());
    // JSON escapes only the control characters below U+0020. The other unsafe characters can occur only inside strings,
    // and all of them fit in four hex digits.
    for c in raw.chars() {
        let mut buffer = [0; 4];
        let alone = &*c.encode_utf8(&mut buffer);
        if c <= '~' || text::printable(alone) == alone {
            line.push(c);
        } else {
            let _ = write!(line, "\\u{:04x}", u32::from(c));
        }
    }
    Ok(line)
}

/// Converts a program's result to its exit status, and writes an error to standard error.
pub fn exit_with(outcome: anyhow::Result<()>) -> std::process::ExitCode {
    match outcome {
        Ok(()) => std::process::ExitCode::SUCCESS,
        Err(error) => {
            report(&error);
            std::process::ExitCode::FAILURE
        }
    }
}
