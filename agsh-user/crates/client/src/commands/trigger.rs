//! `agsh trigger`: manages triggers, which start runs on a schedule, a file change, a webhook or an event.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::stdout;
use std::path::PathBuf;
use std::process::ExitCode;

use agsh_api::proto::triggers_client::TriggersClient;
use agsh_api::proto::{
    AddTriggerRequest, FireTriggerRequest, ListTriggersRequest, RemoveTriggerRequest, Trigger, When, rfc3339,
};
use agsh_api::render;
use agsh_base::home::Home;
use agsh_base::{output, text};
use agsh_launch::unattended::watch;
use agsh_launch::{RunFlags, Work, read_plan, store_launch};
use agsh_policy::limits::parse_seconds;

use crate::commands::agent;
use crate::connection::{self, MAX_LIST_BYTES, into_result};
use crate::grpc_broker::GrpcBroker;
use crate::owner::Owner;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    /// Print JSON.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Seal a manifest now, and start a command, a prompt or a plan under it whenever the trigger fires.
    Add(Box<Add>),
    /// List triggers and their last results. With --json, also show the end of each one's output.
    List(Owner),
    /// Remove a trigger. A run that it has already started continues.
    Remove(TriggerName),
    /// Fire a trigger now.
    Fire(TriggerName),
}

#[derive(clap::Args)]
struct TriggerName {
    name: String,
    #[command(flatten)]
    owner: Owner,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("when").required(true), group = clap::ArgGroup::new("what").required(true))]
struct Add {
    name: String,
    #[command(flatten)]
    flags: RunFlags,
    /// Fire on a schedule, such as "0 9 * * MON-FRI" or "@hourly".
    #[arg(long, value_name = "EXPR", group = "when")]
    cron: Option<String>,
    /// The schedule's time zone, such as Europe/Berlin [default: this host's].
    #[arg(long, value_name = "ZONE", conflicts_with_all = ["watch", "webhook", "event"])]
    time_zone: Option<String>,
    /// Fire when this file, or anything in this directory, changes. Can be repeated.
    #[arg(long, value_name = "PATH", group = "when")]
    watch: Vec<PathBuf>,
    /// How long the files must stay unchanged before the trigger fires [default: 2s].
    #[arg(long, value_name = "TIME", value_parser = parse_seconds, conflicts_with_all = ["cron", "webhook", "event"])]
    debounce: Option<u64>,
    /// Fire on a POST to the listener of `agsh daemon --http`. Prints the secret that the POST needs.
    #[arg(long, group = "when")]
    webhook: bool,
    /// Fire on each of your events of this kind, such as `kernel_denied`. Can be repeated.
    #[arg(long, value_name = "KIND", value_delimiter = ',', group = "when")]
    event: Vec<String>,
    /// Fire only on events whose field matches, such as denial.operation=connect. Can be repeated.
    #[arg(
        long = "match",
        value_name = "FIELD=GLOB",
        value_parser = parse_match,
        conflicts_with_all = ["cron", "watch", "webhook"]
    )]
    matches: Vec<(String, String)>,
    /// The most times that the trigger fires in any hour [default: 60].
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    max_per_hour: Option<u32>,
    /// Run `agsh agent` on this prompt, followed by a description of what fired the trigger.
    #[arg(long, value_name = "TEXT", group = "what")]
    prompt: Option<String>,
    /// Run this plan. The file is read now, so later changes to it have no effect.
    #[arg(long, value_name = "FILE", group = "what")]
    plan: Option<PathBuf>,
    /// Run this program, with a description of what fired the trigger on its standard input.
    #[arg(last = true, value_name = "CMD", group = "what")]
    command: Vec<OsString>,
}

fn parse_match(text: &str) -> Result<(String, String), &'static str> {
    let (field, glob) = text.split_once('=').ok_or("write a field, = and a glob, such as denial.operation=connect")?;
    Ok((field.into(), glob.into()))
}

