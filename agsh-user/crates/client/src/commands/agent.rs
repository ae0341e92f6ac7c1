//! `agsh agent`: runs the built-in agent loop on one prompt.

use std::io::{BufRead as _, IsTerminal as _, Read as _, Write as _, stderr, stdin, stdout};
use std::process::ExitCode;

use agsh_api::chat_step::Step;
use agsh_base::exit_code::EXIT_FAILED;
use agsh_base::home::RUN_VARIABLE;
use agsh_base::{output, text};
use agsh_launch::{MAX_PROMPT_BYTES, RunFlags, Work, read_input, run_in_foreground};
use agsh_sys::wire::MAX_MESSAGE_BYTES;
use anyhow::ensure;
use serde_json::json;

use crate::agent::{self, MAX_TURNS, Observer};
use crate::connection;
use crate::grpc_broker::GrpcBroker;

/// How much of a call's arguments or result a progress line shows.
const PREVIEW_CHARS: usize = 160;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    flags: RunFlags,
    /// Add standard input to the prompt.
    #[arg(long)]
    stdin: bool,
    /// Give up after this many turns of the model.
    #[arg(long, value_name = "COUNT", default_value_t = MAX_TURNS, value_parser = clap::value_parser!(u32).range(1..))]
    max_turns: u32,
    /// Print each step as a line of JSON.
    #[arg(long)]
    json: bool,
    prompt: String,
}

pub(crate) fn check_prompt(prompt: String) -> anyhow::Result<String> {
    ensure!(!prompt.trim().is_empty(), "the prompt is empty");
    ensure!(
        prompt.len() <= MAX_PROMPT_BYTES,
        "the prompt is over {MAX_PROMPT_BYTES} bytes; give the rest with --stdin"
    );
    Ok(prompt)
}

pub(crate) fn run(args: Args) -> ExitCode {
    start(args).unwrap_or_else(|error| {
        output::report(&error);
        ExitCode::from(EXIT_FAILED)
    })
}

/// Inside a run and without flags, runs the loop in this process. Otherwise starts a run whose command is `agsh agent`.
fn start(Args { flags, stdin, max_turns, json, prompt }: Args) -> anyhow::Result<ExitCode> {
    let mut prompt = check_prompt(prompt)?;
    if flags.is_empty() && std::env::var_os(RUN_VARIABLE).is_some() {
        let input = if stdin { read_input()? } else { String::new() };
        if !input.is_empty() {
            prompt = format!("{prompt}\n\n{input}");
        }
        return run_prompt(&prompt, max_turns, json);
    }
    let mut loop_flags = Vec::new();
    if stdin {
        loop_flags.push("--stdin".into());
    }
    if json {
        loop_flags.push("--json".into());
    }
    loop_flags.push(format!("--max-turns={max_turns}"));
    Ok(run_in_foreground(&flags, &Work::Prompt { prompt, flags: loop_flags }, &GrpcBroker))
}

fn run_prompt(prompt: &str, max_turns: u32, json: bool) -> anyhow::Result<ExitCode> {
    let mut console = Console { json, is_live: stdout().is_terminal(), is_mid_line: false };
    let messages = vec![json!({ "role": "user", "content": prompt })];
    let answered = connection::block_on(agent::run_loop(messages, max_turns, &mut console))?;
    Ok(if answered { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// `agsh internal chat`: runs the agent loop for the broker's chat. It reads the conversation from standard input, and
/// writes each step to standard output as a line of JSON.
pub(crate) fn chat() -> anyhow::Result<()> {
    let first_line = read_line()?;
    ensure!(
        connection::block_on(agent::run_loop(serde_json::from_str(&first_line)?, MAX_TURNS, &mut JsonLines))?,
        "there is no answer"
    );
    Ok(())
}

/// Reads one line from the broker, and removes its newline.
fn read_line() -> anyhow::Result<String> {
    let mut line = String::new();
    stdin().lock().take(MAX_MESSAGE_BYTES as u64).read_line(&mut line)?;
    ensure!(line.pop() == Some('\n'), "standard input has no line of up to {} MiB", MAX_MESSAGE_BYTES >> 20);
    Ok(line)
}

/// Writes each step as a line of JSON, and reads decisions on requests from standard input.
struct JsonLines;

impl Observer for JsonLines {
    fn show(&mut self, step: Step) {
        if let Ok(line) = output::json(&step) {
            let _ = writeln!(stdout(), "{line}");
        }
    }

    fn await_decision(&mut self, request_id: &str, call_id: &str) -> Option<String> {
        self.show(Step::Asked { request_id: request_id.into(), call_id: call_id.into() });
        read_line().ok()
    }
}

/// Displays the steps to a user. If standard output is a terminal, the model's text is shown as it arrives. Otherwise
/// only the final answer is written there, without escaping.
struct Console {
    json: bool,
    is_live: bool,
    is_mid_line: bool,
}

fn preview(text: &str) -> String {
    let start: String = text.chars().take(PREVIEW_CHARS).collect();
    text::printable(&start) + if start.len() < text.len() { "…" } else { "" }
}

impl Observer for Console {
    fn show(&mut self, step: Step) {
        if matches!(step, Step::Proposed { .. } | Step::Replied { .. }) {
            return;
        }
        if self.json {
            return JsonLines.show(step);
        }
        if self.is_mid_line && !matches!(step, Step::Text { .. }) {
            self.is_mid_line = false;
            let _ = writeln!(stdout());
        }
        let dim = |line: String| {
            if stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none() {
                format!("\x1b[2m{line}\x1b[0m")
            } else {
                line
            }
        };
        let _ = match step {
            Step::Text { delta } if self.is_live => {
                self.is_mid_line = !delta.ends_with('\n');
                write!(stdout(), "{}", text::printable_lines(&delta)).and_then(|()| stdout().flush())
            }
            Step::Call { name, arguments, .. } => writeln!(stderr(), "→ {} {}", preview(&name), preview(&arguments)),
            Step::Result { content, is_error: false, .. } => {
                writeln!(stderr(), "{}", dim(format!("  {}", preview(&content))))
            }
            Step::Result { content, .. } => writeln!(stderr(), "✗ {}", text::printable(&text::clip(&content))),
            Step::Shortened { message } => return output::print_error(&message),
            Step::Answer { text, .. } if !self.is_live => writeln!(stdout(), "{}", text.trim_end_matches('\n')),
            Step::Failed { message, .. } => {
                return output::print_error(message.trim_start_matches("agsh: ").trim_start_matches("agsh "));
            }
            _ => Ok(()),
        };
    }
}
