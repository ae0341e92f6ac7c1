//! `agsh claude` and its like: `agsh run` with the project's manifest and an agent's role.

use std::ffi::OsString;
use std::process::ExitCode;

use agsh_base::home::Home;
use agsh_base::text;
use agsh_policy::Roles;

use crate::broker_client::BrokerClient;
use crate::run::foreground::run_in_foreground;
use crate::run::prepare::RunFlags;
use crate::run::work::Work;

#[derive(clap::Parser)]
#[command(name = "agsh", disable_help_flag = true)]
pub struct Args {
    #[command(flatten)]
    flags: RunFlags,
    /// The agent's role, and the agent's own arguments.
    #[arg(required = true, trailing_var_arg = true, value_name = "AGENT")]
    command: Vec<OsString>,
}

impl Args {
    fn role(&self) -> String {
        self.command.first().map(text::from_os).unwrap_or_default()
    }

    /// Whether the first word is a role. Otherwise it is more likely a mistyped command.
    pub fn names_a_role(&self) -> bool {
        let user_config = self.flags.policy.user_directories().ok().map(|directories| directories.config);
        Roles::exists(&self.role(), &Home { user_config, ..Home::from_env() })
    }
}

pub fn run(mut args: Args, broker: &dyn BrokerClient) -> ExitCode {
    args.flags.policy.agent = Some(args.role());
    run_in_foreground(&args.flags, &Work::Command(args.command), broker)
}
