//! The thread that answers the broker's requests for lent values, for as long as a run lasts.

use std::collections::BTreeMap;

use agsh_agents::Login;
use agsh_api::proto::secrets_client::SecretsClient;
use agsh_api::proto::{LendRequest, SupplyRequest, ValueWanted};
use agsh_base::home::Home;
use agsh_base::output::print_error;
use agsh_ipc::run::RunId;
use agsh_launch::Companion;
use agsh_policy::{Evaluator, HttpRule, SealedManifest};
use agsh_sys::wipe;
use anyhow::Context as _;
use tokio::sync::oneshot;
use tonic::Streaming;
use tonic::transport::Channel;

use crate::connection;
use crate::lender::store::{self, SecretCommand};
use crate::lender::{command, login};

/// How long a command's value is used before the command is run again.
const COMMAND_MAX_AGE_SECONDS: u32 = 600;

struct Lender {
    home: Home,
    run: RunId,
    evaluator: Evaluator,
    commands: BTreeMap<String, SecretCommand>,
    logins: Vec<Login>,
}

/// One connection to the broker, with its requests for values.
type Loan = (SecretsClient<Channel>, Streaming<ValueWanted>);

/// Lends the run `logins`, and those of the user's secrets that its manifest names and that come from commands.
pub(crate) fn start(
    home: &Home,
    run: RunId,
    sealed: &SealedManifest,
    logins: Vec<Login>,
) -> anyhow::Result<Option<Companion>> {
    let rules = sealed.requests_of_all_sandboxes();
    let named: Vec<_> = rules.filter_map(HttpRule::secret).collect();
    let mut commands = match &sealed.survey.user_config {
        Some(directory) if !named.is_empty() => store::load(directory)?,
        _ => BTreeMap::new(),
    };
    commands.retain(|name, _| named.contains(&name.as_str()) && logins.iter().all(|login| login.name != *name));
    if commands.is_empty() && logins.is_empty() {
        return Ok(None);
    }
    wipe::start();
    let lender = Lender { home: home.clone(), run, evaluator: Evaluator::new(sealed.clone())?, commands, logins };
    let runtime = connection::single_threaded_runtime()?;
    let loan = runtime.block_on(lender.lend_at_start()).context("cannot lend the run its secrets")?;
    let (stop, stopped) = oneshot::channel::<()>();
    Ok(Some(Companion::start(move || runtime.block_on(lender.serve(loan, stopped)), move || drop(stop))?))
}

impl Lender {
    async fn lend(&self) -> anyhow::Result<Loan> {
        let mut client = SecretsClient::new(connection::connect_if_running(&self.home).await?);
        let of_commands = self.commands.values().map(|command| command.secret.clone());
        let secrets = of_commands.chain(self.logins.iter().map(login::describe_secret)).collect();
        let wanted = connection::into_result(client.lend(LendRequest { run_id: self.run.to_string(), secrets }).await)?;
        Ok((client, wanted))
    }

    /// Also runs each command now, while it can still ask for a password at the terminal.
    async fn lend_at_start(&self) -> anyhow::Result<Loan> {
        let (mut client, wanted) = self.lend().await?;
        for name in self.commands.keys() {
            let request = self.run_command(ValueWanted { name: name.clone(), refresh: false }, true).await;
            if !request.error.is_empty() {
                print_error(&format!("warning: cannot get the secret `{name}`: {}", request.error));
            }
            connection::into_result(client.supply(request).await)?;
        }
        Ok((client, wanted))
    }

    async fn serve(&self, mut loan: Loan, mut stopped: oneshot::Receiver<()>) {
        loop {
            let next = async {
                loop {
                    match loan.1.message().await {
                        Ok(Some(wanted)) => return wanted,
                        Ok(None) | Err(_) => loan = connection::reconnect(|| self.lend()).await,
                    }
                }
            };
            let wanted = tokio::select! {
                wanted = next => wanted,
                _ = &mut stopped => return,
            };
            // A failure to supply is ignored. If the broker is gone, its stream ends too.
            if let Some(login) = self.logins.iter().find(|login| login.name == wanted.name) {
                let _ = login::supply(&mut loan.0, login, self.answer_to(wanted)).await;
                continue;
            }
            tokio::select! {
                request = self.run_command(wanted, false) => drop(loan.0.supply(request).await),
                _ = &mut stopped => return,
            }
        }
    }

    fn answer_to(&self, ValueWanted { name, refresh }: ValueWanted) -> SupplyRequest {
        SupplyRequest { run_id: self.run.to_string(), name, refresh, ..SupplyRequest::default() }
    }

    async fn run_command(&self, wanted: ValueWanted, may_prompt: bool) -> SupplyRequest {
        let value = match self.commands.get(&wanted.name) {
            Some(stored) => command::run(stored, &self.evaluator, may_prompt).await,
            None => Err("it has not been lent".into()),
        };
        let request = SupplyRequest { max_age_seconds: COMMAND_MAX_AGE_SECONDS, ..self.answer_to(wanted) };
        match value {
            Ok(value) => SupplyRequest { value, ..request },
            Err(error) => SupplyRequest { error, ..request },
        }
    }
}
