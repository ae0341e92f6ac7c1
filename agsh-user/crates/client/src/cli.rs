//! The definition of the `agsh` command line, and the dispatch to each command.

use std::process::ExitCode;

use agsh_base::exit_code::EXIT_FAILED;
use agsh_launch::commands::{check, doctor, init, named_agent, plan, run, trust, why};
use clap::{CommandFactory as _, Parser, Subcommand};

use crate::commands::{
    agent, attest, audit, board, changes, chat, compare, daemon, denials, identity, inbox, internal, kill, manual, mcp,
    pause, ps, requests, secret, tools, trigger, undo,
};
use crate::grpc_broker::GrpcBroker;

const AGENTS_HELP: &str = "\
Agents:
  agsh [FLAGS] claude|codex|gemini|opencode|aider [ARGS]...
      Run that agent in this project, with your login. FLAGS are those of `agsh run`, and ARGS go to the agent.";

/// A shell for AI agents, in which the kernel confines every process of a run to what its manifest allows.
#[derive(Parser)]
#[command(name = "agsh", version, after_help = AGENTS_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// `defer` makes clap build the flags of only the subcommand that is invoked.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a program in a sandbox. Exits with the program's status, or with 125 if agsh failed, 126 if the program may
    /// not be run, and 127 if it was not found.
    Run(run::Args),
    /// Start a run and serve its verbs over MCP. Inside a run and with no flags, serve that run's verbs.
    Mcp(mcp::Args),
    /// Start a run in which agsh's built-in agent works on a prompt, with the manifest's model. Exits with 0 if the
    /// model answers, 1 if it does not, and 125 if agsh failed. Inside a run and with no flags, work in that run.
    Agent(agent::Args),
    /// Run the tasks of a plan file as child runs. Exits with 0 if all succeed, 1 if not, and 125 if the plan is
    /// refused.
    Plan(plan::Args),
    /// Start runs on a schedule, a change to files, a webhook or an event.
    Trigger(trigger::Args),
    /// Choose the manifest for your chats on the board and over HTTP.
    Chat(chat::Args),
    /// Write a starter manifest for this project.
    Init(init::Args),
    /// Accept this project's manifest as it is now, for commands such as `agsh claude`.
    Trust(trust::Args),
    /// Validate a manifest, or a host.toml and its roles.
    Check(check::Args),
    /// Explain whether a manifest allows something. Exits with 0 if it does, 1 if not, and 2 on an error.
    Why(why::Args),
    /// Inside a run, say what has been denied since the last time, and how to ask for it.
    Denials(denials::Args),
    /// List what a run made, changed, moved and removed, with the call behind each, and the hosts that it reached.
    Changes(changes::Args),
    /// Restore a workspace to how it was before a run, or before one of its calls. Exits with 0 if all is restored, 1
    /// if not, and 2 on an error.
    Undo(undo::Args),
    /// Print a link that logs you in to the board, on which you watch and control runs in a browser.
    Board(board::Args),
    /// List runs.
    Ps(ps::Args),
    /// Suspend every process of a run and of its children, until it is resumed.
    Pause(kill::Args),
    /// Resume a paused run.
    Resume(kill::Args),
    /// Manage the identities of people and agents, and issue and revoke their tokens.
    Identity(identity::Args),
    /// Read the messages that runs have sent you, and choose whose runs may send them.
    Inbox(inbox::Args),
    /// End a run and all its processes.
    Kill(kill::Args),
    #[command(flatten)]
    Requests(requests::Command),
    /// Store credentials that the broker adds to requests, so that no run sees them.
    Secret(secret::Args),
    /// List the tools of outside MCP servers that you trust, and accept those that have changed.
    Tools(tools::Args),
    /// Read and verify the audit log.
    Audit(audit::Args),
    /// Print a signed in-toto statement of what a run was allowed and what it did.
    Attest(attest::Args),
    #[command(flatten)]
    Compare(compare::Command),
    /// Check that this host can enforce a manifest, and say how to fix what is missing.
    Doctor(doctor::Args),
    /// Run the services in the foreground, or stop them.
    Daemon(daemon::Args),
    #[command(flatten)]
    Manual(manual::Command),
    #[command(hide = true, subcommand)]
    Internal(internal::Command),
}

/// Whether the first argument is one of agsh's own commands, which a role of the same name does not replace.
fn names_a_command() -> bool {
    std::env::args_os().nth(1).is_some_and(|word| Cli::command().find_subcommand(word).is_some())
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        // For these commands, clap's usual status of 2 could be mistaken for the exit status of the run.
        Err(error)
            if error.use_stderr()
                && std::env::args_os()
                    .nth(1)
                    .is_some_and(|word| ["run", "agent", "plan"].iter().any(|name| word == *name)) =>
        {
            let _ = error.print();
            return ExitCode::from(EXIT_FAILED);
        }
        Err(error) if !error.use_stderr() || names_a_command() => error.exit(),
        Err(error) => match named_agent::Args::try_parse() {
            Ok(args) if args.names_a_role() => return named_agent::run(args, &GrpcBroker),
            _ => error.exit(),
        },
    };
    match cli.command {
        Command::Run(args) => run::run(args, &GrpcBroker),
        Command::Mcp(args) => mcp::run(&args),
        Command::Agent(args) => agent::run(args),
        Command::Plan(args) => plan::run(args, &GrpcBroker),
        Command::Trigger(args) => trigger::run(args),
        Command::Chat(args) => chat::run(args),
        Command::Init(args) => init::run(args),
        Command::Trust(args) => trust::run(args),
        Command::Check(args) => check::run(args),
        Command::Why(args) => why::run(args),
        Command::Denials(args) => denials::run(&args),
        Command::Changes(args) => changes::run(&args),
        Command::Undo(args) => undo::run(&args),
        Command::Board(args) => board::run(&args),
        Command::Ps(args) => ps::run(args),
        Command::Pause(args) => pause::pause(args),
        Command::Resume(args) => pause::resume(args),
        Command::Identity(args) => identity::run(args),
        Command::Inbox(args) => inbox::run(args),
        Command::Kill(args) => kill::run(args),
        Command::Requests(command) => requests::run(command),
        Command::Secret(args) => secret::run(args),
        Command::Tools(args) => tools::run(args),
        Command::Audit(args) => audit::run(args),
        Command::Attest(args) => attest::run(args),
        Command::Compare(command) => compare::run(command),
        Command::Manual(command) => manual::run(command, Cli::command()),
        Command::Doctor(args) => doctor::run(&args),
        Command::Daemon(args) => daemon::run(&args),
        Command::Internal(command) => internal::run(&command),
    }
}
