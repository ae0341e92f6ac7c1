//! `agsh denials`: inside a run, says what has been denied since the last time. An agent runs it as a hook after each of
//! its own tools, whose errors say only "Permission denied".

use std::io::{Read as _, stdin, stdout};
use std::process::ExitCode;

use agsh_base::home::Home;
use agsh_base::{output, text};
use agsh_mcp::bridge;
use anyhow::Context as _;
use serde::Deserialize;
use serde_json::json;

use crate::connection;

/// An event holds a tool's whole input and output.
const MAX_EVENT_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Read an event from standard input and answer in JSON, as a hook of Claude Code, Codex or Gemini CLI does.
    #[arg(long)]
    hook: bool,
}

#[derive(Deserialize)]
struct HookEvent {
    hook_event_name: String,
    #[serde(default)]
    tool_name: String,
}

pub(crate) fn run(args: &Args) -> ExitCode {
    let status = connection::execute(tell(args));
    // To these agents, a hook's status 2 means that the tool is to be blocked.
    if args.hook && status != ExitCode::SUCCESS { ExitCode::FAILURE } else { status }
}

async fn tell(args: &Args) -> anyhow::Result<ExitCode> {
    let read_event = || serde_json::from_reader::<_, HookEvent>(stdin().lock().take(MAX_EVENT_BYTES));
    let event = args.hook.then(read_event).transpose().context("cannot read the hook's event")?;
    let denials = bridge::new_denials(&Home::from_env().agent_socket()).await.map_err(anyhow::Error::msg)?;
    let text = text::printable_lines(&denials.join("\n"));
    let answer = match event {
        _ if denials.is_empty() => return Ok(ExitCode::SUCCESS),
        None => text,
        // A verb's result has its denials already.
        Some(event) if event.tool_name.contains("agsh_") => return Ok(ExitCode::SUCCESS),
        Some(event) => {
            json!({ "hookSpecificOutput": { "hookEventName": event.hook_event_name, "additionalContext": text } })
                .to_string()
        }
    };
    output::print(&mut stdout(), &answer)?;
    Ok(ExitCode::SUCCESS)
}
