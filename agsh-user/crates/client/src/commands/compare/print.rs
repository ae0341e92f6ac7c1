//! Prints the reports of `diff`, `replay` and `learn`.

use agsh_base::{output, text};

/// Prints lines with control characters escaped, because they may contain text that a run chose.
pub(crate) fn print_lines(lines: &[String]) -> anyhow::Result<()> {
    let lines: Vec<_> = lines.iter().map(|line| text::printable(line)).collect();
    output::print(&mut std::io::stdout(), &lines.join("\n"))?;
    Ok(())
}

pub(crate) fn print_json(report: &impl serde::Serialize) -> anyhow::Result<()> {
    output::print(&mut std::io::stdout(), &output::json(report)?)?;
    Ok(())
}