impl Add {
    /// Seals the launch and stores it with the enforcer, and returns the request for the broker. Under root, this
    /// process permanently becomes the trigger's user.
    fn into_request(self, home: &Home) -> anyhow::Result<AddTriggerRequest> {
        let flags = vec!["--stdin".into()];
        let work = match (self.prompt, self.plan) {
            (Some(prompt), _) => Work::Prompt { prompt: agent::check_prompt(prompt)?, flags },
            (_, Some(path)) => Work::Plan { plan: Box::new(read_plan(&path)?), flags },
            _ => Work::Command(self.command),
        };
        let matches: BTreeMap<_, _> = self.matches.iter().cloned().collect();
        anyhow::ensure!(matches.len() == self.matches.len(), "--match gives one field twice; write {{a,b}} for either");
        let sealed_launch = self.flags.seal_for_later(&work, home, &GrpcBroker)?;
        let watched = watch::resolve(&self.watch, &sealed_launch.launch.sealed)?;
        let kind = if self.cron.is_some() {
            "cron"
        } else if !watched.is_empty() {
            "watch"
        } else if self.webhook {
            "webhook"
        } else {
            "event"
        };
        let time_zone = match self.time_zone {
            Some(zone) => zone,
            None if self.cron.is_some() => jiff::tz::TimeZone::system().iana_name().unwrap_or("UTC").into(),
            None => String::new(),
        };
        let when = When {
            kind: kind.into(),
            time_zone,
            cron: self.cron.unwrap_or_default(),
            paths: watched.iter().map(text::from_path).collect(),
            debounce_seconds: self.debounce.unwrap_or(0),
            events: self.event,
            matches,
            max_per_hour: self.max_per_hour.unwrap_or(0),
        };
        let launch_id = store_launch(sealed_launch, work, watched, home)?;
        Ok(AddTriggerRequest { name: self.name, when: Some(when), warrant: launch_id })
    }
}

pub(crate) fn run(Args { action, json }: Args) -> ExitCode {
    let home = Home::from_env();
    let service = async || anyhow::Ok(TriggersClient::new(connection::connect(&home).await?));
    let one = |trigger: Trigger| anyhow::Ok(if json { output::json(&trigger)? } else { table(&[trigger]) });
    let print = |text: String| output::print(&mut stdout(), &text).map(|_| ExitCode::SUCCESS);
    match action {
        Action::Add(add) => {
            let request = add.into_request(&home);
            connection::execute(async {
                let request = request?;
                let added = into_result(service().await?.add(request).await)?;
                if json {
                    return print(output::json(&added)?);
                }
                let trigger = added.trigger.unwrap_or_default();
                if added.secret.is_empty() {
                    return print(one(trigger)?);
                }
                output::print_error(&format!(
                    "POST to {} with this secret; it is not shown again",
                    trigger.webhook_path
                ));
                print(added.secret)
            })
        }
        Action::List(owner) => connection::execute(async {
            let mut service = service().await?.max_decoding_message_size(MAX_LIST_BYTES);
            let triggers = into_result(service.list(ListTriggersRequest { user: owner.user() }).await)?.triggers;
            print(if json { output::json(&triggers)? } else { table(&triggers) })
        }),
        Action::Remove(TriggerName { name, owner }) => connection::execute(async {
            print(one(into_result(service().await?.remove(RemoveTriggerRequest { name, user: owner.user() }).await)?)?)
        }),
        Action::Fire(TriggerName { name, owner }) => connection::execute(async {
            print(one(into_result(service().await?.fire(FireTriggerRequest { name, user: owner.user() }).await)?)?)
        }),
    }
}

fn table(triggers: &[Trigger]) -> String {
    let rows = triggers.iter().map(|trigger| {
        let last = match &trigger.last {
            _ if !trigger.problem.is_empty() => trigger.problem.clone(),
            None => "-".into(),
            Some(last) => {
                let status = last.exit_code.map(|code| format!(", status {code}")).unwrap_or_default();
                let what =
                    if last.error.is_empty() { format!("run {}{status}", last.run_id) } else { last.error.clone() };
                format!("{} {what}", rfc3339(last.fired_unix_nano, 0))
            }
        };
        let next = if trigger.next_unix_nano == 0 { "-".into() } else { rfc3339(trigger.next_unix_nano, 0) };
        let work = render::command(&trigger.terms.clone().unwrap_or_default().command);
        [trigger.name.clone(), render::trigger_condition(trigger), next, last, work]
    });
    output::table(["NAME", "WHEN", "NEXT", "LAST", "RUNS"], rows)
}
